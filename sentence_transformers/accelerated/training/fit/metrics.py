"""Training metrics: their running means, the trackers and files that get them, and the progress bar."""

from __future__ import annotations

import json
import math
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate import Accelerator
from tqdm.auto import tqdm

from ...data.scheduler import MultiTaskScheduler
from ...distributed.process_group import ProcessGroup
from ...utils.checks import install_hint
from ...utils.io import atomic_write, flush, write_json
from ...utils.logging import logger
from ..step.step_losses import Losses
from ..step.train_step import Update
from .arguments import FitArguments, Objective, groups_of

FORMAT = "sentence-transformers-accelerated run"
VERSION = 1  # of both files
METRICS = "metrics.jsonl"
SETTINGS = "run_settings.json"


def named(split: str, by_objective: Mapping[str, Losses]) -> dict[str, float]:
    """Name the metrics: `<split>/<objective>/<term>`, the same for each group's mean, and `<split>/loss` over all."""
    values: dict[str, list[float]] = defaultdict(list)
    for name, losses in by_objective.items():
        values[f"{split}/loss"].append(losses["loss"])
        for owner in (*groups_of(name), name):
            for key, value in losses.items():
                values[f"{split}/{owner}/{key}"].append(value)
    return {key: fmean(each) for key, each in values.items()}


class RunningMetrics:
    def __init__(self, names: list[str], every: int) -> None:
        self._names, self._every = names, every
        self._reset()

    def _reset(self) -> None:
        self._sums: dict[str, dict[str, float]] = {}  # of each loss times its rows
        self._rows: dict[str, int] = {}
        self._norms: list[float] = []
        self._work = {"rows": 0.0, "tokens": 0.0, "seconds": 0.0}
        self._latest: dict[str, float] = {}

    def add(self, objective: int, update: Update, learning_rate: float, seconds: float) -> None:
        for key, amount in (("rows", update.rows), ("tokens", update.tokens), ("seconds", seconds)):
            self._work[key] += amount
        self._latest = {"train/lr": learning_rate, "train/loss_scale": update.loss_scale}
        if math.isnan(update.loss):  # the update was skipped, with a warning
            return
        name = self._names[objective]
        self._rows[name] = self._rows.get(name, 0) + update.rows
        sums = self._sums.setdefault(name, {})
        for key, value in update.losses.items():
            sums[key] = sums.get(key, 0.0) + value * update.rows
        if update.gradient_norm is not None:
            self._norms.append(update.gradient_norm)

    def is_due(self, step: int, last: bool) -> bool:
        return bool(self._every and self._latest) and (last or step % self._every == 0)

    def take(self) -> dict[str, float]:
        means = {
            name: {key: each / rows for key, each in self._sums[name].items()} for name, rows in self._rows.items()
        }
        metrics = named("train", means) | self._latest
        if self._norms:
            metrics["train/grad_norm"] = fmean(self._norms)
        metrics |= {f"train/{key}_per_second": self._work[key] / self._work["seconds"] for key in ("rows", "tokens")}
        self._reset()
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"window": [self._sums, self._rows, self._norms, self._work, self._latest]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums, self._rows, self._norms, self._work, self._latest = state["window"]


