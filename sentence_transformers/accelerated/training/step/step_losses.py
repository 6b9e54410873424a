"""A step's losses, which stay on the device until the step's one transfer to the host."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ...distributed.process_group import ProcessGroup

Losses = dict[str, float]  # "loss", and the terms that it is made of


class StepLosses:
    """The sums of this rank's weighted loss terms. `fetch` turns them into the `means` over the ranks."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._sums: dict[str, Tensor] = {}
        self.means: Losses = {}

    def add(self, terms: Mapping[str, Tensor]) -> None:
        """Add one batch's terms."""
        for name, value in terms.items():
            self._sums[name] = self._sums[name] + value if name in self._sums else value

    def fetch(self, *others: Tensor) -> list[float]:
        """Fetch the losses together with these numbers, which are returned. All ranks call this together."""
        values = _to_host([*self._sums.values(), *others])
        sums_by_rank = self._group.all_gather_object(dict(zip(self._sums, values)))
        totals = {"loss": 0.0}
        for name in _names_in(sums_by_rank):
            totals[name] = sum(sums.get(name, 0.0) for sums in sums_by_rank)
        self.means = {name: total / self._group.size for name, total in totals.items()}
        return values[len(self._sums) :]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.means["loss"])


def _to_host(numbers: list[Tensor]) -> list[float]:
    if not numbers:
        return []
    device = numbers[0].device
    return torch.stack([number.to(device, torch.float32) for number in numbers]).tolist()


def _names_in(sums_by_rank: list[Losses]) -> list[str]:
    """List the terms that any rank has, each once. A rank without rows has none."""
    return list(dict.fromkeys(name for sums in sums_by_rank for name in sums))
