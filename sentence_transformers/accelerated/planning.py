"""Pure plans for dividing work: steps among objectives, rows among ranks, and rows into passes."""

from __future__ import annotations

import heapq
import math
import random
from collections.abc import Sequence

import numpy as np


def draw(weights: Sequence[float], seed: int, step: int) -> int:
    """An index with odds in proportion to the weights. It follows from the arguments, so all ranks draw alike."""
    return random.Random(f"{seed} {step}").choices(range(len(weights)), weights)[0]


def evenly_spaced(layers: int, among: int) -> list[int]:
    """For each of `layers`, the depth among so many that it stands for. Both count from 1, and the last ones meet."""
    return [math.ceil(layer * among / layers) for layer in range(1, layers + 1)]


def even_shares(rows: int, ranks: int) -> list[list[int]]:
    """Consecutive shares whose sizes differ by one at most."""
    return [share.tolist() for share in np.array_split(np.arange(rows), ranks)]


def balanced_shares(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Shares of the sizes that `even_shares` gives, with total costs as alike as a greedy deal makes them."""
    room = [len(share) for share in even_shares(len(costs), ranks)]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks) if room[rank]]
    for row in sorted(range(len(costs)), key=lambda row: -costs[row]):
        load, rank = heapq.heappop(loads)
        shares[rank].append(row)
        if len(shares[rank]) < room[rank]:
            heapq.heappush(loads, (load + costs[row], rank))
    return [sorted(share) for share in shares]


def length_groups(lengths: Sequence[int], pass_cost: float, max_tokens: int, max_rows: int) -> list[list[int]]:
    """Group rows so that padded tokens, plus `pass_cost` tokens a group, add up to the least possible.

    A group holds at most `max_rows` rows and, unless it is a single row, `max_tokens` padded tokens.
    """
    order = np.argsort(lengths, kind="stable")
    widths = np.maximum(np.asarray(lengths)[order], 1).tolist()
    # cost[end] is that of the best grouping of the `end` shortest rows, whose last group begins at start[end].
    cost = np.zeros(len(order) + 1)
    start = [0] * (len(order) + 1)
    for end, width in enumerate(widths, 1):
        first = max(0, end - max(1, min(max_rows, max_tokens // width)))
        options = cost[first:end] + np.arange(end - first, 0, -1) * width
        best = int(options.argmin())
        cost[end], start[end] = options[best] + pass_cost, first + best
    groups = []
    end = len(order)
    while end:
        groups.append(order[start[end] : end].tolist())
        end = start[end]
    return groups


def token_groups(lengths: Sequence[int], max_tokens: int, max_rows: int) -> list[list[int]]:
    """Rows in order of length, in groups of about equal tokens. Only a group's last row may pass `max_tokens`."""
    share = sum(lengths) / max(1, math.ceil(sum(lengths) / max_tokens))
    groups: list[list[int]] = []
    tokens = 0
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if not groups or tokens >= share > 0 or len(groups[-1]) == max_rows:
            groups.append([])
            tokens = 0
        groups[-1].append(row)
        tokens += lengths[row]
    return groups
