"""torch's global and per-thread settings, as a value that another process or thread can take on."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from .compat.torch_ops import sdpa_priority, set_sdpa_priority

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu", "hpu", "privateuseone")
# Attributes below `torch`, in the order in which they are set: a later one refines what an earlier one implies.
_ATTRIBUTES = (
    "backends.cudnn.allow_tf32",
    "backends.mkldnn.allow_tf32",
    "backends.fp32_precision",
    "backends.cudnn.fp32_precision",
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision",
    "backends.mkldnn.conv.fp32_precision",
    "backends.mkldnn.rnn.fp32_precision",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.cudnn.enabled",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.mkldnn.enabled",
    "backends.mkldnn.deterministic",
    "backends.opt_einsum.enabled",
    "backends.quantized.engine",
    "utils.deterministic.fill_uninitialized_memory",
)


class _Setting(NamedTuple):
    """How to get and to set one of torch's global settings."""

    read: Callable[[], object]
    write: Callable[[Any], object]


def _get_attribute(path: str) -> object:
    return attrgetter(path)(torch)


def _set_attribute(path: str, value: object) -> None:
    owner, _, name = path.rpartition(".")
    setattr(_get_attribute(owner), name, value)


def _deterministic_mode() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_deterministic_mode(mode: tuple[bool, bool]) -> None:
    enabled, warn_only = mode
    torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _matmul_precision() -> str:
    """Return the older setting. torch refuses to tell it once the newer flags disagree, and they then decide."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        return "highest"


@cache
def _settings() -> dict[str, _Setting]:
    cuda = torch.backends.cuda
    mha = torch.backends.mha
    settings = {
        "default dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
        "matmul precision": _Setting(_matmul_precision, torch.set_float32_matmul_precision),
        "deterministic": _Setting(_deterministic_mode, _set_deterministic_mode),
        "flash attention": _Setting(cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
        "efficient attention": _Setting(cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
        "math attention": _Setting(cuda.math_sdp_enabled, cuda.enable_math_sdp),
        "cuDNN attention": _Setting(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
        "attention order": _Setting(sdpa_priority, set_sdpa_priority),
        "attention reduction": _Setting(
            cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp
        ),
        "attention fast path": _Setting(mha.get_fastpath_enabled, mha.set_fastpath_enabled),
    }
    for path in _ATTRIBUTES:
        settings[path] = _Setting(partial(_get_attribute, path), partial(_set_attribute, path))
    return settings


def _read(setting: _Setting) -> object:
    try:
        return setting.read()
    except (AttributeError, RuntimeError):  # this torch lacks it, or a newer flag has taken its place
        return None


def _flushes_denormals() -> bool:
    """Tell by arithmetic, since torch has no getter. The setting is a flag of the thread's processor."""
    return sys.float_info.min / 2 == 0


def _autocasts() -> Iterator[tuple[str, torch.dtype]]:
    for kind in _AUTOCAST_DEVICES:
        with suppress(RuntimeError):  # a kind of device that this build does not know
            if torch.is_autocast_enabled(kind):
                yield torch.device(kind).type, torch.get_autocast_dtype(kind)


@dataclass(frozen=True)
class TorchSettings:
    """The settings that decide how torch computes. The number of threads is left out, since workers divide them."""

    of_process: dict[str, object]
    autocast: dict[str, torch.dtype]
    flush_denormal: bool

    @classmethod
    def current(cls) -> TorchSettings:
        """Return the settings of this process and this thread."""
        values = {name: _read(setting) for name, setting in _settings().items()}
        return cls(values, dict(_autocasts()), _flushes_denormals())

    def precision(self) -> str:
        """Describe the settings that change results by more than fp32's rounding."""
        chosen = {name: value for name, value in self.of_process.items() if name.endswith(("precision", "dtype"))}
        return repr((chosen, self.autocast))

    @contextmanager
    def in_thread(self, device_type: str | None = None) -> Iterator[None]:
        """Take on the settings that each thread has for itself, for the length of a block.

        With `device_type`, autocast for other devices is left out: it would start CUDA, which a fork must not do.
        """
        with ExitStack() as stack:
            for kind, dtype in self.autocast.items():
                if device_type in (None, kind):
                    stack.enter_context(torch.autocast(kind, dtype))
            if self.flush_denormal != _flushes_denormals():
                torch.set_flush_denormal(self.flush_denormal)
                stack.callback(torch.set_flush_denormal, not self.flush_denormal)
            yield

    def apply_to_process(self) -> None:
        """Take on the settings that all threads share, for good."""
        for name, setting in _settings().items():
            wanted = self.of_process[name]
            if wanted is not None and wanted != _read(setting):
                setting.write(wanted)

    @contextmanager
    def in_process(self) -> Iterator[None]:
        """Take on all settings for the length of a block."""
        before = TorchSettings.current()
        self.apply_to_process()
        try:
            with self.in_thread():
                yield
        finally:
            before.apply_to_process()
