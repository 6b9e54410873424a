"""Turning texts with class labels into rows for `HardNegativesLoss`."""

from __future__ import annotations

import random
from collections.abc import Hashable, Iterable
from typing import Any

from sentence_transformers import InputExample

from .log import logger
from .losses.global_mean import checked_count


def rows_from_labels(
    texts: Iterable[str], labels: Iterable[Any], negatives: int = 24, seed: int = 0
) -> list[InputExample]:
    """A row `[text, another text of its class, texts of other classes, ...]` for each distinct text.

    A text that occurs under several labels belongs to all those classes, and is a negative for none of them. A text
    that is alone in its class gets no row. The rows depend on the arguments alone, so all ranks build the same.
    """
    checked_count("negatives", negatives)
    classes_of = _classes_by_text(list(texts), list(labels))
    members: dict[Hashable, list[str]] = {}
    for text, classes in classes_of.items():
        for label in classes:
            members.setdefault(label, []).append(text)
    if len(members) < 2:
        raise ValueError(f"The labels name {len(members)} class(es); negatives need at least two.")
    draws, rows, everything = random.Random(seed), [], list(classes_of)
    outsiders: dict[tuple[Hashable, ...], list[str]] = {}
    for text, classes in classes_of.items():
        shared = [label for label in classes if len(members[label]) > 1]
        if not shared:
            continue
        positive = next(other for other in draws.sample(members[draws.choice(shared)], 2) if other != text)
        tried = draws.sample(everything, min(len(everything), 2 * negatives + 8))
        others = [other for other in tried if classes_of[other].keys().isdisjoint(classes)]
        if len(others) < negatives:  # a large class, of which there can be only a few
            if (key := tuple(classes)) not in outsiders:
                outsiders[key] = [other for other in everything if classes_of[other].keys().isdisjoint(classes)]
            others = draws.sample(outsiders[key], min(negatives, len(outsiders[key])))
        rows.append(InputExample(texts=[text, positive, *others[:negatives]]))
    if not rows:
        raise ValueError("No class has two different texts, so no text has a positive.")
    if len(rows) < len(everything):
        logger.warning(f"{len(everything) - len(rows)} texts are alone in their class, and serve as negatives only.")
    return rows


def _classes_by_text(texts: list[Any], labels: list[Any]) -> dict[str, dict[Hashable, None]]:
    if len(texts) != len(labels):
        raise ValueError(f"There are {len(texts)} texts and {len(labels)} labels; each text needs one label.")
    classes: dict[str, dict[Hashable, None]] = {}
    for row, (text, given) in enumerate(zip(texts, labels)):
        label = given.tolist() if hasattr(given, "tolist") else given  # equal tensors do not hash alike
        if not isinstance(text, str):
            raise ValueError(f"The texts have {text!r:.60} in row {row}, in place of a text.")
        if label is None or not isinstance(label, Hashable) or (label == label) is not True:
            raise ValueError(f"The labels have {label!r:.60} in row {row}, in place of a class name or number.")
        classes.setdefault(text, {})[label] = None
    return classes
