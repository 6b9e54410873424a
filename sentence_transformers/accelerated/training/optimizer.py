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


def make_optimizer(parameters: Mapping[str, nn.Parameter], settings: Settings, announce: bool) -> Optimizer:
    plain = {name for name in parameters if any(part in name for part in _NO_DECAY)}
    groups = [
        {"params": [p for name, p in parameters.items() if name not in plain], "weight_decay": settings.weight_decay},
        {"params": [p for name, p in parameters.items() if name in plain], "weight_decay": 0.0},
    ]
    options = dict(settings.optimizer_params)
    if settings.optimizer_class is torch.optim.AdamW:
        # Old scripts pass this option of transformers' AdamW, which was the default optimizer then.
        if not options.pop("correct_bias", True) and announce:
            logger.warning("optimizer_params['correct_bias'] is ignored: torch's AdamW always corrects the bias.")
        fusable = all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in parameters.values())
        if fusable and not options.keys() & {"fused", "foreach", "differentiable"}:
            options["fused"] = True
    return settings.optimizer_class([group for group in groups if group["params"]], **options)


class Schedule:
    """The learning rate as a function of the step, so there is no state to get out of step."""

    def __init__(self, model: SentenceTransformer, optimizer: Any, settings: Settings, total_steps: int) -> None:
        self._optimizer = optimizer
        self._scheduler = make_scheduler(model, optimizer, settings.scheduler, settings.warmup_steps, total_steps)

    def apply(self, steps_done: int) -> float:
        scheduler = self._scheduler
        for group, peak, factor in zip(self._optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas):
            group["lr"] = peak * factor(steps_done)
        return float(self._optimizer.param_groups[0]["lr"])
