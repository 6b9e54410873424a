"""The optimizer and its learning-rate schedule."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import nn
from torch.optim import Optimizer

from ..log import logger
from ..upstream import make_scheduler
from .arguments import Settings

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
                groups.setdefault((plain, kinds and kinds[name]), empty)["params"].append(parameter)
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
        self._optimizer = optimizer
        self._scheduler = make_scheduler(model, optimizer, settings.scheduler, settings.warmup_steps, total_steps)

    @classmethod
    def check(cls, model: SentenceTransformer, settings: Settings) -> None:
        """Refuse an unknown scheduler before the weights are sharded."""
        cls(model, torch.optim.SGD([torch.zeros(1)]), settings, 1)

    def apply(self, steps_done: int) -> float:
        scheduler = self._scheduler
        for group, peak, factor in zip(self._optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas):
            group["lr"] = peak * factor(steps_done)
        return float(self._optimizer.param_groups[0]["lr"])
