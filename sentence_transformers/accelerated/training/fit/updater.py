"""One optimizer update of `fit`, which is redone after an fp16 overflow and skipped if it is not finite."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

from ...digests import item_id
from ...utils.logging import logger
from ...utils.rng import seed_batch
from ..backends.base import Backend, LossScaleState, UpdateOutcome
from ..step.local_batch import LocalBatch
from ..step.step_losses import Losses, StepLosses
from ..step.train_step import LoadedBatches, TrainStep

_MAX_SKIPS_IN_A_ROW = 5
_MAX_ATTEMPTS = 24  # from fp16's usual first loss scale, 2**16, to well below 1


@dataclass(frozen=True)
class UpdateFigures:
    """What a step measured, over all ranks."""

    losses: Losses
    rows: int
    tokens: int
    gradient_norm: float | None
    loss_scale: float

    @property
    def loss(self) -> float:
        """The mean over the step's rows, or NaN if the update was skipped."""
        return self.losses["loss"]


class UpdaterState(TypedDict):
    seed: int
    skips: list[int]
    loss_scale: LossScaleState


class Updater:
    """Makes the optimizer updates of all objectives, and counts those that it has to skip."""

    def __init__(self, backend: Backend, steps: list[TrainStep], seed: int) -> None:
        self._backend = backend
        self._steps = steps
        self._seed = seed
        self._skips_in_a_row = [0] * len(steps)

    def update(
        self, objective: int, batches: LoadedBatches, step: int, on_unfreeze: Callable[[], None]
    ) -> UpdateFigures:
        """Train on these global batches. `on_unfreeze` runs before a newly unfrozen parameter's first update."""
        backend = self._backend
        backend.scale_before_failing = None
        train_step = self._steps[objective]
        train_step.begin(steps_done=step - 1)
        train_step.set_train_mode()
        local_batches = self._tokenize(train_step, batches, step)
        rows = sum(batch.global_rows for batch in local_batches)
        own_tokens = sum(batch.tokens for batch in local_batches)

        for _ in range(_MAX_ATTEMPTS):
            losses = self._compute_gradients(train_step, local_batches, rows, step)
            gradients, tokens = backend.agree_on_gradients(own_tokens, on_unfreeze)
            outcome = backend.step(objective, gradients, losses)
            if outcome is not UpdateOutcome.OVERFLOW:
                break

        if outcome is UpdateOutcome.APPLIED:
            self._skips_in_a_row[objective] = 0
            means = losses.means
        else:
            self._note_skip(objective, step, losses)
            means = {"loss": math.nan}
        return UpdateFigures(means, rows, tokens, backend.gradient_norm, backend.loss_scale)

    def _tokenize(self, train_step: TrainStep, batches: LoadedBatches, step: int) -> list[LocalBatch]:
        negatives_seed = item_id(f"negatives {self._seed} {step}")
        local_batches = []
        for number, batch in enumerate(train_step.global_batches(batches, negatives_seed)):
            self._seed_batch(step, number)  # a model's own preprocessing may draw too
            local_batches.append(train_step.local_batch(batch))
        return local_batches

    def _compute_gradients(self, train_step: TrainStep, batches: list[LocalBatch], rows: int, step: int) -> StepLosses:
        losses = StepLosses(self._backend.group)
        for number, batch in enumerate(batches):
            self._seed_batch(step, number)
            is_last = number == len(batches) - 1
            losses.add(train_step.backward(batch, weight=batch.global_rows / rows, last=is_last))
        return losses

    def _seed_batch(self, step: int, number: int) -> None:
        seed_batch(self._backend.weights.device, self._backend.group.rank, self._seed, step, number)

    def _note_skip(self, objective: int, step: int, losses: StepLosses) -> None:
        backend = self._backend
        backend.set_loss_scale_state(backend.scale_before_failing or {})  # the scale was not at fault
        self._skips_in_a_row[objective] += 1
        if backend.group.is_main:
            what = "gradient" if losses.is_finite else "loss"
            logger.warning(f"Skipping step {step}: the {what} of {self._steps[objective].title} is not finite.")

    def abort_reason(self, step: int, last: bool) -> Exception | None:
        """Return the error to stop with, if an objective's updates keep being skipped."""
        never_trained = last and sum(self._skips_in_a_row) == step
        for train_step, skips in zip(self._steps, self._skips_in_a_row):
            if skips >= _MAX_SKIPS_IN_A_ROW or (skips and never_trained):
                return FloatingPointError(
                    f"Stopping at step {step}: the last {skips} updates of {train_step.title} were not finite. "
                    "Check its labels and the learning rate."
                )
        return None

    def state_dict(self) -> UpdaterState:
        return UpdaterState(
            seed=self._seed, skips=list(self._skips_in_a_row), loss_scale=self._backend.get_loss_scale_state()
        )

    def load_state_dict(self, state: UpdaterState) -> None:
        self._seed = state["seed"]
        self._skips_in_a_row = state["skips"]
        self._backend.set_loss_scale_state(state["loss_scale"])
