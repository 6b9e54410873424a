"""Gradients for a subclass's `training_step`, which may read them before the update, as adversarial training does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...distributed.process_group import ProcessGroup
from ...utils.compat.torch_ops import count_in_place_changes
from ...utils.patching import override
from ..backends.ddp import ReplicatedBackend
from ..step.collectives import average_tensor, true_on_any_rank


class AveragingBackward:
    """Averages the gradients over the ranks after each backward pass, so that they are those of one process.

    What earlier passes have added is the same on all ranks, and averaging leaves it as it is.
    """

    def __init__(self, backend: ReplicatedBackend) -> None:
        self._backend = backend
        self._parameters = backend.weights.candidates.values()
        self._in_backward = False  # gradient caching and activation checkpointing nest one pass in another
        self._averaged_versions: list[tuple[int, int] | None] = []

    @contextmanager
    def active(self, after_backward: bool) -> Iterator[None]:
        """Average what `torch.autograd.grad` returns for weights, and with `after_backward` also their `.grad`."""
        with (
            override(torch.autograd, "backward", partial(self._backward, torch.autograd.backward, after_backward)),
            override(torch.autograd, "grad", partial(self._grad, torch.autograd.grad)),
        ):
            yield

    def average_if_changed(self) -> None:
        """Average the gradients, unless no rank has changed any since they were last averaged."""
        if true_on_any_rank(self._gradient_versions() != self._averaged_versions, self._backend.group):
            self._backend.average_gradients()
            self._averaged_versions = self._gradient_versions()

    def _gradient_versions(self) -> list[tuple[int, int] | None]:
        gradients = [parameter.grad for parameter in self._parameters]
        return [
            None if gradient is None else (id(gradient), count_in_place_changes(gradient)) for gradient in gradients
        ]

    def _backward(self, backward: Callable[..., None], averages: bool, *args: Any, **kwargs: Any) -> None:
        if self._in_backward:
            return backward(*args, **kwargs)
        self._averaged_versions = self._gradient_versions()  # a pass that reaches no weight needs no exchange
        with override(self, "_in_backward", True):
            backward(*args, **kwargs)
            if averages:
                self.average_if_changed()

    def _grad(
        self,
        grad: Callable[..., Sequence[Tensor | None]],
        outputs: object,
        inputs: Tensor | Iterable[Tensor],
        *args: Any,
        **kwargs: Any,
    ) -> Sequence[Tensor | None]:
        if self._in_backward or isinstance(inputs, dict):
            return grad(outputs, inputs, *args, **kwargs)
        inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
        with override(self, "_in_backward", True):
            gradients = list(grad(outputs, inputs, *args, **kwargs))
        weight_ids = {id(parameter) for parameter in self._parameters}
        for index, tensor in enumerate(inputs):
            if id(tensor) in weight_ids and gradients[index] is not None:
                gradients[index] = _MeanOverRanks.apply(gradients[index], self._backend.group)
        return tuple(gradients)


class _MeanOverRanks(torch.autograd.Function):
    """The mean over the ranks, with a gradient for a penalty on gradients."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return average_tensor(values, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _MeanOverRanks.apply(gradient, ctx.group), None
