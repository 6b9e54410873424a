"""Dividing a Parquet file among its readers, so that few row groups are fetched twice and the shares are even."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_SLACK = 0.05  # of a share: how far one of its ends may move, to leave a row group whole
_GOLDEN_SECTION = 0.618


class GroupShare(NamedTuple):
    """A reader's share of a row group: the rows at some `places` of an order that scatters them over the group."""

    number: int
    rows: range  # all of the group's, counted in the file
    places: range

    def owns(self, rows: Sequence[int]) -> Sequence[int]:
        """Return the indices of those of the group's `rows` that are in the share."""
        size = len(self.rows)
        if len(self.places) == size:
            return range(len(rows))
        stride = next(each for each in itertools.count(int(size * _GOLDEN_SECTION)) if math.gcd(each, size) == 1)
        places = (np.asarray(rows, np.int64) - self.rows.start) * stride % size
        return np.flatnonzero((self.places.start <= places) & (places < self.places.stop)).tolist()


def group_shares(sizes: Sequence[int], turns: Sequence[tuple[int, int]]) -> list[GroupShare]:
    """Return a reader's shares of row groups that have `sizes` rows. `turns` are those of its `Shard`."""
    ends = itertools.accumulate(sizes)
    shares = [
        GroupShare(number, range(end - size, end), range(size))
        for number, (size, end) in enumerate(zip(sizes, ends))
        if size
    ]
    for index, count in turns:
        shares = _divided(shares, index, count)
    return shares


def _divided(shares: list[GroupShare], index: int, count: int) -> list[GroupShare]:
    # Each reader gets groups from all over the file, which may be sorted by length or have its new rows at the end.
    dealt = [share for first in range(count) for share in shares[first::count]]
    bounds = [0, *itertools.accumulate(len(share.places) for share in dealt)]

    def cut(reader: int) -> int:
        even = bounds[-1] * reader // count
        nearest = min(bounds, key=lambda bound: abs(bound - even))
        return nearest if abs(nearest - even) <= _SLACK * bounds[-1] / count else even

    start = cut(index)
    stop = cut(index + 1)
    mine = [
        share._replace(places=share.places[max(0, start - bound) : max(0, stop - bound)])
        for share, bound in zip(dealt, bounds)
    ]
    return sorted((share for share in mine if share.places), key=lambda share: share.number)
