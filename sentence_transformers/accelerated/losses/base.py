"""The base class of losses that average over the global batch themselves, however the ranks divide it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from ..distributed.process_group import SINGLE_PROCESS, ProcessGroup, world_group
from ..modeling.features import Features


class GlobalMeanLoss(nn.Module):
    """A loss that is a mean over the rows of all ranks.

    Each rank returns its rows' part of that mean times the number of ranks. Averaging over the ranks, as DDP and
    `fit` do, then gives the one-process loss and gradient, however unevenly the rows are divided. A rank without rows
    calls the loss too, and takes part in every exchange.
    """

    model: SentenceTransformer
    gather_across_devices: bool
    parts: dict[str, Tensor]  # the terms of the last value, for logging
    fewest_texts = 2  # in a row

    def __init__(self, model: SentenceTransformer) -> None:
        super().__init__()
        self.model = model
        self.gather_across_devices = True
        self.parts = {}

    @property
    def group(self) -> ProcessGroup:
        return world_group() if self.gather_across_devices else SINGLE_PROCESS

    def filled_columns(self, sentence_features: Iterable[Features]) -> list[Features]:
        columns = [column for column in sentence_features if not _is_empty(column)]
        if 0 < len(columns) < self.fewest_texts:
            raise ValueError(f"{type(self).__name__} needs rows of [query, positive, ...], got one text a row.")
        return columns

    def total(self, parts: Mapping[str, Tensor]) -> Tensor:
        self.parts = {name: part.detach() for name, part in parts.items()}
        return torch.stack(list(parts.values())).sum()


def _is_empty(column: Features) -> bool:
    return not column or ("input_ids" in column and "offsets" not in column and len(column["input_ids"]) == 0)
