"""Early stopping: ending a run whose score no longer improves, with its best weights."""

from __future__ import annotations

import math
from typing import TypedDict

from ...utils.logging import logger
from ..backends.base import Backend, WeightCopies


class EarlyStoppingState(TypedDict):
    best: float | None
    best_step: int
    waited: int


class EarlyStopping:
    """Counts the evaluations since the best one. Every rank is told the same scores. A patience of 0 turns it off."""

    def __init__(self, patience: int, backend: Backend) -> None:
        self._patience = patience
        self._backend = backend
        self._best: float | None = None
        self._best_step = 0
        self._waited = 0
        self.best_weights: WeightCopies = {}

    @property
    def should_stop(self) -> bool:
        return 0 < self._patience <= self._waited

    def observe(self, score: float, step: int) -> None:
        """Note a score, for which higher is better."""
        if not self._patience:
            return
        if math.isnan(score) or (self._best is not None and score <= self._best):
            self._waited += 1
        else:
            self._best = score
            self._best_step = step
            self._waited = 0
            self.best_weights = self._backend.copy_weights()

    def add_unfrozen_weights(self) -> None:
        """Add the weights that are about to get their first update to the best ones."""
        if self._best is not None:
            self.best_weights = {**self._backend.copy_weights(), **self.best_weights}

    def restore_best(self, step: int) -> None:
        """Give the model its best weights, at the end of the run."""
        if self.should_stop and self._backend.group.is_main:
            logger.warning(
                f"Stopping early after step {step}: {self._waited} evaluations have not beaten step {self._best_step}."
            )
        if self._best is not None and self._best_step != step:
            self._backend.load_weights(self.best_weights)

    def state_dict(self) -> EarlyStoppingState:
        return EarlyStoppingState(best=self._best, best_step=self._best_step, waited=self._waited)

    def load_state_dict(self, state: EarlyStoppingState | None) -> None:
        if state is not None and self._patience:
            self._best = state["best"]
            self._best_step = state["best_step"]
            self._waited = state["waited"]
