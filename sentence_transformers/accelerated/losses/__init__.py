"""Losses that give the same gradient on any number of processes. They are added to upstream's `losses`."""

from .contrastive import GatheredInBatchNegativesLoss, HardNegativesLoss, InBatchPlusHardNegativesLoss
from .distillation import LayerwiseDistillationLoss
from .mined_triplet import MinedTripletLoss

__all__ = [
    "GatheredInBatchNegativesLoss",
    "HardNegativesLoss",
    "InBatchPlusHardNegativesLoss",
    "LayerwiseDistillationLoss",
    "MinedTripletLoss",
]
