"""The rules that choose a query's negatives among its candidates. They are those of `mine_hard_negatives`."""

from __future__ import annotations

import random
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from ..utils.checks import checked_count, checked_real
from .candidates import Candidates
from .texts import Links


@dataclass(frozen=True)
class Rules:
    num_negatives: int
    range_min: int = 0
    range_max: int | None = None
    absolute_margin: float | None = None
    relative_margin: float | None = None
    max_score: float | None = None
    min_score: float | None = None
    sampling_strategy: str = "top"
    seed: int = 0

    def __post_init__(self) -> None:
        checked_count("num_negatives", self.num_negatives)
        checked_count("range_min", self.range_min, least=0)
        checked_count("seed", self.seed, least=0)
        if self.range_max is not None:
            checked_count("range_max", self.range_max, least=self.range_min + self.num_negatives)
        for name in ("absolute_margin", "relative_margin", "max_score", "min_score"):
            checked_real(name, getattr(self, name))
        if self.sampling_strategy not in ("top", "random"):
            raise ValueError(f"sampling_strategy must be 'top' or 'random', got {self.sampling_strategy!r}.")

    def completed(self, most_positives: int, has_teacher: bool) -> tuple[Rules, int]:
        """Return the rules with a `range_max`, and how many passages the search must find for each query."""
        limits = (self.absolute_margin, self.relative_margin, self.max_score, self.min_score if has_teacher else None)
        spare = 10 if any(limit is not None for limit in limits) else 1
        last = self.range_max or self.range_min + spare * self.num_negatives + most_positives
        return replace(self, range_max=last), last + most_positives + 1

    def select(self, row: Candidates, links: Links, removed: Counter[str]) -> list[int]:
        """Return the places of the negatives in the row, given ones first. Count what each rule removes."""
        passages, scores, first_given = row.passages, row.scores, row.found + len(links.positives)
        left = np.lexsort((passages[: row.found], -scores[: row.found]))
        positive = scores[row.found : first_given].min()

        def remove(rule: str, unwanted: np.ndarray) -> None:
            nonlocal left
            removed[rule] += int(unwanted.sum())
            left = left[~unwanted]

        remove("known positive", np.isin(passages[left], links.positives))
        remove("the query itself", np.isin(passages[left], links.same))
        if links.given:
            remove("given already", np.isin(passages[left], links.given))
        if self.absolute_margin is not None:
            remove("absolute_margin", scores[left] + self.absolute_margin > positive)
        if self.relative_margin is not None:
            remove("relative_margin", scores[left] > positive - abs(positive) * self.relative_margin)
        if self.max_score is not None:
            remove("max_score", scores[left] > self.max_score)
        if self.min_score is not None:
            remove("min_score", scores[left] < self.min_score)
        remove("range_max", np.arange(len(left)) >= (self.range_max or len(left)))
        remove("range_min", np.arange(len(left)) < self.range_min)
        kept = left.tolist()
        if self.sampling_strategy == "random" and len(kept) > self.num_negatives:
            drawn = random.Random(f"{self.seed} {row.query}").sample(range(len(kept)), self.num_negatives)
            kept = [kept[place] for place in sorted(drawn)]
        removed["not needed"] += max(0, len(left) - self.num_negatives)
        barred = {*links.positives, *links.same}
        given = [place for place, passage in enumerate(links.given, first_given) if passage not in barred]
        return given + kept[: self.num_negatives]
