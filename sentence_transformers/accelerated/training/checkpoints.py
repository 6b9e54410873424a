"""When checkpoints are written and removed, and whether one fits the run that resumes from it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer

from ..collectives import Team
from ..files import require_writable
from . import checkpoint_files
from .arguments import Settings
from .course import Course
from .weights import Weights


class Checkpoints:
    """Only the main process touches the files, so the ranks need no shared file system."""

    def __init__(self, settings: Settings, model: SentenceTransformer, team: Team) -> None:
        self._settings, self._model, self._team = settings, model, team
        self._folder = team.from_main(self._prepare_folder)
        self._parts: dict[str, Any] = {}
        self._identity: dict[str, Any] = {}
        self._last_step = 0

    def _prepare_folder(self) -> Path | None:
        if self._settings.checkpoint_path is not None:
            require_writable(self._settings.checkpoint_path, "checkpoint_path")
        return self._settings.checkpoint_path

    def track(self, weights: Weights, course: Course, **others: Any) -> None:
        """Name the parts of the run that have `state_dict` and `load_state_dict`, and resume if asked to."""
        self._weights, self._parts = weights, {"course": course, **others}
        if self._folder is None and not self._settings.resume_from_checkpoint:
            return
        if self._team.is_main:
            self._identity = {
                "trained parameters": {name: list(tensor.shape) for name, tensor in weights.state_dict().items()},
                "frozen weights": weights.frozen_digest(),
                "optimizer": getattr(self._settings.optimizer_class, "__name__", "custom"),
                "number of objectives": len(course.feeds),
                "data length": [
                    [feed.source.length, "rows" if feed.source.by_rows else "batches"] for feed in course.feeds
                ],
            }
        if (state := self._team.from_main(self._read)) is not None:
            weights.copy_from_main(self._team)
            for name, part in self._parts.items():
                part.load_state_dict(state[name])
            self._last_step = course.step

    def _read(self) -> dict[str, Any] | None:
        wanted = self._settings.resume_from_checkpoint
        if isinstance(wanted, Path):
            checkpoint_files.verify(folder := wanted)
        elif not wanted or self._folder is None or (newest := checkpoint_files.newest_intact(self._folder)) is None:
            return None
        else:
            folder = newest
        state = checkpoint_files.read_state(folder)
        for name, now in self._identity.items():
            if (then := state["identity"][name]) != now:
                detail = f" (then {then}, now {now})" if len(str(now)) < 200 else ""
                raise ValueError(
                    f"Cannot resume from {str(folder)!r}: the run differs in its {name}{detail}. Run the script as "
                    "it was, or load the checkpoint with SentenceTransformer(path) and train on from its weights "
                    "with a new checkpoint_path."
                )
        self._weights.load_state_dict(state.pop("weights"))
        return state

    def is_due(self, step: int) -> bool:
        every = self._settings.checkpoint_save_steps
        return every > 0 and step % every == 0

    def save(self, step: int) -> None:
        if self._folder is None or step == self._last_step:
            return
        self._last_step = step
        state = {name: part.state_dict() for name, part in self._parts.items()}
        self._team.from_main(lambda: self._write(step, state))

    def _write(self, step: int, state: dict[str, Any]) -> None:
        assert self._folder is not None
        state = {**state, "identity": self._identity, "weights": self._weights.state_dict()}
        checkpoint_files.write(self._folder, step, self._model.save, state)
        if limit := self._settings.checkpoint_save_total_limit:
            # Later steps belong to another run, and must not push this run's checkpoints out.
            earlier = [folder for number, folder in checkpoint_files.folders_in(self._folder) if number <= step]
            for folder in earlier[:-limit]:
                checkpoint_files.remove(folder)
