"""Training metrics: their running means, and the trackers and files that get them."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, TypedDict

from accelerate import Accelerator

from ...data.loader import Loader
from ...distributed.process_group import ProcessGroup
from ...utils.checks import install_hint
from ...utils.io import atomic_write, flush, write_json
from ...utils.logging import logger
from ...utils.stored_format import StoredFormat
from ..step.objective import Objective
from ..step.step_losses import Losses
from .objectives import FitObjectives, groups_of
from .updater import UpdateFigures

RUN_FORMAT = StoredFormat("run", version=1)  # of both files; the header stands in the settings file
METRICS = "metrics.jsonl"
SETTINGS = "run_settings.json"


def name_losses(split: str, by_objective: Mapping[str, Losses]) -> dict[str, float]:
    """Name the metrics: `<split>/<objective>/<term>`, the same for each group's mean, and `<split>/loss` over all."""
    values: dict[str, list[float]] = defaultdict(list)
    for name, losses in by_objective.items():
        values[f"{split}/loss"].append(losses["loss"])
        for owner in (*groups_of(name), name):
            for term, value in losses.items():
                values[f"{split}/{owner}/{term}"].append(value)
    return {metric: fmean(each) for metric, each in values.items()}


class RunningMetrics:
    """Adds up the training steps' figures between one logging step and the next."""

    def __init__(self, objective_names: list[str], logging_steps: int) -> None:
        self._objective_names = objective_names
        self._logging_steps = logging_steps
        self._reset()

    def _reset(self) -> None:
        self._loss_sums: dict[str, Losses] = {}  # by objective: of each term times its rows
        self._rows: dict[str, int] = {}  # by objective
        self._gradient_norms: list[float] = []
        self._work = {"rows": 0.0, "tokens": 0.0, "seconds": 0.0}
        self._latest: dict[str, float] = {}

    def add(self, objective: int, update: UpdateFigures, learning_rate: float, seconds: float) -> None:
        self._work["rows"] += update.rows
        self._work["tokens"] += update.tokens
        self._work["seconds"] += seconds
        self._latest = {"train/lr": learning_rate, "train/loss_scale": update.loss_scale}
        if math.isnan(update.loss):  # the update was skipped, with a warning
            return
        name = self._objective_names[objective]
        self._rows[name] = self._rows.get(name, 0) + update.rows
        sums = self._loss_sums.setdefault(name, {})
        for term, value in update.losses.items():
            sums[term] = sums.get(term, 0.0) + value * update.rows
        if update.gradient_norm is not None:
            self._gradient_norms.append(update.gradient_norm)

    def is_due(self, step: int, last: bool) -> bool:
        if not self._logging_steps or not self._latest:
            return False
        return last or step % self._logging_steps == 0

    def take(self) -> dict[str, float]:
        """Return the metrics since the last call, and start anew."""
        means = {}
        for name, rows in self._rows.items():
            means[name] = {term: total / rows for term, total in self._loss_sums[name].items()}
        metrics = {**name_losses("train", means), **self._latest}
        if self._gradient_norms:
            metrics["train/grad_norm"] = fmean(self._gradient_norms)
        metrics["train/rows_per_second"] = self._work["rows"] / self._work["seconds"]
        metrics["train/tokens_per_second"] = self._work["tokens"] / self._work["seconds"]
        self._reset()
        return metrics

    def state_dict(self) -> dict[str, list[Any]]:
        return {"window": [self._loss_sums, self._rows, self._gradient_norms, self._work, self._latest]}

    def load_state_dict(self, state: dict[str, list[Any]]) -> None:
        self._loss_sums, self._rows, self._gradient_norms, self._work, self._latest = state["window"]


class MetricsLoggerState(TypedDict):
    path: str | None
    lines: int


