"""The speed-ups for upstream's Trainers, whose batches, loss and optimizer stay their own."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.trainer import BaseTrainer
from torch import nn
from transformers import Trainer

from ...losses.traits import has_mini_batches, models_in, reads_tokens
from ...modeling.cpu.allocator import memory_kept
from ...modeling.optimize import ModelOptimizations, optimize
from ...modeling.stock_path import loss_reason, stock_reason
from ...utils.model_settings import is_from_library

_SHARDED = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA")
_OWN_CODE = ("training_step", "compute_loss")


@dataclass
class _Training:
    """What lasts for one call of `train`."""

    cleanup: ExitStack = field(default_factory=ExitStack)
    optimizations: dict[BaseModel, ModelOptimizations | None] = field(default_factory=dict)

    def speedups_of(self, model: BaseModel) -> ModelOptimizations | None:
        if model not in self.optimizations:
            first = not any(self.optimizations.values())
            self.optimizations[model] = found = None if stock_reason(model) else optimize(model)
            if first and found is not None and model.device.type == "cpu":
                self.cleanup.enter_context(memory_kept(huge_pages=True))
        return self.optimizations[model]


_training: ContextVar[_Training | None] = ContextVar("training", default=None)


@wraps(Trainer.train)
def train(self: Any, *args: Any, **kwargs: Any) -> Any:
    token = _training.set(training := _Training())
    try:
        with training.cleanup:
            return _inherited(self, "train")(*args, **kwargs)
    finally:
        _training.reset(token)


@wraps(Trainer.training_step)
def training_step(self: Any, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    training = _training.get()
    losses = list(self.loss.values()) if isinstance(self.loss, Mapping) else [self.loss]
    with ExitStack() as stack:
        if training is not None and _is_usual(self, model, losses):
            # A sparse gradient suits neither DDP's buckets nor the many passes of gradient caching.
            sparse = model is self.model and not any(map(has_mini_batches, losses))
            options: Any = {
                "divide": True,
                "sparse_gradients": sparse,
                "pooled_only": not any(map(reads_tokens, losses)),
            }
            for each in dict.fromkeys([self.model, *(found for loss in losses for found in models_in(loss))]):
                if speedups := training.speedups_of(each):
                    stack.enter_context(speedups.for_training(each, autocast=None, **options))
        return _inherited(self, "training_step")(model, inputs, *args, **kwargs)


def _inherited(trainer: Any, name: str) -> Any:
    return getattr(super(BaseTrainer, trainer), name)


def _is_usual(trainer: Any, wrapped: nn.Module, losses: list[Any]) -> bool:
    """Whether the step is the library's own code, on the plain model or on DDP."""
    is_plain = wrapped is trainer.model or isinstance(wrapped, nn.parallel.DistributedDataParallel)
    return (
        is_plain
        and "training_step" not in vars(trainer)  # our subclass installs the speed-ups itself
        and trainer.accelerator.distributed_type.name not in _SHARDED
        and not trainer.args.torch_compile
        and all(is_from_library(getattr(trainer, name)) for name in _OWN_CODE)
        and all(isinstance(loss, nn.Module) and not loss_reason(loss) for loss in losses)
    )
