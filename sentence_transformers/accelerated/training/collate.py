"""Checking training rows, and turning them into features and labels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor

from ..digests import item_id
from ..features import Column
from ..routing import features_of


class Row(NamedTuple):
    texts: tuple[Any, ...]
    label: Any


def as_row(example: Any, where: str) -> Row:
    """The content of an `InputExample`; `where` says in an error which one it was."""
    if not (hasattr(example, "texts") and hasattr(example, "label")):
        raise TypeError(f"{where} is a {type(example).__name__}, not an InputExample(texts=[...], label=...).")
    texts = example.texts
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable) or not (texts := tuple(texts)):
        raise ValueError(f"{where} has texts={example.texts!r:.80}; it needs a list of one or more texts.")
    for position, text in enumerate(texts):
        if text is None or isinstance(text, int | float | bytes):
            shown = "NaN" if isinstance(text, float) and math.isnan(text) else f"{text!r:.80}"
            raise ValueError(f"{where} has {shown} in place of a text, at texts[{position}].")
    label = example.label
    return Row(texts, label.detach().cpu() if isinstance(label, Tensor) else label)


def columns_of(model: SentenceTransformer, rows: Sequence[Row], prompt: str | None = None) -> list[Column]:
    """Tokenise column by column. A column holds the rows that are long enough to reach it; the first gets `prompt`."""
    columns = []
    for position in range(max((len(row.texts) for row in rows), default=0)):
        owners = [index for index, row in enumerate(rows) if position < len(row.texts)]
        texts = [rows[index].texts[position] for index in owners]
        column = Column(features_of(model, texts, position == 0, prompt if position == 0 else None))
        column.text_ids = torch.tensor([item_id(text) for text in texts])
        column.texts, column.prompt = texts, prompt if position == 0 else None
        column.is_query = position == 0
        column.rows = torch.tensor(owners) if len(owners) < len(rows) else None
        columns.append(column)
    return columns


def labels_of(rows: Sequence[Row]) -> Tensor | None:
    labels = [row.label for row in rows]
    if all(label is None for label in labels):
        return None
    try:
        if isinstance(labels[0], Tensor):
            return torch.stack(labels)
        return torch.from_numpy(np.stack(labels)) if isinstance(labels[0], np.ndarray) else torch.tensor(labels)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"A batch's labels must be numbers, or arrays of one shape; got {labels!r:.200}.") from error


def smart_batching_collate(self: SentenceTransformer, batch: Sequence[Any]) -> tuple[list[Column], Tensor | None]:
    """Turn `InputExample`s into features and labels. Rows may hold different numbers of texts."""
    rows = [as_row(example, f"Row {index} of the batch") for index, example in enumerate(batch)]
    return columns_of(self, rows), labels_of(rows)
