"""Averaging gradients through torch's DDP, for a user who has given it a communication hook."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...utils.model_settings import is_from_library
from .buckets import dense_gradient


def has_communication_hook(options: DistributedDataParallelKwargs) -> bool:
    return options.comm_hook is not DDPCommunicationHookType.NO or not is_from_library(options.register_comm_hook)


class HookedExchange:
    """torch's DDP with the user's communication hook, kept away from the forward and backward passes.

    Around a model or a loss, DDP needs one backward pass for each forward pass, and silently goes wrong with
    losses that call `backward` themselves. Here DDP wraps stand-ins that share the weights' memory, and is handed
    the finished gradients.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], options: DistributedDataParallelKwargs) -> None:
        self._parameters = parameters
        self._stand_ins = _StandIns(parameters)
        keywords = {**options.to_kwargs(), "find_unused_parameters": False}
        self._ddp = DistributedDataParallel(self._stand_ins, **keywords)
        options.register_comm_hook(self._ddp)

    def average(self, used: Sequence[int]) -> None:
        """Average the gradients. A weight that no rank `used` gets none, so the optimizer skips it as usual."""
        for parameter, stand_in in zip(self._parameters, self._stand_ins.weights):
            stand_in.grad = dense_gradient(parameter)
            parameter.grad = None
        with torch.enable_grad():
            self._ddp().backward()
        for parameter, stand_in, is_used in zip(self._parameters, self._stand_ins.weights, used):
            parameter.grad = stand_in.grad if is_used else None
            stand_in.grad = None


class _StandIns(nn.Module):
    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(nn.Parameter(parameter.detach()) for parameter in parameters)

    def forward(self) -> Tensor:
        return _TouchWeights.apply(*self.weights)


class _TouchWeights(torch.autograd.Function):
    """Reaches every weight in the backward pass, which sets off DDP's hooks, and adds nothing to its gradient."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.count = len(weights)
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count
