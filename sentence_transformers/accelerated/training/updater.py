"""One optimizer update."""

from __future__ import annotations

from typing import Any

import torch
from accelerate import Accelerator
from torch.optim import Optimizer

from ..collectives import Team
from .feed import Batch
from .gradient_sync import GradientSync
from .precision import Precision
from .randomness import seed_batch
from .task import Task
from .weights import Weights, broadcast


class Updater:
    def __init__(
        self,
        weights: Weights,
        optimizer: Optimizer,
        precision: Precision,
        accelerator: Accelerator,
        team: Team,
        max_grad_norm: float,
        seed: int,
    ) -> None:
        self.optimizer, self.seed = optimizer, seed
        self._weights, self._scaler, self._team, self._max_grad_norm = weights, precision.scaler, team, max_grad_norm
        self._device = accelerator.device
        self._parameters = list(weights.trainable.values())
        team.sync()
        self._sync = GradientSync(self._parameters, accelerator) if team.size > 1 else None
        self._shares_buffers = self._sync is not None and self._sync.shares_buffers and bool(weights.buffers())

    def update(self, task: Task, batches: list[Batch], step: int) -> float:
        """Returns the loss of the step's rows."""
        loss = self._gradients(task, batches, step)
        if self._scaler is not None:
            self._scaler.scale(torch.ones((), device=self._device))  # starts the scaler on a rank without rows
            self._scaler.unscale_(self.optimizer)
        if self._max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm)
        if self._scaler is None:
            self.optimizer.step()
        else:
            self._scaler.step(self.optimizer)
            self._scaler.update()
        self.optimizer.zero_grad(set_to_none=True)
        if self._shares_buffers:
            broadcast(self._weights.buffers().values(), self._team)
        return loss

    def _gradients(self, task: Task, batches: list[Batch], step: int) -> float:
        self.optimizer.zero_grad(set_to_none=True)
        sizes = [sum(map(len, batch)) for batch in batches]
        loss = torch.zeros((), device=self._device)
        for number, (batch, size) in enumerate(zip(batches, sizes)):
            seed_batch(self._device, self._team.rank, self.seed, step, number)
            loss += task.backward(batch, size / sum(sizes))
        reports = self._team.all_gather((loss.item(), bytes(p.grad is not None for p in self._parameters)))
        if self._sync is not None:
            self._sync.average([any(flags) for flags in zip(*(used for _, used in reports))])
        return sum(part for part, _ in reports) / self._team.size

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state is stored by parameter name, apart from settings such as the learning rate."""
        state = self.optimizer.state_dict()
        return {
            "seed": self.seed,
            "optimizer": {name: state["state"][index] for index, name in self._names() if index in state["state"]},
            "scaler": {} if self._scaler is None else self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed = state["seed"]
        moments = {index: state["optimizer"][name] for index, name in self._names() if name in state["optimizer"]}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
        if self._scaler is not None and state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def _names(self) -> list[tuple[int, str]]:
        names = {id(parameter): name for name, parameter in self._weights.trainable.items()}
        return list(enumerate(names[id(p)] for group in self.optimizer.param_groups for p in group["params"]))
