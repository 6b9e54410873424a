"""The rules that choose a query's negatives among its candidates. They are those of `mine_hard_negatives`."""

from __future__ import annotations

import random
from collections import Counter
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np

from ..readers.pairs.text_forms import CopyDetector
from ..utils.checks import checked_count, checked_real
from .candidates import Candidates
from .texts import QueryLinks, TextSummary

_USUAL_POSITIVES = 10  # a query with more positives does not deepen the other queries' search
_CANDIDATES_PER_FILTERED_NEGATIVE = 10
_DEEPEST_RANK = 1 << 60
_COPY = "a positive in another form"


class RankPlan(NamedTuple):
    """How far down its ranking each query looks, from query 1 on."""

    range_max: np.ndarray
    depths: np.ndarray  # how many passages the search must find, of which some will be positives


@dataclass(frozen=True)
class SelectionRules:
    """Which candidates become negatives. `mine_negatives` describes each rule."""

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
        if self.min_score is not None and self.max_score is not None and self.min_score > self.max_score:
            raise ValueError("`min_score` is above `max_score`, so no passage could be a negative. Change either.")
        if self.sampling_strategy not in ("top", "random"):
            raise ValueError(f"sampling_strategy must be 'top' or 'random', got {self.sampling_strategy!r}.")

    @property
    def stored_name(self) -> str:
        """The text that stands for these rules in the digest of stored rows."""
        values = ", ".join(f"{name}={value!r}" for name, value in asdict(self).items())
        return f"Rules({values})"

    def plan_ranks(self, summary: TextSummary, has_teacher: bool) -> RankPlan:
        """Choose each query's `range_max`, and the depth of its search.

        Upstream gives every query room for the most positives that any has. Here a query with many is not counted for
        the others.
        """
        positives = summary.positives
        most_usual_positives = positives[positives <= _USUAL_POSITIVES].max(initial=1)
        room_for_positives = np.maximum(positives, most_usual_positives)
        if self.range_max is None:
            range_max = self.range_min + self._candidates_needed(has_teacher) + room_for_positives
        else:
            range_max = np.full_like(room_for_positives, min(self.range_max, _DEEPEST_RANK))
        room_for_the_query = 1
        return RankPlan(range_max, range_max + room_for_positives + room_for_the_query + summary.copies)

    def _candidates_needed(self, has_teacher: bool) -> int:
        filters = [self.absolute_margin, self.relative_margin, self.max_score]
        if has_teacher:  # by the model's own scores, a deeper search finds only more that are below `min_score`
            filters.append(self.min_score)
        if any(value is not None for value in filters):
            return _CANDIDATES_PER_FILTERED_NEGATIVE * self.num_negatives
        return self.num_negatives


class _Ranking:
    """A query's candidates that no rule has removed yet, best first. `removed` counts the others by rule."""

    def __init__(self, row: Candidates, removed: Counter[str]) -> None:
        self._row = row
        self._removed = removed
        self.places = np.lexsort((row.passages[: row.found], -row.scores[: row.found]))  # in the row

    @property
    def passages(self) -> np.ndarray:
        return self._row.passages[self.places]

    @property
    def scores(self) -> np.ndarray:
        return self._row.scores[self.places]

    @property
    def ranks(self) -> np.ndarray:
        return np.arange(len(self.places))

    def remove(self, rule: str, is_unwanted: np.ndarray) -> None:
        self._removed[rule] += int(is_unwanted.sum())
        self.places = self.places[~is_unwanted]

    def remove_if_any(self, rule: str, is_unwanted: np.ndarray) -> None:
        """Apply a rule that the report names only if it has removed something."""
        if is_unwanted.any():
            self.remove(rule, is_unwanted)


@dataclass(frozen=True)
class NegativeSelector:
    """Applies the rules to one query's candidates at a time."""

    rules: SelectionRules
    range_max: np.ndarray  # of each query, from query 1 on
    copies: CopyDetector
    baseline: float = 0.0  # the score from which `relative_margin` measures the positive's

    def select_given(self, row: Candidates, links: QueryLinks) -> list[int]:
        """Return the places in the row of the given negatives, without those that are a positive or the query."""
        barred = {*links.positive_forms, *links.query_forms}
        first_place = row.found + len(links.positives)
        return [place for place, passage in enumerate(links.negatives, first_place) if passage not in barred]

    def select_mined(self, row: Candidates, links: QueryLinks, removed: Counter[str]) -> list[int]:
        """Return the places in the row of the mined negatives, and count in `removed` what each rule removes."""
        rules = self.rules
        range_max = int(self.range_max[row.query - 1])
        positive_scores = row.scores[row.found : row.found + len(links.positives)]

        ranking = _Ranking(row, removed)
        self._remove_linked(ranking, links)
        self._remove_by_score(ranking, positive_scores.min())
        needed = range_max if rules.sampling_strategy == "random" else rules.range_min + rules.num_negatives
        ranking.remove_if_any(_COPY, self._find_copies(ranking.passages, links.positives, needed))
        ranking.remove("range_max", ranking.ranks >= range_max)
        ranking.remove("range_min", ranking.ranks < rules.range_min)

        chosen = self._sample(ranking.places.tolist(), row.query)
        removed["not needed"] += len(ranking.places) - len(chosen)
        return chosen

    @staticmethod
    def _remove_linked(ranking: _Ranking, links: QueryLinks) -> None:
        ranking.remove("known positive", np.isin(ranking.passages, links.positives))
        ranking.remove("the query itself", np.isin(ranking.passages, links.query_forms))
        ranking.remove_if_any(_COPY, np.isin(ranking.passages, links.positive_forms))
        if links.negatives:
            ranking.remove("given already", np.isin(ranking.passages, links.negatives))

    def _remove_by_score(self, ranking: _Ranking, positive_score: np.float32) -> None:
        rules = self.rules
        if rules.absolute_margin is not None:
            ranking.remove("absolute_margin", ranking.scores + rules.absolute_margin > positive_score)
        if rules.relative_margin is not None:
            highest_score = positive_score - abs(positive_score - self.baseline) * rules.relative_margin
            ranking.remove("relative_margin", ranking.scores > highest_score)
        if rules.max_score is not None:
            ranking.remove("max_score", ranking.scores > rules.max_score)
        if rules.min_score is not None:
            ranking.remove("min_score", ranking.scores < rules.min_score)

    def _find_copies(self, passages: np.ndarray, positives: list[int], needed: int) -> np.ndarray:
        """Mark the passages that repeat a positive, reading only until `needed` others are found."""
        marks = np.zeros(len(passages), bool)
        others = 0
        for place, is_copy in enumerate(self.copies.among(passages.tolist(), positives)):
            if is_copy:
                marks[place] = True
            else:
                others += 1
            if others == needed:
                break
        return marks

    def _sample(self, places: list[int], query: int) -> list[int]:
        """Take `num_negatives` of the places, in their order. A query's draw does not depend on any other query."""
        count = self.rules.num_negatives
        if self.rules.sampling_strategy == "top" or len(places) <= count:
            return places[:count]
        generator = random.Random(f"{self.rules.seed} {query}")
        drawn = generator.sample(range(len(places)), count)
        return [places[rank] for rank in sorted(drawn)]
