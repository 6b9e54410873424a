"""Reading one loader in one process, epoch after epoch, so that a checkpoint can restore its position."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from sentence_transformers.sentence_transformer.datasets import ParallelSentencesDataset, SentenceLabelDataset
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from ..digests import digest_items, item_id
from ..utils.compat import stop_workers
from ..utils.rng import Stream
from .collate import Row, RowNeeds, as_row
from .sources import Source

_STATELESS = (DataLoader, BatchSampler, RandomSampler, SequentialSampler, DistributedSampler, list, tuple)


class RowOrder:
    """The order in which a source held its rows when training began."""

    def __init__(self, source: Source) -> None:
        self._rows: Any = source.own_rows
        dataset = getattr(source.loader, "dataset", None)
        if isinstance(dataset, SentenceLabelDataset):
            self._rows = dataset.label_range
        if isinstance(dataset, ParallelSentencesDataset):  # its sets of strings iterate differently in each process
            for pairs in dataset.datasets:
                pairs[:] = [(text, sorted(translations)) for text, translations in pairs]
        self.ids = torch.tensor([] if self._rows is None else [row_id(row) for row in self._rows], dtype=torch.int64)

    def restore(self, ids: Tensor) -> bool:
        """Put the rows in the order of `ids`. If the source holds other rows, change nothing and return False."""
        now, then = self.ids.sort(stable=True), ids.sort(stable=True)
        if (same := torch.equal(now.values, then.values)) and len(ids):
            rows = list(self._rows)
            self._rows[:] = [rows[index] for index in now.indices[then.indices.argsort()].tolist()]
            self.ids = ids
        return same


def listed_rows(source: Source) -> list[Any] | None:
    """Return all the source's rows in any order, if they can be had without reading from its loader."""
    dataset = getattr(source.loader, "dataset", None)
    if isinstance(dataset, SentenceLabelDataset):
        return dataset.grouped_inputs
    if isinstance(dataset, ParallelSentencesDataset):
        return [text for pairs in dataset.datasets for text, _ in pairs]
    return source.own_rows


def row_id(row: Any) -> int:
    if isinstance(row, str | np.integer):
        return item_id(str(row))
    label = getattr(row, "label", None)
    texts = [text for text in getattr(row, "texts", None) or () if isinstance(text, str)]
    return item_id(repr((texts, float(label) if isinstance(label, int | float | np.number) else None)))


def chained_id(before: int, rows: Iterable[Any]) -> int:
    """Add rows to a running hash, which does not depend on how many are added at once."""
    for row in rows:
        before = (before * 1_000_003 + row_id(row)) % 2**61
    return before


