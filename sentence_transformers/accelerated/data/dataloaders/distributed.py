"""The `Loader` that reads the user's own loader, and gives every rank the same global batches."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

from ...digests import item_id
from ...distributed.process_group import ProcessGroup
from ...utils.logging import logger
from ...utils.rng import RandomStream, capture_state
from ..rank_data import SCANNED_ROWS, are_from_one_source, check_listed_rows, divided_data_error, drew_at_random
from ..row_hashes import RowHashes, row_id
from ..rows import Batch, Row, RowNeeds
from .opening import OpenedLoader
from .resumable import ReplayStart, ResumableIterator, Unit, listed_rows

_PEEKED_ROWS = 256


class _LoaderShape(NamedTuple):
    """The fields of an `OpenedLoader` that the ranks compare."""

    sharded: bool
    length: int | None
    per_batch: int
    global_batch: int | None


class DistributedLoader:
    """The `Loader` for the user's own loader of `InputExample`s.

    The main process reads for all ranks, so the other ranks' data and shuffling do not matter. From a loader that
    is sharded already, each rank reads its own shard, and the shards are gathered.
    """

    def __init__(
        self,
        opened: OpenedLoader,
        name: str,
        needs: RowNeeds,
        stream: RandomStream,
        group: ProcessGroup,
        resumable: bool,
    ) -> None:
        self._opened = opened
        self._group = group
        self._script_random_state = capture_state()

        own_shape = _LoaderShape(opened.sharded, opened.length, opened.per_batch, opened.global_batch)
        shapes = group.all_gather_object(own_shape)
        main_shape = shapes[0]
        self._sharded = main_shape.sharded
        self._same_shape = len(set(shapes)) == 1
        self._shard_lengths = [shape.length for shape in shapes] if self._sharded else [main_shape.length]
        self._reads = self._sharded or group.is_main
        self._iterator = ResumableIterator(opened, name, needs, stream, resumable and self._reads)

        self.name = name
        self.columns = ["texts", "label"]
        self.per_batch = main_shape.per_batch
        self.global_batch = main_shape.global_batch
        self.drop_last = opened.drop_last
        self.row_count = self.length if opened.by_rows and not opened.sharded else None

        self._taken = 0  # units of this pass, for each reading process
        self._surplus: int | None = None  # units of this pass beyond the loader's length, once they are counted
        self._overruns = False  # the loader goes on far beyond its length

        # `compare_ranks` leaves these for the first `take`, which knows the main process's first batch.
        self._other_first_batch_ids: list[int | None] = []
        self._own_first_batch: list[Unit] = []
        self._drew_at_random = False
        self._may_refuse = True

    @property
    def length(self) -> int | None:
        known = [length for length in self._shard_lengths if length is not None]
        if len(known) < len(self._shard_lengths):
            return None
        longest = max(known)
        return longest - longest % self.per_batch if self.drop_last else longest

    @property
    def size(self) -> str:
        if self._opened.own_rows is not None:
            return f"{len(self._opened.own_rows)} rows"
        unit = "rows" if self._opened.by_rows else "batches"
        return f"{self._opened.length} {unit}"

    @property
    def untouched(self) -> bool:
        return self._taken == 0

    @property
    def units_left(self) -> int:
        units = (self.length or 0) + (self._surplus or 0)
        return max(0, units - self._taken)

    def batches_in(self, units: int) -> int:
        return units // self.per_batch if self.drop_last else math.ceil(units / self.per_batch)

    def start_pass(self) -> None:
        self._taken = 0
        self._surplus = None
        if self._reads:
            self._iterator.start_pass()

    def take(self, count: int) -> list[Batch]:
        """Return up to `count` global batches of this pass."""
        if self._sharded:
            batches = _join_shards(self._group.all_gather_object(self._read(count)))
        else:
            batches = self._group.broadcast_object(lambda: self._read(count))
        if self._other_first_batch_ids:
            self._compare_first_batches(batches)
        self._taken += len(batches) * self.per_batch
        return batches

    def _read(self, count: int) -> list[Batch]:
        units = self._iterator.take(count * self.per_batch)
        batches = [units[start : start + self.per_batch] for start in range(0, len(units), self.per_batch)]
        if self.drop_last:
            batches = [batch for batch in batches if len(batch) == self.per_batch]
        if self._opened.by_rows:  # a batch's single rows form one run
            return [[_rows_in(batch)] for batch in batches]
        return batches

    def count_surplus(self) -> int:
        """Read to the end of the pass, and return how many global batches it has beyond the loader's length.

        Many batch samplers and streams only estimate their length. Others never end, and their length is trusted.
        """
        has_exact_length = self._opened.by_rows and not self._opened.is_stream
        if has_exact_length or self._overruns or self._surplus is not None:
            return 0
        planned = self.units_left
        left_here = self._read_to_the_end(planned) if self._reads else 0
        left_by_rank = self._group.all_gather_object(left_here)
        if None in left_by_rank:
            self._overruns = True
            self._surplus = 0
            self._warn_of_overrun()
        else:
            most_left = max(left for left in left_by_rank if left is not None)
            self._surplus = max(0, most_left - planned)
        return self.batches_in(self.units_left) - self.batches_in(planned)

    def _read_to_the_end(self, planned: int) -> int | None:
        """Return the number of units left in the pass, or None if no end is in sight."""
        allowance = 2 * self.per_batch + (self.length or 0) // 10
        left = self._iterator.read_ahead(planned + allowance)
        if not self._iterator.ended and self._opened.is_known_to_end():
            left = self._iterator.read_ahead(sys.maxsize)
        if not self._iterator.ended:
            self._iterator.carry_over()
            return None
        return left

    def _warn_of_overrun(self) -> None:
        if self._group.is_main:
            logger.warning(
                f"The loader of {self.name} goes on far beyond its length, and an epoch ends at that length. To use "
                "more of it, correct its __len__ or pass steps_per_epoch."
            )

    def compare_ranks(self, trains: bool = True) -> None:
        """Refuse data that the ranks have divided among them. This comes before the first pass.

        A list is compared whole. From any other loader, each rank draws a first batch as the main process will.
        """
        group = self._group
        if self._sharded or group.size == 1 or group.broadcast_object(lambda: self._opened.is_declared_whole):
            return
        self._drew_at_random = drew_at_random(group, self._script_random_state)
        # Small draws for validation need not meet, and torch's `random_split` leaves no trace.
        self._may_refuse = trains
        rows = listed_rows(self._opened)
        content_id = None if rows is None else sum(row_id(row) for row in rows)
        content_ids = group.all_gather_object(content_id)
        if None in content_ids:
            start = group.broadcast_object(lambda: self._iterator.replay_start)
            first_batch_id = None if group.is_main else self._read_first_batch(start)
            self._other_first_batch_ids = group.all_gather_object(first_batch_id)[1:]
        elif len(set(content_ids)) > 1:
            assert rows is not None
            check_listed_rows(rows, self.name, trains, self._drew_at_random, group)
            self._warn_of_unused_data()
        elif not self._same_shape:
            self._warn_of_unused_data()

    def _read_first_batch(self, start: ReplayStart) -> int | None:
        """Read a batch from the main process's random state, and return its id, or None if the loader fails."""
        try:
            self._iterator.begin_at(start)
            self._iterator.start_pass()
            self._own_first_batch = self._iterator.take(self.per_batch)
        except Exception:  # this rank's loader is not needed for training
            return None
        return _batch_id(self._own_first_batch)

    def _compare_first_batches(self, batches: list[Batch]) -> None:
        """Check the other ranks' data if any of them began with another batch than the main process."""
        main_id = _batch_id(batches[0] if batches else [])
        if not self._same_shape or any(other_id != main_id for other_id in self._other_first_batch_ids):
            self._refuse_divided_rows(_rows_in(chain.from_iterable(batches)))
            self._warn_of_unused_data()
        self._other_first_batch_ids = []
        self._own_first_batch = []
        if not self._group.is_main:
            self._iterator.close()

    def _refuse_divided_rows(self, first_rows: list[Row]) -> None:
        """Have each other rank look for the main process's first rows among its own."""
        group = self._group
        sample = group.broadcast_object(lambda: RowHashes.of_rows(first_rows + self._iterator.peek(_PEEKED_ROWS)))
        is_drawn = group.is_main or are_from_one_source(
            sample, self._hash_own_rows(), self._drew_at_random, augmented=True
        )
        if not all(group.all_gather_object(is_drawn)) and self._may_refuse:
            raise divided_data_error(self.name, is_loader=True)

    def _hash_own_rows(self) -> RowHashes:
        if not self._opened.length:
            limit = SCANNED_ROWS
        elif self._opened.by_rows:
            limit = self._opened.length
        else:
            limit = self._opened.length * (self.global_batch or 1)
        return RowHashes.of_rows(islice(self._iterate_own_rows(), limit))

    def _iterate_own_rows(self) -> Iterator[Row]:
        units = self._own_first_batch
        with suppress(Exception):  # this rank's loader is not needed for training
            while units:
                yield from _rows_in(units)
                units = self._iterator.take(self.per_batch)

    def _warn_of_unused_data(self) -> None:
        if self._group.is_main:
            logger.warning(
                f"The ranks drew or ordered the data for {self.name} differently; the main process's is used. "
                "If each rank holds its own part on purpose, set `loader.sharded = True` before fit."
            )

    def close(self) -> None:
        self._iterator.close()

    def state_dict(self) -> dict[str, Any]:
        states = self._group.all_gather_object(self._iterator.state_dict() if self._reads else None)
        return {
            "readers": states[: len(self._shard_lengths)],
            "taken": self._taken,
            "surplus": self._surplus,
            "overruns": self._overruns,
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Go to the saved position, and return whether the rows are the same as before."""
        shard_states = state["readers"]
        if len(shard_states) != len(self._shard_lengths):
            raise ValueError(
                f"The loader of {self.name} was read in {len(shard_states)} shard(s), and would now be read in "
                f"{len(self._shard_lengths)}. A loader that shards itself resumes only on the same number of processes."
            )
        self._taken = state["taken"]
        self._surplus = state.get("surplus")
        self._overruns = state.get("overruns", False)
        has_same_rows = True
        if self._reads:
            has_same_rows = self._iterator.load_state_dict(shard_states[self._group.rank])
        return all(self._group.all_gather_object(has_same_rows))


def _join_shards(shards: list[list[Batch]]) -> list[Batch]:
    """Join the ranks' first batches, then their second ones, and so on. A shard may run out before the others."""
    no_batch: Batch = []
    return [list(chain.from_iterable(parts)) for parts in zip_longest(*shards, fillvalue=no_batch)]


def _rows_in(runs: Iterable[list[Row]]) -> list[Row]:
    return list(chain.from_iterable(runs))


def _batch_id(batch: Batch) -> int:
    return item_id([row.strings() for row in _rows_in(batch)])
