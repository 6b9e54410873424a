"""Getting a model and its losses ready for training steps, for `fit` and the Trainers alike.

The stages come in this order:

1. `StepPreparation.place_weights` moves the weights to the device and checks them. It changes no value, so the
   caller can still refuse the run.
2. `StepPreparation.prepare_models` does all that needs the whole weights: fp32 master weights, the main process's
   values on every rank, the speed-ups and the precision.
3. The caller starts a back end, which may shard the weights.
4. `PreparedModels.build_step` makes each objective's `TrainStep` on that back end.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from accelerate import Accelerator
from sentence_transformers.base.model import BaseModel
from torch import nn

from ...distributed import launcher
from ...distributed.process_group import ProcessGroup
from ...distributed.saving import forget_saves
from ...losses.traits import models_in
from ...modeling.optimize import optimize
from ..backends.base import Backend
from .local_batch import BatcherFactory, LocalBatcher
from .master_weights import keep_trained_weights_in_fp32, required_autocast
from .objective import Objective
from .precision import Precision, UseAmp
from .speedups import Optimizations, SpeedupProber
from .train_step import TrainStep
from .weights import Weights, join_modules, parameters_without_guides


@dataclass(frozen=True)
class PreparedModels:
    """The weights of a model and its losses, with the speed-ups and the precision in which they run."""

    weights: Weights
    optimizations: Optimizations
    precision: Precision

    def build_step(
        self,
        objective: Objective,
        backend: Backend,
        rows_per_epoch: int | None = None,
        make_batcher: BatcherFactory = LocalBatcher,
    ) -> TrainStep:
        """Make an objective's step. `rows_per_epoch` is given where the last batch of an epoch is kept."""
        return TrainStep(objective, self.optimizations, backend, self.precision, rows_per_epoch, make_batcher)

    def with_models_of(self, objectives: Sequence[Objective]) -> PreparedModels:
        """Add the speed-ups of the models that only these objectives hold, such as a validation loss's guide."""
        optimizations = dict(self.optimizations)
        for objective in objectives:
            for model in models_in(objective.loss):
                if model not in optimizations:
                    optimizations[model] = optimize(model)
        return PreparedModels(self.weights, optimizations, self.precision)


@dataclass(eq=False)
class StepPreparation:
    """Prepares a model for one call of `fit`, `train` or `evaluate`. All ranks call each method together.

    A Trainer goes through the stages again when a callback has replaced a loss or a parameter.
    """

    model: BaseModel
    accelerator: Accelerator
    group: ProcessGroup
    cleanup: ExitStack  # is closed when the call ends
    use_amp: UseAmp = False
    casts_each_pass: bool = True  # else the caller keeps the model in `Precision.casting` for the whole call

    def __post_init__(self) -> None:
        self._prober = SpeedupProber(self.cleanup, launcher.compile_options_of(self.accelerator))

    def place_weights(self, objectives: Sequence[Objective], trains: bool = True, shards: bool = False) -> Weights:
        """Move the model and the losses to this rank's device, and refuse those that cannot be trained."""
        device = launcher.device_of(self.accelerator)
        return Weights(self.model, objectives, device, trains=trains, shards=shards)

    def prepare_models(self, weights: Weights, wrapper: nn.Module | None = None) -> PreparedModels:
        """Give every rank the same weights, in fp32 where they are trained, and find the speed-ups.

        `wrapper` is the module through which the caller runs the model. It may be a compiled one.
        """
        if weights.trains:
            weights.convert_to_fp32()
        weights.copy_from_main(self.group)
        forget_saves()
        within = weights.root if wrapper is None else nn.ModuleList([weights.root, wrapper])
        optimizations = {model: self._prober.probe(model, within, weights.device) for model in models_in(weights.root)}
        return PreparedModels(weights, optimizations, self._precision)

    @cached_property
    def _precision(self) -> Precision:
        """The precision, which can be chosen only once the model has its master weights."""
        if self.casts_each_pass:
            return Precision(self.accelerator, self.use_amp, required_autocast(self.model))
        precision = Precision(self.accelerator, self.use_amp)
        precision.autocast = None
        return precision


def add_master_weights(model: BaseModel, objectives: Sequence[Objective]) -> None:
    """Convert the trained weights to fp32 ahead of the other stages, so that a checkpoint can be loaded into them."""
    root = join_modules(model, [objective.loss for objective in objectives])
    candidates = parameters_without_guides(root, objectives).values()
    keep_trained_weights_in_fp32(model, root, [parameter for parameter in candidates if parameter.requires_grad])
