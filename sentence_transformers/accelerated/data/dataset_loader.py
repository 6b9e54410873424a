"""The `Loader` for a `datasets.Dataset`, from which each rank reads its own rows."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from ..digests import digest_items, item_id
from ..distributed.process_group import ProcessGroup
from ..utils.logging import logger
from ..utils.rng import RandomStream
from .arrow import has_transform, is_same_on_all_ranks, row_costs
from .batches import GlobalBatch, HeldBatch, IndexedBatch, link_batches
from .dataset_rows import ColumnRules, format_as_dicts
from .list_columns import check_lists
from .rank_data import check_datasets, drew_at_random
from .row_hashes import dataset_digest
from .rows import Row, RowNeeds, sample_row_negatives

if TYPE_CHECKING:
    from datasets import Dataset

_SAMPLED_ROWS = 16


class CheckedDataset:
    """A `Dataset` that has been compared among the ranks and searched for bad rows. All ranks make it together."""

    def __init__(
        self,
        dataset: Dataset,
        title: str,
        needs: RowNeeds,
        negatives: int | None,
        longest: float,
        group: ProcessGroup,
        trains: bool,
    ) -> None:
        self._dataset = format_as_dicts(dataset)
        self.title = title
        self.negatives = negatives  # the most that a row keeps
        self.ragged = negatives is not None  # rows may hold different numbers of texts
        self.length, self._is_transformed, longest = group.broadcast_object(
            lambda: (len(dataset), has_transform(dataset), longest)
        )
        is_same = self._compare_ranks(group, trains)
        self.read_by_all = is_same and not self._is_transformed  # otherwise the main process reads for all
        if not self.length:
            raise ValueError(f"The data set of {title} is empty.")
        if self.read_by_all or group.is_main:
            self._check_columns(needs, warn=group.is_main)
            if not self._is_transformed:
                self._scan_rows(longest)
        self.columns: list[str] = group.broadcast_object(lambda: self._rules.columns)

    def _compare_ranks(self, group: ProcessGroup, trains: bool) -> bool:
        """Refuse data that the ranks have divided among them, and return whether all ranks hold the same."""
        if is_same_on_all_ranks([self._dataset], group):
            return True
        check_datasets([self._dataset], self.title, trains, drew_at_random(group), group)
        if group.is_main and not self._is_transformed:
            logger.warning(
                f"The ranks hold different data for {self.title}, so the main process reads its own for all, which is "
                "slower. Give every rank the whole data set, and seed whatever shuffles or samples it."
            )
        return False

    def _check_columns(self, needs: RowNeeds, warn: bool) -> None:
        with RandomStream.seeded(self.title).active():  # for a transform that draws
            self._rules = ColumnRules(list(self._dataset[0]), self.title, needs, warn=warn)
            self._rules.refuse_ids(self._dataset[row] for row in range(self.length))
            self.read([0])

    def _scan_rows(self, longest: float) -> None:
        """Find a bad row now, and not hours into the run."""
        self.costs = row_costs(self._dataset, self._rules.columns, longest)
        self.read([int(self.costs.argmin())])  # a row with a None costs -1
        if check_lists(self._dataset, self._rules, self.negatives):
            self.ragged = True

    def read(self, indices: list[int]) -> list[Row]:
        """Return these rows, or raise an error that names a bad one."""
        columns = self._dataset[indices]
        values_by_row = zip(*columns.values())
        rows = []
        for index, values in zip(indices, values_by_row, strict=True):
            record = dict(zip(columns, values))
            rows.append(self._rules.row(record, index))
        return rows

    @cached_property
    def digest(self) -> str:
        """A hash of all rows, as they are before any transform."""
        columns = self._dataset.column_names if self._is_transformed else self.columns
        return dataset_digest(self._dataset, columns)

    def sample_digest(self) -> str:
        """Hash the texts of a few rows, as they are after any transform."""
        indices = np.linspace(0, self.length - 1, _SAMPLED_ROWS, dtype=int)
        with RandomStream.seeded(self.title).active():
            rows = self.read(indices.tolist())
        return digest_items(chain.from_iterable(row.strings() for row in rows))

    def has_same_rows(self, saved_digest: str | None, saved_sample: str) -> bool:
        """Compare the rows with a checkpoint's `digest`, if it has one, and with its `sample_digest`."""
        if saved_digest not in (None, self.digest):
            return False
        sample = self.sample_digest()
        if sample == saved_sample:
            return True
        # A transform may draw in a way that no seed repeats, and its sample then proves nothing.
        is_repeatable = sample == self.sample_digest()
        return not is_repeatable


