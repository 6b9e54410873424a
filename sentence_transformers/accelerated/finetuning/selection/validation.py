"""Measuring a model on the validation pairs. It runs on the main process, and the other ranks may encode for it.

A query's rivals are the other validation queries' answers, and not passages that were trained on or mined. A model
treats passages that it has trained on differently, and any change of a model seems to gain on the ones that it had
wrongly ranked first.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.model import BaseModel
from torch import nn

from ...readers.pairs.pair_reader import Pair
from ...readers.pairs.text_forms import without_prompt, words_key
from .evidence import MOST_SHARPNESS, Measurement, limit_sharpness, measure_grading, measure_ranking

_GIVEN_NEGATIVES = 2  # of each pair
_RERANKED_PASSAGES = 5


class Validation(ABC):
    """Held-out pairs, on which models are compared."""

    size: int  # how many queries or graded pairs can be measured

    @abstractmethod
    def measure(self, model: BaseModel) -> Measurement:
        """Measure the model. The first call must be for the starting model."""


def check_finite(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise ValueError(
            "The model's scores are not finite. If training diverged, lower `learning_rate` and "
            "`embedding_learning_rate`."
        )
    return scores


def predict_logits(model: CrossEncoder, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
    if not pairs:
        return np.zeros(0)
    return check_finite(np.asarray(model.predict(list(pairs), activation_fn=nn.Identity(), show_progress_bar=False)))


def _encode(model: SentenceTransformer, texts: Iterable[str], role: str, prompts: Mapping[str, str]) -> np.ndarray:
    encode = model.encode_query if role == "query" else model.encode_document
    bare_texts = [without_prompt(str(text), prompts[role]) for text in texts]
    return check_finite(encode(bare_texts, prompt=prompts[role], show_progress_bar=False))


class _Judgements:
    """Which of the pairs' distinct passages answer which query. The positives come first, and then the negatives."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        pairs = [pair for pair in pairs if words_key(pair.query) != words_key(pair.positive)]  # which prove nothing
        passages = {words_key(pair.positive): pair.positive for pair in pairs}
        self.positive_count = len(passages)
        answers = defaultdict[str, set[bytes]](set)
        for pair in pairs:
            answers[pair.query].add(words_key(pair.positive))
            for text in pair.negatives[:_GIVEN_NEGATIVES]:
                passages.setdefault(words_key(text), text)
        self.passages = list(passages.values())

        self.queries = list(answers)
        self.is_positive = np.zeros((len(answers), len(passages)), bool)
        self.is_negative = np.ones_like(self.is_positive)
        column_of = {key: column for column, key in enumerate(passages)}
        for row, (query, keys) in enumerate(answers.items()):
            self.is_positive[row, [column_of[key] for key in keys]] = True
            if words_key(query) in column_of:
                self.is_negative[row, column_of[words_key(query)]] = False
        self.is_negative &= ~self.is_positive
        self.keep_queries(self.is_negative[:, : self.positive_count].any(axis=1))

    def keep_queries(self, is_kept: ArrayLike) -> None:
        is_kept = np.asarray(is_kept)
        self.queries = [query for query, keeps in zip(self.queries, is_kept) if keeps]
        self.is_positive = self.is_positive[is_kept]
        self.is_negative = self.is_negative[is_kept]

    def measure(self, scores: np.ndarray, **options: Any) -> Measurement:
        """Measure the scores of all queries for the first passages. `options` go to `measure_ranking`."""
        return measure_ranking(scores, *self._judge_first(scores.shape[1]), **options)

    def limit_sharpness(self, start_scores: np.ndarray) -> float:
        return limit_sharpness(start_scores, *self._judge_first(start_scores.shape[1]))

    def _judge_first(self, passage_count: int) -> tuple[np.ndarray, np.ndarray]:
        return self.is_positive[:, :passage_count], self.is_negative[:, :passage_count]

    def count_usable_passages(self, scores: np.ndarray) -> int:
        """Leave out the given negatives unless the pairs match: a model could tell them from any random positives."""
        do_pairs_match = self.measure(scores[:, : self.positive_count]).is_above_random
        return len(self.passages) if do_pairs_match else self.positive_count


