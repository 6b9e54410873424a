"""Telling upstream's model card how the model was trained. No training text goes into it."""

from __future__ import annotations

import html
import json
import textwrap
from collections.abc import Sequence
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.base.model import BaseModel
from torch import nn

from ...data.loader import Loader
from ...losses.traits import own_modules
from ..fit.arguments import FitArguments


def describe_run(
    model: SentenceTransformer, losses: Sequence[nn.Module], loaders: Sequence[Loader], args: FitArguments
) -> None:
    card = model.model_card_data
    card.add_tags("generated_from_trainer")  # without it, saving copies the base model's card
    parts = [part for loss in losses for part in own_modules(loss) if part is loss or hasattr(part, "get_config_dict")]
    card.set_losses([part for part in parts if not isinstance(part, BaseModel)])
    named = card.train_datasets if len(card.train_datasets) == len(loaders) else [{}] * len(loaders)
    card.train_datasets = [
        {"name": None, **given, **found} for given, found in zip(named, map(_data_set, loaders, losses))
    ]
    shown = ("epochs", "scheduler", "warmup_steps", "weight_decay", "max_grad_norm", "min_lr", "objective_sampling")
    card.all_hyperparameters = card.non_default_hyperparameters = {
        **{name: getattr(args, name) for name in shown if not (name == "epochs" and args.max_steps)},
        "optimizer": getattr(args.optimizer_class, "__name__", "custom"),
        **{name: value for name, value in args.optimizer_params.items() if isinstance(value, int | float | tuple)},
        "global_batch_size": ", ".join(str(loader.global_batch or "varying") for loader in loaders),
    }


def _data_set(loader: Loader, loss: nn.Module) -> dict[str, Any]:
    kind = type(loss)
    upstream = kind.__module__.startswith("sentence_transformers.sentence_transformer.")  # those get a link
    about = {"fullname": f"{kind.__module__}.{kind.__name__}" if upstream else kind.__name__}
    if callable(config := getattr(loss, "get_config_dict", None)):
        text = json.dumps(config(), indent=4, default=lambda value: type(value).__name__, skipkeys=True)
        about["config_code"] = textwrap.indent(f"```json\n{text}\n```", "  ")
    columns = [f"<code>{html.escape(' '.join(name.split()))}</code>" for name in loader.columns]
    return {"size": loader.row_count, "columns": columns, "loss": about}