@dataclass(frozen=True)
class DatasetBatches:
    """A data set with `fit`'s `batch_size` and `shuffle`."""

    rows: CheckedDataset
    batch_size: int
    shuffle: bool
    draws_negatives: bool  # at random; otherwise a row keeps its first ones


class DatasetLoader:
    """The `Loader` for a `Dataset`, which gives every rank the same global batches as row numbers.

    The order and all draws follow from the seed and the pass, so any position is reached without reading a row.
    """

    drop_last = False

    def __init__(self, given: DatasetBatches, factor: int, seed: int, group: ProcessGroup) -> None:
        self._rows = given.rows
        self._shuffles = given.shuffle
        self._draws_negatives = given.draws_negatives
        self._seed = seed
        self._group = group

        self.name = given.rows.title
        self.columns = given.rows.columns
        self.length = given.rows.length
        self.row_count = self.length
        self.size = f"{self.length} rows of a Dataset"
        self.per_batch = given.batch_size * factor
        self.global_batch = self.per_batch

        self._pass = -1
        self._taken = 0  # rows of this pass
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

    def _go_to(self, pass_number: int, taken: int) -> None:
        self._pass = pass_number
        self._taken = taken
        pass_seed = item_id(repr((self._seed, pass_number)))
        batches = self._remaining_batches(pass_seed)
        self._batches = link_batches(batches) if self._rows.read_by_all else batches

    def _remaining_batches(self, pass_seed: int) -> Iterator[GlobalBatch]:
        # NumPy keeps the stream of `RandomState` the same in all releases.
        order = np.random.RandomState(pass_seed % 2**32).permutation(self.length) if self._shuffles else None
        for start in range(self._taken, self.length, self.per_batch):
            stop = min(start + self.per_batch, self.length)
            indices = np.arange(start, stop) if order is None else order[start:stop]
            if self._rows.read_by_all:
                yield IndexedBatch(indices, partial(self._read, pass_seed), self._rows.costs, self._rows.ragged)
            else:
                yield HeldBatch([self._read_on_main(pass_seed, indices.tolist())])

    def _read_on_main(self, pass_seed: int, indices: list[int]) -> list[Row]:
        """Read the rows in the main process, and send them to all ranks."""

        def read() -> list[Row]:
            with RandomStream.seeded(pass_seed, indices[0]).active():  # for a transform that draws
                return self._read(pass_seed, indices)

        return self._group.broadcast_object(read)

    def _read(self, pass_seed: int, indices: list[int]) -> list[Row]:
        rows = self._rows.read(indices)
        if self._rows.negatives is None:
            return rows
        sampled = []
        for index, row in zip(indices, rows):
            draws = random.Random(pass_seed + index) if self._draws_negatives else None
            sampled.append(sample_row_negatives(row, self._rows.negatives, draws))
        return sampled

    def take(self, count: int) -> list[GlobalBatch]:
        """Return up to `count` global batches of this pass."""
        batches = list(islice(self._batches, count))
        self._taken += sum(len(batch) for batch in batches)
        return batches

    def state_dict(self) -> dict[str, Any]:
        sample_digest, digest = self._group.broadcast_object(lambda: (self._rows.sample_digest(), self._rows.digest))
        return {
            "seed": self._seed,
            "shuffles": self._shuffles,
            "sample": sample_digest,
            "rows": digest,
            "pass": self._pass,
            "taken": self._taken,
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Go to the saved position, and return whether the rows are the same as before."""
        if state["shuffles"] != self._shuffles:
            raise ValueError(f"The checkpoint's run had shuffle={state['shuffles']}; resume with the same value.")
        self._seed = state["seed"]
        self._go_to(state["pass"], state["taken"])
        return self._group.broadcast_object(lambda: self._rows.has_same_rows(state.get("rows"), state["sample"]))
