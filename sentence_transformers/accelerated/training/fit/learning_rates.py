"""The learning-rate schedule, and freezing the parameters whose rate is 0."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real

import torch
from sentence_transformers.base.model import BaseModel
from torch import nn
from torch.optim import Optimizer

from ...utils.compat.upstream import make_scheduler
from ..backends.optimizer import find_rate_pattern
from .arguments import FitArguments

Schedule = Callable[[int], float]  # from the steps done to the factor on the peak rate


class LRScheduler:
    """Sets the learning rate as a function of the step alone, and so has no state to save."""

    def __init__(self, model: BaseModel, optimizer: Optimizer, args: FitArguments) -> None:
        self._model = model
        self._optimizer = optimizer
        self._args = args
        self._schedules: dict[int, Schedule] = {}  # by the total steps, which may change during the run
        self._peak = float(optimizer.defaults.get("lr") or 0)
        # Parameters with a rate of their own keep their ratio to the others, also at the floor.
        self._floor = args.min_lr / self._peak if self._peak else 0.0

    def apply(self, steps_done: int, total_steps: int) -> float:
        """Set each group's rate. Return the default rate, or the highest if every group has a rate of its own."""
        if total_steps not in self._schedules:
            self._schedules = {total_steps: _make_schedule(self._model, self._args, total_steps)}
        floor = self._floor if steps_done >= self._args.warmup_steps else 0.0
        factor = max(self._schedules[total_steps](steps_done), floor)
        peaks = []
        for group in self._optimizer.param_groups:
            peak = group.setdefault("initial_lr", group["lr"])
            group["lr"] = peak * factor
            peaks.append(peak)
        shown_peak = self._peak if self._peak in peaks else max(peaks)
        return float(factor * shown_peak)


def check_schedule(model: BaseModel, args: FitArguments) -> None:
    """Refuse an unknown scheduler, or a floor above the peak. This can be done before the weights are sharded."""
    _make_schedule(model, args, total_steps=1)
    lr_parameter = inspect.signature(args.optimizer_class).parameters.get("lr")
    default_peak = None if lr_parameter is None else lr_parameter.default
    peak = args.optimizer_params.get("lr", default_peak)
    if isinstance(peak, Real) and args.min_lr > float(peak):
        raise ValueError(f"min_lr={args.min_lr:g} is above the learning rate, {float(peak):g}.")


def _make_schedule(model: BaseModel, args: FitArguments, total_steps: int) -> Schedule:
    unused_optimizer = torch.optim.SGD([torch.zeros(1)])
    return make_scheduler(model, unused_optimizer, args.scheduler, args.warmup_steps, total_steps).lr_lambdas[0]


@contextmanager
def freezing_by_pattern(root: nn.Module, rates: Mapping[str, float]) -> Iterator[None]:
    """Freeze the parameters whose learning rate is 0 for the length of a block."""
    parameters = dict(root.named_parameters())
    matched_patterns = set()
    to_freeze = []
    for name, parameter in parameters.items():
        pattern = find_rate_pattern(name, rates)
        matched_patterns.add(pattern)
        if pattern is not None and rates[pattern] == 0 and parameter.requires_grad:
            to_freeze.append(parameter)
    for pattern in rates:
        if pattern not in matched_patterns:
            example = list(parameters)[-1].removeprefix("model.")
            raise ValueError(
                f"The pattern {pattern!r} in learning_rates matches no parameter, or only those of earlier patterns. "
                f"Names look like {example!r}."
            )
    for parameter in to_freeze:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in to_freeze:
            parameter.requires_grad_(True)
