"""The output folder of `st-accelerated train`: the state of its run, and the files that the run has written."""

from __future__ import annotations

import os
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from ..jobs.arrow_files import read_manifest
from ..storage.folder import Folder, Location
from ..training.checkpoint import format as checkpoints
from ..training.fit.metrics import METRICS, SETTINGS
from ..utils.io import WEIGHT_SUFFIXES, file_lock, files_under, flush, require_writable, when_unused

FORMAT, VERSION = "sentence-transformers-accelerated training run", 3
CURVES = "curves.png"
_STATE = "run.json"
_LOGS = (METRICS, SETTINGS)
_NOT_THE_MODEL = ("README.md", CURVES, *_LOGS)
State = dict[str, Any]


class RunFolder:
    def __init__(self, output: Location) -> None:
        if "://" in os.fspath(output):
            raise ValueError(f"The output must be a local or mounted folder, got {os.fspath(output)}.")
        self.path = Path(output).expanduser().absolute()
        self.work = self.path / ".work"
        self.checkpoints = self.work / "checkpoints"
        self.held_out = self.work / "held-out.arrow"
        self.pairs = self.work / "pairs.arrow"
        self.draft = self.work / "model"  # where `fit` writes, so that its files are known from the user's

    def check(self) -> None:
        """Refuse a folder that holds something else."""
        if not self.work.is_dir() and (self.path.is_file() or any(self.path.glob("[!.]*"))):
            raise FileExistsError(f"The output {self.path} holds other files. Name a new folder.")
        if self.read_state() is None and any(self.path.glob("[!.]*")):
            raise FileExistsError(f"The output {self.path} is not from this command. Name a new folder.")

    def claim(self, stack: ExitStack) -> None:
        require_writable(self.work, "OUTPUT")
        busy = RuntimeError(f"Another job is training into {self.path}.")
        stack.enter_context(file_lock(self.work / "lock", busy, False))

    def read_state(self) -> State | None:
        return read_manifest(self.work, _STATE, FORMAT, VERSION, [self.held_out.name, self.pairs.name])

    def write_state(self, state: State) -> None:
        Folder(self.work).write_json(_STATE, {"format": FORMAT, "version": VERSION, **state})

    @property
    def has_model(self) -> bool:
        return (self.path / "modules.json").exists()

    def newest_checkpoint(self) -> Path | None:
        found = checkpoints.folders_in(self.checkpoints)
        return found[-1][-1] if found else None

    def remove_run(self, state: State) -> None:
        """Delete the model and the checkpoints of a run. Any other file stays, also in the model's subfolders."""
        self.write_state({name: value for name, value in state.items() if name not in ("before", "after")})
        names = map(PurePosixPath, state.get("files", ()))
        for name in (name for name in names if not name.anchor and ".." not in name.parts):
            (self.path / name).unlink(missing_ok=True)
            for parent in list(name.parents)[:-1]:
                with suppress(OSError):  # it is not empty
                    (self.path / parent).rmdir()
        for *_, checkpoint in checkpoints.folders_in(self.checkpoints):
            checkpoints.remove(checkpoint)

    def publish(self, state: State) -> list[str]:
        """Move the trained model into place, and return the names of its files that gave way to the user's."""
        names = [name.as_posix() for name in files_under(self.draft) if not name.parts[0].startswith(".")]
        taken = [name for name in names if os.path.lexists(self.path / name) and name not in state["files"]]
        for name in taken:
            if name not in _NOT_THE_MODEL:
                raise FileExistsError(
                    f"The trained model needs the name {self.path / name}, which another file has. Move that file "
                    "away, and run the same command again. The training is kept."
                )
        names = [name for name in names if name not in taken]
        state["files"] = sorted({*state["files"], *names})
        self.write_state(state)
        for name in sorted(names, key=lambda name: name.endswith(WEIGHT_SUFFIXES)):
            target = self.path / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if name in _LOGS:  # a resumed `fit` reads its own again
                with (self.draft / name).open("rb") as log, Folder(self.path).writing(name) as file:
                    shutil.copyfileobj(log, file)
            else:
                when_unused(os.replace, self.draft / name, target)
                flush(target.parent)
        return taken
