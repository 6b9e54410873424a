"""The optimizer, its learning-rate schedule, and rates and freezing by parameter name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from numbers import Real
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import nn
from torch.optim import Optimizer

from ...utils.compat import make_scheduler
from ...utils.logging import logger
from .arguments import FitArguments

_NO_DECAY = ("bias", "LayerNorm.weight")  # stock's rule


def parameter_groups(
    parameters: Mapping[str, nn.Parameter], args: FitArguments, kinds: Mapping[str, Any] | None = None
) -> list[dict[str, Any]]:
    """Group the parameters by weight decay, by learning rate and by their `kinds`."""
    groups: dict[Any, dict[str, Any]] = {}
    for plain in (False, True):
        for name, parameter in parameters.items():
            if any(part in name for part in _NO_DECAY) == plain:
                empty = {"params": [], "weight_decay": 0.0 if plain else args.weight_decay}
                if pattern := pattern_for(name, args.learning_rates):
                    empty["lr"] = args.learning_rates[pattern]
                groups.setdefault((plain, pattern, kinds and kinds[name]), empty)["params"].append(parameter)
    return list(groups.values())


def make_optimizer(
    parameters: Mapping[str, nn.Parameter], args: FitArguments, announce: bool, kinds: Mapping[str, Any] | None = None
) -> Optimizer:
    options = dict(args.optimizer_params)
    if args.optimizer_class is torch.optim.AdamW:
        # Old scripts pass this option of transformers' AdamW, which was the default optimizer then.
        if not options.pop("correct_bias", True) and announce:
            logger.warning("optimizer_params['correct_bias'] is ignored: torch's AdamW always corrects the bias.")
        fusable = all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in parameters.values())
        if fusable and not options.keys() & {"fused", "foreach", "differentiable"}:
            options["fused"] = True
    return args.optimizer_class(parameter_groups(parameters, args, kinds), **options)


class LRScheduler:
    """Sets the learning rate as a function of the step alone, and so has no state to save."""

    def __init__(self, model: SentenceTransformer, optimizer: Any, args: FitArguments) -> None:
        self._optimizer, self._warmup_steps = optimizer, args.warmup_steps
        self._curve = lru_cache(maxsize=1)(partial(_curve, model, args))
        self._peak = float(optimizer.defaults.get("lr") or 0)
        # Parameters with a rate of their own keep their ratio to the others, also at the floor.
        self._floor = args.min_lr / self._peak if self._peak else 0.0

    @staticmethod
    def check(model: SentenceTransformer, args: FitArguments) -> None:
        """Refuse an unknown scheduler before the weights are sharded."""
        _curve(model, args, 1)
        default = getattr(inspect.signature(args.optimizer_class).parameters.get("lr"), "default", None)
        peak = args.optimizer_params.get("lr", default)
        if isinstance(peak, Real) and args.min_lr > float(peak):
            raise ValueError(f"min_lr={args.min_lr:g} is above the learning rate, {float(peak):g}.")

    def apply(self, steps_done: int, total_steps: int) -> float:
        """Set each group's rate. Return the default rate, or the highest if every group has a rate of its own."""
        floor = self._floor if steps_done >= self._warmup_steps else 0.0
        factor = max(self._curve(total_steps)(steps_done), floor)
        peaks = [group.setdefault("initial_lr", group["lr"]) for group in self._optimizer.param_groups]
        for group, peak in zip(self._optimizer.param_groups, peaks):
            group["lr"] = peak * factor
        return float(factor * (self._peak if self._peak in peaks else max(peaks)))


def _curve(model: SentenceTransformer, args: FitArguments, total_steps: int) -> Callable[[int], float]:
    """Return the function from the steps done to the factor on the peak rate."""
    unused = torch.optim.SGD([torch.zeros(1)])
    return make_scheduler(model, unused, args.scheduler, args.warmup_steps, total_steps).lr_lambdas[0]


def pattern_for(name: str, rates: Mapping[str, float]) -> str | None:
    """Return the first pattern that occurs in a parameter's name, as `model.named_parameters()` gives it."""
    return next((pattern for pattern in rates if fnmatchcase(name.removeprefix("model."), f"*{pattern}*")), None)


@contextmanager
def frozen_by_pattern(root: nn.Module, rates: Mapping[str, float]) -> Iterator[None]:
    """Freeze the parameters whose learning rate is 0 for the length of a block."""
    parameters = dict(root.named_parameters())
    patterns = {name: pattern_for(name, rates) for name in parameters}
    if unused := [pattern for pattern in rates if pattern not in patterns.values()]:
        raise ValueError(
            f"The pattern {unused[0]!r} in learning_rates matches no parameter, or only those of earlier patterns. "
            f"Names look like {next(reversed(parameters)).removeprefix('model.')!r}."
        )
    frozen = [p for name, p in parameters.items() if p.requires_grad and rates.get(patterns[name] or "") == 0]
    for parameter in frozen:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(True)
