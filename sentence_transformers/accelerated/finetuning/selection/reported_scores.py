"""Scoring a model on the test set, which the result reports. All ranks do this together."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.model import BaseModel

from ...corpus.vectors import NotFiniteError
from ...jobs.context import JobContext
from ...retrieval.rankings import Rankings
from ...retrieval.retrieval_set import RetrievalSet
from ...retrieval.scorer import RetrievalScorer
from .selector import run_with_all_ranks
from .validation import GradedValidation, predict_logits

RERANKED_PASSAGES = 20
SizeScores = list[list[float]]  # each query's score, for the whole vectors and then for each smaller size


class ReportedScorer(ABC):
    @abstractmethod
    def score(self, model: BaseModel) -> SizeScores:
        """Return the model's scores on every rank."""


@dataclass(frozen=True)
class DenseScorer(ReportedScorer):
    """Gives each query's nDCG@10 in a search of all passages."""

    context: JobContext
    test_set: RetrievalSet
    prompts: Mapping[str, str]
    sizes: Sequence[int | None] = (None,)

    def score(self, model: BaseModel) -> SizeScores:
        return [rankings.score_queries() for rankings in self.rank(model)]

    def rank(self, model: SentenceTransformer) -> list[Rankings]:
        with self.context.start_workers(model) as pool:
            scorer = RetrievalScorer(model, self.prompts, pool, self.context.accelerator)
            try:
                return scorer.rank_at_sizes(self.test_set, self.sizes)
            except NotFiniteError:
                raise ValueError(
                    "The model's vectors are not finite. If training diverged, lower `learning_rate` and "
                    "`embedding_learning_rate`."
                ) from None


@dataclass(frozen=True)
class RerankerScorer(ReportedScorer):
    """Gives each query's nDCG@10 after the model has reranked the retriever's first passages."""

    search: DenseScorer
    retriever: SentenceTransformer

    @cached_property
    def _rankings(self) -> Rankings:
        (rankings,) = self.search.rank(self.retriever)
        return rankings

    def score(self, model: CrossEncoder) -> SizeScores:
        group = self.search.context.group
        all_texts = self._rankings.read_best_texts(RERANKED_PASSAGES)
        pairs = [(query, text) for query, texts in zip(self.search.test_set.queries, all_texts) for text in texts]
        own_scores = predict_logits(model, pairs[group.rank :: group.size])
        scores = np.zeros(len(pairs))
        for rank, their_scores in enumerate(group.all_gather_object(own_scores)):
            scores[rank :: group.size] = their_scores
        ends = np.cumsum([len(texts) for texts in all_texts])
        return [self._rankings.reranked(np.split(scores, ends[:-1])).score_queries()]


@dataclass(frozen=True)
class GradedScorer(ReportedScorer):
    """Gives each graded pair's part in Spearman's correlation, which is their mean."""

    context: JobContext
    pairs: GradedValidation

    def score(self, model: BaseModel) -> SizeScores:
        measurements = run_with_all_ranks(self.context, model, lambda: self.pairs.measure_each_size(model))
        return [measurement.scores.tolist() for measurement in measurements]
