"""A model's own similarity function, in the forms that a search needs."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize
from torch import Tensor

from ..utils.compat.upstream import overrides_method

CUSTOM = "custom"  # the name of a subclass's own `similarity` method
_CUSTOM_BLOCK_ROWS = 64


class Similarity:
    """Scores queries against passages as the model's `similarity` does."""

    def __init__(self, model: SentenceTransformer) -> None:
        self._model = model
        self.name: str = CUSTOM if overrides_method(model, "similarity") else model.similarity_fn_name

    @property
    def ignores_length(self) -> bool:
        """Whether scaling the model's vectors to length 1 changes no score."""
        has_unit_vectors = isinstance(self._model[-1], Normalize) and self._model.truncate_dim is None
        return self.name == "cosine" or has_unit_vectors

    def prepare(self, vectors: Tensor) -> Tensor:
        """Return the vectors as `score_all` takes them. A model in half precision leaves their lengths inexact."""
        if self.name == "cosine":
            return F.normalize(vectors.float(), dim=1)
        return vectors.float()

    def score_all(self, queries: Tensor, passages: Tensor) -> Tensor:
        """Return a matrix with every query's score for every passage."""
        if self.name in ("cosine", "dot"):
            return queries @ passages.T
        return self._model.similarity(queries, passages)

    def score_pairs(self, queries: Tensor, passages: Tensor) -> Tensor:
        """Return each query's score for the passage in the same row."""
        if self.name != CUSTOM:
            return self._model.similarity_pairwise(queries, passages)
        scores = []
        for some_queries, some_passages in zip(queries.split(_CUSTOM_BLOCK_ROWS), passages.split(_CUSTOM_BLOCK_ROWS)):
            scores.append(self.score_all(some_queries, some_passages).diagonal())
        return torch.cat(scores)
