"""An objective: a loss, with the data that it trains on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from ...data.collate import NO_ROLES, ColumnRoles
from ...losses.traits import LossTraits


@dataclass(frozen=True)
class Objective:
    """One of `fit`'s (data, loss) pairs with its options, or one of a Trainer's losses."""

    name: str  # in logs and options
    title: str  # in messages
    loss: nn.Module
    traits: LossTraits
    data: Any = None  # a loader or a data set of any kind; a Trainer reads its data itself
    is_named: bool = False  # the user chose the name
    is_dataset: bool = False  # the user gave a data set, and not a loader
    prompt: str | None = None
    negatives: int | None = None  # how many to draw from a row's pool
    weight: float | None = None  # the odds that a step draws this objective
    roles: ColumnRoles = NO_ROLES
