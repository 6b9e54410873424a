"""The global batch, whose rows are either held by every rank or read by each rank as it needs them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any

import numpy as np

from ..utils.compat.upstream import input_length


@dataclass(frozen=True)
class Batching:
    """How a loader's batches become global batches."""

    ranks: int
    split_batches: bool = False  # a loader's batch is the global batch already
    scales_samplers: bool = True  # runs that began with checkpoint format 1 join a batch sampler's batches instead

    def factor_read(self, sharded: bool) -> int:
        """Return how many times the loader's batch size one reading process takes."""
        return 1 if sharded or self.split_batches else self.ranks

    def global_rows(self, batch_size: int | None, sharded: bool) -> int | None:
        """Return the number of rows in a global batch, or None if the loader names no batch size."""
        if not batch_size:
            return None
        reading_processes = self.ranks if sharded else 1
        return batch_size * self.factor_read(sharded) * reading_processes


class GlobalBatch(ABC):
    """The rows of one batch on all ranks together. Every rank has the same one.

    A row is a `Row` in `fit`, and a data set's record in the Trainers.
    """

    runs: list[int]  # the sizes of the loader's own batches, of which it is made
    ragged = False  # its rows may hold different numbers of texts
    following: GlobalBatch | None = None  # the next batch of the same loader, if it is known already

    def __len__(self) -> int:
        return sum(self.runs)

    @abstractmethod
    def rows(self, places: Sequence[int]) -> list[Any]:
        """Return the rows at these places."""

    @abstractmethod
    def costs(self, longest: float) -> list[int]:
        """Return each row's number of characters, counting at most `longest` for a text."""


class HeldBatch(GlobalBatch):
    """A global batch that has been read whole."""

    def __init__(self, runs: Sequence[list[Any]], texts_of: Callable[[Any], Sequence[object]] = attrgetter("texts")):
        self.held = list(chain.from_iterable(runs))
        self.runs = [len(run) for run in runs]
        self._texts_of = texts_of
        widths = {len(texts_of(row)) for row in self.held}
        self.ragged = len(widths) > 1

    def rows(self, places: Sequence[int]) -> list[Any]:
        return [self.held[place] for place in places]

    def costs(self, longest: float) -> list[int]:
        return [_count_characters(self._texts_of(row), longest) for row in self.held]


def _count_characters(texts: Sequence[object], longest: float) -> int:
    return int(sum(min(input_length(text), longest) for text in texts))


class IndexedBatch(GlobalBatch):
    """A global batch as row numbers in a data set that all ranks hold. `costs` has the whole data set's rows."""

    def __init__(
        self, indices: np.ndarray, read: Callable[[list[int]], list[Any]], costs: np.ndarray, ragged: bool = False
    ) -> None:
        self._indices = indices
        self._read = read
        self._costs = costs
        self.runs = [len(indices)]
        self.ragged = ragged

    def rows(self, places: Sequence[int]) -> list[Any]:
        if len(places) == 0:
            return []
        return self._read(self._indices[list(places)].tolist())

    def costs(self, longest: float) -> list[int]:
        return self._costs[self._indices].tolist()


def link_batches(batches: Iterable[GlobalBatch]) -> Iterator[GlobalBatch]:
    """Read one batch ahead, and give each batch its `following` one."""
    for batch, following in pairwise(chain(batches, [None])):
        assert batch is not None
        batch.following = following
        yield batch
