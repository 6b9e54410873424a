"""A training row: checking an `InputExample`, and sampling some of a row's negatives."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..digests import item_id
from .teacher_scores import TeacherScores, check_scores, is_list_label


class Row(NamedTuple):
    """A checked training example. A text is a string, or any other input that the model takes, such as an image."""

    texts: tuple[object, ...]
    label: Any

    def strings(self) -> list[str]:
        """Return the texts that are strings."""
        return [text for text in self.texts if isinstance(text, str)]


Batch = list[list[Row]]  # a global batch, as the runs of rows that the user's loader made of it


@dataclass(frozen=True)
class RowNeeds:
    """What a loss needs of each row."""

    loss: str  # its name, for messages
    texts: int  # at least so many
    label: bool
    even: bool  # all rows must have the same number of texts
    scores: bool = False  # the label is a teacher's scores
    ignores_label: bool = False

    def adapt_label(self, row: Row, where: str) -> Row:
        """Check a teacher's scores, or drop a list that the loss would not read. `where` names the row in errors."""
        if self.scores:
            return row._replace(label=check_scores(row.texts, row.label, where))
        if self.ignores_label and is_list_label(row.label):
            return row._replace(label=0)
        return row


def check_example(example: object, where: str) -> Row:
    """Check an `InputExample` and return its content. `where` names the example in errors."""
    if not (hasattr(example, "texts") and hasattr(example, "label")):
        raise TypeError(f"{where} is a {type(example).__name__}, not an InputExample(texts=[...], label=...).")
    given = example.texts
    is_collection = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    texts = tuple(given) if is_collection else ()
    if not texts:
        raise ValueError(f"{where} has texts={given!r:.80}; it needs a list of one or more texts.")
    for position, text in enumerate(texts):
        if text is None or isinstance(text, int | float | bytes):
            shown = "NaN" if isinstance(text, float) and math.isnan(text) else f"{text!r:.80}"
            raise ValueError(f"{where} has {shown} in place of a text, at texts[{position}].")
    label = example.label
    if isinstance(label, Tensor):
        label = label.detach().cpu()
    return Row(texts, label)


def sample_negatives(batches: list[Batch], count: int | None, seed: int | None) -> list[Batch]:
    """Cut each row down to at most `count` distinct negatives: drawn at random, or without a seed the first ones."""
    if count is None:
        return batches
    draws = None if seed is None else random.Random(seed)
    return [_sample_batch_negatives(batch, count, draws) for batch in batches]


def _sample_batch_negatives(batch: Batch, count: int, draws: random.Random | None) -> Batch:
    runs = []
    for run in batch:
        runs.append([sample_row_negatives(row, count, draws) for row in run])
    return runs


def sample_row_negatives(row: Row, count: int, draws: random.Random | None) -> Row:
    """Keep at most `count` distinct negatives that differ from the positive: without `draws`, the first ones."""
    if len(row.texts) <= 2:
        return row
    has_scores = isinstance(row.label, TeacherScores)
    if not has_scores and np.ndim(row.label):
        raise ValueError(
            "negatives_per_row would separate a row's texts from its list of labels. Give negatives_per_row as a "
            "dict that names the other objectives."
        )
    query, *documents = row.texts  # the positive and the negatives, in the order of a teacher's scores
    place_by_id = {item_id(negative): place for place, negative in enumerate(documents[1:], start=1)}
    place_by_id.pop(item_id(documents[0]), None)
    candidates = list(place_by_id.values())
    chosen = candidates[:count] if draws is None else draws.sample(candidates, min(count, len(candidates)))
    places = [0, *chosen]
    kept_documents = [documents[place] for place in places]
    label = TeacherScores(row.label[place] for place in places) if has_scores else row.label
    return Row((query, *kept_documents), label)
