"""Telling upstream's model card how the model was trained. No training text goes into it."""

from __future__ import annotations

import html
import json
import textwrap
from collections.abc import Sequence

from sentence_transformers.base.model import BaseModel
from torch import nn

from ...data.loader import Loader
from ...losses.traits import own_modules
from ..fit.arguments import FitArguments

_SHOWN_ARGUMENTS = (
    "epochs",
    "scheduler",
    "warmup_steps",
    "weight_decay",
    "max_grad_norm",
    "min_lr",
    "objective_sampling",
)


def describe_run(model: BaseModel, losses: Sequence[nn.Module], loaders: Sequence[Loader], args: FitArguments) -> None:
    """Give the model's card the run's losses, data sets and hyperparameters."""
    card = model.model_card_data
    card.add_tags("generated_from_trainer")  # without it, saving copies the base model's card
    card.set_losses(_list_losses(losses))
    datasets = [_describe_dataset(loader, loss) for loader, loss in zip(loaders, losses)]
    given_by_user = card.train_datasets if len(card.train_datasets) == len(loaders) else [{} for _ in loaders]
    card.train_datasets = [{"name": None, **given, **found} for given, found in zip(given_by_user, datasets)]
    card.all_hyperparameters = _describe_hyperparameters(args, loaders)
    card.non_default_hyperparameters = card.all_hyperparameters


def _list_losses(losses: Sequence[nn.Module]) -> list[nn.Module]:
    """List the losses and those that they wrap, for the card's citations."""
    found = []
    for loss in losses:
        for module in own_modules(loss):
            if (module is loss or hasattr(module, "get_config_dict")) and not isinstance(module, BaseModel):
                found.append(module)
    return found


def _describe_hyperparameters(args: FitArguments, loaders: Sequence[Loader]) -> dict[str, object]:
    shown = {name: getattr(args, name) for name in _SHOWN_ARGUMENTS}
    if args.max_steps:
        del shown["epochs"]
    shown["optimizer"] = args.optimizer_name
    for name, value in args.optimizer_params.items():
        if isinstance(value, int | float | tuple):
            shown[name] = value
    shown["global_batch_size"] = ", ".join(str(loader.global_batch or "varying") for loader in loaders)
    return shown


def _describe_dataset(loader: Loader, loss: nn.Module) -> dict[str, object]:
    columns = []
    for name in loader.columns:
        on_one_line = " ".join(name.split())
        columns.append(f"<code>{html.escape(on_one_line)}</code>")
    return {"size": loader.row_count, "columns": columns, "loss": _describe_loss(loss)}


def _describe_loss(loss: nn.Module) -> dict[str, str]:
    kind = type(loss)
    is_upstreams = kind.__module__.startswith("sentence_transformers.sentence_transformer.")  # those get a link
    description = {"fullname": f"{kind.__module__}.{kind.__name__}" if is_upstreams else kind.__name__}
    get_config = getattr(loss, "get_config_dict", None)
    if callable(get_config):
        text = json.dumps(get_config(), indent=4, default=lambda value: type(value).__name__, skipkeys=True)
        description["config_code"] = textwrap.indent(f"```json\n{text}\n```", "  ")
    return description
