"""The optimizer and its learning-rate schedule."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from numbers import Real
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import nn
from torch.optim import Optimizer

from ..log import logger
from ..upstream import make_scheduler
from .arguments import Settings
from .rates import pattern_for

_NO_DECAY = ("bias", "LayerNorm.weight")  # stock's rule


def parameter_groups(
    parameters: Mapping[str, nn.Parameter], settings: Settings, kinds: Mapping[str, Any] | None = None
) -> list[dict[str, Any]]:
    """Group the parameters by weight decay, by learning rate and by their `kinds`."""
    groups: dict[Any, dict[str, Any]] = {}
    for plain in (False, True):
        for name, parameter in parameters.items():
            if any(part in name for part in _NO_DECAY) == plain:
                empty = {"params": [], "weight_decay": 0.0 if plain else settings.weight_decay}
                if pattern := pattern_for(name, settings.learning_rates):
                    empty["lr"] = settings.learning_rates[pattern]
                groups.setdefault((plain, pattern, kinds and kinds[name]), empty)["params"].append(parameter)
    return list(groups.values())


def make_optimizer(
    parameters: Mapping[str, nn.Parameter], settings: Settings, announce: bool, kinds: Mapping[str, Any] | None = None
) -> Optimizer:
    options = dict(settings.optimizer_params)
    if settings.optimizer_class is torch.optim.AdamW:
        # Old scripts pass this option of transformers' AdamW, which was the default optimizer then.
        if not options.pop("correct_bias", True) and announce:
            logger.warning("optimizer_params['correct_bias'] is ignored: torch's AdamW always corrects the bias.")
        fusable = all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in parameters.values())
        if fusable and not options.keys() & {"fused", "foreach", "differentiable"}:
            options["fused"] = True
    return settings.optimizer_class(parameter_groups(parameters, settings, kinds), **options)


class Schedule:
    """The learning rate as a function of the step, so there is no state to get out of step."""

    def __init__(self, model: SentenceTransformer, optimizer: Any, settings: Settings) -> None:
        self._optimizer, self._warmup_steps = optimizer, settings.warmup_steps
        self._curve = lru_cache(maxsize=1)(partial(_curve, model, settings))
        self._peak = float(optimizer.defaults.get("lr") or 0)
        # Parameters with a rate of their own keep their ratio to the others, also at the floor.
        self._floor = settings.min_lr / self._peak if self._peak else 0.0

    @staticmethod
    def check(model: SentenceTransformer, settings: Settings) -> None:
        """Refuse an unknown scheduler before the weights are sharded."""
        _curve(model, settings, 1)
        default = getattr(inspect.signature(settings.optimizer_class).parameters.get("lr"), "default", None)
        peak = settings.optimizer_params.get("lr", default)
        if isinstance(peak, Real) and settings.min_lr > float(peak):
            raise ValueError(f"min_lr={settings.min_lr:g} is above the learning rate, {float(peak):g}.")

    def apply(self, steps_done: int, total_steps: int) -> float:
        """Set the rates. Returns that of the parameters that have none of their own, or else the highest."""
        floor = self._floor if steps_done >= self._warmup_steps else 0.0
        factor = max(self._curve(total_steps)(steps_done), floor)
        peaks = [group.setdefault("initial_lr", group["lr"]) for group in self._optimizer.param_groups]
        for group, peak in zip(self._optimizer.param_groups, peaks):
            group["lr"] = peak * factor
        return float(factor * (self._peak if self._peak in peaks else max(peaks)))


def _curve(model: SentenceTransformer, settings: Settings, total_steps: int) -> Callable[[int], float]:
    """The factor on the peak rate, by the steps done."""
    unused = torch.optim.SGD([torch.zeros(1)])
    return make_scheduler(model, unused, settings.scheduler, settings.warmup_steps, total_steps).lr_lambdas[0]
