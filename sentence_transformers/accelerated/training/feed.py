"""The global batches of one objective, the same on every rank."""

from __future__ import annotations

import math
from contextlib import ExitStack
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader

from ..collectives import Team
from ..digests import item_id
from ..log import logger
from .arguments import Settings
from .collate import Row
from .loaders import Source, opened
from .objectives import Objective
from .randomness import Stream, capture
from .reader import Reader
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
        seen = team.all_gather((source.sharded, source.length, source.per_batch, _sample_id(source, team)))
        self._sharded, _, self.per_batch, _ = seen[0]
        self._lengths = [length for _, length, _, _ in (seen if self._sharded else seen[:1])]
        self._reads = self._sharded or team.is_main
        self._reader = Reader(source, name, stream, resumable and self._reads)
        if team.is_main and not self._sharded and len(set(seen)) > 1:
            logger.warning(
                f"The ranks built different or differently ordered data for {name}; the main process's is used. "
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
        return max(0, (self.length or 0) - self._taken)

    @property
    def global_batch(self) -> int | None:
        size = self.source.rows_per_process
        return size * self._team.size if size else None

    def batches_in(self, units: int) -> int:
        return units // self.per_batch if self.source.drop_last else math.ceil(units / self.per_batch)

    def start_pass(self) -> None:
        self._taken = 0
        if self._reads:
            self._reader.start_pass()

    def take(self, count: int, finish: bool = False) -> list[Batch]:
        """Up to `count` global batches of this pass. With `finish`, also any that the loader's length left out."""
        if self._sharded:
            shards = self._team.all_gather(self._read(count, finish))
            batches = [
                list(chain.from_iterable(shard[index] for shard in shards if index < len(shard)))
                for index in range(max(map(len, shards)))
            ]
        else:
            batches = self._team.from_main(lambda: self._read(count, finish))
        self._taken += len(batches) * self.per_batch
        return batches

    def _read(self, count: int, finish: bool) -> list[Batch]:
        if finish and not self.source.by_rows and not self.source.is_stream:
            count += 1 + self.batches_in(self.length or 0) // 10  # some batch samplers only estimate their length
        units = self._reader.take(count * self.per_batch)
        batches = [units[start : start + self.per_batch] for start in range(0, len(units), self.per_batch)]
        if self.source.drop_last:
            batches = [batch for batch in batches if len(batch) == self.per_batch]
        return [[list(chain.from_iterable(batch))] for batch in batches] if self.source.by_rows else batches

    def close(self) -> None:
        self._reader.close()

    def state_dict(self) -> dict[str, Any]:
        readers = self._team.all_gather(self._reader.state_dict() if self._reads else None)[: len(self._lengths)]
        return {"readers": readers, "taken": self._taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["readers"]) != len(self._lengths):
            raise ValueError(
                f"The loader of {self.name} was read in {len(state['readers'])} shard(s), and would now be read in "
                f"{len(self._lengths)}. A loader that shards itself resumes only on the same number of processes."
            )
        self._taken = state["taken"]
        if self._reads and not self._reader.load_state_dict(state["readers"][self._team.rank]):
            logger.warning(
                f"The loader of {self.name} gives other rows than before the checkpoint. If the data has changed, "
                "use a new checkpoint_path. If it is built at random, seed that: rows may now be repeated or missed."
            )


def open_feed(objective: Objective, index: int, seed: int, settings: Settings, team: Team, cleanup: ExitStack) -> Feed:
    source = cleanup.enter_context(opened(objective.loader, team.size))
    if settings.checkpoint_path is not None and isinstance(source.loader, DataLoader):
        source.loader.worker_init_fn = Unstoppable(source.loader.worker_init_fn)
    # The first loader goes on from the script's own random state, and so shuffles as it would in a plain loop.
    stream = Stream.seeded(seed, "loader", index, team.rank) if index else Stream(capture())
    feed = Feed(source, objective.title, stream, team, settings.uses_checkpoints)
    cleanup.callback(feed.close)
    return feed


def _sample_id(source: Source, team: Team) -> int:
    """Identifies the first rows of data that is held in a list, and so can be read without side effects."""
    data = getattr(source.loader, "dataset", None)
    if team.size == 1 or not isinstance(data, list | tuple):
        return 0
    return item_id(
        repr([[text for text in getattr(row, "texts", None) or () if isinstance(text, str)] for row in data[:64]])
    )
