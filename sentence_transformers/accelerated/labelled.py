"""Turning texts with class labels into rows for `HardNegativesLoss`."""

from __future__ import annotations

import random
from collections.abc import Hashable, Iterable

from sentence_transformers import InputExample

from .utils.checks import checked_count
from .utils.logging import logger


def rows_from_labels(
    texts: Iterable[str], labels: Iterable[object], negatives: int = 24, seed: int = 0
) -> list[InputExample]:
    """Build a row `[text, another text of its class, texts of other classes, ...]` for each distinct text.

    A text that occurs under several labels belongs to all those classes, and is a negative for none of them. A text
    that is alone in its class gets no row. The rows depend on the arguments alone, so all ranks build the same.
    Spaces around a label do not count, and a missing or empty label is refused.
    """
    checked_count("negatives", negatives)
    classes_of = _classes_by_text(list(texts), list(labels))
    members: dict[Hashable, list[str]] = {}
    for text, classes in classes_of.items():
        for label in classes:
            members.setdefault(label, []).append(text)
    if len(members) < 2:
        raise ValueError(f"The labels name {len(members)} class(es); negatives need at least two.")
    draws = random.Random(seed)
    rows = []
    sampler = _NegativeSampler(classes_of, draws)
    for text, classes in classes_of.items():
        shared = [label for label in classes if len(members[label]) > 1]
        if not shared:
            continue
        first, second = draws.sample(members[draws.choice(shared)], 2)
        positive = second if first == text else first
        largest_first = sorted(classes, key=lambda label: -len(members[label]))
        rows.append(InputExample(texts=[text, positive, *sampler.draw(largest_first, negatives)]))
    if not rows:
        raise ValueError("No class has two different texts, so no text has a positive.")
    if len(rows) < len(classes_of):
        logger.warning(f"{len(classes_of) - len(rows)} texts are alone in their class, and serve as negatives only.")
    return rows


class _NegativeSampler:
    """Draws texts outside given classes by rejection sampling."""

    def __init__(self, classes_of: dict[str, dict[Hashable, None]], draws: random.Random) -> None:
        self._classes_of = classes_of
        self._draws = draws
        # For some combinations of classes, the texts that belong to none of them.
        self._outside: dict[tuple[Hashable, ...], list[str]] = {(): list(classes_of)}

    def draw(self, classes: list[Hashable], count: int) -> list[str]:
        """Draw `count` distinct texts of none of `classes`, which come largest first, or all if there are fewer.

        When too many draws are rejected, the largest class leaves the pool. Large classes are few, so the pools
        without them are shared by many texts.
        """
        pool = self._outside[()]
        for depth, label in enumerate(classes):
            attempts = (2 * count + 8) * 4**depth
            tried = self._draws.sample(pool, min(len(pool), attempts))
            found = [text for text in tried if self._classes_of[text].keys().isdisjoint(classes)]
            if len(found) >= count:
                return found[:count]
            excluded = tuple(classes[: depth + 1])
            if excluded not in self._outside:
                self._outside[excluded] = [text for text in pool if label not in self._classes_of[text]]
            pool = self._outside[excluded]
        return self._draws.sample(pool, min(count, len(pool)))


def _classes_by_text(texts: list[object], labels: list[object]) -> dict[str, dict[Hashable, None]]:
    """Return each distinct text's labels as the keys of a dict, which unlike a set keeps their order."""
    if len(texts) != len(labels):
        raise ValueError(f"There are {len(texts)} texts and {len(labels)} labels; each text needs one label.")
    classes: dict[str, dict[Hashable, None]] = {}
    for row, (text, given) in enumerate(zip(texts, labels)):
        label = given.tolist() if hasattr(given, "tolist") else given  # equal tensors do not hash alike
        if not isinstance(text, str):
            raise ValueError(f"The texts have {text!r:.60} in row {row}, in place of a text.")
        if isinstance(label, str | bytes):
            label = label.strip() or None
        if not _is_class_label(label):
            raise ValueError(
                f"The labels have {given!r:.60} in row {row}, in place of a class name or number. "
                f"Label the text {text!r:.60}, or leave it out."
            )
        classes.setdefault(text, {})[label] = None
    return classes


def _is_class_label(label: object) -> bool:
    if label is None or not isinstance(label, Hashable):
        return False
    return (label == label) is True  # NaN gives False, and pandas' NA gives NA
