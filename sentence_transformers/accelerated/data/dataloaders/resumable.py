"""Iterating over the user's loader in one process, pass after pass, so that a checkpoint can restore the position."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, TypedDict

import torch
from sentence_transformers.sentence_transformer.datasets import ParallelSentencesDataset, SentenceLabelDataset
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from ...digests import digest_items
from ...utils.compat.data_loading import stop_workers
from ...utils.rng import RandomState, RandomStream
from ..row_hashes import extend_running_hash, row_id
from ..rows import Row, RowNeeds, check_example
from .opening import OpenedLoader

Unit = list[Row]  # one row, or one of the loader's own batches; see `OpenedLoader`

_STATELESS = (DataLoader, BatchSampler, RandomSampler, SequentialSampler, DistributedSampler, list, tuple)
_ROWS_REPLAYED_AT_ONCE = 4096
_BATCHES_REPLAYED_AT_ONCE = 16

# The pass and the random state from which a resumed run replays the loader.
ReplayStart = TypedDict("ReplayStart", {"pass": int, "random": RandomState, "generators": list[Tensor]})


class RowOrder:
    """The order in which a loader held its rows when training began."""

    def __init__(self, opened: OpenedLoader) -> None:
        dataset = opened.dataset
        self._rows: list[object] = []
        if isinstance(dataset, SentenceLabelDataset):
            self._rows = dataset.label_range
        elif opened.own_rows is not None:
            self._rows = opened.own_rows
        if isinstance(dataset, ParallelSentencesDataset):  # its sets of strings iterate differently in each process
            for pairs in dataset.datasets:
                pairs[:] = [(text, sorted(translations)) for text, translations in pairs]
        self.ids = torch.tensor([row_id(row) for row in self._rows], dtype=torch.int64)

    def restore(self, ids: Tensor) -> bool:
        """Put the rows in the order of `ids`. If the loader holds other rows, change nothing and return False."""
        current = self.ids.sort(stable=True)
        saved = ids.sort(stable=True)
        if not torch.equal(current.values, saved.values):
            return False
        if len(ids):
            current_places = current.indices[saved.indices.argsort()]
            rows = list(self._rows)
            self._rows[:] = [rows[place] for place in current_places.tolist()]
            self.ids = ids
        return True


def listed_rows(opened: OpenedLoader) -> list[object] | None:
    """Return all the loader's rows in any order, if they can be had without reading from the loader."""
    dataset = opened.dataset
    if isinstance(dataset, SentenceLabelDataset):
        return dataset.grouped_inputs
    if isinstance(dataset, ParallelSentencesDataset):
        return [text for text, _ in chain.from_iterable(dataset.datasets)]
    return opened.own_rows


