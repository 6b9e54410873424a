"""Labels that are a teacher's scores: one for a row's positive, and one for each of its negatives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor


class Scores(tuple[float, ...]):
    """A label that has been checked, and whose entries stay with their texts."""


def is_list(label: Any) -> bool:
    return isinstance(label, list | tuple) or getattr(label, "ndim", 0) > 0


def checked_scores(texts: Sequence[Any], label: Any, where: str) -> Scores:
    values = label.tolist() if hasattr(label, "tolist") else label
    where = f"{where}, whose query is {texts[0]!r:.60},"
    if not is_list(values) or len(values) != len(texts) - 1:
        found = f"{len(values)} scores" if is_list(values) else f"the label {values!r:.40}"
        raise ValueError(
            f"{where} has {found}. With teacher_weight, its label must be a list of {len(texts) - 1}: a score for its "
            f"positive, and one for each of its {len(texts) - 2} negatives."
        )
    for value in values:
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise ValueError(f"{where} has {'NaN' if value != value else repr(value):.40} among its teacher scores.")
    return Scores(map(float, values))


def padded_scores(labels: Sequence[Sequence[float]], model: Any) -> Tensor:
    """Stack lists of any length, with -inf where a row has no more texts."""
    width = max(map(len, labels))
    width += width == model.get_embedding_dimension()  # MatryoshkaLoss would take them for vectors, and cut them
    return torch.tensor([[*label, *[-math.inf] * (width - len(label))] for label in labels], dtype=torch.float32)
