"""Which objective and batches each step takes, and where epochs end."""

from __future__ import annotations

import math
from typing import Any

from ..planning import draw
from .arguments import Settings
from .feed import Batch, Feed


class Course:
    """Each step takes one objective: in turn, by the steps that each has left, or by their weights.

    An epoch starts all loaders anew. It takes as many batches from each objective as the shortest has when they take
    turns, and otherwise all. With `steps_per_epoch` or weights it is a number of steps, and a loader starts anew only
    when it runs out.
    """

    def __init__(
        self, feeds: list[Feed], settings: Settings, weights: list[float] | None, accumulation: int, seed: int
    ) -> None:
        self.feeds, self._weights, self._accumulation, self._seed = feeds, weights, accumulation, seed
        self._proportional = settings.objective_sampling == "proportional" and not weights
        self._max_steps, self._epochs = settings.max_steps, math.inf if settings.max_steps else settings.epochs
        streams = any(feed.length is None for feed in feeds)
        self._fixed_steps = settings.steps_per_epoch or settings.max_steps * streams
        for feed in feeds:
            _check_length(feed, self._fixed_steps, self._proportional)
        whole = [feed.batches_in(feed.length or 0) for feed in feeds]
        self._full_quota = whole if self._proportional or weights else [min(whole)] * len(feeds)
        self._epoch_steps = self._fixed_steps or sum(self._in_steps(self._full_quota))
        if weights:
            self._fixed_steps = self._epoch_steps
        self.step = 0
        self.total_steps = self._max_steps or math.ceil(round(self._epochs * self._epoch_steps, 6))
        self.exhausted: Feed | None = None  # a loader that could not be started anew
        self._epochs_done = 0
        self._steps_done = 0  # in this epoch
        self._turn = 0
        self._quota = [0] * len(feeds)  # the batches that each objective still has in this epoch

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

    def next_step(self) -> tuple[int, list[Batch]]:
        """The objective's index and its global batches; no batches if its loader ended sooner than it said."""
        if self._steps_done == 0 and (self.step == 0 or not self._fixed_steps):
            self._start_all()
        index = self._choose()
        untouched = self.feeds[index].untouched
        cycling = self._fixed_steps and not self._proportional
        batches = self._take_cycling(index) if cycling else self._take_quota(index)
        if batches:
            self.step += 1
            self._steps_done += 1
            self._turn = (index + 1) % len(self.feeds)
        elif untouched and not self._epochs_done:
            raise ValueError(f"The loader of {self.feeds[index].name} is empty: it gave no full batch.")
        elif untouched:
            self.exhausted = self.feeds[index]
        if not self._steps_left():
            self._epochs_done += 1
            self._steps_done = 0
        return index, batches

    def _start_all(self) -> None:
        for feed in self.feeds:
            feed.start_pass()
        self._quota = list(self._full_quota)

    def _choose(self) -> int:
        if self._weights:
            return draw(self._weights, self._seed, self.step)
        if self._proportional:
            if not any(self._quota):  # with `steps_per_epoch`, the data's passes and the epochs do not coincide
                self._start_all()
            return draw(self._in_steps(self._quota), self._seed, self.step)
        while not self._fixed_steps and not self._quota[self._turn]:
            self._turn = (self._turn + 1) % len(self.feeds)
        return self._turn

    def _take_quota(self, index: int) -> list[Batch]:
        feed = self.feeds[index]
        if feed.batches_in(feed.units_left) <= min(self._accumulation, self._quota[index]):
            planned = self._steps_left()
            self._quota[index] += feed.count_surplus()
            self.total_steps += 0 if self._max_steps else self._steps_left() - planned
        count = min(self._accumulation, self._quota[index])
        batches = feed.take(count)
        self._quota[index] -= count
        if not batches:
            self._quota = [left * (self._proportional and other != index) for other, left in enumerate(self._quota)]
        return batches

    def _take_cycling(self, index: int) -> list[Batch]:
        feed = self.feeds[index]
        if not (batches := feed.take(self._accumulation)):
            feed.start_pass()
            batches = feed.take(self._accumulation)
            self.exhausted = None if batches else feed
        return batches

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "epochs_done": self._epochs_done,
            "steps_done": self._steps_done,
            "turn": self._turn,
            "seed": self._seed,
            # In units, which unlike batches mean the same at every batch size and process count.
            "quota": [batches * feed.per_batch for batches, feed in zip(self._quota, self.feeds)],
            "feeds": [feed.state_dict() for feed in self.feeds],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self._turn = state["step"], state["turn"]
        self._seed = state.get("seed", self._seed)
        self._epochs_done, self._steps_done = state["epochs_done"], state["steps_done"]
        for feed, saved in zip(self.feeds, state["feeds"]):
            feed.load_state_dict(saved)
        self._quota = [feed.batches_in(min(units, feed.units_left)) for feed, units in zip(self.feeds, state["quota"])]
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


def _check_length(feed: Feed, steps_per_epoch: int, proportional: bool) -> None:
    if feed.length is None and proportional:
        raise ValueError(f"The loader of {feed.name} has no length to be sampled by. Pass objective_weights.")
    if feed.length is None and not steps_per_epoch:
        raise ValueError(f"The loader of {feed.name} has no length, so fit needs steps_per_epoch or max_steps.")
    if feed.length == 0:
        hint = f", or drops its rows for not filling a global batch of {feed.global_batch}" * feed.source.drop_last
        raise ValueError(f"The loader of {feed.name} is empty{hint}.")
