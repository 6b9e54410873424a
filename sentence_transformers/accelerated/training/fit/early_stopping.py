"""Early stopping: ending a run whose score no longer improves, with its best weights."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from ...utils.logging import logger
from ..backends.base import Backend


class EarlyStopping:
    """Counts the evaluations since the best one. Every rank is told the same scores."""

    def __init__(self, patience: int, backend: Backend) -> None:
        self._patience, self._backend = patience, backend
        self._best: float | None = None
        self._best_step = self._waited = 0
        self.copies: dict[str, Tensor] = {}  # of the best weights, on the main process only

    @property
    def stops(self) -> bool:
        return 0 < self._patience <= self._waited

    def observe(self, gain: float, step: int) -> None:
        """Note a score, for which higher is better."""
        if not self._patience:
            return
        if math.isnan(gain) or (self._best is not None and gain <= self._best):
            self._waited += 1
        else:
            self._best, self._best_step, self._waited = gain, step, 0
            self.copies = self._backend.copy_of_weights()

    def add_unfrozen_weights(self) -> None:
        """Add the weights that are about to get their first update to the copy."""
        if self._best is not None:
            self.copies = self._backend.copy_of_weights() | self.copies

    def restore_best(self, step: int) -> None:
        if self.stops and self._backend.group.is_main:
            logger.warning(
                f"Stopping early after step {step}: {self._waited} evaluations have not beaten step {self._best_step}."
            )
        if self._best is not None and self._best_step != step:
            self._backend.load_weights(self.copies)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "best_step": self._best_step, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state is not None and self._patience:
            self._best, self._best_step, self._waited = state["best"], state["best_step"], state["waited"]
