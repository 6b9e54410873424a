"""Restoring an order that was shuffled without a seed before `fit`, by the script or by a loader's constructor."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from sentence_transformers.sentence_transformer.datasets import ParallelSentencesDataset, SentenceLabelDataset
from torch import Tensor

from ..digests import item_id
from .loaders import Source


class RowOrder:
    """The order in which a source held its rows when training began."""

    def __init__(self, source: Source) -> None:
        self._rows: Any = source.own_rows
        dataset = getattr(source.loader, "dataset", None)
        if isinstance(dataset, SentenceLabelDataset):
            self._rows = dataset.label_range
        if isinstance(dataset, ParallelSentencesDataset):  # its sets of strings iterate differently in each process
            for pairs in dataset.datasets:
                pairs[:] = [(text, sorted(translations)) for text, translations in pairs]
        self.ids = torch.tensor([] if self._rows is None else [row_id(row) for row in self._rows], dtype=torch.int64)

    def restore(self, ids: Tensor) -> bool:
        """Does nothing, and returns False, unless the source holds the same rows as then."""
        now, then = self.ids.sort(stable=True), ids.sort(stable=True)
        if (same := torch.equal(now.values, then.values)) and len(ids):
            rows = list(self._rows)
            self._rows[:] = [rows[index] for index in now.indices[then.indices.argsort()].tolist()]
            self.ids = ids
        return same


def row_id(row: Any) -> int:
    if isinstance(row, str | np.integer):
        return item_id(str(row))
    label = getattr(row, "label", None)
    texts = [text for text in getattr(row, "texts", None) or () if isinstance(text, str)]
    return item_id(repr((texts, float(label) if isinstance(label, int | float | np.number) else None)))
