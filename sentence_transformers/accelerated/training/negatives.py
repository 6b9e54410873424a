"""Drawing a row's negatives from the pool that it carries."""

from __future__ import annotations

import random

import numpy as np

from ..digests import item_id
from .collate import Row
from .feed import Batch


def with_drawn_negatives(batches: list[Batch], count: int | None, seed: int | None) -> list[Batch]:
    """Each row with `count` distinct negatives, or all it has. Without a seed, they are its first."""
    if count is None:
        return batches
    draws = None if seed is None else random.Random(seed)
    return [[[_drawn(row, count, draws) for row in run] for run in batch] for batch in batches]


def _drawn(row: Row, count: int, draws: random.Random | None) -> Row:
    if len(row.texts) <= 2:
        return row
    if np.ndim(row.label):
        raise ValueError(
            "negatives_per_row would part a row's texts from its list of labels. Name the other objectives."
        )
    by_id = {item_id(text): text for text in row.texts[2:]}
    by_id.pop(item_id(row.texts[1]), None)
    pool = list(by_id.values())
    chosen = pool[:count] if draws is None else draws.sample(pool, min(count, len(pool)))
    return Row((*row.texts[:2], *chosen), row.label)