class MetricsLogger:
    """Sends metrics to the trackers and to files, on the main process.

    The files appear with the first metrics, so a refused run replaces nothing.
    """

    def __init__(
        self, accelerator: Accelerator, folder: Path | None, group: ProcessGroup, objectives: FitObjectives
    ) -> None:
        self._accelerator = accelerator
        self._is_main = group.is_main
        self._folder = folder if group.is_main else None
        self._unwritten_settings: dict[str, object] | None = None
        self._earlier_lines: list[str] = []  # of the run that this one resumes
        self._line_count = 0
        if group.is_main:
            _start_trackers(accelerator)
        # These are described now, before sharding, since a loss may read its weights to describe itself.
        self._training = {objective.name: _describe_objective(objective) for objective in objectives.training}
        self._validation = {objective.name: _describe_objective(objective) for objective in objectives.validation}

    def describe_run(self, settings: Mapping[str, object], loaders: Sequence[Loader]) -> None:
        """Note what the settings file will hold: these settings, and the objectives with their loaders' sizes."""
        for description, loader in zip(self._training.values(), loaders):
            description["size"] = loader.size
            description["global_batch"] = loader.global_batch
        self._unwritten_settings = {
            **settings,
            "train_objectives": self._training,
            "validation_objectives": self._validation,
        }

    def log(self, step: int, epoch: float, metrics: Mapping[str, float]) -> None:
        if not self._is_main or not metrics:
            return
        self._accelerator.log(dict(metrics), step=step)
        if self._folder is not None:
            self.create_files()
            finite = {name: value if math.isfinite(value) else None for name, value in sorted(metrics.items())}
            with (self._folder / METRICS).open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": step, "epoch": epoch, **finite}) + "\n")
            self._line_count += 1

    def create_files(self) -> None:
        """Write the settings file and begin the metrics file, unless that has been done."""
        if self._folder is None or self._unwritten_settings is None:
            return
        text = json.dumps(self._unwritten_settings, default=_to_json_value, skipkeys=True)
        settings = json.loads(text, parse_constant=str)  # JSON has no infinity and no NaN
        write_json(self._folder / SETTINGS, {**RUN_FORMAT.header(), **settings})
        with atomic_write(self._folder, METRICS) as draft:
            (draft / METRICS).write_text("".join(self._earlier_lines), encoding="utf-8")
        self._unwritten_settings = None
        self._earlier_lines = []

    def state_dict(self) -> MetricsLoggerState:
        if self._folder is None or not self._line_count:
            return MetricsLoggerState(path=None, lines=0)
        self.create_files()
        flush(self._folder / METRICS)
        return MetricsLoggerState(path=str(self._folder / METRICS), lines=self._line_count)

    def load_state_dict(self, state: MetricsLoggerState) -> None:
        """Keep the lines logged up to the checkpoint. Later lines are dropped, since they will be logged again."""
        if self._folder is None or state["path"] is None:
            return
        for path in (Path(state["path"]).with_name(METRICS), self._folder / METRICS):  # the folder may have moved
            with suppress(OSError, ValueError), path.open(encoding="utf-8") as file:
                self._earlier_lines = [line for line in islice(file, state["lines"]) if line.endswith("\n")]
                break
        self._line_count = len(self._earlier_lines)


def _start_trackers(accelerator: Accelerator) -> None:
    if accelerator.log_with and not accelerator.trackers:
        accelerator.init_trackers("fit")
    # Accelerate drops a tracker whose package is missing, without a word.
    if accelerator.logging_dir and not accelerator.trackers and not find_spec("tensorboard"):
        logger.warning(f"No tracker logs this run: TensorBoard is missing. {install_hint('tensorboard')}")


def _describe_objective(objective: Objective) -> dict[str, object]:
    get_config = getattr(objective.loss, "get_config_dict", dict)
    return {
        "loss": type(objective.loss).__name__,
        "loss_config": get_config(),
        "prompt": objective.prompt,
        "negatives_per_row": objective.negatives,
        "weight": objective.weight,
    }


def _to_json_value(value: object) -> object:
    """Return what stands in the settings file for a path, an array, a class or any other object."""
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return getattr(value, "__name__", type(value).__name__)
