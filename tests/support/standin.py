"""A stand-in for a GPU: the torch device "standin", which computes in CPU memory and keeps CUDA's rules.

Its tensors do not mix with CPU tensors and have no `.numpy()`. It has its own random generator, CUDA's autocast
policy, TF32, variable-length attention and a memory limit. It shows nothing about CUDA's kernels, streams or speed.

A device cannot be removed from a process. So put `SITE` on the PYTHONPATH of a new interpreter, as `environment`
does, and that interpreter and its children have the device. This builds on an experimental interface of torch 2.13.
"""

import collections
import contextlib
import math
import os
import traceback
import weakref
from functools import partial
from pathlib import Path

import torch

from . import standin_attention

NAME = "standin"
SITE = Path(__file__).with_name("standin_site")
MEMORY = 16 << 30  # bytes in the largest tensor

aten = torch.ops.aten
_CPU = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # their indices may be on the CPU
_BLOCKING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_AUTOCAST_TO_HALF = [*_PRODUCTS, "linear", "matmul", "einsum", "conv1d", "conv2d", "scaled_dot_product_attention"]
_AUTOCAST_TO_FP32 = [
    *("layer_norm", "softmax.int", "log_softmax.int", "sum", "sum.dim_IntList", "cumsum", "logsumexp"),
    *("exp", "log", "rsqrt", "pow.Tensor_Scalar", "cosine_similarity", "nll_loss", "mse_loss", "kl_div"),
]
_generator = torch.Generator()
_libraries = []  # a registration lasts as long as its library
_counters = []
_ledgers = []


def is_installed():
    return hasattr(torch, NAME)


def environment():
    """The variables with which a new interpreter gets the device."""
    paths = [str(SITE), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return {"PYTHONPATH": os.pathsep.join(dict.fromkeys(paths)), "CUDA_VISIBLE_DEVICES": ""}


@contextlib.contextmanager
def host_waits():
    """Count, by (operation, "file:line"), where in the block the host would wait for a GPU."""
    _counters.append(counter := collections.Counter())
    try:
        yield counter
    finally:
        _counters.pop()


@contextlib.contextmanager
def allocations():
    """Count the bytes that the block's tensors hold "now", and their "peak"."""
    _ledgers.append(held := collections.Counter())
    try:
        yield held
    finally:
        _ledgers.pop()


def _allocated(host):
    for held in _ledgers:
        held["now"] += (size := host.untyped_storage().nbytes())
        held["peak"] = max(held["peak"], held["now"])
        weakref.finalize(host.untyped_storage(), held.subtract, {"now": size})
    return host


def _note_wait(operation):
    if _counters:
        frames = traceback.extract_stack()
        callers = [f"{f.filename}:{f.lineno}" for f in frames if "/torch/" not in f.filename and f.filename != __file__]
        for counter in _counters:
            counter[operation, callers[-1] if callers else "backward"] += 1


def on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _alias(storage, device):
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device(device), storage.nbytes())
    alias.owner = storage
    return alias


def host_view(tensor):
    """A CPU tensor on the same memory."""
    if tensor.numel() == 0:  # an operation may resize it
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CPU)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=_CPU).set_(_alias(tensor.untyped_storage(), _CPU), *layout)


def _device_view(host, tensor=None):
    """Point a device tensor, by default a new one, at a CPU tensor's memory."""
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    place = _alias(host.untyped_storage(), f"{NAME}:0"), host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, *place)


def _map(function, value):
    if type(value) in (list, tuple):
        return type(value)([_map(function, item) for item in value])
    if type(value) is dict:
        return {key: _map(function, item) for key, item in value.items()}
    return function(value)


def _refuse_cpu_tensor(name, value):
    if isinstance(value, torch.Tensor) and value.is_cpu and value.ndim > 0:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {NAME}:0 and cpu.")


