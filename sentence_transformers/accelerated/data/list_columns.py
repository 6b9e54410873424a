"""Searching a `Dataset`'s lists of negatives and of scores for a bad row, before the first step."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .arrow import find_non_finite_rows, list_lengths
from .dataset_rows import ColumnRules

if TYPE_CHECKING:
    from datasets import Dataset


def check_lists(dataset: Dataset, rules: ColumnRules, most_negatives: int | None = None) -> bool:
    """Name the first bad row, or else return whether rows differ in their numbers of negatives.

    The Arrow table shows which row is the most suspect, and `rules` then reads that row and raises the error.
    """
    lengths_by_column = [list_lengths(dataset, name) for name in rules.texts]
    text_counts = np.zeros(len(dataset), np.int64)
    for lengths in lengths_by_column:
        text_counts += 1 if lengths is None else lengths
    negative_counts = text_counts - 2

    if rules.needs.scores and rules.label is not None:
        suspect = _find_row_with_bad_scores(dataset, rules.label, negative_counts)
        rules.row(dataset[suspect], suspect)

    has_lists = any(lengths is not None for lengths in lengths_by_column)
    if not has_lists or len(rules.texts) <= 2:
        return False
    if most_negatives is not None:
        negative_counts = negative_counts.clip(max=most_negatives)
    shortest_row = int(negative_counts.argmin())
    longest_row = int(negative_counts.argmax())
    rules.row(dataset[shortest_row], shortest_row)
    fewest = int(negative_counts[shortest_row])
    most = int(negative_counts[longest_row])
    if rules.needs.even and fewest != most:
        raise ValueError(
            f"Row {shortest_row} of {rules.title} has {fewest} negatives and row {longest_row} has {most}, but "
            f"{rules.needs.loss} needs equally many in all rows. Give fit negatives_per_row={fewest}, or use "
            "GatheredInBatchNegativesLoss(model, include_hard_negatives=True)."
        )
    return fewest != most


def _find_row_with_bad_scores(dataset: Dataset, column: str, negative_counts: np.ndarray) -> int:
    """Return the first row without a finite score for its positive and each negative, or 0 if there is none."""
    score_counts = list_lengths(dataset, column)
    if score_counts is None:
        return 0
    is_bad = (score_counts != negative_counts + 1) | find_non_finite_rows(dataset, column)
    return int(is_bad.argmax())
