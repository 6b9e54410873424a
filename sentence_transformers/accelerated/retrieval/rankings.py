"""Each query's best passages, as a model has ranked them, and the metrics of that order."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from .metrics import METRICS, NDCG, score_ranking
from .passage_table import PassageTable
from .retrieval_set import RetrievalSet


@dataclass(frozen=True)
class Rankings:
    """What a search of a `RetrievalSet` has found, and how it ran."""

    retrieval_set: RetrievalSet
    table: PassageTable
    numbers: np.ndarray  # of each query's passages in the table, best first; -1 where there are too few
    texts_a_second: float
    runtime: str
    prompts: dict[str, str]

    def score(self) -> dict[str, list[float]]:
        """Return each query's metrics. The queries without a relevant passage come last."""
        retrieval_set = self.retrieval_set
        by_query: dict[str, list[float]] = {metric: [] for metric in METRICS}
        for query, (numbers, gains) in enumerate(zip(self.numbers, retrieval_set.gains)):
            ranked_ids = [self.table.judged_ids.get(number) for number in numbers.tolist()]
            own_id = retrieval_set.query_ids[query] if retrieval_set.query_ids else None
            if own_id is not None and own_id not in gains and own_id in ranked_ids:
                ranked_ids.remove(own_id)
            for metric, score in score_ranking(ranked_ids, gains).items():
                by_query[metric].append(score)
        return {metric: scores + [0.0] * retrieval_set.unanswerable for metric, scores in by_query.items()}

    def score_queries(self) -> list[float]:
        """Return the nDCG@10 of each query that has a relevant passage."""
        return self.score()[NDCG][: len(self.retrieval_set.queries)]

    def read_best_texts(self, depth: int) -> list[list[str]]:
        """Return the texts of each query's best passages."""
        best = self.numbers[:, :depth]
        is_wanted = np.isin(self.table.numbers, best)
        texts = {}
        for row, (_, text) in enumerate(self.retrieval_set.read_passages()):
            if is_wanted[row]:
                texts[int(self.table.numbers[row])] = text
        return [[texts[number] for number in numbers if number >= 0] for numbers in best.tolist()]

    def reranked(self, all_scores: list[np.ndarray]) -> Rankings:
        """Sort each query's first passages by new scores. Equal ones keep their order."""
        numbers = self.numbers.copy()
        for row, scores in zip(numbers, all_scores):
            row[: len(scores)] = row[np.argsort(-scores, kind="stable")]
        return replace(self, numbers=numbers)
