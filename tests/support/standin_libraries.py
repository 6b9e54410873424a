"""What makes the stand-in a GPU to other libraries: a collective back end, and their ways of finding a device."""

import os
from functools import partial

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from .standin import NAME, host_view, on_device

BACKEND = "standinccl"


def _hosted(tensors):
    if not all(map(on_device, tensors)):
        raise RuntimeError("No backend type associated with device type cpu")
    return [host_view(tensor.detach()) for tensor in tensors]


def _finished(result):
    future = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


class _Group(dist.ProcessGroup):
    """Refuses CPU tensors, as NCCL does. Gloo does the work."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._is_default = not dist.is_initialized()

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    def getBackendName(self):
        return BACKEND

    def barrier(self, opts=None):
        return self._gloo.barrier()

    def broadcast(self, tensors, opts):
        self._gloo.broadcast(_hosted(tensors), opts).wait()
        return _finished(tensors)

    def allreduce(self, tensors, opts):
        works = [self._gloo.allreduce([tensor], opts) for tensor in _hosted(tensors)]
        if opts.asyncOp and len(works) == 1 and not self._is_default:  # the host goes on, as with NCCL
            return works[0]
        for work in works:
            work.wait()
        return _finished(tensors)

    def allgather(self, outputs, inputs, opts=None):
        self._gloo.allgather([_hosted(parts) for parts in outputs], _hosted(inputs)).wait()
        return _finished(outputs)

    def alltoall(self, outputs, inputs, opts=None):
        sent = [torch.stack(inputs) for _ in outputs]
        self.allgather([sent], [torch.stack(inputs)])
        return _finished([output.copy_(parts[self.rank()]) for output, parts in zip(outputs, sent)])

    def all_gather_single(self, output, part, opts=None):
        return self.allgather([output.view(self.size(), -1).unbind()], [part.flatten().clone()])

    def all_gather_single_coalesced(self, outputs, parts, opts=None):
        for output, part in zip(outputs, parts):
            self.all_gather_single(output, part)
        return _finished(outputs)

    def reduce_scatter_single(self, output, whole, opts):
        total = whole.clone()
        reduction = dist.AllreduceOptions()
        reduction.reduceOp = opts.reduceOp
        reduction.asyncOp = False
        self.allreduce([total], reduction)
        return _finished([output.copy_(total.view(self.size(), *output.shape)[self.rank()])])


def _tell_accelerate():
    from accelerate import DistributedType, PartialState

    choose_backend = PartialState._prepare_backend
    set_device = PartialState.set_device

    def choose_ours(state, cpu=False, *args):
        if cpu or "LOCAL_RANK" not in os.environ:
            return choose_backend(state, cpu, *args)
        return BACKEND, DistributedType.MULTI_GPU

    def set_ours(state):
        if not state._cpu:
            state.device = torch.device(NAME, 0)
        set_device(state)

    PartialState._prepare_backend = choose_ours
    PartialState.set_device = set_ours


def _tell_sentence_transformers():
    from sentence_transformers.util import get_device_name

    get_device_name.__code__ = (lambda: "standin:0").__code__  # many modules have imported the function by name


def _tell_transformers():
    from transformers import TrainingArguments, training_args

    training_args.is_torch_bf16_gpu_available = lambda: True
    stocks = TrainingArguments.device.fget
    TrainingArguments.device = property(
        lambda args: stocks(args) and torch.device("cpu" if args.use_cpu else f"{NAME}:0")
    )


def tell_deepspeed():
    """Apart from `install`, because DeepSpeed is slow to import."""
    import deepspeed
    from deepspeed.accelerator import set_accelerator
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    class Accelerator(CPU_Accelerator):
        def device_name(self, device_index=None):
            return NAME if device_index is None else f"{NAME}:0"

        def current_device(self):
            return f"{NAME}:0"

        current_device_name = current_device

        FloatTensor = staticmethod(partial(torch.tensor, dtype=torch.float32, device=NAME))
        ByteTensor = staticmethod(partial(torch.tensor, dtype=torch.uint8, device=NAME))

        def communication_backend_name(self):
            return BACKEND

        def on_accelerator(self, tensor):
            return on_device(tensor)

        def is_fp16_supported(self):
            return True

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile for minutes
    set_accelerator(Accelerator())


def install():
    os.environ["USE_HUB_KERNELS"] = "NO"  # the hub has none for this device
    dist.Backend.register_backend(BACKEND, _Group, devices=[NAME])
    _tell_accelerate()
    _tell_transformers()
    _tell_sentence_transformers()