class ResumableIterator:
    """Hands out the units of the user's loader as checked rows.

    A loader's position cannot be saved, so it is reached again by reading the same units from the same random
    state. The replay starts at this pass if the loader keeps no state between passes, else at the first.
    """

    def __init__(self, opened: OpenedLoader, name: str, needs: RowNeeds, stream: RandomStream, resumable: bool) -> None:
        self._opened = opened
        self._name = name
        self._needs = needs
        self._stream = stream
        self._order = RowOrder(opened) if resumable else None
        self._batches: Iterator[object] = iter(())
        self._held_units: deque[Unit] = deque()
        self._rows_read = 0
        self.ended = False
        self._next_pass = 0
        self._carries_into: int | None = None  # the pass that begins with what was read ahead before it
        self._mark_replay_start()

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(part, "generator", None) for part in self._opened.parts())
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _mark_replay_start(self) -> None:
        self.replay_start: ReplayStart = {
            "pass": self._next_pass,
            "random": self._stream.state,
            "generators": [generator.get_state() for generator in self._generators()],
        }
        self._taken_by_pass: list[int] = []  # the units of each pass since then
        self._read_by_pass: list[int] = []  # and how many were asked for, taken or not
        self._last_row_digest = ""
        self._taken_rows_hash = 0  # of all rows since then, in their order

    def _keeps_state_between_passes(self) -> bool:
        if any(type(part) not in _STATELESS for part in self._opened.parts()):
            return True
        return getattr(self._opened.loader, "persistent_workers", False)

    def start_pass(self) -> None:
        if not self._keeps_state_between_passes():
            self._mark_replay_start()
        with self._stream.active():
            for part in self._opened.parts():
                set_epoch = getattr(part, "set_epoch", None)
                if callable(set_epoch):
                    set_epoch(self._next_pass)
            self._batches = iter(self._opened.loader)
        if self._carries_into != self._next_pass:
            self._held_units.clear()
        self._rows_read = 0
        self.ended = False
        self._next_pass += 1
        self._taken_by_pass.append(0)
        self._read_by_pass.append(0)

    def read_ahead(self, count: int) -> int:
        """Hold `count` units ready, unless the pass ends sooner. Return how many are held."""
        with self._stream.active():
            while len(self._held_units) < count:
                batch = next(self._batches, None)
                if batch is None:
                    self.ended = True
                    break
                rows = self._check_batch(batch)
                if self._opened.by_rows:
                    self._held_units.extend([row] for row in rows)
                elif rows:
                    self._held_units.append(rows)
        if self._read_by_pass:
            self._read_by_pass[-1] = self._taken_by_pass[-1] + len(self._held_units)
            if self.ended:
                self._read_by_pass[-1] += 1  # the read that found the end
        return len(self._held_units)

    def peek(self, row_count: int) -> list[Row]:
        """Return about so many of the rows that this pass has yet to give, and keep them for it."""
        if self._opened.by_rows:
            self.read_ahead(row_count)
        else:
            self.read_ahead(1 + row_count // (self._opened.global_batch or 1))
        return list(chain.from_iterable(self._held_units))

    def carry_over(self) -> None:
        """Keep the unused units that were read ahead for the next pass, since a stream will not give them again."""
        self._carries_into = self._next_pass

    def take(self, count: int) -> list[Unit]:
        """Return the next `count` units of this pass, or all that are left."""
        held = self.read_ahead(count)
        units = [self._held_units.popleft() for _ in range(min(count, held))]
        if units:
            self._taken_by_pass[-1] += len(units)
            last_row = units[-1][-1]
            self._last_row_digest = digest_items(last_row.strings())
        if self._order is not None:
            self._taken_rows_hash = extend_running_hash(self._taken_rows_hash, chain.from_iterable(units))
        return units

    def _check_batch(self, batch: object) -> list[Row]:
        if isinstance(batch, str | Mapping) or not isinstance(batch, Iterable):
            raise TypeError(
                f"The loader of {self._name} gave a {type(batch).__name__} where a batch of InputExamples belongs. "
                "Wrap the examples in DataLoader(examples, batch_size=...)."
            )
        rows = []
        for number, example in enumerate(batch, self._rows_read):
            where = f"Row {number} from the loader of {self._name}"
            rows.append(self._needs.adapt_label(check_example(example, where), where))
        self._rows_read += len(rows)
        return rows

    def close(self) -> None:
        stop_workers(self._batches)
        self._batches = iter(())

    def begin_at(self, start: ReplayStart) -> None:
        """Adopt the `replay_start` of another iterator over the same loader."""
        self._next_pass = start["pass"]
        self._stream.state = start["random"]
        for generator, saved in zip(self._generators(), start["generators"]):
            generator.set_state(saved)
        self._mark_replay_start()

    def state_dict(self) -> dict[str, Any]:
        assert self._order is not None
        return {
            "order": self._order.ids,
            "start": self.replay_start,
            "carries_into": self._carries_into,
            "taken": list(self._taken_by_pass),
            "read": list(self._read_by_pass),
            "last": self._last_row_digest,
            "rows": self._taken_rows_hash,
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Read up to the saved position, and return whether the data looks as it did before."""
        assert self._order is not None
        holds_same_rows = self._order.restore(state["order"])
        self.begin_at(state["start"])
        # Earlier releases saved neither "carries_into", "read" nor "rows".
        self._carries_into = state.get("carries_into")
        for taken, read in zip(state["taken"], state.get("read", state["taken"])):
            self._replay_pass(taken, read)
        gave_same_rows = state.get("rows") in (None, self._taken_rows_hash)
        return holds_same_rows and gave_same_rows and self._last_row_digest == state["last"]

    def _replay_pass(self, taken: int, read: int) -> None:
        at_once = _ROWS_REPLAYED_AT_ONCE if self._opened.by_rows else _BATCHES_REPLAYED_AT_ONCE
        self.start_pass()
        for done in range(0, taken, at_once):
            self.take(min(at_once, taken - done))
        self.read_ahead(read - taken)
