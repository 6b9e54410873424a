"""A step's losses, which stay on the device until the step's one transfer to the host."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ...distributed.process_group import ProcessGroup

Losses = dict[str, float]  # "loss", and the terms that it is made of


class StepLosses:
    """Adds up this rank's weighted loss terms. `fetch` makes them the `means` over the ranks."""

    def __init__(self, parts: Iterable[Mapping[str, Tensor]], group: ProcessGroup) -> None:
        self._group, self._sums = group, dict[str, Tensor]()
        for part in parts:
            for key, value in part.items():
                self._sums[key] = self._sums[key] + value if key in self._sums else value
        self.means: Losses = {}

    def fetch(self, *others: Tensor) -> list[float]:
        """Fetch the losses together with these numbers, which are returned. All ranks call this together."""
        numbers = [*self._sums.values(), *others]
        values = (
            torch.stack([each.to(numbers[0].device, torch.float32) for each in numbers]).tolist() if numbers else []
        )
        by_rank = self._group.all_gather_object(dict(zip(self._sums, values)))
        keys = dict.fromkeys(["loss", *(key for part in by_rank for key in part)])
        self.means = {key: sum(part.get(key, 0.0) for part in by_rank) / len(by_rank) for key in keys}
        return values[len(self._sums) :]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.means["loss"])
