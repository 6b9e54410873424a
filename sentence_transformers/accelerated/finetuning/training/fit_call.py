"""The call of `fit` that a `Recipe` stands for."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedType
from datasets import Dataset
from sentence_transformers import CrossEncoder
from sentence_transformers.base.model import BaseModel
from torch import nn

from ...training.fit.api import fit
from ...training.step.precision import UseAmp
from ...utils.patching import override
from ..recipe import Recipe
from .defaults import Settings
from .rates import name_embedding_rates

_ADAM_SECOND_BETA = 0.999
_DROPOUT_ATTRIBUTES = ("attention_dropout", "dropout_prob", "dropout")  # of modules that call `F.dropout` themselves


@dataclass(frozen=True)
class Lesson:
    """What a model is trained on."""

    rows: Dataset
    loss: nn.Module
    prompts: Mapping[str, str]  # which a dense model saves as its `query` and `document` prompts
    order: np.ndarray | None = None  # of the rows, over all epochs; None shuffles them


def train_model(
    recipe: Recipe, settings: Settings, model: BaseModel, lesson: Lesson, accelerator: Accelerator, **options: Any
) -> None:
    """Train the model. `options` go to `fit`."""
    rows = lesson.rows
    arguments: dict[str, Any] = {"epochs": settings.epochs}
    if lesson.order is not None:
        rows = rows.select(lesson.order[: math.ceil(settings.epochs * len(rows))])
        steps = math.ceil(len(rows) / recipe.batch_size)
        arguments = {"shuffle": False, "steps_per_epoch": settings.steps_per_epoch, "max_steps": steps}
    if not isinstance(model, CrossEncoder):
        arguments.update(query_prompt=lesson.prompts["query"], document_prompt=lesson.prompts["document"])
    if "negatives" in rows.column_names:
        arguments["negatives_per_row"] = settings.negatives_per_row
    if settings.embedding_learning_rate != settings.learning_rate:
        arguments["learning_rates"] = name_embedding_rates(model, settings.embedding_learning_rate)

    torch.manual_seed(recipe.seed)
    dropout_setting = nullcontext() if recipe.dropout else _without_dropout(model)
    with override(accelerator.dataloader_config, "split_batches", True), dropout_setting:
        fit(
            model,
            {"pairs": (rows, lesson.loss)},
            batch_size=recipe.batch_size,
            optimizer_params={"lr": settings.learning_rate, "betas": (settings.momentum, _ADAM_SECOND_BETA)},
            scheduler=settings.scheduler,
            warmup_steps=settings.warmup_steps,
            logging_steps=max(1, min(settings.most_steps, settings.steps_per_epoch) // 50),
            use_amp=choose_amp(recipe, accelerator),
            accelerator=accelerator,
            **{**arguments, **options},
        )


def choose_amp(recipe: Recipe, accelerator: Accelerator) -> UseAmp:
    """Return `fit`'s `use_amp`. A launcher's own mixed precision goes before it, and a sharded run has only that."""
    name = recipe.mixed_precision
    if name == "auto":
        is_sharded = accelerator.distributed_type in (DistributedType.DEEPSPEED, DistributedType.FSDP)
        if accelerator.device.type != "cuda" or is_sharded:
            return False
        name = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if name == "bf16" else name == "fp16"


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            names = ("p",) if isinstance(module, nn.Dropout) else _DROPOUT_ATTRIBUTES
            for name in names:
                if isinstance(vars(module).get(name), float):
                    stack.enter_context(override(module, name, 0.0))
        yield