class MetricsLogger:
    """Sends metrics to the trackers and to files, on the main process.

    The files appear with the first metrics, so a refused run replaces nothing.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        folder: Path | None,
        group: ProcessGroup,
        training: list[Objective],
        held_out: list[Objective],
    ) -> None:
        self._accelerator, self._active = accelerator, group.is_main
        self._folder = folder if group.is_main else None
        self._settings: dict[str, Any] | None = None
        self._earlier: list[str] = []
        self._lines = 0
        if group.is_main and accelerator.log_with and not accelerator.trackers:
            accelerator.init_trackers("fit")
        # Accelerate drops a tracker whose package is missing, without a word.
        if group.is_main and accelerator.logging_dir and not accelerator.trackers and not find_spec("tensorboard"):
            logger.warning(f"No tracker logs this run: TensorBoard is missing. {install_hint('tensorboard')}")
        # Described now, before sharding, since a loss may read its weights to describe itself.
        self._training = {each.name: _about(each) for each in training}
        self._held_out = {each.name: _about(each) for each in held_out}

    def describe(self, args: FitArguments, scheduler: MultiTaskScheduler, facts: Any) -> None:
        sizes = [{"size": loader.size, "global_batch": loader.global_batch} for loader in scheduler.loaders]
        self._settings = {
            **vars(args),
            **facts,
            "total_steps": scheduler.total_steps,
            "train_objectives": {name: about | size for (name, about), size in zip(self._training.items(), sizes)},
            "validation_objectives": self._held_out,
        }

    def log(self, step: int, epoch: float, metrics: Mapping[str, float]) -> None:
        if not self._active or not metrics:
            return
        self._accelerator.log(dict(metrics), step=step)
        if self._folder is not None:
            self.open()
            finite = {key: value if math.isfinite(value) else None for key, value in sorted(metrics.items())}
            with (self._folder / METRICS).open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": step, "epoch": epoch, **finite}) + "\n")
            self._lines += 1

    def open(self) -> None:
        if self._folder is None or self._settings is None:
            return
        plain = json.loads(json.dumps(self._settings, default=_shown, skipkeys=True), parse_constant=str)
        write_json(self._folder / SETTINGS, {"format": FORMAT, "version": VERSION, **plain})
        with atomic_write(self._folder, METRICS) as draft:
            (draft / METRICS).write_text("".join(self._earlier), encoding="utf-8")
        self._settings, self._earlier = None, []

    def state_dict(self) -> dict[str, Any]:
        if self._folder is None or not self._lines:
            return {"path": None, "lines": 0}
        self.open()
        flush(self._folder / METRICS)
        return {"path": str(self._folder / METRICS), "lines": self._lines}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Keep the lines logged up to the checkpoint. Later lines are dropped, since they will be logged again."""
        if self._folder is None or state["path"] is None:
            return
        for path in (Path(state["path"]).with_name(METRICS), self._folder / METRICS):  # the folder may have moved
            with suppress(OSError, ValueError), path.open(encoding="utf-8") as file:
                self._earlier = [line for line in islice(file, state["lines"]) if line.endswith("\n")]
                break
        self._lines = len(self._earlier)


def _about(objective: Objective) -> dict[str, Any]:
    config = getattr(objective.loss, "get_config_dict", dict)
    options = {"prompt": objective.prompt, "negatives_per_row": objective.negatives, "weight": objective.weight}
    return {"loss": type(objective.loss).__name__, "loss_config": config(), **options}


def _shown(value: Any) -> Any:
    if isinstance(value, Path):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__name__", type(value).__name__)


class Progress:
    def __init__(
        self, scheduler: MultiTaskScheduler, args: FitArguments, processes: int, accumulation: int, speaks: bool
    ) -> None:
        shown = speaks and args.show_progress_bar
        global_batches = (loader.global_batch for loader in scheduler.loaders)
        sizes = " and ".join(dict.fromkeys(str(rows * accumulation) if rows else "varying" for rows in global_batches))
        where = f"{processes} processes" if processes > 1 else "1 process"
        accumulated = f" ({accumulation} batches accumulated)" if accumulation > 1 else ""
        resuming = f", resuming after step {scheduler.step}" if scheduler.step > 0 else ""
        line = f"Training on {where}: global batch {sizes}{accumulated}, {scheduler.total_steps} total steps{resuming}."
        if shown:
            tqdm.write(line, file=sys.stderr)
        elif speaks:
            logger.info(line)
        if speaks and not scheduler.running:
            logger.warning("The checkpoint is from the end of this run, so there is nothing left to train.")
        elif speaks and args.scheduler.lower() != "constantlr" and args.warmup_steps > scheduler.total_steps:
            logger.warning(
                f"The warm-up (warmup_steps={args.warmup_steps:g}) outlasts the run ({scheduler.total_steps} steps), "
                f"so the learning rate never passes {scheduler.total_steps / args.warmup_steps:.1%} of its peak."
            )
        self._bar = tqdm(total=scheduler.total_steps, initial=scheduler.step, unit="step", disable=not shown)
        self._started = time.perf_counter()
        self._rows = 0

    def update(self, scheduler: MultiTaskScheduler, loss: float, learning_rate: float, rows: int) -> None:
        self._bar.total = scheduler.total_steps
        self._rows += rows
        speed = self._rows / (time.perf_counter() - self._started)
        self._bar.set_description(f"Epoch {scheduler.epoch:.2f}", refresh=False)
        self._bar.set_postfix_str(f"loss={loss:.4g}, lr={learning_rate:.3g}, rows/s={speed:.1f}", refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()
