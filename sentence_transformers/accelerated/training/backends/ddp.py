"""DDP: every rank holds all weights and optimizer state, and gradients are averaged once an update."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...distributed.process_group import ProcessGroup
from ...utils.model_settings import is_from_library
from ..fit.arguments import FitArguments
from ..step.precision import Precision
from ..step.step_losses import StepLosses
from ..step.weights import Weights, broadcast
from .base import Outcome, TorchOptimizerBackend
from .buckets import Buckets

_BUCKET_MEGABYTES = 25  # as in torch's DDP
_LARGE_TABLE = 4096  # rows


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

    def overlapping(self, objective: Hashable) -> AbstractContextManager[None]:
        return self._replicas.overlapping(objective)

    def has_gradients(self) -> bytes:
        return self._replicas.has_gradients()

    def step(self, objective: int, used: Sequence[bool], losses: StepLosses) -> Outcome:
        self._replicas.average(used)
        return super().step(objective, used, losses)


class Replicas:
    """Keeps the ranks' copies of the weights alike, by averaging their gradients."""

    def __init__(self, weights: Weights, group: ProcessGroup, accelerator: Accelerator) -> None:
        self._weights, self._group, self._handler = weights, group, accelerator.ddp_handler
        self._buckets: Buckets | None = None
        self._hooked: HookedExchange | None = None
        shares_buffers = self._handler is None or self._handler.broadcast_buffers
        self._shares_buffers = group.size > 1 and shares_buffers and bool(weights.buffers())
        self._start()

    def _start(self) -> None:
        weights, handler = self._weights, self._handler
        self._group.sync()
        if self._group.size == 1:
            return
        if handler is not None and _has_hook(handler):
            self._hooked = HookedExchange(list(weights.trainable.values()), handler)
            return
        tables = (each.weight for each in weights.root.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
        large = {id(table) for table in tables if table.is_cpu and len(table) > _LARGE_TABLE}
        megabytes = getattr(handler, "bucket_cap_mb", None) or _BUCKET_MEGABYTES
        self._buckets = Buckets(weights.trainable, large, megabytes * 2**20, self._group)

    def add_parameters(self, names: Sequence[str]) -> dict[str, nn.Parameter]:
        added = self._weights.add_trainable(names)
        self._start()
        return added

    def overlapping(self, objective: Hashable) -> AbstractContextManager[None]:
        return nullcontext() if self._buckets is None else self._buckets.overlapping(objective)

    def has_gradients(self) -> bytes:
        """Flag each parameter that has a gradient, and last whether one has changed since it was sent."""
        flags = (parameter.grad is not None for parameter in self._weights.trainable.values())
        return bytes([*flags, self._buckets is not None and self._buckets.outdated])

    def average(self, flags: Sequence[bool]) -> None:
        """Average the gradients, given what `has_gradients` says on any rank."""
        *used, outdated = flags
        if self._buckets is not None:
            self._buckets.average(used, outdated)
        elif self._hooked is not None:
            self._hooked.average(used)
        if self._shares_buffers:
            broadcast(self._weights.buffers().values(), self._group, self._weights.device)

    def average_all(self) -> None:
        """Agree on which parameters are trained and were used, and average their gradients."""
        if self._group.size == 1:
            return
        reached, unfrozen = zip(*self._group.all_gather_object((self.has_gradients(), self._weights.newly_unfrozen())))
        if any(unfrozen):
            self.add_parameters(list(dict.fromkeys(chain.from_iterable(unfrozen))))
            reached = tuple(self._group.all_gather_object(self.has_gradients()))
        self.average([any(flags) for flags in zip(*reached)])


def _has_hook(handler: DistributedDataParallelKwargs) -> bool:
    return handler.comm_hook is not DDPCommunicationHookType.NO or not is_from_library(handler.register_comm_hook)


class HookedExchange:
    """torch's DDP, for a user's communication hook, kept away from the forward and backward passes.

    Around a model or a loss, DDP needs one backward pass for each forward pass, and silently goes wrong with
    losses that call `backward` themselves. Here DDP wraps stand-ins that share the weights' memory, and is handed
    the finished gradients.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], handler: DistributedDataParallelKwargs) -> None:
        self._parameters = parameters
        self._stand_ins = _StandIns(parameters)
        self._ddp = DistributedDataParallel(self._stand_ins, **handler.to_kwargs() | {"find_unused_parameters": False})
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
