"""In-batch negatives from every rank."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from torch import Tensor

from .base import ContrastiveBase, Share


class GatheredInBatchNegativesLoss(ContrastiveBase):
    """Cross-entropy of each query against the positives of all ranks.

    A candidate with the same text as the row's positive is no negative, and is masked.

    Args:
        model: The model to train.
        temperature: What the cosine similarities are divided by.
        include_hard_negatives: Make the negatives of all rows candidates too. Otherwise they are not embedded.
        symmetric: Average with the cross-entropy of each positive against the queries of all ranks.
    """

    def __init__(
        self,
        model: SentenceTransformer,
        temperature: float = 0.05,
        *,
        include_hard_negatives: bool = False,
        symmetric: bool = False,
    ) -> None:
        super().__init__(model, temperature)
        self.include_hard_negatives = include_hard_negatives
        self.symmetric = symmetric

    @property
    def uses_negatives(self) -> bool:  # type: ignore[override]
        return self.include_hard_negatives

    def summed_loss(self, share: Share) -> Tensor:
        gather = share.team.gather_rows
        targets = share.first_row + torch.arange(len(share.queries), device=share.queries.device)
        candidates, positive_ids = gather(share.positives), gather(share.positive_ids)
        candidate_ids = positive_ids
        if self.include_hard_negatives:
            candidates = torch.cat([candidates, gather(share.negatives)])
            candidate_ids = torch.cat([positive_ids, gather(share.negative_ids)])
        loss = self._cross_entropy(share.queries, candidates, targets, share.positive_ids[:, None] == candidate_ids)
        if not self.symmetric:
            return loss
        # A query is no negative for a passage if it repeats the passage's own query, or has that passage too.
        related = (share.query_ids[:, None] == gather(share.query_ids)) | (share.positive_ids[:, None] == positive_ids)
        return (loss + self._cross_entropy(share.positives, gather(share.queries), targets, related)) / 2

    def _cross_entropy(self, anchors: Tensor, candidates: Tensor, targets: Tensor, masked: Tensor) -> Tensor:
        logits = anchors @ candidates.T / self.temperature
        masked = masked.scatter(1, targets[:, None], False)
        return F.cross_entropy(logits.masked_fill(masked, -torch.inf), targets, reduction="sum")

    def get_config_dict(self) -> dict[str, Any]:
        options = {"include_hard_negatives": self.include_hard_negatives, "symmetric": self.symmetric}
        return super().get_config_dict() | options
