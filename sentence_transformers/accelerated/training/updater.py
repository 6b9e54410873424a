"""One optimizer update, which is redone after an fp16 overflow and skipped if it is not finite."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from ..digests import item_id
from ..log import logger
from .backends.base import Backend, Outcome
from .feed import Batch
from .figures import Losses, added, mean_over_ranks
from .negatives import with_drawn_negatives
from .randomness import seed_batch
from .task import Task

MAX_SKIPS_IN_A_ROW = 5
_MAX_ATTEMPTS = 24  # from fp16's usual first loss scale, 2**16, to well below 1


@dataclass(frozen=True)
class Update:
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


class Updater:
    def __init__(self, backend: Backend, tasks: list[Task], seed: int, on_unfreeze: Callable[[], Any]) -> None:
        self._backend, self._tasks, self._seed, self._on_unfreeze = backend, tasks, seed, on_unfreeze
        self._skips_in_a_row = [0] * len(tasks)

    def update(self, objective: int, batches: list[Batch], step: int) -> Update:
        backend, task = self._backend, self._tasks[objective]
        batches = with_drawn_negatives(batches, task.objective.negatives, item_id(f"negatives {self._seed} {step}"))
        batches = task.with_even_widths(batches)
        loss_scale = backend.loss_scale_state()
        task.begin_step(step - 1)
        for _ in range(_MAX_ATTEMPTS):
            losses, tokens, used = self._gradients(task, batches, step)
            outcome = backend.step(objective, used, math.isfinite(losses["loss"]))
            if outcome is not Outcome.OVERFLOW:
                break
        if outcome is Outcome.APPLIED:
            self._skips_in_a_row[objective] = 0
        else:
            backend.load_loss_scale_state(loss_scale)  # the scale was not at fault
            self._skips_in_a_row[objective] += 1
            if backend.team.is_main:
                what = "gradient" if math.isfinite(losses["loss"]) else "loss"
                logger.warning(f"Skipping step {step}: the {what} of {task.title} is not finite.")
            losses = {"loss": math.nan}
        rows = sum(len(run) for batch in batches for run in batch)
        return Update(losses, rows, tokens, backend.gradient_norm, backend.loss_scale_state().get("scale", 1.0))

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

    def _gradients(self, task: Task, batches: list[Batch], step: int) -> tuple[Losses, int, list[bool]]:
        team, device = self._backend.team, self._backend.weights.device
        sizes = [sum(map(len, batch)) for batch in batches]
        parts, tokens_before = [], task.tokens
        for number, (batch, size) in enumerate(zip(batches, sizes)):
            seed_batch(device, team.rank, self._seed, step, number)
            parts.append(task.backward(batch, size / sum(sizes), last=number == len(batches) - 1))
        backend = self._backend
        mine = (added(parts), task.tokens - tokens_before, backend.has_gradients(), backend.weights.newly_unfrozen())
        losses, tokens, reached, unfrozen = zip(*team.all_gather(mine))
        if any(unfrozen):
            backend.add_parameters(list(dict.fromkeys(chain.from_iterable(unfrozen))))
            self._on_unfreeze()
            reached = tuple(team.all_gather(backend.has_gradients()))
        return mean_over_ranks(list(losses)), sum(tokens), [any(flags) for flags in zip(*reached)]

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed, "skips": list(self._skips_in_a_row), "loss_scale": self._backend.loss_scale_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self._skips_in_a_row = state["seed"], state["skips"]
        self._backend.load_loss_scale_state(state["loss_scale"])
