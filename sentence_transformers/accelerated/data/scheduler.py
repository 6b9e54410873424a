"""The multi-task scheduler: which objective and batches each step takes, and where epochs end."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any

from ..utils.errors import CannotResumeError
from .loader import Loader


def draw_index(weights: Sequence[float], seed: int, step: int) -> int:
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
        self.loaders = loaders
        self.seed = seed
        self._weights = weights
        self._accumulation = accumulation
        self._proportional = proportional and not weights
        self._max_steps = max_steps
        self._epochs = math.inf if max_steps else epochs

        if not steps_per_epoch and any(loader.length is None for loader in loaders):
            steps_per_epoch = max_steps
        for loader in loaders:
            _check_length(loader, steps_per_epoch, self._proportional)
        batch_counts = [loader.batches_in(loader.length or 0) for loader in loaders]
        takes_turns = not self._proportional and not weights
        self._full_quota = [min(batch_counts)] * len(loaders) if takes_turns else batch_counts
        self._epoch_steps = steps_per_epoch or sum(self._in_steps(self._full_quota))
        self._fixed_steps = self._epoch_steps if weights else steps_per_epoch  # 0 if the data decides an epoch's end

        self.step = 0
        self.total_steps = max_steps or self._steps_in(self._epochs)
        self.step_limit: int | None = None  # that a time limit sets
        self.exhausted: Loader | None = None  # a loader that could not be started anew
        self._epochs_done = 0
        self._steps_done = 0  # in this epoch
        self._turn = 0
        self._quota = [0] * len(loaders)  # the batches that each objective still has in this epoch

    @property
    def last_step(self) -> int:
        """The step after which the run is expected to end."""
        return self.total_steps if self.step_limit is None else min(self.total_steps, self.step_limit)

    @property
    def running(self) -> bool:
        return self.step < self.last_step and self._epochs_done < self._epochs and self.exhausted is None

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

    def _steps_in(self, epochs: float) -> int:
        return math.ceil(round(epochs * self._epoch_steps, 6))  # without the rounding, 0.07 epochs of 100 are 8 steps

    def next_step(self) -> tuple[int, list[Any]]:
        """Return the next objective's index and global batches. There are none if its loader ended early."""
        if self._steps_done == 0 and (self.step == 0 or not self._fixed_steps):
            self._start_all_loaders()
        index = self._choose_objective()
        loader = self.loaders[index]
        was_untouched = loader.untouched
        if self._fixed_steps and not self._proportional:
            batches = self._take_cycling(loader)
        else:
            batches = self._take_quota(index)
        if batches:
            self.step += 1
            self._steps_done += 1
            self._turn = (index + 1) % len(self.loaders)
        elif was_untouched and not self._epochs_done:
            raise ValueError(f"The loader of {loader.name} is empty: it gave no full batch.")
        elif was_untouched:
            self.exhausted = loader
        if not self._steps_left():
            self._end_epoch()
        return index, batches

    def _end_epoch(self) -> None:
        self._epochs_done += 1
        self._steps_done = 0

    def _start_all_loaders(self) -> None:
        for loader in self.loaders:
            loader.start_pass()
        self._quota = list(self._full_quota)

    def _choose_objective(self) -> int:
        if self._weights:
            return draw_index(self._weights, self.seed, self.step)
        if self._proportional:
            if not any(self._quota):  # with `steps_per_epoch`, the data's passes and the epochs do not coincide
                self._start_all_loaders()
            return draw_index(self._in_steps(self._quota), self.seed, self.step)
        while not self._fixed_steps and not self._quota[self._turn]:
            self._turn = (self._turn + 1) % len(self.loaders)
        return self._turn

    def _take_quota(self, index: int) -> list[Any]:
        """Take a step's batches out of those that the objective still has in this epoch."""
        loader = self.loaders[index]
        reaches_the_end = loader.batches_in(loader.units_left) <= min(self._accumulation, self._quota[index])
        if reaches_the_end:
            self._add_surplus(index)
        count = min(self._accumulation, self._quota[index])
        batches = loader.take(count)
        self._quota[index] -= count
        if not batches:
            self._quota[index] = 0
            if not self._proportional:  # objectives that take turns end their epoch together
                self._quota = [0] * len(self._quota)
        return batches

    def _add_surplus(self, index: int) -> None:
        """Lengthen the epoch by the batches that a loader has beyond its length."""
        planned_steps = self._steps_left()
        self._quota[index] += self.loaders[index].count_surplus()
        if not self._max_steps:
            self.total_steps += self._steps_left() - planned_steps

    def _take_cycling(self, loader: Loader) -> list[Any]:
        """Take a step's batches, and start the loader anew if it has run out."""
        batches = loader.take(self._accumulation)
        if not batches:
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
        """Go to the saved position. Data that gives other rows than before is refused, unless `on_other_rows`."""
        self.step = state["step"]
        self._turn = state["turn"]
        self.seed = state.get("seed", self.seed)
        self._epochs_done = state["epochs_done"]
        self._steps_done = state["steps_done"]
        for loader, saved in zip(self.loaders, state["feeds"]):
            has_same_rows = loader.load_state_dict(saved)
            if not has_same_rows and not on_other_rows:
                raise CannotResumeError(
                    f"Cannot resume: the data of {loader.name} gives other rows than before the checkpoint, or the "
                    "same in another order. Restore the data, and seed whatever shuffles or draws it before fit. To "
                    "start anew, use another checkpoint_path. To go on regardless, pass resume_on_other_rows=True."
                )
        self._quota = [
            loader.batches_in(min(units, loader.units_left)) for loader, units in zip(self.loaders, state["quota"])
        ]
        if self._steps_done and not self._steps_left():
            self._end_epoch()
        if not self._max_steps:
            self.total_steps = self.step + max(0, self._count_steps_to_go())

    def _count_steps_to_go(self) -> int:
        epochs_left = self._epochs - self._epochs_done
        if self._steps_done and epochs_left >= 1:
            return self._steps_left() + self._steps_in(epochs_left - 1)
        return self._steps_in(epochs_left) - self._steps_done


def _check_length(loader: Loader, steps_per_epoch: int, proportional: bool) -> None:
    if loader.length is None and proportional:
        raise ValueError(f"The loader of {loader.name} has no length to be sampled by. Pass objective_weights.")
    if loader.length is None and not steps_per_epoch:
        raise ValueError(f"The loader of {loader.name} has no length, so fit needs steps_per_epoch or max_steps.")
    if loader.length == 0:
        hint = ""
        if loader.drop_last:
            hint = f", or drops its rows for not filling a global batch of {loader.global_batch}"
        raise ValueError(f"The loader of {loader.name} is empty{hint}.")
