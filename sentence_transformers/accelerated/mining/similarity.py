"""A model's own similarity function, in the forms that a search needs."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize
from torch import Tensor

from ..utils.compat import overrides

CUSTOM = "custom"


class Similarity:
    def __init__(self, model: SentenceTransformer) -> None:
        self._model = model
        self.name: str = CUSTOM if overrides(model, "similarity") else model.similarity_fn_name

    @property
    def ignores_length(self) -> bool:
        """Whether scaling the model's vectors to length 1 changes no score."""
        has_unit_vectors = isinstance(self._model[-1], Normalize) and self._model.truncate_dim is None
        return self.name == "cosine" or has_unit_vectors

    def prepared(self, vectors: Tensor) -> Tensor:
        """Return the vectors as `matrix` takes them. A model in half precision leaves their lengths inexact."""
        return F.normalize(vectors.float(), dim=1) if self.name == "cosine" else vectors.float()

    def matrix(self, queries: Tensor, passages: Tensor) -> Tensor:
        if self.name in ("cosine", "dot"):
            return queries @ passages.T
        return self._model.similarity(queries, passages)

    def pairwise(self, queries: Tensor, passages: Tensor) -> Tensor:
        if self.name != CUSTOM:
            return self._model.similarity_pairwise(queries, passages)
        blocks = zip(queries.split(64), passages.split(64))
        return torch.cat([self.matrix(*block).diagonal() for block in blocks])
