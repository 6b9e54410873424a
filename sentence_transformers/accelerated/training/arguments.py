"""`fit`'s arguments, checked once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer
from torch import nn

_SCHEDULERS = ("constantlr", "warmupconstant", "warmuplinear", "warmupcosine", "warmupcosinewithhardrestarts")


@dataclass(frozen=True)
class Objective:
    name: str
    loader: Any
    loss: nn.Module


def objectives_of(train_objectives: Iterable[Any], model: SentenceTransformer) -> list[Objective]:
    objectives = []
    for number, pair in enumerate(train_objectives, 1):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"train_objectives must be a list of (loader, loss) pairs; item {number} is not a pair.")
        loader, loss = pair
        if not isinstance(loss, nn.Module) and callable(loss):  # as in stock: a function from the model to a loss
            loss = loss(model)
        if not isinstance(loader, Iterable) or not isinstance(loss, nn.Module):
            found = f"({type(loader).__name__}, {type(loss).__name__})"
            raise TypeError(f"Objective {number} must be (loader, loss), with a torch.nn.Module as loss; got {found}.")
        objectives.append(Objective(f"objective {number}", loader, loss))
    if not objectives:
        raise ValueError("train_objectives is empty; it needs at least one (loader, loss) pair.")
    return objectives


def amount(name: str, value: Any) -> float:
    """A number that is not negative. None means 0, which turns the option off."""
    if value is None:
        return 0
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number that is not negative, got {value!r}.")
    return float(value)


def count(name: str, value: Any) -> int:
    return math.ceil(amount(name, value))


def interval(name: str, value: Any) -> int:
    """As `count`, except that stock also reads a negative number as "off"."""
    return 0 if isinstance(value, Real) and value < 0 else count(name, value)


@dataclass(frozen=True)
class Settings:
    epochs: float
    steps_per_epoch: int  # 0: as many as the loaders give
    scheduler: str
    warmup_steps: float
    optimizer_class: Callable[..., Any]
    optimizer_params: Mapping[str, Any]
    weight_decay: float
    evaluation_steps: int
    output_path: Path | None
    save_best_model: bool
    max_grad_norm: float  # 0: no clipping
    use_amp: bool
    show_progress_bar: bool
    checkpoint_path: Path | None
    checkpoint_save_steps: int
    checkpoint_save_total_limit: int
    resume_from_checkpoint: bool | Path
    rollback_on_spike: float | None
    rollback_window: int
    max_rollbacks: int

    @property
    def uses_checkpoints(self) -> bool:
        return self.checkpoint_path is not None or bool(self.resume_from_checkpoint)

    def __post_init__(self) -> None:
        if self.epochs == 0:
            raise ValueError("epochs must be above 0.")
        if self.rollback_on_spike is not None and not amount("rollback_on_spike", self.rollback_on_spike) > 1:
            raise ValueError(f"rollback_on_spike must be above 1, such as 1.5, got {self.rollback_on_spike!r}.")
        if self.rollback_window < 1:
            raise ValueError("rollback_window must be at least 1.")
        if not isinstance(self.scheduler, str):
            raise ValueError(f"scheduler must be one of {_SCHEDULERS}, got {self.scheduler!r}.")
        if self.resume_from_checkpoint is True and self.checkpoint_path is None:
            raise ValueError("resume_from_checkpoint=True needs checkpoint_path; or pass the checkpoint's own path.")
