"""The losses of `fit`'s validation objectives."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch

from ...data.batches import Batching
from ...data.loader import Loader, open_loader
from ...distributed.process_group import ProcessGroup
from ...losses.traits import models_in
from ...utils.rng import RandomStream, seed_batch
from ..backends.base import Backend
from ..step.master_weights import parameter_ids
from ..step.objective import Objective
from ..step.preparation import PreparedModels
from ..step.step_losses import Losses, StepLosses
from ..step.train_step import TrainStep
from ..step.weights import Weights
from .metrics import name_losses


class Validation:
    """Computes the validation losses, always on the same batches and random draws, so that only the weights vary.

    Validation runs the user's own model, which holds the whole weights during an evaluation on every back end.
    """

    def __init__(
        self, objectives: list[Objective], prepared: PreparedModels, group: ProcessGroup, batching: Batching
    ) -> None:
        self._group = group
        self._batching = batching
        self._device = prepared.weights.device
        self._has_compared_ranks = False
        for objective in objectives:
            _check_loss(objective, prepared.weights)
            objective.loss.to(prepared.weights.model.device)
            self._check_length(objective)
        self._prepared = prepared.with_models_of(objectives)
        unsharded = Backend(prepared.weights, group)
        self._steps = [self._prepared.build_step(objective, unsharded) for objective in objectives]

    @property
    def has_objectives(self) -> bool:
        return bool(self._steps)

    def run(self) -> dict[str, float]:
        """Return the losses, named as metrics."""
        for step in self._steps:
            step.objective.loss.to(self._device)
        losses = {step.objective.name: self._compute_losses(step) for step in self._steps}
        self._has_compared_ranks = True
        return name_losses("validation", losses)

    def refresh_speedups(self) -> None:
        """Probe the models again if they have changed."""
        for optimizations in self._prepared.optimizations.values():
            optimizations.refresh()

    def _open_loader(self, objective: Objective, stream: RandomStream) -> AbstractContextManager[Loader]:
        return open_loader(objective.data, objective.title, objective.traits.needs, self._batching, stream, self._group)

    def _check_length(self, objective: Objective) -> None:
        with self._open_loader(objective, RandomStream.seeded()) as loader:
            length = loader.length
        if not length:
            problem = "has no length, so it might never end" if length is None else "is empty"
            raise ValueError(f"The loader of {objective.title} {problem}. Pass a Dataset or a DataLoader.")

    def _compute_losses(self, step: TrainStep) -> Losses:
        """Return an objective's loss terms, as means over its rows."""
        sums = StepLosses(self._group)
        rows = 0
        batches_done = 0
        stream = RandomStream.seeded("validation", self._group.rank)
        with self._open_loader(step.objective, stream) as loader, torch.no_grad():
            if not self._has_compared_ranks:
                loader.compare_ranks(trains=False)
            loader.start_pass()
            while loaded := loader.take(1):
                for batch in step.global_batches(loaded, seed=None):
                    seed_batch(self._device, self._group.rank, "validation", batches_done)
                    sums.add(step.evaluate(batch, weight=len(batch)))
                    rows += len(batch)
                    batches_done += 1
            sums.fetch()
        if not batches_done:
            raise ValueError(f"The loader of {step.objective.title} gave no rows. It must be readable more than once.")
        return {name: value / rows for name, value in sums.means.items()}


def _check_loss(objective: Objective, weights: Weights) -> None:
    held = parameter_ids(objective.loss)
    if held and held.isdisjoint(parameter_ids(weights.model)):
        raise ValueError(f"The loss of {objective.title} does not hold this model.")
    if held - parameter_ids(weights.root, *models_in(objective.loss)):
        raise ValueError(
            f"The loss of {objective.title} has weights of its own that are never trained. Pass the same loss object "
            "as in train_objectives."
        )
