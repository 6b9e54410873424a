"""In-batch and hard negatives from one embedding of each text."""

from __future__ import annotations

from torch import Tensor

from .base import Share
from .hard_negatives import summed_hard_negatives_loss
from .in_batch import GatheredInBatchNegativesLoss


class InBatchPlusHardNegativesLoss(GatheredInBatchNegativesLoss):
    """The sum of `GatheredInBatchNegativesLoss`, whose arguments it takes, and `HardNegativesLoss`."""

    @property
    def uses_negatives(self) -> bool:  # type: ignore[override]
        return True

    def summed_parts(self, share: Share) -> dict[str, Tensor]:
        return super().summed_parts(share) | {"hard": summed_hard_negatives_loss(share, self.temperature)}
