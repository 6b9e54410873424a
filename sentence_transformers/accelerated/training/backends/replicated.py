"""Every rank holds all weights and all of the optimizer's state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from accelerate import Accelerator
from torch import Tensor

from ...collectives import Team
from ..arguments import Settings
from ..precision import Precision
from ..weights import Weights, broadcast
from .base import Outcome
from .gradient_sync import GradientSync
from .torch_optimizer import TorchOptimizerBackend


class Replicated(TorchOptimizerBackend):
    reads_gradients_late = True

    def __init__(
        self, weights: Weights, team: Team, accelerator: Accelerator, precision: Precision, settings: Settings
    ) -> None:
        super().__init__(weights, team)
        self._accelerator = accelerator
        self.start_optimizer(weights.trainable, precision, settings)
        self._start_sync()

    def _start_sync(self) -> None:
        self.team.sync()
        self._sync = GradientSync(list(self.parameters.values()), self._accelerator) if self.team.size > 1 else None
        self._shares_buffers = self._sync is not None and self._sync.shares_buffers and bool(self.weights.buffers())

    def add_parameters(self, names: Sequence[str]) -> None:
        self.extend_optimizer(self.weights.add_trainable(names))
        self._start_sync()

    def has_gradients(self) -> bytes:
        return bytes(parameter.grad is not None for parameter in self.parameters.values())

    def step(self, objective: int, used: Sequence[bool], finite_loss: bool) -> Outcome:
        if self._sync is not None:
            self._sync.average(used)
            if self._shares_buffers:
                broadcast(self.weights.buffers().values(), self.team)
        return super().step(objective, used, finite_loss)

    def whole(self, value: Tensor) -> Tensor:
        return value

    def own_part(self, value: Tensor, like: Any) -> Tensor:
        return value.to(like.device)
