"""The recipe's loss for a model whose similarity depends on the lengths of its vectors."""

from __future__ import annotations

from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor

from ...losses import GatheredInBatchNegativesLoss, InBatchPlusHardNegativesLoss
from ...losses.contrastive import LocalEmbeddings
from ...modeling.autocast import at_least_fp32


class OwnSimilarityLoss(InBatchPlusHardNegativesLoss):
    """`InBatchPlusHardNegativesLoss` on the dot product, or on the distance, in place of the cosine.

    The cosine leaves the vectors' lengths untrained, and such a model ranks by them. The vectors are divided by
    `typical_length`, so that the temperature and the margin mean what they mean for cosines. A distance is trained as
    half the squared Euclidean one, which for unit vectors is 1 minus the cosine.
    """

    def __init__(self, model: SentenceTransformer, typical_length: float, hard_term: bool, **options: Any) -> None:
        super().__init__(model, **options)
        self.typical_length = typical_length
        self.hard_term = hard_term
        self.by_distance = model.similarity_fn_name != "dot"

    def comparable(self, columns: list[Tensor]) -> list[Tensor]:
        scaled = [at_least_fp32(vectors) / self.typical_length for vectors in columns]
        if not self.by_distance:
            return scaled
        queries, *passage_columns = scaled
        extended_passages = [_add_length_dimensions(passages, is_query=False) for passages in passage_columns]
        return [_add_length_dimensions(queries, is_query=True), *extended_passages]

    def summed_parts(self, local: LocalEmbeddings) -> dict[str, Tensor]:
        if self.hard_term:
            return super().summed_parts(local)
        return GatheredInBatchNegativesLoss.summed_parts(self, local)

    def get_config_dict(self) -> dict[str, Any]:
        similarity = "euclidean" if self.by_distance else "dot"
        return {**super().get_config_dict(), "similarity": similarity, "typical_length": self.typical_length}


def _add_length_dimensions(vectors: Tensor, is_query: bool) -> Tensor:
    """Add two dimensions, so that the product of a query q and a passage p is q·p - |q|²/2 - |p|²/2."""
    half_square = -vectors.square().sum(dim=1, keepdim=True) / 2
    ones = torch.ones_like(half_square)
    if is_query:
        return torch.cat([vectors, half_square, ones], dim=1)
    return torch.cat([vectors, ones, half_square], dim=1)
