"""Reading the launcher's environment, joining its process group, and making an Accelerator for it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import joblib
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from sentence_transformers.util import get_device_name

from ..utils.checks import require
from ..utils.compat.distributed import preserving_accelerate_state

_REJOIN_PATIENCE = timedelta(minutes=10)  # as NCCL's for a collective: the main process may still be saving
_rejoins = itertools.count()


def _first_set_number(*variables: str, default: int) -> int:
    """Return the number in the first of these environment variables that is set."""
    for variable in variables:
        if os.environ.get(variable):
            return int(os.environ[variable])
    return default


def world_size() -> int:
    """Return the number of processes that the launcher started."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    # Some clusters set WORLD_SIZE for a whole job; only a process with a rank was launched as one of them.
    if "RANK" in os.environ or "LOCAL_RANK" in os.environ:
        return _first_set_number("WORLD_SIZE", default=1)
    return _first_set_number("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", default=1)


def rank() -> int:
    """Return this process's number among all that the launcher started."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    return _first_set_number("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "LOCAL_RANK", default=0)


def is_local_main() -> bool:
    """Whether this is the first process on its machine."""
    return _first_set_number("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", default=rank()) == 0


def usable_cores() -> int:
    """Count the cores that this process may use, within its affinity mask and its container's quota."""
    return joblib.cpu_count()


def is_set(flag: str) -> bool:
    """Whether this environment variable is set to a true value."""
    return os.environ.get(flag, "").lower() in ("1", "true", "yes", "y", "on")


def is_on_cpu() -> bool:
    """Whether training runs on the CPU, for want of a GPU or by the environment's choice."""
    return is_set("ACCELERATE_USE_CPU") or get_device_name() == "cpu"


def join_process_group() -> None:
    """Start the process group if it is not running, as after `end_training`. Every rank must call this."""
    if not dist.is_initialized():
        state = _partial_state()
        check_sees_all_processes(state)
        _rejoin_if_ended(state)


def _launched_with_deepspeed() -> bool:
    return is_set("ACCELERATE_USE_DEEPSPEED") and not is_set("ACCELERATE_USE_CPU")


def _partial_state() -> PartialState:
    """Return Accelerate's record of the launch. The first call in a process starts the process group."""
    if not _launched_with_deepspeed():
        return PartialState(cpu=is_on_cpu())
    require("deepspeed", "deepspeed")
    return PartialState(backend="gloo") if is_on_cpu() else PartialState()  # cpu=True would drop DeepSpeed


def _rejoin_if_ended(state: PartialState) -> None:
    """Restart the process group if `Accelerator.end_training` has destroyed it, which Accelerate never does."""
    if state.num_processes == 1 or dist.is_initialized():
        return
    own_rank = state.process_index
    size = state.num_processes
    # The launcher's store still holds the addresses of earlier groups.
    prefix = f"rejoin/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_rejoins)}"
    try:
        store = dist.PrefixStore(prefix, connect_to_store(own_rank, size, _REJOIN_PATIENCE))
        store.set(f"arrived/{own_rank}", "")
        store.wait([f"arrived/{number}" for number in range(size)], _REJOIN_PATIENCE)
    except (RuntimeError, ValueError) as error:
        raise RuntimeError(
            f"The process group has ended, and not all {size} ranks came to start it again. Make this call on every "
            "rank, or call accelerator.end_training() only at the end of the script."
        ) from error
    dist.init_process_group(state.backend, store=store, rank=own_rank, world_size=size)


def connect_to_store(own_rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Connect to the key-value store that the launcher's environment names."""
    store, _, _ = next(dist.rendezvous("env://", own_rank, size, timeout=timeout))
    return store


def check_sees_all_processes(accelerator: Accelerator | PartialState) -> None:
    """Refuse an Accelerator that takes one of several launched processes for the only one."""
    if accelerator.num_processes == 1 and world_size() > 1:
        raise RuntimeError(
            f"The launcher started {world_size()} processes, but the Accelerator sees only one, so each would do "
            "all the work and write to the same files. On CPUs, create it as Accelerator(cpu=True) or set "
            "ACCELERATE_USE_CPU=true."
        )


@contextmanager
def accelerator_or_default(accelerator: Accelerator | None) -> Iterator[Accelerator]:
    """Yield the user's Accelerator, or one made from the launcher's environment. Every rank must call this."""
    if accelerator is not None:
        check_accelerator(accelerator)
        _rejoin_if_ended(accelerator.state)
        yield accelerator
        return
    state = _partial_state()
    check_sees_all_processes(state)
    _rejoin_if_ended(state)
    with preserving_accelerate_state():
        yield _default_accelerator()


def _default_accelerator() -> Accelerator:
    if _launched_with_deepspeed():
        return Accelerator()
    accelerator = Accelerator(cpu=is_on_cpu())
    if is_set("ACCELERATE_USE_FSDP") and accelerator.distributed_type is DistributedType.MULTI_CPU:
        # Accelerate drops its FSDP plugin on CPUs, where FSDP2 itself works.
        accelerator.state.distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin()
    return accelerator


def accumulation_of(accelerator: Accelerator) -> int:
    """Return the gradient accumulation steps. As in Accelerate, a number in the DeepSpeed config wins."""
    if accelerator.distributed_type is DistributedType.DEEPSPEED:
        given = accelerator.state.deepspeed_plugin.deepspeed_config.get("gradient_accumulation_steps")
        if isinstance(given, int) and given > 1:  # Accelerate writes 1 into a config that is silent
            return given
    return accelerator.gradient_accumulation_steps


def check_accelerator(accelerator: Accelerator) -> None:
    """Refuse an `accelerator` argument that is no Accelerator, or that does not see all processes."""
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"accelerator must be an accelerate.Accelerator or None, got {type(accelerator).__name__}.")
    check_sees_all_processes(accelerator)


def device_of(accelerator: Accelerator) -> torch.device:
    """Return this rank's device. CPU ranks report `cpu:0`, which `torch.load` and safetensors reject."""
    return torch.device("cpu") if accelerator.device.type == "cpu" else accelerator.device


def compile_options_of(accelerator: Accelerator) -> dict[str, Any] | None:
    """Return `torch.compile`'s arguments, or None without a dynamo backend. Shapes vary, so none is made static."""
    plugin = accelerator.state.dynamo_plugin
    if plugin.backend.value == "NO":
        return None
    options = {"backend": plugin.backend.value.lower(), "dynamic": True if plugin.dynamic else None}
    for name in ("mode", "fullgraph", "options", "disable"):
        value = getattr(plugin, name)
        if value not in (None, "default"):
            options[name] = value
    return options
