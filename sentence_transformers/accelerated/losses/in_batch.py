"""In-batch negatives from every rank."""

from __future__ import annotations

from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor

from .base import ContrastiveBase, Share
from .tiles import summed_cross_entropy


class GatheredInBatchNegativesLoss(ContrastiveBase):
    """Cross-entropy of each query against the positives of all ranks.

    A candidate with the same text as the row's positive is no negative, and is masked.

    Args:
        model: The model to train.
        temperature: What the cosine similarities are divided by.
        mini_batch_size: Keep the activations of only so many texts at a time, and repeat them for the backward pass.
        include_hard_negatives: Make the negatives of all rows candidates too. Otherwise they are not embedded.
        symmetric: Average with the cross-entropy of each positive against the queries of all ranks.
    """

    def __init__(
        self,
        model: SentenceTransformer,
        temperature: float = 0.05,
        mini_batch_size: int | None = None,
        *,
        include_hard_negatives: bool = False,
        symmetric: bool = False,
    ) -> None:
        super().__init__(model, temperature, mini_batch_size)
        self.include_hard_negatives = include_hard_negatives
        self.symmetric = symmetric

    @property
    def uses_negatives(self) -> bool:  # type: ignore[override]
        return self.include_hard_negatives

    def summed_parts(self, share: Share) -> dict[str, Tensor]:
        gather = share.team.gather_rows
        targets = share.first_row + torch.arange(len(share.queries), device=share.queries.device)
        candidates, positive_ids = gather(share.positives), gather(share.positive_ids)
        candidate_ids = positive_ids
        if self.include_hard_negatives:
            candidates = torch.cat([candidates, gather(share.negatives)])
            candidate_ids = torch.cat([positive_ids, gather(share.negative_ids)])

        def same_passage(rows: slice) -> Tensor:
            return share.positive_ids[rows, None] == candidate_ids

        loss = summed_cross_entropy(share.queries / self.temperature, candidates, targets, same_passage)
        if not self.symmetric:
            return {"in_batch": loss}
        query_ids = gather(share.query_ids)

        def related(rows: slice) -> Tensor:
            """A query is no negative for a passage if it repeats the passage's own query, or has that passage too."""
            return (share.query_ids[rows, None] == query_ids) | (share.positive_ids[rows, None] == positive_ids)

        back = summed_cross_entropy(share.positives / self.temperature, gather(share.queries), targets, related)
        return {"in_batch": (loss + back) / 2}

    def get_config_dict(self) -> dict[str, Any]:
        options = {"include_hard_negatives": self.include_hard_negatives, "symmetric": self.symmetric}
        return super().get_config_dict() | options