def _as_tf32(value):
    """Round to 10 bits of mantissa."""
    if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
        return value
    return ((value.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


@contextlib.contextmanager
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _copy(source, target, non_blocking=False):
    if not on_device(target) and not non_blocking:
        _note_wait("copy to the host")
    host_target, host_source = (host_view(each) if on_device(each) else each for each in (target, source))
    host_target.copy_(host_source)
    return target


def _run(operation, /, *args, **kwargs):
    """Check an operation against CUDA's rules, and run its CPU kernel."""
    name = operation._schema.name.partition("::")[2]
    if name in _VIEWS:
        return operation.redispatch(_CPU_KERNEL, *args, **kwargs)
    if name in ("_copy_from", "_copy_from_and_resize"):
        return _copy(*args, **kwargs)
    _map(partial(_refuse_cpu_tensor, name), (args[0], args[2:]) if name in _INDEXING else (args, kwargs))
    if name in _BLOCKING or (name in _INDEXING and any(on_device(i) and i.dtype == torch.bool for i in args[1])):
        _note_wait(name)
    if name == "empty" and math.prod(args[0]) * (kwargs.get("dtype") or torch.float32).itemsize > MEMORY:
        raise torch.OutOfMemoryError(f"{NAME} out of memory.")
    originals = {}

    def to_host(value):
        if on_device(value):
            view = host_view(value)
            originals[id(view)] = view, value
            return view
        return _CPU if isinstance(value, torch.device) else value

    def to_device(value):
        if id(value) not in originals:
            return _device_view(_allocated(value)) if isinstance(value, torch.Tensor) else value
        original = originals[id(value)][1]  # written in place, and perhaps resized
        resized = (original.shape, original.stride()) != (value.shape, value.stride())
        return _device_view(value, original) if resized else original

    args, kwargs = _map(to_host, (args, kwargs))
    if name in _PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
        args = (*args[:-2], *map(_as_tf32, args[-2:]))
    with _own_generator() if torch.Tag.nondeterministic_seeded in operation.tags else contextlib.nullcontext():
        return _map(to_device, operation(*args, **kwargs))


def _convolution_backward(gradient, inputs, weight, *options):
    channels = weight.shape[1] * options[5] if options[3] else weight.shape[0]
    return _run(aten.convolution_backward.default, gradient, inputs, weight, [channels], *options)


def _on_host(function):
    """Make a kernel of a function on CPU tensors, which draws from the device's generator."""

    def kernel(*args, **kwargs):
        args, kwargs = _map(lambda value: host_view(value) if on_device(value) else value, (args, kwargs))
        with _own_generator():
            return _map(lambda each: _device_view(each) if torch.is_tensor(each) else each, function(*args, **kwargs))

    return kernel


def _autocast(operation, dtype, /, *args, **kwargs):
    def cast(value):
        eligible = on_device(value) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype or torch.get_autocast_dtype(NAME)) if eligible else value

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return operation(*_map(cast, args), **_map(cast, kwargs))


def _operation(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _register_kernels():
    everything = torch.library.Library("_", "IMPL")
    named = torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, named])
    everything.fallback(_run, "PrivateUse1")
    kernels = torch._C._dispatch_get_registrations_for_dispatch_key
    composed = {*kernels("CompositeExplicitAutogradNonFunctional"), "aten::native_layer_norm"}
    for name in composed.intersection(kernels("CPU")):  # torch would compose these from several slower calls
        named.impl(name, partial(_run, _operation(name)), "PrivateUse1")
    named.impl("_fused_sdp_choice", lambda *_, **__: int(torch.nn.attention.SDPBackend.MATH), "PrivateUse1")
    standin_attention.register(named, _on_host)
    named.impl("convolution_overrideable", partial(_run, aten.convolution.default), "PrivateUse1")
    named.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # so `Module.to` keeps the Parameter objects, as on CUDA
        named.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((_AUTOCAST_TO_HALF, None), (_AUTOCAST_TO_FP32, torch.float32)):
        for name in names:
            named.impl(name, partial(_autocast, _operation(name), dtype), "AutocastPrivateUse1")


def _support_storages():
    """The device has no allocator, which copying, freeing and loading a storage would ask."""
    clone = torch.UntypedStorage.clone
    resize = torch.UntypedStorage.resize_

    def is_ours(storage):
        return storage.device.type == NAME

    torch.UntypedStorage.clone = lambda s: _alias(clone(_alias(s, _CPU)), s.device) if is_ours(s) else clone(s)
    torch.UntypedStorage.resize_ = lambda s, size: s if is_ours(s) and size == 0 else resize(s, size)
    torch.serialization.register_package(
        19,
        lambda storage: str(storage.device) if is_ours(storage) else None,
        lambda storage, place: _alias(storage, f"{NAME}:0") if place.startswith(NAME) else None,
    )


class _DeviceModule:
    """`torch.standin`, the counterpart of `torch.cuda`. Work is done at once, so the CPU's idle streams serve."""

    Stream = torch.cpu.Stream
    Event = torch.cpu.Event

    def __init__(self):
        self._initialized = True
        self.is_available = self.is_initialized = lambda: True
        self._is_in_bad_fork = lambda: False
        self.device_count = lambda: 1
        self.current_device = lambda: 0
        self.set_device = self.synchronize = self.empty_cache = lambda *_: None
        self.device = self.stream = lambda _: contextlib.nullcontext()
        self.current_stream = torch.cpu.current_stream
        self.manual_seed = self.manual_seed_all = _generator.manual_seed
        self.get_rng_state = lambda device=None: _generator.get_state()
        self.set_rng_state = lambda state, device=None: _generator.set_state(state)
        self.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]


def install():
    """Add the device to this process, and have the libraries take it for its GPU."""
    if is_installed():
        return
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    _register_kernels()
    _support_storages()
    torch.accelerator.empty_cache = lambda: None  # it would ask the allocator too
    from . import standin_libraries

    standin_libraries.install()
