"""Where a run's figures go: the Accelerator's trackers, and files in `output_path`."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from ..collectives import Team
from ..extras import install_hint
from ..files import flush, write_json
from ..log import logger
from .arguments import Settings
from .course import Course
from .objectives import Objective

FORMAT = "sentence-transformers-accelerated run"
VERSION = 1  # of both files
METRICS = "metrics.jsonl"
SETTINGS = "run_settings.json"


class Journal:
    """Only the main process writes. The files appear with the first figures, so a refused run replaces nothing."""

    def __init__(self, accelerator: Accelerator, folder: Path | None, team: Team) -> None:
        self._accelerator, self._active = accelerator, team.is_main
        self._folder = folder if team.is_main else None
        self._settings: dict[str, Any] | None = None
        self._earlier: list[str] = []
        self._lines = 0
        if team.is_main and accelerator.log_with and not accelerator.trackers:
            accelerator.init_trackers("fit")
        # Accelerate drops a tracker whose package is missing, without a word.
        if team.is_main and accelerator.logging_dir and not accelerator.trackers and not find_spec("tensorboard"):
            logger.warning(f"No tracker logs this run: TensorBoard is missing. {install_hint('tensorboard')}")

    def note_objectives(self, training: list[Objective], held_out: list[Objective]) -> None:
        """Before sharding, since a loss may read its weights to describe itself."""
        self._training, self._held_out = ({each.name: _about(each) for each in part} for part in (training, held_out))

    def describe(self, settings: Settings, course: Course, facts: Any) -> None:
        sizes = [{"size": feed.identity, "global_batch": feed.global_batch} for feed in course.feeds]
        self._settings = {
            **vars(settings),
            **facts,
            "total_steps": course.total_steps,
            "train_objectives": {name: about | size for (name, about), size in zip(self._training.items(), sizes)},
            "validation_objectives": self._held_out,
        }

    def log(self, step: int, epoch: float, figures: Mapping[str, float]) -> None:
        if not self._active or not figures:
            return
        self._accelerator.log(dict(figures), step=step)
        if self._folder is not None:
            self.open()
            finite = {key: value if math.isfinite(value) else None for key, value in sorted(figures.items())}
            with (self._folder / METRICS).open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": step, "epoch": epoch, **finite}) + "\n")
            self._lines += 1

    def open(self) -> None:
        if self._folder is None or self._settings is None:
            return
        plain = json.loads(json.dumps(self._settings, default=_shown, skipkeys=True), parse_constant=str)
        write_json(self._folder / SETTINGS, {"format": FORMAT, "version": VERSION, **plain})
        draft = self._folder / f".{METRICS}.draft"
        draft.write_text("".join(self._earlier), encoding="utf-8")
        flush(draft)
        draft.replace(self._folder / METRICS)
        self._settings, self._earlier = None, []

    def state_dict(self) -> dict[str, Any]:
        if self._folder is None or not self._lines:
            return {"path": None, "lines": 0}
        self.open()
        flush(self._folder / METRICS)
        return {"path": str(self._folder / METRICS), "lines": self._lines}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """What the interrupted run logged after its checkpoint is dropped, since it will be logged again."""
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
