"""Which back end the Accelerator asks for, and whether it can train these losses."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from accelerate import Accelerator
from sentence_transformers.base.model import BaseModel

from ...distributed.launcher import is_set
from ...distributed.process_group import ProcessGroup
from ...utils.logging import logger
from ..step.objective import Objective
from ..step.precision import Precision
from ..step.weights import Weights
from .base import Backend
from .ddp import DDPBackend
from .optimizer import OptimizerOptions

BackendClass = Callable[[Weights, ProcessGroup, Accelerator, Precision, OptimizerOptions], Backend]

# These treat each value on its own, and so give the same result on flat or partial tensors.
_ELEMENTWISE_OPTIMIZERS = (
    torch.optim.AdamW,
    torch.optim.Adam,
    torch.optim.Adamax,
    torch.optim.NAdam,
    torch.optim.RAdam,
    torch.optim.SGD,
    torch.optim.RMSprop,
    torch.optim.Adadelta,
)


def choose_backend(
    accelerator: Accelerator, model: BaseModel, objectives: Sequence[Objective], options: OptimizerOptions
) -> BackendClass:
    """Choose the back end's class. Models that ZeRO-3 loaded in shards are made whole again."""
    kind = accelerator.distributed_type.value
    if model.get_backend() != "torch":
        raise ValueError(f"A model with backend={model.get_backend()!r} cannot be trained; load it with 'torch'.")
    if accelerator.is_main_process:
        _warn_of_ignored_settings(accelerator)
    layout = getattr(accelerator, "parallelism_config", None)
    if layout is not None and layout.total_size > 1 and layout.dp_shard_size != layout.total_size:
        raise ValueError("fit shards over all ranks or none. Remove the Accelerator's parallelism_config.")
    if kind == "NO" or kind.startswith("MULTI_"):
        return DDPBackend
    if kind == "DEEPSPEED":
        from .deepspeed import DeepSpeedBackend
        from .zero3_loading import undo_partitioned_loading

        teachers = [teacher.model for each in objectives for teacher in each.traits.teachers]
        undo_partitioned_loading([model, *(each.loss for each in objectives), *teachers])
        _check_sharded("DeepSpeed", objectives, options, shards_weights(accelerator))
        return DeepSpeedBackend
    if kind == "FSDP":
        if accelerator.state.fsdp_plugin.fsdp_version != 2:
            raise ValueError("fit supports FSDP2 only. Set fsdp_version to 2.")
        from .fsdp import FSDPBackend

        _check_sharded("FSDP", objectives, options, shards_weights=True)
        return FSDPBackend
    raise ValueError(f"fit does not support Accelerate's {kind} back end. Use DDP, DeepSpeed or FSDP2.")


def shards_weights(accelerator: Accelerator) -> bool:
    """Whether the back end shards the weights themselves, and not only gradients and optimizer state."""
    kind = accelerator.distributed_type.value
    return kind == "FSDP" or (kind == "DEEPSPEED" and accelerator.state.deepspeed_plugin.zero_stage == 3)


def _check_sharded(name: str, objectives: Sequence[Objective], options: OptimizerOptions, shards_weights: bool) -> None:
    if options.optimizer_class not in _ELEMENTWISE_OPTIMIZERS:
        names = ", ".join(kind.__name__ for kind in _ELEMENTWISE_OPTIMIZERS)
        raise ValueError(f"{name} updates parts of tensors, so optimizer_class must be one of torch's {names}.")
    for objective in objectives:
        traits = objective.traits
        if traits.own_backward:
            loss = traits.own_backward[0]
            raise ValueError(
                f"{type(loss).__name__} runs backward passes of its own, which {name} does not expect. Use its "
                "uncached form with activation checkpointing, or launch without sharding."
            )
        if shards_weights and traits.ties_weights:
            raise ValueError(
                f"DenoisingAutoEncoderLoss ties weights across layers that {name} shards apart. Use ZeRO 1 or 2."
            )


def _warn_of_ignored_settings(accelerator: Accelerator) -> None:
    """Warn of a sharding plugin that Accelerate dropped. It still sets the plugin's environment variable."""
    for plugin in ("DEEPSPEED", "FSDP"):
        asked = is_set(f"ACCELERATE_USE_{plugin}")
        if asked and accelerator.distributed_type.value != plugin:
            logger.warning(
                f"{plugin} was asked for, but the Accelerator ignores it and nothing is sharded. It does so with "
                "cpu=True or ACCELERATE_USE_CPU, without a launcher, and for FSDP on CPUs."
            )
