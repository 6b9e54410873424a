"""Measuring how a dense model's scores are spread, so that no setting depends on their scale."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from sentence_transformers.util import cos_sim

_MEASURED_ROWS = 32


@dataclass(frozen=True)
class ScoreScale:
    """What a model makes of a query and an unrelated passage. MiniLM's cosines spread four times as far as e5's."""

    baseline: float  # their mean score, by the model's own similarity
    spread: float  # the standard deviation of their cosines
    typical_length: float  # the geometric mean of the lengths of a query's vector and a passage's

    @classmethod
    def measure(cls, model: SentenceTransformer, rows: Dataset, prompts: Mapping[str, str]) -> ScoreScale:
        """Measure it on some rows, whose first two columns are the queries and the positives."""
        stride = math.ceil(len(rows) / _MEASURED_ROWS)
        queries, positives, *_ = rows[::stride].values()
        query_vectors = model.encode_query(queries, prompt=prompts["query"], show_progress_bar=False)
        positive_vectors = model.encode_document(positives, prompt=prompts["document"], show_progress_bar=False)
        length = math.sqrt(_mean_length(query_vectors) * _mean_length(positive_vectors))
        if len(queries) == 1:
            return cls(0.0, 0.0, length or 1.0)
        is_unrelated = ~np.eye(len(queries), dtype=bool)
        scores = model.similarity(query_vectors, positive_vectors).numpy()[is_unrelated]
        cosines = cos_sim(query_vectors, positive_vectors).numpy()[is_unrelated]
        return cls(float(scores.mean()), float(cosines.std()), length or 1.0)


def _mean_length(vectors: np.ndarray) -> float:
    return float(np.linalg.norm(vectors, axis=1).mean())
