"""Loss figures: combining the ranks' parts, and naming their means by objective and group."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean

import torch
from torch import Tensor

from .objectives import groups_of

Losses = dict[str, float]  # "loss", and the terms that it is made of


def added(parts: Iterable[Mapping[str, Tensor]]) -> Losses:
    """Added on the device, and fetched in one transfer."""
    sums: dict[str, Tensor] = {}
    for part in parts:
        for key, value in part.items():
            sums[key] = sums[key] + value if key in sums else value
    return dict(zip(sums, torch.stack(list(sums.values())).tolist())) if sums else {}


def mean_over_ranks(parts: list[Losses]) -> Losses:
    keys = dict.fromkeys(["loss", *(key for part in parts for key in part)])
    return {key: sum(part.get(key, 0.0) for part in parts) / len(parts) for key in keys}


def named(split: str, by_objective: Mapping[str, Losses]) -> dict[str, float]:
    """`<split>/<objective>/<term>`, the plain mean of each group's objectives, and `<split>/loss` over all."""
    values: dict[str, list[float]] = defaultdict(list)
    for name, losses in by_objective.items():
        values[f"{split}/loss"].append(losses["loss"])
        for owner in (*groups_of(name), name):
            for key, value in losses.items():
                values[f"{split}/{owner}/{key}"].append(value)
    return {key: fmean(each) for key, each in values.items()}
