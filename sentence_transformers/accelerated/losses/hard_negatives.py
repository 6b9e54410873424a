"""Each row against its own negatives."""

from __future__ import annotations

import torch
from torch import Tensor

from .base import ContrastiveBase, Share


class HardNegativesLoss(ContrastiveBase):
    """Cross-entropy of each row's positive against that row's own negatives.

    Rows may have any number of negatives; a row with none adds 0 to the mean.

    Args:
        model: The model to train.
        temperature: What the cosine similarities are divided by.
        mini_batch_size: Keep the activations of only so many texts at a time, and repeat them for the backward pass.
    """

    def summed_parts(self, share: Share) -> dict[str, Tensor]:
        return {"hard": summed_hard_negatives_loss(share, self.temperature)}


def summed_hard_negatives_loss(share: Share, temperature: float) -> Tensor:
    positive = (share.queries * share.positives).sum(dim=1, keepdim=True)
    negative = (share.queries[share.negative_rows] * share.negatives).sum(dim=1)
    no_negatives = positive.new_full((len(positive), share.most_negatives), -torch.inf)
    negatives = no_negatives.index_put((share.negative_rows, share.negative_slots), negative)
    logits = torch.cat([positive, negatives], dim=1) / temperature
    return -logits.log_softmax(dim=1)[:, 0].sum()
