"""The rules that choose a query's negatives among its candidates. They are those of `mine_hard_negatives`."""

from __future__ import annotations

import random
from collections import Counter
from dataclasses import dataclass

import numpy as np

from ..readers.pairs.forms import Copies
from ..utils.checks import checked_count, checked_real
from .candidates import Candidates
from .texts import Links, Summary

_USUAL_POSITIVES = 10  # the most that a query has, for every query's search to allow for them
_DEEPEST = 1 << 60
_COPY = "a positive in another form"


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

    def reach(self, summary: Summary, has_teacher: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's `range_max`, and how many passages the search must find for it.

        Upstream gives every query room for the most positives that any has. Here a query with many is not counted for
        the others.
        """
        usual = summary.positives[summary.positives <= _USUAL_POSITIVES].max(initial=1)
        room = np.maximum(summary.positives, usual)
        limits = (self.absolute_margin, self.relative_margin, self.max_score, self.min_score if has_teacher else None)
        spare = 10 if any(limit is not None for limit in limits) else 1
        if self.range_max is None:
            last_ranks = self.range_min + spare * self.num_negatives + room
        else:
            last_ranks = np.full_like(room, min(self.range_max, _DEEPEST))
        return last_ranks, last_ranks + room + 1 + summary.copies


@dataclass(frozen=True)
class Selection:
    """Applies the rules to one query's candidates at a time."""

    rules: Rules
    last_ranks: np.ndarray  # each query's `range_max`, from query 1 on
    copies: Copies

    def mined(self, row: Candidates, links: Links, removed: Counter[str]) -> list[int]:
        """Return the places of the mined negatives in the row. Count what each rule removes."""
        rules, passages, scores = self.rules, row.passages, row.scores
        left = np.lexsort((passages[: row.found], -scores[: row.found]))
        positive = scores[row.found : row.found + len(links.positives)].min()
        last_rank = int(self.last_ranks[row.query - 1])

        def remove(rule: str, unwanted: np.ndarray, always_shown: bool = True) -> None:
            nonlocal left
            if always_shown or unwanted.any():
                removed[rule] += int(unwanted.sum())
                left = left[~unwanted]

        remove("known positive", np.isin(passages[left], links.positives))
        remove("the query itself", np.isin(passages[left], links.same))
        remove(_COPY, np.isin(passages[left], links.answers), always_shown=False)
        if links.given:
            remove("given already", np.isin(passages[left], links.given))
        if rules.absolute_margin is not None:
            remove("absolute_margin", scores[left] + rules.absolute_margin > positive)
        if rules.relative_margin is not None:
            remove("relative_margin", scores[left] > positive - abs(positive) * rules.relative_margin)
        if rules.max_score is not None:
            remove("max_score", scores[left] > rules.max_score)
        if rules.min_score is not None:
            remove("min_score", scores[left] < rules.min_score)
        needed = last_rank if rules.sampling_strategy == "random" else rules.range_min + rules.num_negatives
        remove(_COPY, self._copies_among(passages[left], links, needed), always_shown=False)
        remove("range_max", np.arange(len(left)) >= last_rank)
        remove("range_min", np.arange(len(left)) < rules.range_min)
        kept = left.tolist()
        if rules.sampling_strategy == "random" and len(kept) > rules.num_negatives:
            drawn = random.Random(f"{rules.seed} {row.query}").sample(range(len(kept)), rules.num_negatives)
            kept = [kept[place] for place in sorted(drawn)]
        removed["not needed"] += max(0, len(left) - rules.num_negatives)
        return kept[: rules.num_negatives]

    def _copies_among(self, passages: np.ndarray, links: Links, needed: int) -> np.ndarray:
        """Mark the passages that repeat a positive, reading only until `needed` others are found."""
        marks = np.zeros(len(passages), bool)
        for place, is_copy in enumerate(self.copies.among(passages.tolist(), links.positives)):
            marks[place] = is_copy
            needed -= not is_copy
            if not needed:
                break
        return marks

    @staticmethod
    def given(row: Candidates, links: Links) -> list[int]:
        """Return the places of the given negatives, without those that are a positive or the query."""
        barred = {*links.answers, *links.same}
        first = row.found + len(links.positives)
        return [place for place, passage in enumerate(links.given, first) if passage not in barred]
