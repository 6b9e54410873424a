"""DDP: every rank holds all weights and optimizer state, and gradients are averaged once an update."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...distributed.process_group import ProcessGroup
from ..arguments import FitArguments
from ..precision import Precision
from ..weights import Weights, broadcast
from .base import Outcome, TorchOptimizerBackend


class DDPBackend(TorchOptimizerBackend):
    def __init__(
        self, weights: Weights, group: ProcessGroup, accelerator: Accelerator, precision: Precision, args: FitArguments
    ) -> None:
        super().__init__(weights, group)
        self.takes_sparse_gradients = weights.device.type == "cpu"
        self.start_optimizer(weights.trainable, precision, args)
        self._replicas = Replicas(weights, group, accelerator)

    def add_parameters(self, names: Sequence[str]) -> None:
        self.extend_optimizer(self._replicas.add_parameters(names))

    def has_gradients(self) -> bytes:
        return self._replicas.has_gradients()

    def step(self, objective: int, used: Sequence[bool], finite_loss: bool) -> Outcome:
        self._replicas.average(used)
        return super().step(objective, used, finite_loss)


class Replicas:
    """Keeps the ranks' copies of the weights alike, by averaging their gradients."""

    def __init__(self, weights: Weights, group: ProcessGroup, accelerator: Accelerator) -> None:
        self._weights, self._group, self._accelerator = weights, group, accelerator
        self._start_sync()

    def _start_sync(self) -> None:
        self._group.sync()
        parameters = list(self._weights.trainable.values())
        self._sync = GradientSync(parameters, self._accelerator) if self._group.size > 1 else None
        self._shares_buffers = self._sync is not None and self._sync.shares_buffers and bool(self._weights.buffers())

    def add_parameters(self, names: Sequence[str]) -> dict[str, nn.Parameter]:
        added = self._weights.add_trainable(names)
        self._start_sync()
        return added

    def has_gradients(self) -> bytes:
        return bytes(parameter.grad is not None for parameter in self._weights.trainable.values())

    def average(self, used: Sequence[bool]) -> None:
        if self._sync is not None:
            self._sync.average(used)
            if self._shares_buffers:
                broadcast(self._weights.buffers().values(), self._group)

    def average_all(self) -> None:
        """Agree on which parameters are trained and were used, and average their gradients."""
        if self._sync is None:
            return
        reached, unfrozen = zip(*self._group.all_gather_object((self.has_gradients(), self._weights.newly_unfrozen())))
        if any(unfrozen):
            self.add_parameters(list(dict.fromkeys(chain.from_iterable(unfrozen))))
            reached = tuple(self._group.all_gather_object(self.has_gradients()))
        self.average([any(flags) for flags in zip(*reached)])


class GradientSync:
    """DDP, kept away from the forward and backward passes.

    Around a model or a loss, DDP needs one backward pass for each forward pass, and silently goes wrong with
    losses that call `backward` themselves. Here DDP wraps stand-ins that share the weights' memory, and is handed
    the finished gradients. The user's `DistributedDataParallelKwargs` and communication hook apply as usual.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], accelerator: Accelerator) -> None:
        self._parameters = parameters
        self._stand_ins = _StandIns(parameters)
        handler = accelerator.ddp_handler
        options = {"gradient_as_bucket_view": True} if handler is None else handler.to_kwargs()
        options["find_unused_parameters"] = False  # every stand-in is used
        self.shares_buffers = options.get("broadcast_buffers", True)
        self._ddp = DistributedDataParallel(self._stand_ins, **options)
        if handler is not None:
            handler.register_comm_hook(self._ddp)

    def average(self, used: Sequence[bool]) -> None:
        """Average the gradients. A weight that no rank `used` gets none, so the optimizer skips it as usual."""
        for parameter, stand_in in zip(self._parameters, self._stand_ins.weights):
            stand_in.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            parameter.grad = None
        with torch.enable_grad():
            self._ddp().backward()
        for parameter, stand_in, keep in zip(self._parameters, self._stand_ins.weights, used):
            parameter.grad, stand_in.grad = stand_in.grad if keep else None, None


class _StandIns(nn.Module):
    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(nn.Parameter(parameter.detach()) for parameter in parameters)

    def forward(self) -> Tensor:
        return _Touch.apply(*self.weights)


class _Touch(torch.autograd.Function):
    """Reaches every weight in the backward pass, which sets off DDP's hooks, and adds nothing to its gradient."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.count = len(weights)
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count
