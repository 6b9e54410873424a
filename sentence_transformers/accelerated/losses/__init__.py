"""Losses that give the same gradient on any number of processes. They are added to upstream's `losses`."""

from .distillation import LayerwiseDistillationLoss
from .hard_negatives import HardNegativesLoss
from .in_batch import GatheredInBatchNegativesLoss
from .in_batch_plus_hard import InBatchPlusHardNegativesLoss
from .mined_triplet import MinedTripletLoss

__all__ = [
    "GatheredInBatchNegativesLoss",
    "HardNegativesLoss",
    "InBatchPlusHardNegativesLoss",
    "LayerwiseDistillationLoss",
    "MinedTripletLoss",
]
