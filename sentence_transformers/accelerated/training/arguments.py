"""`fit`'s arguments, checked once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..utils.checks import amount

_SCHEDULERS = ("constantlr", "warmupconstant", "warmuplinear", "warmupcosine", "warmupcosinewithhardrestarts")
_SAMPLINGS = ("round_robin", "proportional")


def rates_of(learning_rates: Any) -> dict[str, float]:
    if learning_rates is None:
        return {}
    if not isinstance(learning_rates, Mapping) or not all(key and isinstance(key, str) for key in learning_rates):
        raise TypeError("learning_rates must be a dict from name patterns to rates, such as {'embeddings': 0}.")
    return {pattern: amount(f"learning_rates[{pattern!r}]", rate) for pattern, rate in learning_rates.items()}


@dataclass(frozen=True)
class FitArguments:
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
    max_steps: int  # 0: as many as the epochs have
    min_lr: float
    learning_rates: Mapping[str, float]
    logging_steps: int
    objective_sampling: str

    @property
    def uses_checkpoints(self) -> bool:
        return self.checkpoint_path is not None or bool(self.resume_from_checkpoint)

    def __post_init__(self) -> None:
        if self.epochs == 0:
            raise ValueError("epochs must be above 0.")
        if self.rollback_on_spike is not None and not amount("rollback_on_spike", self.rollback_on_spike) > 1:
            raise ValueError(f"rollback_on_spike must be above 1, such as 1.5, got {self.rollback_on_spike!r}.")
        if self.objective_sampling not in _SAMPLINGS:
            raise ValueError(f"objective_sampling must be one of {_SAMPLINGS}, got {self.objective_sampling!r}.")
        if self.rollback_window < 1:
            raise ValueError("rollback_window must be at least 1.")
        if not isinstance(self.scheduler, str):
            raise ValueError(f"scheduler must be one of {_SCHEDULERS}, got {self.scheduler!r}.")
        if self.resume_from_checkpoint is True and self.checkpoint_path is None:
            raise ValueError("resume_from_checkpoint=True needs checkpoint_path; or pass the checkpoint's own path.")
