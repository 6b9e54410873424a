"""The global batches of one objective, the same on every rank."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Sized
from contextlib import ExitStack
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader

from ..collectives import Team
from ..digests import item_id
from ..log import logger
from .arguments import Settings
from .collate import Row
from .loaders import Batching, Source, opened
from .objectives import Objective
from .randomness import Stream, capture
from .reader import Reader
from .row_order import row_id
from .signals import Unstoppable

# A global batch, as the runs of rows that the loader made of it.
Batch = list[list[Row]]


class Feed:
    """The main process reads for all ranks, so their own data and shuffling do not matter.

    From a loader that is sharded already, each rank reads its part and shows it to the others.
    """

    def __init__(self, source: Source, name: str, stream: Stream, team: Team, resumable: bool) -> None:
        self.source, self.name, self._team = source, name, team
        self._taken = 0  # units of this pass, for each reading process
        self._surplus: int | None = None  # units of this pass beyond the loader's length, once they are counted
        self._overruns = False  # the loader goes on far beyond its length
        self._first_batch: list[int | None] = []  # each other rank's, until it is compared with the main process's
        seen = team.all_gather((source.sharded, source.length, source.per_batch, source.global_batch))
        self._sharded, _, self.per_batch, self.global_batch = seen[0]
        self._lengths = [length for _, length, _, _ in (seen if self._sharded else seen[:1])]
        self._same_shape = len(set(seen)) == 1
        self._reads = self._sharded or team.is_main
        self._reader = Reader(source, name, stream, resumable and self._reads)

    def compare_ranks(self) -> None:
        """Warn if the other ranks hold rows that the main process does not. This comes before the first pass.

        A list is compared whole. From any other loader, each rank draws a first batch as the main process will.
        """
        team, rows = self._team, self.source.own_rows
        if self._sharded or team.size == 1:
            return
        contents = team.all_gather(None if rows is None else sum(map(row_id, rows)))
        if not self._same_shape or len(set(contents)) > 1:
            self._warn_of_unused_data()
        elif rows is None:
            start = team.from_main(lambda: self._reader.start)
            self._first_batch = team.all_gather(None if team.is_main else self._try_reading(start))[1:]

    def _try_reading(self, start: dict[str, Any]) -> int | None:
        try:
            self._reader.begin_at(start)
            self._reader.start_pass()
            return _batch_id(self._reader.take(self.per_batch))
        except Exception:  # this rank's loader is not needed for training
            return None
        finally:
            self._reader.close()

    def _warn_of_unused_data(self) -> None:
        if self._team.is_main:
            logger.warning(
                f"The ranks built different or differently ordered data for {self.name}; the main process's is used. "
                "If each rank holds its own part on purpose, set `loader.sharded = True` before fit."
            )

    @property
    def length(self) -> int | None:
        """The units in a pass that will be used."""
        known = [length for length in self._lengths if length is not None]
        if len(known) < len(self._lengths):
            return None
        return max(known) // self.per_batch * self.per_batch if self.source.drop_last else max(known)

    @property
    def identity(self) -> str:
        """What must stay the same for a position in the data to keep its meaning."""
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

        Many batch samplers and streams only estimate their length. Others never end, and are taken at their word.
        """
        if self._surplus is not None or self._overruns or (self.source.by_rows and not self.source.is_stream):
            return 0
        planned = self.units_left
        left = self._team.all_gather(self._read_to_the_end(planned) if self._reads else 0)
        self._overruns = None in left
        if self._overruns and self._team.is_main:
            logger.warning(
                f"The loader of {self.name} goes on far beyond its length, and an epoch ends at that length. To use "
                "more of it, correct its __len__ or pass steps_per_epoch."
            )
        self._surplus = 0 if self._overruns else max(0, max(filter(None, left), default=0) - planned)
        return self.batches_in(self.units_left) - self.batches_in(planned)

    def _read_to_the_end(self, planned: int) -> int | None:
        """The units left in the pass, or None if no end is in sight."""
        left = self._reader.read_ahead(planned + 2 * self.per_batch + (self.length or 0) // 10)
        if not self.source.is_stream and isinstance(self.source.loader.dataset, Sized):
            left = self._reader.read_ahead(sys.maxsize, most_rows=len(self.source.loader.dataset))
        return left if self._reader.ended else None

    def take(self, count: int) -> list[Batch]:
        """Up to `count` global batches of this pass."""
        if self._sharded:
            shards = self._team.all_gather(self._read(count))
            batches = [
                list(chain.from_iterable(shard[index] for shard in shards if index < len(shard)))
                for index in range(max(map(len, shards)))
            ]
        else:
            batches = self._team.from_main(lambda: self._read(count))
        if any(theirs != _batch_id(chain.from_iterable(batches[:1])) for theirs in self._first_batch):
            self._warn_of_unused_data()
        self._first_batch = []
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
        readers = self._team.all_gather(self._reader.state_dict() if self._reads else None)[: len(self._lengths)]
        return {"readers": readers, "taken": self._taken, "surplus": self._surplus, "overruns": self._overruns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["readers"]) != len(self._lengths):
            raise ValueError(
                f"The loader of {self.name} was read in {len(state['readers'])} shard(s), and would now be read in "
                f"{len(self._lengths)}. A loader that shards itself resumes only on the same number of processes."
            )
        self._taken, self._surplus, self._overruns = state["taken"], state.get("surplus"), state.get("overruns", False)
        if self._reads and not self._reader.load_state_dict(state["readers"][self._team.rank]):
            logger.warning(
                f"The loader of {self.name} gives other rows than before the checkpoint. If the data has changed, "
                "use a new checkpoint_path. If it is built at random, seed that: rows may now be repeated or missed."
            )


def open_feed(
    objective: Objective, index: int, seed: int, settings: Settings, batching: Batching, team: Team, cleanup: ExitStack
) -> Feed:
    source = cleanup.enter_context(opened(objective.loader, batching))
    if settings.checkpoint_path is not None and isinstance(source.loader, DataLoader):
        source.loader.worker_init_fn = Unstoppable(source.loader.worker_init_fn)
    # The first loader goes on from the script's own random state, and so shuffles as it would in a plain loop.
    stream = Stream.seeded(seed, "loader", index, team.rank) if index else Stream(capture())
    feed = Feed(source, objective.title, stream, team, settings.uses_checkpoints)
    cleanup.callback(feed.close)
    return feed


def _batch_id(runs: Iterable[list[Row]]) -> int:
    return item_id([[text for text in row.texts if isinstance(text, str)] for run in runs for row in run])
