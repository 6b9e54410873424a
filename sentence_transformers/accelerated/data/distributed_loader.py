"""The distributed loader: one objective's global batches, the same on every rank."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from ..digests import item_id
from ..distributed.process_group import ProcessGroup
from ..utils.logging import logger
from ..utils.rng import Stream, capture
from .collate import Batch, Row, RowNeeds
from .rank_data import SCANNED_ROWS, RowHashes, check_listed_rows, divided_data_error, drew_at_random, from_one_source
from .reader import Reader, listed_rows, row_id
from .sources import Source

_PEEKED_ROWS = 256


class DistributedLoader:
    """Gives every rank the same global batches of one objective.

    The main process reads for all ranks, so the other ranks' data and shuffling do not matter. From a loader that
    is sharded already, each rank reads its own shard, and the shards are gathered.
    """

    def __init__(
        self, source: Source, name: str, needs: RowNeeds, stream: Stream, group: ProcessGroup, resumable: bool
    ) -> None:
        self.source, self.name, self._group = source, name, group
        self._taken = 0  # units of this pass, for each reading process
        self._surplus: int | None = None  # units of this pass beyond the loader's length, once they are counted
        self._overruns = False  # the loader goes on far beyond its length
        self._first_batch: list[int | None] = []  # each other rank's, until it is compared with the main process's
        self._own_first_batch: list[list[Row]] = []
        self._script_state = capture()
        self._at_random = False
        self._may_refuse = True
        seen = group.all_gather_object((source.sharded, source.length, source.per_batch, source.global_batch))
        self._sharded, _, self.per_batch, self.global_batch = seen[0]
        self._lengths = [length for _, length, _, _ in (seen if self._sharded else seen[:1])]
        self._same_shape = len(set(seen)) == 1
        self._reads = self._sharded or group.is_main
        self._reader = Reader(source, name, needs, stream, resumable and self._reads)
        self.drop_last, self.columns = source.drop_last, ["texts", "label"]
        self.row_count = self.length if source.by_rows and not source.sharded else None

    def compare_ranks(self, trains: bool = True) -> None:
        """Refuse data that the ranks have divided among them. This comes before the first pass.

        A list is compared whole. From any other loader, each rank draws a first batch as the main process will.
        """
        group, rows = self._group, listed_rows(self.source)
        if self._sharded or group.size == 1 or group.broadcast_object(lambda: self.source.is_declared_whole):
            return
        self._at_random = drew_at_random(group, self._script_state)
        self._may_refuse = (
            trains  # small draws for validation need not meet, and torch's `random_split` leaves no trace
        )
        contents = group.all_gather_object(None if rows is None else sum(map(row_id, rows)))
        if None in contents:
            start = group.broadcast_object(lambda: self._reader.start)
            self._first_batch = group.all_gather_object(None if group.is_main else self._try_reading(start))[1:]
        elif len(set(contents)) > 1:
            assert rows is not None
            check_listed_rows(rows, self.name, trains, self._at_random, group)
            self._warn_of_unused_data()
        elif not self._same_shape:
            self._warn_of_unused_data()

    def _try_reading(self, start: dict[str, Any]) -> int | None:
        try:
            self._reader.begin_at(start)
            self._reader.start_pass()
            self._own_first_batch = self._reader.take(self.per_batch)
        except Exception:  # this rank's loader is not needed for training
            return None
        return _batch_id(self._own_first_batch)

    def _compare_first_batches(self, batches: list[Batch]) -> None:
        """If a rank began with other rows than the main process, look for the main process's among that rank's."""
        group = self._group
        if not self._same_shape or any(theirs != _batch_id(chain(*batches[:1])) for theirs in self._first_batch):
            taken = [row for batch in batches for run in batch for row in run]
            sample = group.broadcast_object(lambda: RowHashes.of_rows([*taken, *self._reader.peek(_PEEKED_ROWS)]))
            is_drawn = group.is_main or from_one_source(sample, self._own_rows(), self._at_random, augmented=True)
            if not all(group.all_gather_object(is_drawn)) and self._may_refuse:
                raise divided_data_error(self.name, is_loader=True)
            self._warn_of_unused_data()
        self._first_batch, self._own_first_batch = [], []
        if not group.is_main:
            self._reader.close()

    def _own_rows(self) -> RowHashes:
        def rows() -> Iterator[Row]:
            units = self._own_first_batch
            with suppress(Exception):  # this rank's loader is not needed for training
                while units:
                    yield from chain.from_iterable(units)
                    units = self._reader.take(self.per_batch)

        size = self.source.length and self.source.length * (1 if self.source.by_rows else self.global_batch or 1)
        return RowHashes.of_rows(islice(rows(), size or SCANNED_ROWS))

    def _warn_of_unused_data(self) -> None:
        if self._group.is_main:
            logger.warning(
                f"The ranks drew or ordered the data for {self.name} differently; the main process's is used. "
                "If each rank holds its own part on purpose, set `loader.sharded = True` before fit."
            )

    @property
    def length(self) -> int | None:
        """The number of units that a pass will use, if known. `Source` says what a unit is."""
        known = [length for length in self._lengths if length is not None]
        if len(known) < len(self._lengths):
            return None
        return max(known) // self.per_batch * self.per_batch if self.source.drop_last else max(known)

    @property
    def size(self) -> str:
        """The data's size in words. It must stay the same for a saved position to keep its meaning."""
        if self.source.own_rows is not None:
            return f"{len(self.source.own_rows)} rows"
        return f"{self.source.length} {'rows' if self.source.by_rows else 'batches'}"

    @property
    def untouched(self) -> bool:
        """Whether this pass has given nothing yet."""
        return self._taken == 0

    @property
    def units_left(self) -> int:
        return max(0, (self.length or 0) + (self._surplus or 0) - self._taken)

    def batches_in(self, units: int) -> int:
        return units // self.per_batch if self.source.drop_last else math.ceil(units / self.per_batch)

    def start_pass(self) -> None:
        self._taken, self._surplus = 0, None
        if self._reads:
            self._reader.start_pass()

    def count_surplus(self) -> int:
        """Read to the end of the pass, and return how many global batches it has beyond the loader's length.

        Many batch samplers and streams only estimate their length. Others never end, and their length is trusted.
        """
        if self._surplus is not None or self._overruns or (self.source.by_rows and not self.source.is_stream):
            return 0
        planned = self.units_left
        left = self._group.all_gather_object(self._read_to_the_end(planned) if self._reads else 0)
        self._overruns = None in left
        if self._overruns and self._group.is_main:
            logger.warning(
                f"The loader of {self.name} goes on far beyond its length, and an epoch ends at that length. To use "
                "more of it, correct its __len__ or pass steps_per_epoch."
            )
        self._surplus = 0 if self._overruns else max(0, max(filter(None, left), default=0) - planned)
        return self.batches_in(self.units_left) - self.batches_in(planned)

    def _read_to_the_end(self, planned: int) -> int | None:
        """Return the number of units left in the pass, or None if no end is in sight."""
        left = self._reader.read_ahead(planned + 2 * self.per_batch + (self.length or 0) // 10)
        if not self._reader.ended and self.source.is_known_to_end():
            left = self._reader.read_ahead(sys.maxsize)
        if not self._reader.ended:
            self._reader.carry_over()
        return left if self._reader.ended else None

    def take(self, count: int) -> list[Batch]:
        """Return up to `count` global batches of this pass."""
        if self._sharded:
            shards = self._group.all_gather_object(self._read(count))
            batches = [
                list(chain.from_iterable(shard[index] for shard in shards if index < len(shard)))
                for index in range(max(map(len, shards)))
            ]
        else:
            batches = self._group.broadcast_object(lambda: self._read(count))
        if self._first_batch:
            self._compare_first_batches(batches)
        self._taken += len(batches) * self.per_batch
        return batches

    def _read(self, count: int) -> list[Batch]:
        units = self._reader.take(count * self.per_batch)
        batches = [units[start : start + self.per_batch] for start in range(0, len(units), self.per_batch)]
        if self.source.drop_last:
            batches = [batch for batch in batches if len(batch) == self.per_batch]
        return [[list(chain.from_iterable(batch))] for batch in batches] if self.source.by_rows else batches

    def close(self) -> None:
        self._reader.close()

    def state_dict(self) -> dict[str, Any]:
        states = self._group.all_gather_object(self._reader.state_dict() if self._reads else None)
        readers = states[: len(self._lengths)]
        return {"readers": readers, "taken": self._taken, "surplus": self._surplus, "overruns": self._overruns}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Go to the saved position, and return whether the rows are the same as before."""
        if len(state["readers"]) != len(self._lengths):
            raise ValueError(
                f"The loader of {self.name} was read in {len(state['readers'])} shard(s), and would now be read in "
                f"{len(self._lengths)}. A loader that shards itself resumes only on the same number of processes."
            )
        self._taken, self._surplus, self._overruns = state["taken"], state.get("surplus"), state.get("overruns", False)
        is_same = not self._reads or self._reader.load_state_dict(state["readers"][self._group.rank])
        return all(self._group.all_gather_object(is_same))


def _batch_id(runs: Iterable[list[Row]]) -> int:
    return item_id([[text for text in row.texts if isinstance(text, str)] for run in runs for row in run])
