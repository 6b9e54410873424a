"""Gradients for a subclass's `training_step`, which may read them before the update, as adversarial training does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...distributed.process_group import ProcessGroup
from ...utils.compat import changes_of
from ...utils.patching import override
from ..backends.ddp import Replicas
from ..step.weights import Weights


class AveragingBackward:
    """Averages the gradients over the ranks after each backward pass, so that they are those of one process.

    What earlier passes have added is the same on all ranks, and averaging leaves it as it is.
    """

    def __init__(self, replicas: Replicas, weights: Weights, group: ProcessGroup) -> None:
        self._replicas = replicas
        self._weights = weights
        self._group = group
        self._in_backward = False  # gradient caching and activation checkpointing nest one pass in another
        self._averaged: list[tuple[int, int] | None] = []

    @contextmanager
    def active(self, after_backward: bool) -> Iterator[None]:
        """Average what `torch.autograd.grad` returns for weights, and with `after_backward` also their `.grad`."""
        with ExitStack() as stack:
            backward = partial(self._backward, torch.autograd.backward, after_backward)
            stack.enter_context(override(torch.autograd, "backward", backward))
            stack.enter_context(override(torch.autograd, "grad", partial(self._grad, torch.autograd.grad)))
            yield

    def average_if_changed(self) -> None:
        changed = self._gradient_versions() != self._averaged
        if any(flag for (flag,) in self._group.sync(changed)):
            self._replicas.average_all()
            self._averaged = self._gradient_versions()

    def _gradient_versions(self) -> list[tuple[int, int] | None]:
        gradients = (parameter.grad for parameter in self._weights.candidates.values())
        return [None if each is None else (id(each), changes_of(each)) for each in gradients]

    def _backward(self, backward: Callable[..., None], averages: bool, *args: Any, **kwargs: Any) -> None:
        if self._in_backward:
            return backward(*args, **kwargs)
        self._averaged = self._gradient_versions()  # a pass that reaches no weight needs no exchange
        with override(self, "_in_backward", True):
            backward(*args, **kwargs)
            if averages:
                self.average_if_changed()

    def _grad(self, grad: Callable[..., Any], outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward or isinstance(inputs, dict):
            return grad(outputs, inputs, *args, **kwargs)
        inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
        with override(self, "_in_backward", True):
            gradients = grad(outputs, inputs, *args, **kwargs)
        weights = set(map(id, self._weights.candidates.values()))
        return tuple(
            _Mean.apply(gradient, self._group) if id(tensor) in weights and gradient is not None else gradient
            for tensor, gradient in zip(inputs, gradients)
        )


class _Mean(torch.autograd.Function):
    """The mean over the ranks, with a gradient for a penalty on gradients."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        share = (values / group.size).contiguous()
        group.sync()
        dist.all_reduce(share)
        return share

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Mean.apply(gradient, ctx.group), None
