"""The loader for a `datasets.Dataset`, from which each rank reads its own rows."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..digests import digest_items, item_id
from ..distributed.process_group import ProcessGroup
from ..utils.logging import logger
from ..utils.rng import Stream
from .arrow import has_transform, is_same_on_all_ranks, row_costs
from .batches import GlobalBatch, HeldBatch, IndexedBatch, linked
from .collate import Row, RowNeeds, with_some_negatives
from .dataset_rows import ColumnRules, with_records
from .list_columns import check_lists
from .rank_data import check_datasets, drew_at_random
from .row_hashes import dataset_digest

_SAMPLED_ROWS = 16


class CheckedDataset:
    """A `Dataset` that has been compared among the ranks and searched for bad rows. All ranks make it together."""

    def __init__(
        self,
        dataset: Any,
        title: str,
        needs: RowNeeds,
        negatives: int | None,
        longest: float,
        group: ProcessGroup,
        trains: bool,
    ) -> None:
        self._dataset, self.title, self.negatives = with_records(dataset), title, negatives
        self.length, transformed, longest = group.broadcast_object(
            lambda: (len(dataset), has_transform(dataset), longest)
        )
        same = is_same_on_all_ranks([self._dataset], group)
        if not same:
            check_datasets([self._dataset], title, trains, drew_at_random(group), group)
        self._is_transformed = transformed
        self.read_by_all, self.ragged = same and not transformed, negatives is not None
        if not same and not transformed and group.is_main:
            logger.warning(
                f"The ranks hold different data for {title}, so the main process reads its own for all, which is "
                "slower. Give every rank the whole data set, and seed whatever shuffles or samples it."
            )
        if not self.length:
            raise ValueError(f"The data set of {title} is empty.")
        if self.read_by_all or group.is_main:
            with Stream.seeded(title).active():
                self._rules = ColumnRules(list(self._dataset[0]), title, needs, warn=group.is_main)
                self._rules.refuse_ids(self._dataset[row] for row in range(self.length))
                self.read([0])
            if not transformed:
                self._scan(longest)
        self.columns: list[str] = group.broadcast_object(lambda: self._rules.columns)

    def _scan(self, longest: float) -> None:
        """Find a bad row now, and not hours into the run."""
        self.costs = row_costs(self._dataset, self._rules.columns, longest)
        self.read([int(self.costs.argmin())])
        self.ragged = check_lists(self._dataset, self._rules, self.negatives) or self.ragged

    def read(self, indices: list[int]) -> list[Row]:
        columns = self._dataset[indices]
        records = (dict(zip(columns, values)) for values in zip(*columns.values()))
        return [self._rules.row(record, index) for record, index in zip(records, indices, strict=True)]

    @cached_property
    def digest(self) -> str:
        """A hash of all rows, as they are before any transform."""
        return dataset_digest(self._dataset, self._dataset.column_names if self._is_transformed else self.columns)

    def has_same_rows(self, digest: str | None, sample: str) -> bool:
        """Compare with a checkpoint's hashes. A transform may draw in a way that no seed repeats."""
        if digest not in (None, self.digest):
            return False
        now = self.sample_digest()
        return now == sample or now != self.sample_digest()

    def sample_digest(self) -> str:
        with Stream.seeded(self.title).active():
            rows = self.read(np.linspace(0, self.length - 1, _SAMPLED_ROWS, dtype=int).tolist())
        return digest_items(text for row in rows for text in row.texts if isinstance(text, str))


@dataclass(frozen=True)
class DatasetBatches:
    """A data set with `fit`'s `batch_size` and `shuffle`."""

    rows: CheckedDataset
    batch_size: int
    shuffle: bool
    draws_negatives: bool  # at random; otherwise a row keeps its first ones


class DatasetLoader:
    """Gives every rank the same global batches, as row numbers. It has `DistributedLoader`'s interface.

    The order and all draws follow from the seed and the pass, so any position is reached without reading a row.
    """

    drop_last = False

    def __init__(self, given: DatasetBatches, factor: int, seed: int, group: ProcessGroup) -> None:
        self._given, self._rows, self._group = given, given.rows, group
        self.name, self.columns = given.rows.title, given.rows.columns
        self.per_batch = self.global_batch = given.batch_size * factor
        self.length = self.row_count = given.rows.length
        self.size = f"{self.length} rows of a Dataset"
        self._seed, self._shuffles, self._pass, self._taken = seed, given.shuffle, -1, 0
        self._batches: Iterator[GlobalBatch] = iter(())

    def compare_ranks(self, trains: bool = True) -> None:
        """Do nothing: `CheckedDataset` has compared them."""

    @property
    def untouched(self) -> bool:
        return self._taken == 0

    @property
    def units_left(self) -> int:
        return self.length - self._taken

    def batches_in(self, units: int) -> int:
        return math.ceil(units / self.per_batch)

    def count_surplus(self) -> int:
        return 0

    def start_pass(self) -> None:
        self._go_to(self._pass + 1, 0)

    def _go_to(self, number: int, taken: int) -> None:
        self._pass, self._taken = number, taken
        batches = self._from_here(item_id(repr((self._seed, number))))
        self._batches = linked(batches) if self._rows.read_by_all else batches

    def _from_here(self, seed: int) -> Iterator[GlobalBatch]:
        # NumPy keeps the stream of `RandomState` the same in all releases.
        order = np.random.RandomState(seed % 2**32).permutation(self.length) if self._shuffles else None
        for start in range(self._taken, self.length, self.per_batch):
            stop = min(start + self.per_batch, self.length)
            indices = np.arange(start, stop) if order is None else order[start:stop]
            if self._rows.read_by_all:
                yield IndexedBatch(indices, partial(self._read, seed), self._rows.costs, self._rows.ragged)
            else:
                yield HeldBatch([self._group.broadcast_object(partial(self._read_for_all, seed, indices.tolist()))])

    def _read_for_all(self, seed: int, indices: list[int]) -> list[Row]:
        with Stream.seeded(seed, indices[0]).active():  # for a transform that draws
            return self._read(seed, indices)

    def _read(self, seed: int, indices: list[int]) -> list[Row]:
        rows, count = self._rows.read(indices), self._rows.negatives
        if count is None:
            return rows
        draws = (random.Random(seed + index) if self._given.draws_negatives else None for index in indices)
        return [with_some_negatives(row, count, each) for row, each in zip(rows, draws)]

    def take(self, count: int) -> list[GlobalBatch]:
        """Return up to `count` global batches of this pass."""
        batches = [batch for _, batch in zip(range(count), self._batches)]
        self._taken += sum(map(len, batches))
        return batches

    def state_dict(self) -> dict[str, Any]:
        sample, rows = self._group.broadcast_object(lambda: (self._rows.sample_digest(), self._rows.digest))
        position = {"pass": self._pass, "taken": self._taken}
        return {"seed": self._seed, "shuffles": self._shuffles, "sample": sample, "rows": rows, **position}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Go to the saved position, and return whether the rows are the same as before."""
        if state["shuffles"] != self._shuffles:
            raise ValueError(f"The checkpoint's run had shuffle={state['shuffles']}; resume with the same value.")
        self._seed = state["seed"]
        self._go_to(state["pass"], state["taken"])
        return self._group.broadcast_object(lambda: self._rows.has_same_rows(state.get("rows"), state["sample"]))
