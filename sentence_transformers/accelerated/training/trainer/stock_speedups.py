"""The speed-ups for upstream's Trainers, whose batches, loss and optimizer stay their own."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any

from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.trainer import BaseTrainer
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_utils import TrainOutput

from ...losses.traits import has_mini_batches, models_in, reads_tokens
from ...modeling.features import Features
from ...modeling.optimize import ModelOptimizations
from ...modeling.stock_path import loss_reason, stock_reason
from ...utils.model_settings import is_from_library
from ..step.speedups import Optimizations, PassOptions, SpeedupProber, installing_speedups
from .steps import losses_of

_SHARDED = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA")


class _RunSpeedups:
    """The speed-ups of one call of `train`. Each model is probed at its first step."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._prober = SpeedupProber(cleanup)
        self._probed: dict[BaseModel, ModelOptimizations | None] = {}

    def find(self, models: list[BaseModel]) -> Optimizations:
        """Return the speed-ups of those models that need not take stock's path."""
        found = {}
        for model in models:
            if model not in self._probed:
                self._probed[model] = None if stock_reason(model) else self._prober.probe(model)
            optimizations = self._probed[model]
            if optimizations is not None:
                found[model] = optimizations
        return found


_running: ContextVar[_RunSpeedups | None] = ContextVar("training", default=None)


@wraps(Trainer.train)
def train(self: BaseTrainer, *args: Any, **kwargs: Any) -> TrainOutput:
    with ExitStack() as cleanup:
        token = _running.set(_RunSpeedups(cleanup))
        cleanup.callback(_running.reset, token)
        return super(BaseTrainer, self).train(*args, **kwargs)


@wraps(Trainer.training_step)
def training_step(self: BaseTrainer, model: nn.Module, inputs: Features, *args: Any, **kwargs: Any) -> Tensor:
    with _speeding_up(self, model):
        return super(BaseTrainer, self).training_step(model, inputs, *args, **kwargs)


def _speeding_up(trainer: BaseTrainer, wrapped_model: nn.Module) -> AbstractContextManager[None]:
    speedups = _running.get()
    losses = list(losses_of(trainer).values())
    if speedups is None or not _is_unmodified_step(trainer, wrapped_model, losses):
        return nullcontext()
    models = [trainer.model]
    for loss in losses:
        models += models_in(loss)
    options = PassOptions(
        divide=True,
        # A sparse gradient suits neither DDP's buckets nor the many passes of gradient caching.
        sparse_gradients=wrapped_model is trainer.model and not any(has_mini_batches(loss) for loss in losses),
        pooled_only=not any(reads_tokens(loss) for loss in losses),
    )
    return installing_speedups(speedups.find(models), options)


def _is_unmodified_step(trainer: BaseTrainer, wrapped_model: nn.Module, losses: list[nn.Module]) -> bool:
    """Whether the step is the library's own code, on the model itself or on DDP."""
    return (
        (wrapped_model is trainer.model or isinstance(wrapped_model, nn.parallel.DistributedDataParallel))
        and "training_step" not in vars(trainer)  # our subclass installs the speed-ups itself
        and trainer.accelerator.distributed_type.name not in _SHARDED
        and not trainer.args.torch_compile
        and is_from_library(trainer.training_step)
        and is_from_library(trainer.compute_loss)
        and all(isinstance(loss, nn.Module) and not loss_reason(loss) for loss in losses)
    )
