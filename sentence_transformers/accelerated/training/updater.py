"""One optimizer update, which is redone after an fp16 overflow and skipped if it is not finite."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..log import logger
from .backends.base import Backend, Outcome
from .feed import Batch
from .randomness import seed_batch
from .task import Task

MAX_SKIPS_IN_A_ROW = 5
_MAX_ATTEMPTS = 24  # from fp16's usual first loss scale, 2**16, to well below 1


class Updater:
    def __init__(self, backend: Backend, tasks: list[Task], seed: int) -> None:
        self._backend, self._tasks, self._seed = backend, tasks, seed
        self._skips_in_a_row = [0] * len(tasks)

    def update(self, objective: int, batches: list[Batch], step: int) -> float:
        """Returns the loss of the step's rows, or NaN if the update was skipped."""
        backend = self._backend
        loss_scale = backend.loss_scale_state()
        for _ in range(_MAX_ATTEMPTS):
            loss, used = self._gradients(self._tasks[objective], batches, step)
            outcome = backend.step(objective, used, math.isfinite(loss))
            if outcome is Outcome.APPLIED:
                self._skips_in_a_row[objective] = 0
                return loss
            if outcome is Outcome.NOT_FINITE:
                break
        backend.load_loss_scale_state(loss_scale)  # the scale was not at fault
        self._skips_in_a_row[objective] += 1
        if backend.team.is_main:
            what = "gradient" if math.isfinite(loss) else "loss"
            logger.warning(f"Skipping step {step}: the {what} of {self._tasks[objective].title} is not finite.")
        return math.nan

    def hopeless(self, step: int, last: bool) -> Exception | None:
        """The error to stop with, if an objective's updates keep being skipped."""
        never_trained = last and sum(self._skips_in_a_row) == step
        for task, skips in zip(self._tasks, self._skips_in_a_row):
            if skips >= MAX_SKIPS_IN_A_ROW or (skips and never_trained):
                return FloatingPointError(
                    f"Stopping at step {step}: the last {skips} updates of {task.title} were not finite. Check its "
                    "labels and the learning rate."
                )
        return None

    def _gradients(self, task: Task, batches: list[Batch], step: int) -> tuple[float, list[bool]]:
        team, device = self._backend.team, self._backend.weights.device
        sizes = [sum(map(len, batch)) for batch in batches]
        loss = torch.zeros((), device=device)
        for number, (batch, size) in enumerate(zip(batches, sizes)):
            seed_batch(device, team.rank, self._seed, step, number)
            loss += task.backward(batch, size / sum(sizes), last=number == len(batches) - 1)
        parts, reached = zip(*team.all_gather((loss.item(), self._backend.has_gradients())))
        return sum(parts) / team.size, [any(flags) for flags in zip(*reached)]

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed, "skips": list(self._skips_in_a_row), "loss_scale": self._backend.loss_scale_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self._skips_in_a_row = state["seed"], state["skips"]
        self._backend.load_loss_scale_state(state["loss_scale"])
