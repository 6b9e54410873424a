"""Dividing a batch's rows among the ranks."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import numpy as np


def even_shares(rows: int, ranks: int) -> list[list[int]]:
    """Divide the row numbers into one consecutive run for each rank, with sizes that differ by one at most."""
    return [share.tolist() for share in np.array_split(np.arange(rows), ranks)]


def balanced_shares(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Divide the rows among the ranks in the sizes of `even_shares`, greedily balancing the ranks' total costs."""
    sizes = [len(share) for share in even_shares(len(costs), ranks)]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks) if sizes[rank]]
    costliest_first = sorted(range(len(costs)), key=lambda row: -costs[row])
    for row in costliest_first:
        load, rank = heapq.heappop(loads)
        shares[rank].append(row)
        if len(shares[rank]) < sizes[rank]:
            heapq.heappush(loads, (load + costs[row], rank))
    return [sorted(share) for share in shares]