class DenseValidation(Validation):
    """Ranks the validation passages for each validation query, at each size of vector."""

    def __init__(
        self, pairs: Sequence[Pair], prompts: Mapping[str, str], sizes: Sequence[int | None], limits_sharpness: bool
    ) -> None:
        self._limits_sharpness = limits_sharpness
        self._judgements = _Judgements(pairs)
        self._prompts = prompts
        self._sizes = sizes
        # The starting model's scores decide these two.
        self._passage_count: int | None = None
        self._sharpness_limits = [MOST_SHARPNESS] * len(sizes)
        self.size = len(self._judgements.queries)

    def measure(self, model: BaseModel) -> Measurement:
        judgements = self._judgements
        queries = _encode(model, judgements.queries, "query", self._prompts)
        passages = _encode(model, judgements.passages[: self._passage_count], "document", self._prompts)
        all_scores = [model.similarity(queries[:, :size], passages[:, :size]).numpy() for size in self._sizes]
        if self._passage_count is None:
            self._passage_count = judgements.count_usable_passages(all_scores[0])
            all_scores = [scores[:, : self._passage_count] for scores in all_scores]
            if self._limits_sharpness:
                self._sharpness_limits = [judgements.limit_sharpness(scores) for scores in all_scores]
        parts = [
            judgements.measure(scores, both_ways=True, most_sharpness=limit)
            for scores, limit in zip(all_scores, self._sharpness_limits)
        ]
        return Measurement.average(parts)


class RerankerValidation(Validation):
    """Reranks the validation passages that a retriever finds first.

    A positive that it misses is not added. On mismatched pairs, a reranker would learn that the odd one out is right.
    """

    def __init__(self, pairs: Sequence[Pair], retriever: SentenceTransformer, prompts: Mapping[str, str]) -> None:
        judgements = _Judgements(pairs)
        self._judgements = judgements
        self.size = 0
        if not judgements.queries:
            return
        queries = _encode(retriever, judgements.queries, "query", prompts)
        scores = retriever.similarity(queries, _encode(retriever, judgements.passages, "document", prompts)).numpy()
        # The queries that remain below would hide the mismatched ones.
        self._are_pairs_sound = judgements.measure(scores[:, : judgements.positive_count]).are_pairs_sound
        counts = judgements.is_positive | judgements.is_negative
        counts[:, judgements.count_usable_passages(scores) :] = False
        ranks = np.where(counts, -scores, np.inf).argsort(axis=1, kind="stable").argsort(axis=1)
        is_found = counts & (ranks < _RERANKED_PASSAGES)
        judgements.is_positive &= is_found
        judgements.is_negative &= is_found
        judgements.keep_queries(judgements.is_positive.any(axis=1) & judgements.is_negative.any(axis=1))
        self.size = len(judgements.queries)

    def measure(self, model: BaseModel) -> Measurement:
        judgements = self._judgements
        rows, columns = np.nonzero(judgements.is_positive | judgements.is_negative)
        pairs = [(judgements.queries[row], str(judgements.passages[column])) for row, column in zip(rows, columns)]
        scores = np.zeros(judgements.is_positive.shape)
        scores[rows, columns] = predict_logits(model, pairs)
        return replace(judgements.measure(scores), are_pairs_sound=self._are_pairs_sound)


class GradedValidation(Validation):
    """Compares the model's scores of some pairs with their grades."""

    def __init__(self, pairs: Sequence[Pair], prompts: Mapping[str, str], sizes: Sequence[int | None]) -> None:
        self._pairs = pairs
        self._prompts = prompts
        self._sizes = sizes
        self.size = len(pairs)

    def measure(self, model: BaseModel) -> Measurement:
        return Measurement.average(self.measure_each_size(model))

    def measure_each_size(self, model: BaseModel) -> list[Measurement]:
        grades = np.array([pair.scores[0] for pair in self._pairs])
        if isinstance(model, CrossEncoder):
            texts = [(pair.query, str(pair.positive)) for pair in self._pairs]
            return [measure_grading(predict_logits(model, texts), grades)]
        first = _encode(model, (pair.query for pair in self._pairs), "query", self._prompts)
        second = _encode(model, (pair.positive for pair in self._pairs), "document", self._prompts)
        all_scores = [model.similarity_pairwise(first[:, :size], second[:, :size]) for size in self._sizes]
        return [measure_grading(scores.numpy(), grades) for scores in all_scores]
