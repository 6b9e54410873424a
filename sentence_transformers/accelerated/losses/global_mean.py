"""The contract between `fit` and the losses that weight any shares of a batch themselves."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from ..collectives import ALONE, Team, world
from ..features import Features


class GlobalMeanLoss(nn.Module):
    """A mean over the rows of all ranks.

    Each rank returns its rows' part of that mean times the number of ranks. Averaging over the ranks, as DDP and
    `fit` do, then gives the one-process loss and gradient, however unevenly the rows are shared. A rank without rows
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
    def team(self) -> Team:
        return world() if self.gather_across_devices else ALONE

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


def at_least_fp32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def checked_number(name: str, value: Any, may_be_zero: bool = False) -> float:
    real = isinstance(value, Real) and not isinstance(value, bool)
    if not real or not 0 <= value < math.inf or (value == 0 and not may_be_zero):
        raise ValueError(f"{name} must be a finite number {'from' if may_be_zero else 'above'} 0, got {value!r}.")
    return float(value)


def checked_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
    return int(value)
