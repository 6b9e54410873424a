"""The global batch, whose rows are either held by every rank or read by each rank as it needs them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any

import numpy as np

from ..utils.compat import input_length


class GlobalBatch(ABC):
    """The rows of one batch on all ranks together. Every rank has the same one."""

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

    def __init__(self, runs: Sequence[list[Any]], texts_of: Callable[[Any], Sequence[Any]] = attrgetter("texts")):
        self.held, self._texts_of = list(chain.from_iterable(runs)), texts_of
        self.runs = [len(run) for run in runs]
        self.ragged = len({len(texts_of(row)) for row in self.held}) > 1

    def rows(self, places: Sequence[int]) -> list[Any]:
        return [self.held[place] for place in places]

    def costs(self, longest: float) -> list[int]:
        return [int(sum(min(input_length(text), longest) for text in self._texts_of(row))) for row in self.held]


class IndexedBatch(GlobalBatch):
    """A global batch as row numbers in a data set that all ranks hold. `costs` has an entry for each of its rows."""

    def __init__(
        self, indices: np.ndarray, read: Callable[[list[int]], list[Any]], costs: np.ndarray, ragged: bool = False
    ) -> None:
        self._indices, self._read, self._costs = indices, read, costs
        self.runs, self.ragged = [len(indices)], ragged

    def rows(self, places: Sequence[int]) -> list[Any]:
        return self._read(self._indices[list(places)].tolist()) if len(places) else []

    def costs(self, longest: float) -> list[int]:
        return self._costs[self._indices].tolist()


def linked(batches: Iterable[GlobalBatch]) -> Iterator[GlobalBatch]:
    """Read one batch ahead, and give each batch its `following` one."""
    for batch, following in pairwise(chain(batches, [None])):
        assert batch is not None
        batch.following = following
        yield batch
