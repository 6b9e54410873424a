"""The multi-task scheduler: which objective and batches each step takes, and where epochs end."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any

from ..utils.errors import CannotResumeError
from .loader import Loader


def draw(weights: Sequence[float], seed: int, step: int) -> int:
    """Draw an index in proportion to the weights. The draw depends on the arguments alone, so all ranks agree."""
    return random.Random(f"{seed} {step}").choices(range(len(weights)), weights)[0]


class MultiTaskScheduler:
    """Chooses each step's objective: in turn, by the steps that each has left, or by the objectives' weights.

    An epoch starts all loaders anew. It takes as many batches from each objective as the shortest has when they take
    turns, and otherwise all. With `steps_per_epoch` or weights it is a number of steps, and a loader starts anew only
    when it runs out.
    """

    def __init__(
        self,
        loaders: list[Loader],
        *,
        epochs: float,
        steps_per_epoch: int,
        max_steps: int,
        proportional: bool,
        weights: list[float] | None,
        accumulation: int,
        seed: int,
    ) -> None:
        self.loaders, self._weights, self._accumulation, self.seed = loaders, weights, accumulation, seed
        self._proportional = proportional and not weights
        self._max_steps, self._epochs = max_steps, math.inf if max_steps else epochs
        streams = any(loader.length is None for loader in loaders)
        self._fixed_steps = steps_per_epoch or (max_steps if streams else 0)
        for loader in loaders:
            _check_length(loader, self._fixed_steps, self._proportional)
        whole = [loader.batches_in(loader.length or 0) for loader in loaders]
        self._full_quota = whole if self._proportional or weights else [min(whole)] * len(loaders)
        self._epoch_steps = self._fixed_steps or sum(self._in_steps(self._full_quota))
        if weights:
            self._fixed_steps = self._epoch_steps
        self.step = 0
        self.total_steps = self._max_steps or math.ceil(round(self._epochs * self._epoch_steps, 6))
        self.exhausted: Loader | None = None  # a loader that could not be started anew
        self._epochs_done = 0
        self._steps_done = 0  # in this epoch
        self._turn = 0
        self._quota = [0] * len(loaders)  # the batches that each objective still has in this epoch

    @property
    def running(self) -> bool:
        return self.step < self.total_steps and self._epochs_done < self._epochs and self.exhausted is None

    @property
    def epoch_ended(self) -> bool:
        return self._steps_done == 0

    @property
    def epoch(self) -> float:
        """How many epochs are done, as stock counts them: 1.0 at the end of the first."""
        return self._epochs_done + self._steps_done / max(1, self._steps_done + self._steps_left())

    def _steps_left(self) -> int:
        if self._fixed_steps:
            return max(0, self._fixed_steps - self._steps_done)
        return sum(self._in_steps(self._quota))

    def _in_steps(self, batches: list[int]) -> list[int]:
        return [math.ceil(count / self._accumulation) for count in batches]

    def next_step(self) -> tuple[int, list[Any]]:
        """Return the next objective's index and global batches. There are none if its loader ended early."""
        if self._steps_done == 0 and (self.step == 0 or not self._fixed_steps):
            self._start_all()
        index = self._choose()
        untouched = self.loaders[index].untouched
        cycling = self._fixed_steps and not self._proportional
        batches = self._take_cycling(index) if cycling else self._take_quota(index)
        if batches:
            self.step += 1
            self._steps_done += 1
            self._turn = (index + 1) % len(self.loaders)
        elif untouched and not self._epochs_done:
            raise ValueError(f"The loader of {self.loaders[index].name} is empty: it gave no full batch.")
        elif untouched:
            self.exhausted = self.loaders[index]
        if not self._steps_left():
            self._epochs_done += 1
            self._steps_done = 0
        return index, batches

    def _start_all(self) -> None:
        for loader in self.loaders:
            loader.start_pass()
        self._quota = list(self._full_quota)

    def _choose(self) -> int:
        if self._weights:
            return draw(self._weights, self.seed, self.step)
        if self._proportional:
            if not any(self._quota):  # with `steps_per_epoch`, the data's passes and the epochs do not coincide
                self._start_all()
            return draw(self._in_steps(self._quota), self.seed, self.step)
        while not self._fixed_steps and not self._quota[self._turn]:
            self._turn = (self._turn + 1) % len(self.loaders)
        return self._turn

    def _take_quota(self, index: int) -> list[Any]:
        loader = self.loaders[index]
        if loader.batches_in(loader.units_left) <= min(self._accumulation, self._quota[index]):
            planned = self._steps_left()
            self._quota[index] += loader.count_surplus()
            self.total_steps += 0 if self._max_steps else self._steps_left() - planned
        count = min(self._accumulation, self._quota[index])
        batches = loader.take(count)
        self._quota[index] -= count
        if not batches:
            self._quota[index] = 0
            if not self._proportional:  # objectives that take turns end their epoch together
                self._quota = [0] * len(self._quota)
        return batches

    def _take_cycling(self, index: int) -> list[Any]:
        loader = self.loaders[index]
        if not (batches := loader.take(self._accumulation)):
            loader.start_pass()
            batches = loader.take(self._accumulation)
            self.exhausted = None if batches else loader
        return batches

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "epochs_done": self._epochs_done,
            "steps_done": self._steps_done,
            "turn": self._turn,
            "seed": self.seed,
            # In units, which unlike batches mean the same at every batch size and process count.
            "quota": [batches * loader.per_batch for batches, loader in zip(self._quota, self.loaders)],
            "feeds": [loader.state_dict() for loader in self.loaders],
        }

    def load_state_dict(self, state: dict[str, Any], on_other_rows: bool = False) -> None:
        self.step, self._turn = state["step"], state["turn"]
        self.seed = state.get("seed", self.seed)
        self._epochs_done, self._steps_done = state["epochs_done"], state["steps_done"]
        for loader, saved in zip(self.loaders, state["feeds"]):
            if not loader.load_state_dict(saved) and not on_other_rows:
                raise CannotResumeError(
                    f"Cannot resume: the data of {loader.name} gives other rows than before the checkpoint, or the "
                    "same in another order. Restore the data, and seed whatever shuffles or draws it before fit. To "
                    "start anew, use another checkpoint_path. To go on regardless, pass resume_on_other_rows=True."
                )
        self._quota = [
            loader.batches_in(min(units, loader.units_left)) for loader, units in zip(self.loaders, state["quota"])
        ]
        if self._steps_done and not self._steps_left():
            self._epochs_done, self._steps_done = self._epochs_done + 1, 0
        if self._max_steps:
            return
        epochs_left = self._epochs - self._epochs_done
        if self._steps_done and epochs_left >= 1:
            to_go = self._steps_left() + math.ceil(round((epochs_left - 1) * self._epoch_steps, 6))
        else:
            to_go = math.ceil(round(epochs_left * self._epoch_steps, 6)) - self._steps_done
        self.total_steps = self.step + max(0, to_go)


def _check_length(loader: Loader, steps_per_epoch: int, proportional: bool) -> None:
    if loader.length is None and proportional:
        raise ValueError(f"The loader of {loader.name} has no length to be sampled by. Pass objective_weights.")
    if loader.length is None and not steps_per_epoch:
        raise ValueError(f"The loader of {loader.name} has no length, so fit needs steps_per_epoch or max_steps.")
    if loader.length == 0:
        hint = f", or drops its rows for not filling a global batch of {loader.global_batch}"
        raise ValueError(f"The loader of {loader.name} is empty{hint if loader.drop_last else ''}.")