class Reader:
    """Hands out a source's units.

    A loader's position cannot be saved, so it is reached again by reading the same units from the same random
    state. The replay starts at this pass if the loader keeps no state between passes, else at the first.
    """

    def __init__(self, source: Source, name: str, needs: RowNeeds, stream: Stream, resumable: bool) -> None:
        self._source, self._name, self._needs, self._stream = source, name, needs, stream
        self._batches: Iterator[Any] = iter(())
        self._units: deque[list[Row]] = deque()
        self._rows_read = 0
        self.ended = False
        self._next_pass = 0
        self._carries_into: int | None = None  # the pass that begins with what was read ahead before it
        self._order = RowOrder(source) if resumable else None
        self._mark_start()

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(part, "generator", None) for part in self._source.parts())
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _mark_start(self) -> None:
        generators = [generator.get_state() for generator in self._generators()]
        self.start = {"pass": self._next_pass, "random": self._stream.state, "generators": generators}
        self._taken: list[int] = []  # units of each pass since then
        self._read: list[int] = []  # and how many were asked for, taken or not
        self._last_digest = ""
        self._taken_digest = 0  # of all rows since then, in their order

    def start_pass(self) -> None:
        parts = self._source.parts()
        if all(type(part) in _STATELESS for part in parts) and not getattr(parts[0], "persistent_workers", False):
            self._mark_start()
        with self._stream.active():
            for part in parts:
                if callable(getattr(part, "set_epoch", None)):
                    part.set_epoch(self._next_pass)
            self._batches = iter(self._source.loader)
        if self._carries_into != self._next_pass:
            self._units.clear()
        self._rows_read = 0
        self.ended = False
        self._next_pass += 1
        self._taken.append(0)
        self._read.append(0)

    def read_ahead(self, count: int) -> int:
        """Hold `count` units ready, unless the pass ends sooner. Returns how many are held."""
        with self._stream.active():
            while len(self._units) < count:
                if (batch := next(self._batches, None)) is None:
                    self.ended = True
                    break
                if rows := self._rows_of(batch):
                    self._units.extend(([row] for row in rows) if self._source.by_rows else [rows])
        if self._read:
            self._read[-1] = (
                self._taken[-1] + len(self._units) + (1 if self.ended else 0)
            )  # the read that found the end
        return len(self._units)

    def peek(self, count: int) -> list[Row]:
        """Return about `count` of the rows that this pass has yet to give, and keep them for it."""
        units = count if self._source.by_rows else 1 + count // (self._source.global_batch or 1)
        self.read_ahead(units)
        return [row for unit in self._units for row in unit]

    def carry_over(self) -> None:
        """Keep the unused units that were read ahead for the next pass, since a stream will not give them again."""
        self._carries_into = self._next_pass

    def take(self, count: int) -> list[list[Row]]:
        """Return the next `count` units of this pass, or all that are left."""
        units = [self._units.popleft() for _ in range(min(count, self.read_ahead(count)))]
        if units:
            self._taken[-1] += len(units)
            self._last_digest = digest_items(text for text in units[-1][-1].texts if isinstance(text, str))
        if self._order is not None:
            self._taken_digest = chained_id(self._taken_digest, (row for unit in units for row in unit))
        return units

    def _rows_of(self, batch: Any) -> list[Row]:
        if isinstance(batch, str | Mapping) or not hasattr(batch, "__iter__"):
            raise TypeError(
                f"The loader of {self._name} gave a {type(batch).__name__} where a batch of InputExamples belongs. "
                "Wrap the examples in DataLoader(examples, batch_size=...)."
            )
        rows = []
        for number, example in enumerate(batch, self._rows_read):
            where = f"Row {number} from the loader of {self._name}"
            rows.append(self._needs.fitted(as_row(example, where), where))
        self._rows_read += len(rows)
        return rows

    def close(self) -> None:
        stop_workers(self._batches)
        self._batches = iter(())

    def state_dict(self) -> dict[str, Any]:
        assert self._order is not None
        position: dict[str, Any] = {"taken": list(self._taken), "read": list(self._read), "last": self._last_digest}
        position["rows"] = self._taken_digest
        return {"order": self._order.ids, "start": self.start, "carries_into": self._carries_into, **position}

    def begin_at(self, start: dict[str, Any]) -> None:
        """Adopt the starting state of another reader of the same loader."""
        self._next_pass, self._stream.state = start["pass"], start["random"]
        for generator, saved in zip(self._generators(), start["generators"]):
            generator.set_state(saved)
        self._mark_start()

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Read up to the saved position. Returns whether the data looks as it did before."""
        assert self._order is not None
        same_rows = self._order.restore(state["order"])
        self.begin_at(state["start"])
        self._carries_into = state.get("carries_into")
        stride = 4096 if self._source.by_rows else 16
        for taken, read in zip(state["taken"], state.get("read", state["taken"])):
            self.start_pass()
            for done in range(0, taken, stride):
                self.take(min(stride, taken - done))
            self.read_ahead(read - taken)
        return same_rows and self._last_digest == state["last"] and state.get("rows") in (None, self._taken_digest)
