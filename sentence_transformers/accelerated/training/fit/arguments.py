"""`fit`'s arguments, checked once."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from ...distributed.process_group import ProcessGroup
from ...utils.checks import (
    checked_count,
    checked_number,
    checked_stock_count,
    checked_stock_interval,
    checked_stock_number,
)
from ..backends.optimizer import OptimizerOptions
from ..step.precision import UseAmp

_SCHEDULERS = ("constantlr", "warmupconstant", "warmuplinear", "warmupcosine", "warmupcosinewithhardrestarts")
_SAMPLINGS = ("round_robin", "proportional")
_OWN_ON_EACH_RANK = ("optimizer_class", "output_path", "show_progress_bar")


@dataclass(frozen=True)
class FitArguments:
    """The options of one call of `fit`, whose docstring describes them. A run stores them under these names."""

    epochs: float
    steps_per_epoch: int  # 0: as many as the loaders give
    scheduler: str
    warmup_steps: float
    optimizer_class: Callable[..., Optimizer]
    optimizer_params: Mapping[str, object]
    weight_decay: float
    evaluation_steps: int
    output_path: Path | None
    save_best_model: bool
    max_grad_norm: float  # 0: no clipping
    use_amp: UseAmp
    show_progress_bar: bool
    checkpoint_path: Path | None
    checkpoint_save_steps: int
    checkpoint_save_total_limit: int
    resume_from_checkpoint: bool | Path
    rollback_on_spike: float | None
    rollback_window: int
    max_rollbacks: int
    max_steps: int  # 0: as many as the epochs have
    min_lr: float
    learning_rates: Mapping[str, float]
    logging_steps: int
    objective_sampling: str
    batch_size: int  # of data sets, for each process
    shuffle: bool
    query_prompt: str | None
    document_prompt: str | None
    early_stopping_patience: int  # 0: off
    resume_on_other_rows: bool
    max_minutes: float | None

    @classmethod
    def from_call(cls, given: Mapping[str, Any]) -> FitArguments:
        """Check and convert the arguments of a call of `fit`. Those that are no field are left to the caller."""
        values: dict[str, Any] = {}
        for field in fields(cls):
            value = given[field.name]
            convert = _CONVERTERS.get(field.name)
            values[field.name] = value if convert is None else convert(field.name, value)
        return cls(**values)

    def __post_init__(self) -> None:
        if self.epochs == 0:
            raise ValueError("epochs must be above 0.")
        if (
            self.rollback_on_spike is not None
            and checked_stock_number("rollback_on_spike", self.rollback_on_spike) <= 1
        ):
            raise ValueError(f"rollback_on_spike must be above 1, such as 1.5, got {self.rollback_on_spike!r}.")
        if self.objective_sampling not in _SAMPLINGS:
            raise ValueError(f"objective_sampling must be one of {_SAMPLINGS}, got {self.objective_sampling!r}.")
        for name in ("query_prompt", "document_prompt"):
            prompt = getattr(self, name)
            if not isinstance(prompt, str | None):
                raise TypeError(f"{name} must be a text, such as 'query: ', got {prompt!r}.")
        if self.max_minutes is not None:
            checked_number("max_minutes", self.max_minutes)
        if self.rollback_window < 1:
            raise ValueError("rollback_window must be at least 1.")
        if not isinstance(self.scheduler, str):
            raise ValueError(f"scheduler must be one of {_SCHEDULERS}, got {self.scheduler!r}.")
        if self.resume_from_checkpoint is True and self.checkpoint_path is None:
            raise ValueError("resume_from_checkpoint=True needs checkpoint_path; or pass the checkpoint's own path.")

    def as_on_main(self, group: ProcessGroup) -> FitArguments:
        """Return the main process's arguments on all ranks, since a script may derive them from each rank's data."""
        shared = {name: value for name, value in vars(self).items() if name not in _OWN_ON_EACH_RANK}
        return replace(self, **group.broadcast_object(lambda: shared))

    @property
    def uses_checkpoints(self) -> bool:
        return self.checkpoint_path is not None or bool(self.resume_from_checkpoint)

    @property
    def optimizer_name(self) -> str:
        return getattr(self.optimizer_class, "__name__", "custom")

    @property
    def optimizer_options(self) -> OptimizerOptions:
        return OptimizerOptions(
            self.optimizer_class, self.optimizer_params, self.weight_decay, self.learning_rates, self.max_grad_norm
        )


def _to_flag(name: str, value: object) -> bool:
    return bool(value)


def _to_dict(name: str, value: Mapping[str, object]) -> dict[str, object]:
    return dict(value)


def _to_absolute_path(name: str, value: str | os.PathLike[str] | None) -> Path | None:
    return Path(os.path.abspath(value)) if value else None


def _to_path_or_flag(name: str, value: object) -> Path | bool:
    if value and isinstance(value, str | os.PathLike):
        return Path(os.path.abspath(value))
    return bool(value)


def _to_optional_count(name: str, value: object) -> int:
    """Check a count of at least 1, and turn None into 0."""
    return 0 if value is None else checked_count(name, value)


def _to_clipping_norm(name: str, value: object) -> float:
    return 0 if value == math.inf else checked_stock_number(name, value)


def _to_rates(name: str, value: object) -> dict[str, float]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(key and isinstance(key, str) for key in value):
        raise TypeError("learning_rates must be a dict from name patterns to rates, such as {'embeddings': 0}.")
    return {pattern: checked_stock_number(f"learning_rates[{pattern!r}]", rate) for pattern, rate in value.items()}


# Each takes an argument's name and value. An argument without an entry is kept as it is.
_CONVERTERS: dict[str, Callable[[str, Any], object]] = {
    "epochs": checked_stock_number,
    "steps_per_epoch": checked_stock_interval,
    "warmup_steps": checked_stock_number,
    "optimizer_params": _to_dict,
    "weight_decay": checked_stock_number,
    "evaluation_steps": checked_stock_interval,
    "output_path": _to_absolute_path,
    "max_grad_norm": _to_clipping_norm,
    "checkpoint_path": _to_absolute_path,
    "checkpoint_save_steps": checked_stock_interval,
    "checkpoint_save_total_limit": checked_stock_count,
    "resume_from_checkpoint": _to_path_or_flag,
    "rollback_window": checked_stock_count,
    "max_rollbacks": checked_stock_count,
    "max_steps": _to_optional_count,
    "min_lr": checked_stock_number,
    "learning_rates": _to_rates,
    "logging_steps": checked_stock_interval,
    "batch_size": checked_count,
    "shuffle": _to_flag,
    "early_stopping_patience": _to_optional_count,
    "resume_on_other_rows": _to_flag,
}
