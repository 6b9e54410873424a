"""The optimizer and its learning-rate schedule."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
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


def make_optimizer(
    parameters: Mapping[str, nn.Parameter], settings: Settings, announce: bool, kinds: Mapping[str, Any] | None = None
) -> Optimizer:
    """Parameters of different `kinds` get different groups."""
    groups: dict[Any, dict[str, Any]] = {}
    for plain in (False, True):
        for name, parameter in parameters.items():
            if any(part in name for part in _NO_DECAY) == plain:
                empty = {"params": [], "weight_decay": 0.0 if plain else settings.weight_decay}
                if pattern := pattern_for(name, settings.learning_rates):
                    empty["lr"] = settings.learning_rates[pattern]
                groups.setdefault((plain, pattern, kinds and kinds[name]), empty)["params"].append(parameter)
    options = dict(settings.optimizer_params)
    if settings.optimizer_class is torch.optim.AdamW:
        # Old scripts pass this option of transformers' AdamW, which was the default optimizer then.
        if not options.pop("correct_bias", True) and announce:
            logger.warning("optimizer_params['correct_bias'] is ignored: torch's AdamW always corrects the bias.")
        fusable = all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in parameters.values())
        if fusable and not options.keys() & {"fused", "foreach", "differentiable"}:
            options["fused"] = True
    return settings.optimizer_class(list(groups.values()), **options)


class Schedule:
    """The learning rate as a function of the step, so there is no state to get out of step."""

    def __init__(self, model: SentenceTransformer, optimizer: Any, settings: Settings, total_steps: int) -> None:
        self._optimizer, self._warmup_steps = optimizer, settings.warmup_steps
        self._scheduler = make_scheduler(model, optimizer, settings.scheduler, settings.warmup_steps, total_steps)
        self._peak = float(optimizer.defaults.get("lr") or 0)
        # Parameters with a rate of their own keep their ratio to the others, also at the floor.
        self._floor = settings.min_lr / self._peak if self._peak else 0.0

    @classmethod
    def check(cls, model: SentenceTransformer, settings: Settings) -> None:
        """Refuse an unknown scheduler before the weights are sharded."""
        cls(model, torch.optim.SGD([torch.zeros(1)]), settings, 1)
        default = getattr(inspect.signature(settings.optimizer_class).parameters.get("lr"), "default", None)
        peak = settings.optimizer_params.get("lr", default)
        if isinstance(peak, Real) and settings.min_lr > float(peak):
            raise ValueError(f"min_lr={settings.min_lr:g} is above the learning rate, {float(peak):g}.")

    def apply(self, steps_done: int) -> float:
        """Returns the rate of the parameters that have none of their own, or else the highest."""
        scheduler, floor = self._scheduler, self._floor * (steps_done >= self._warmup_steps)
        factor = max(scheduler.lr_lambdas[0](steps_done), floor)
        for group, peak in zip(self._optimizer.param_groups, scheduler.base_lrs):
            group["lr"] = peak * factor
        return float(factor * (self._peak if self._peak in scheduler.base_lrs else max(scheduler.base_lrs)))
