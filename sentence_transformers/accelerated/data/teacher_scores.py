"""Labels that are a teacher's scores: one for a row's positive, and one for each of its negatives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor


class TeacherScores(tuple[float, ...]):
    """A label that has been checked, and whose entries stay with their texts."""


def is_list_label(label: object) -> bool:
    """Whether a label holds several values, as a list, a tuple, an array or a tensor."""
    return isinstance(label, list | tuple) or getattr(label, "ndim", 0) > 0


def check_scores(texts: Sequence[object], label: Any, where: str) -> TeacherScores:
    """Return the label if it has a finite score for each text after the query. `where` names the row in errors."""
    values = label.tolist() if hasattr(label, "tolist") else label
    where = f"{where}, whose query is {texts[0]!r:.60},"
    if not is_list_label(values) or len(values) != len(texts) - 1:
        found = f"{len(values)} scores" if is_list_label(values) else f"the label {values!r:.40}"
        raise ValueError(
            f"{where} has {found}. With teacher_weight, its label must be a list of {len(texts) - 1}: a score for its "
            f"positive, and one for each of its {len(texts) - 2} negatives."
        )
    for value in values:
        if not (isinstance(value, Real) and math.isfinite(value)):
            is_nan = isinstance(value, Real) and math.isnan(value)
            shown = "NaN" if is_nan else repr(value)
            raise ValueError(f"{where} has {shown:.40} among its teacher scores.")
    return TeacherScores(map(float, values))


def pad_scores(labels: Sequence[Sequence[float]], model: SentenceTransformer) -> Tensor:
    """Stack lists of any length, with -inf where a row has no more texts."""
    width = max(len(label) for label in labels)
    if width == model.get_embedding_dimension():  # MatryoshkaLoss would take the scores for vectors, and cut them
        width += 1
    padded = [list(label) + [-math.inf] * (width - len(label)) for label in labels]
    return torch.tensor(padded, dtype=torch.float32)
