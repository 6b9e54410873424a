"""Which objective and batches each step takes, and where epochs end."""

from __future__ import annotations

import math
from typing import Any

from .feed import Batch, Feed


class Course:
    """The objectives take turns, one step each.

    An epoch takes as many batches from each objective as the shortest has, and starts all loaders anew. With
    `steps_per_epoch` it is that many steps, and a loader starts anew only when it runs out.
    """

    def __init__(self, feeds: list[Feed], epochs: float, steps_per_epoch: int, accumulation: int) -> None:
        self.feeds, self._epochs, self._fixed_steps, self._accumulation = feeds, epochs, steps_per_epoch, accumulation
        for feed in feeds:
            _check_length(feed, steps_per_epoch)
        self._epoch_batches = min(feed.batches_in(feed.length or 0) for feed in feeds)
        self._epoch_steps = steps_per_epoch or len(feeds) * math.ceil(self._epoch_batches / accumulation)
        self.step = 0
        self.total_steps = math.ceil(epochs * self._epoch_steps)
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
        return sum(math.ceil(batches / self._accumulation) for batches in self._quota)

    def next_step(self) -> tuple[int, list[Batch]]:
        """The objective's index and its global batches; no batches if its loader ended sooner than it said."""
        if self._steps_done == 0 and (self.step == 0 or not self._fixed_steps):
            for feed in self.feeds:
                feed.start_pass()
            self._quota = [self._epoch_batches] * len(self.feeds)
        while not self._fixed_steps and not self._quota[self._turn]:
            self._turn = (self._turn + 1) % len(self.feeds)
        index = self._turn
        batches = self._take_cycling(index) if self._fixed_steps else self._take_quota(index)
        if batches:
            self.step += 1
            self._steps_done += 1
            self._turn = (index + 1) % len(self.feeds)
        elif self.step < len(self.feeds) and not self._epochs_done:
            raise ValueError(f"The loader of {self.feeds[index].name} is empty: it gave no full batch.")
        if not self._steps_left():
            self._epochs_done += 1
            self._steps_done = 0
        return index, batches

    def _take_quota(self, index: int) -> list[Batch]:
        feed, count = self.feeds[index], min(self._accumulation, self._quota[index])
        batches = feed.take(count, finish=feed.batches_in(feed.units_left) <= count)
        self._quota[index] -= count
        if not batches:
            self._quota = [0] * len(self.feeds)
            self.exhausted = feed if self._steps_done < len(self.feeds) else None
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
            # In units, which unlike batches mean the same at every batch size and process count.
            "quota": [batches * feed.per_batch for batches, feed in zip(self._quota, self.feeds)],
            "feeds": [feed.state_dict() for feed in self.feeds],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self._turn = state["step"], state["turn"]
        self._epochs_done, self._steps_done = state["epochs_done"], state["steps_done"]
        for feed, saved in zip(self.feeds, state["feeds"]):
            feed.load_state_dict(saved)
        self._quota = [feed.batches_in(min(units, feed.units_left)) for feed, units in zip(self.feeds, state["quota"])]
        if self._steps_done and not self._steps_left():
            self._epochs_done, self._steps_done = self._epochs_done + 1, 0
        epochs_left = self._epochs - self._epochs_done
        if self._steps_done and epochs_left >= 1:
            to_go = self._steps_left() + math.ceil((epochs_left - 1) * self._epoch_steps)
        else:
            to_go = math.ceil(epochs_left * self._epoch_steps) - self._steps_done
        self.total_steps = self.step + max(0, to_go)


def _check_length(feed: Feed, steps_per_epoch: int) -> None:
    if feed.length is None and not steps_per_epoch:
        raise ValueError(f"The loader of {feed.name} is a stream without a length, so fit needs steps_per_epoch.")
    if feed.length == 0:
        hint = f", or drops its rows for not filling a global batch of {feed.global_batch}" * feed.source.drop_last
        raise ValueError(f"The loader of {feed.name} is empty{hint}.")
