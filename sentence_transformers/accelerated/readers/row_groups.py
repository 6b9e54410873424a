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
        stride = int(size * _GOLDEN_SECTION)
        while math.gcd(stride, size) != 1:  # so that no two rows get the same place
            stride += 1
        places = (np.asarray(rows, np.int64) - self.rows.start) * stride % size
        is_in_share = (self.places.start <= places) & (places < self.places.stop)
        return np.flatnonzero(is_in_share).tolist()


def group_shares(sizes: Sequence[int], turns: Sequence[tuple[int, int]]) -> list[GroupShare]:
    """Return a reader's shares of row groups that have `sizes` rows. `turns` are those of its `Shard`."""
    shares = []
    first_row = 0
    for number, size in enumerate(sizes):
        if size:
            shares.append(GroupShare(number, range(first_row, first_row + size), range(size)))
        first_row += size
    for index, count in turns:
        shares = _divide(shares, index, count)
    return shares


def _divide(shares: list[GroupShare], index: int, count: int) -> list[GroupShare]:
    """Line the shares up, cut the line into `count` runs of about equally many rows, and return run `index`."""
    # Each reader gets groups from all over the file, which may be sorted by length or have its new rows at the end.
    lined_up = []
    for first in range(count):
        lined_up += shares[first::count]
    bounds = [0, *itertools.accumulate(len(share.places) for share in lined_up)]
    start = _find_cut(bounds, index, count)
    stop = _find_cut(bounds, index + 1, count)
    taken = []
    for share, bound in zip(lined_up, bounds):
        places = share.places[max(0, start - bound) : max(0, stop - bound)]
        if places:
            taken.append(share._replace(places=places))
    return sorted(taken, key=lambda share: share.number)


def _find_cut(bounds: list[int], index: int, count: int) -> int:
    """Return where run `index` of `count` starts: at the nearest of the shares' `bounds`, if that is near enough."""
    total = bounds[-1]
    even_cut = total * index // count
    nearest = min(bounds, key=lambda bound: abs(bound - even_cut))
    return nearest if abs(nearest - even_cut) <= _SLACK * total / count else even_cut
