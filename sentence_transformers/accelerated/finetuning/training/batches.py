"""Ordering the rows so that a query's hard negative is the positive of another row in its batch.

Such a negative is embedded anyway, so it costs nothing. A negative in the row itself would nearly double a step.
"""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...storage.folder import Folder

NO_PASSAGE = -1  # fills the rows of an array
_CHAIN_ROWS = 4


class Neighbours(NamedTuple):
    """What mining has found for each row, in numbers of passages."""

    positives: np.ndarray
    negatives: np.ndarray  # a row of them for each row, hardest first
    too_close: np.ndarray  # likewise, those that may answer the query too

    def save(self, path: Path) -> None:
        with Folder(path.parent).writing(path.name) as file:
            np.savez(file, positives=self.positives, negatives=self.negatives, too_close=self.too_close)

    @classmethod
    def load(cls, path: Path) -> Neighbours:
        with np.load(path) as arrays:
            return cls(**arrays)


def order_rows(neighbours: Neighbours, epochs: int, seed: int) -> np.ndarray:
    """Return the numbers of the rows for all epochs, in which each row occurs once."""
    generator = np.random.RandomState(seed % 2**32)
    return np.concatenate([_order_epoch(neighbours, generator) for _ in range(epochs)])


def _order_epoch(neighbours: Neighbours, generator: np.random.RandomState) -> np.ndarray:
    row_count = len(neighbours.positives)
    turns = generator.permutation(row_count).tolist()
    places = generator.permutation(row_count)
    builder = _ChainBuilder(neighbours, turns)
    chains = [chain for row in turns if (chain := builder.build_from(row))]
    # The last chains are short, since their neighbours are taken. They must not all come at the end.
    chains.sort(key=lambda chain: places[chain[0]])
    return np.concatenate(chains)


class _ChainBuilder:
    """Builds chains of rows, in which each row's positive is a hard negative of the row before it."""

    def __init__(self, neighbours: Neighbours, turns: list[int]) -> None:
        self._neighbours = neighbours
        self._positives = neighbours.positives.tolist()
        self._is_taken = [False] * len(turns)
        self._waiting_rows = defaultdict[int, list[int]](list)  # by their positive
        for row in turns:
            self._waiting_rows[self._positives[row]].append(row)

    def build_from(self, first_row: int) -> list[int]:
        """Take a row and those that can follow it. The chain is empty if the row is taken already."""
        chain: list[int] = []
        row = None if self._is_taken[first_row] else first_row
        while row is not None:
            chain.append(row)
            self._is_taken[row] = True
            row = self._find_next(chain) if len(chain) < _CHAIN_ROWS else None
        return chain

    def _find_next(self, chain: list[int]) -> int | None:
        """Return a free row whose positive is the last one's hardest negative, and no false negative either way."""
        too_close = self._neighbours.too_close
        positives = {self._positives[row] for row in chain}
        barred = positives.union(too_close[chain].ravel().tolist())
        for passage in self._neighbours.negatives[chain[-1]].tolist():
            row = None if passage in barred else self._find_free_row(passage)
            if row is not None and positives.isdisjoint(too_close[row].tolist()):
                return row
        return None

    def _find_free_row(self, passage: int) -> int | None:
        rows = self._waiting_rows.get(passage, [])
        while rows and self._is_taken[rows[-1]]:
            rows.pop()
        return rows[-1] if rows else None
