"""Reading one loader in one process, pass after pass, in a way that can be replayed."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from ..digests import digest_items
from ..upstream import stop_workers
from .collate import Row, as_row
from .loaders import Source
from .randomness import Stream
from .row_order import RowOrder

_STATELESS = (DataLoader, BatchSampler, RandomSampler, SequentialSampler, DistributedSampler, list, tuple)


class Reader:
    """Hands out a source's units.

    A loader's position cannot be saved, so it is reached again by reading the same units from the same random
    state. That starts at the current pass if the loader carries nothing over between passes, else at the first.
    """

    def __init__(self, source: Source, name: str, stream: Stream, resumable: bool) -> None:
        self._source, self._name, self._stream = source, name, stream
        self._batches: Iterator[Any] = iter(())
        self._units: deque[list[Row]] = deque()
        self._rows_read = 0
        self._next_pass = 0
        self._order = RowOrder(source) if resumable else None
        self._mark_start()

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(part, "generator", None) for part in self._source.parts())
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _mark_start(self) -> None:
        generators = [generator.get_state() for generator in self._generators()]
        self._start = {"pass": self._next_pass, "random": self._stream.state, "generators": generators}
        self._taken: list[int] = []  # units of each pass since then
        self._last_digest = ""

    def start_pass(self) -> None:
        parts = self._source.parts()
        if all(type(part) in _STATELESS for part in parts) and not getattr(parts[0], "persistent_workers", False):
            self._mark_start()
        with self._stream.active():
            for part in parts:
                if callable(getattr(part, "set_epoch", None)):
                    part.set_epoch(self._next_pass)
            self._batches = iter(self._source.loader)
        self._units.clear()
        self._rows_read = 0
        self._next_pass += 1
        self._taken.append(0)

    def take(self, count: int) -> list[list[Row]]:
        """The next `count` units of this pass, or all that is left of it."""
        with self._stream.active():
            while len(self._units) < count and (batch := next(self._batches, None)) is not None:
                rows = self._rows_of(batch)
                self._units.extend(([row] for row in rows) if self._source.by_rows else [rows] * bool(rows))
        units = [self._units.popleft() for _ in range(min(count, len(self._units)))]
        if units:
            self._taken[-1] += len(units)
            self._last_digest = digest_items(text for text in units[-1][-1].texts if isinstance(text, str))
        return units

    def _rows_of(self, batch: Any) -> list[Row]:
        if isinstance(batch, str | Mapping) or not hasattr(batch, "__iter__"):
            raise TypeError(
                f"The loader of {self._name} gave a {type(batch).__name__} where a batch of InputExamples belongs. "
                "Wrap the examples in DataLoader(examples, batch_size=...)."
            )
        rows = [
            as_row(example, f"Row {number} from the loader of {self._name}")
            for number, example in enumerate(batch, self._rows_read)
        ]
        self._rows_read += len(rows)
        return rows

    def close(self) -> None:
        stop_workers(self._batches)
        self._batches = iter(())

    def state_dict(self) -> dict[str, Any]:
        assert self._order is not None
        return {"order": self._order.ids, "start": self._start, "taken": list(self._taken), "last": self._last_digest}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Read up to the saved position. Returns whether the data looks as it did before."""
        assert self._order is not None
        same_rows = self._order.restore(state["order"])
        self._next_pass, self._stream.state = state["start"]["pass"], state["start"]["random"]
        for generator, saved in zip(self._generators(), state["start"]["generators"]):
            generator.set_state(saved)
        self._mark_start()
        stride = 4096 if self._source.by_rows else 16
        for taken in state["taken"]:
            self.start_pass()
            for done in range(0, taken, stride):
                self.take(min(stride, taken - done))
        return same_rows and self._last_digest == state["last"]
