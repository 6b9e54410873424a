"""Searching a `Dataset`'s lists of negatives and of scores for a bad row, before the first step."""

from __future__ import annotations

from typing import Any

import numpy as np

from .arrow import list_lengths, rows_not_finite
from .dataset_rows import ColumnRules


def check_lists(dataset: Any, rules: ColumnRules, most_negatives: int | None = None) -> bool:
    """Name the first bad row, or else return whether rows differ in their numbers of negatives."""

    def read(row: Any) -> None:
        rules.row(dataset[int(row)], int(row))

    needs = rules.needs
    lists = [found for name in rules.texts if (found := list_lengths(dataset, name)) is not None]
    counts = sum(lists, np.full(len(dataset), len(rules.texts) - len(lists) - 2, np.int32))
    if needs.scores and rules.label is not None:
        lengths = list_lengths(dataset, rules.label)
        read(0 if lengths is None else ((lengths != counts + 1) | rows_not_finite(dataset, rules.label)).argmax())
    if not lists or len(rules.texts) <= 2:
        return False
    counts = counts if most_negatives is None else counts.clip(max=most_negatives)
    fewest, most = int(counts.argmin()), int(counts.argmax())
    read(fewest)
    if needs.even and counts[fewest] != counts[most]:
        raise ValueError(
            f"Row {fewest} of {rules.title} has {counts[fewest]} negatives and row {most} has {counts[most]}, but "
            f"{needs.loss} needs equally many in all rows. Give fit negatives_per_row={counts[fewest]}, or use "
            "GatheredInBatchNegativesLoss(model, include_hard_negatives=True)."
        )
    return bool(counts[fewest] != counts[most])
