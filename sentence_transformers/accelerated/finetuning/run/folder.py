"""The output folder of a run: its state, its checkpoints, and the files that it has written."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ...jobs.work_folder import LocalWorkFolder
from ...storage.folder import Location
from ...training.checkpoint import format as checkpoint_format
from ...training.fit.metrics import METRICS
from ...utils.io import WEIGHT_SUFFIXES, files_under, flush, when_unused
from .state import RUN_FORMAT, RunState

CARD = "README.md"
REPORT = "report.json"
CURVES = "curves.png"
_HELD_OUT = "held-out.arrow"
_PAIRS = "pairs.arrow"
_UNSPLIT_PAIRS = "unsplit-pairs.arrow"
_NOT_THE_MODEL = (CARD, REPORT, CURVES, METRICS)


class RunFolder(LocalWorkFolder):
    """The folder that becomes the trained model. `.work/` in it holds what a resume needs."""

    format = RUN_FORMAT
    state_file = "run.json"
    written_before_state = (_HELD_OUT, _PAIRS, _UNSPLIT_PAIRS)
    activity = "training"

    def __init__(self, output: Location) -> None:
        if "://" in os.fspath(output):
            raise ValueError(f"`output` must be a local or mounted folder, got {os.fspath(output)}.")
        self.path = Path(output).expanduser().absolute()
        super().__init__(self.path, self.path / ".work")
        self.held_out = self.work / _HELD_OUT
        self.pairs = self.work / _PAIRS
        self.unsplit_pairs = self.work / _UNSPLIT_PAIRS
        self.mined = self.work / "mined"
        self.rows = self.work / "rows.arrow"
        self.labelled_rows = self.work / "labelled-rows.arrow"
        self.neighbours = self.work / "neighbours.npz"
        self.checkpoints = self.work / "checkpoints"
        self.trained = self.work / "model"  # where `fit` writes
        self.draft = self.work / "chosen"  # what goes into the output, so that its files are known from the user's
        self.tracker_logs = self.path / "runs"

    def foreign_names(self, names: list[str], has_state: bool) -> list[str]:
        """A new output may hold only hidden files. Once it is ours, the user may add any file."""
        if has_state:
            return []
        return [name for name in names if not name.startswith(".")]

    def check_is_shared(self) -> None:
        """Raise on a rank that does not see the state that the main process has written."""
        if not (self.work / self.state_file).exists():
            raise RuntimeError(f"The ranks must share the folder {self.path}. Name an `output` that all of them reach.")

    @property
    def has_model(self) -> bool:
        return (self.path / "modules.json").exists()

    def list_checkpoints(self) -> list[Path]:
        """List the run's checkpoints, oldest first."""
        return [folder for _, _, folder in checkpoint_format.folders_in(self.checkpoints)]

    def write_run(self, state: RunState) -> None:
        self.write_state(state.to_json())

    def remove_run(self, files: Sequence[str]) -> None:
        """Delete the stored run's `files` and checkpoints. Any other file stays, also in the model's subfolders."""
        # The scores go first, so that a kill leaves no run that looks finished.
        stored = self.read_state()
        assert stored is not None
        stored.pop("before", None)
        stored.pop("after", None)
        stored["files"] = list(files)
        self.write_state(stored)
        for name in files:
            self._remove_file(PurePosixPath(name))
        self.remove_training()

    def remove_training(self) -> None:
        """Delete the checkpoints, and what `fit` has written beside them."""
        for checkpoint in self.list_checkpoints():
            checkpoint_format.remove(checkpoint)
        checkpoint_format.remove_leftovers(self.checkpoints)
        with suppress(OSError):  # it has files of the user's
            self.checkpoints.rmdir()
        shutil.rmtree(self.trained, ignore_errors=True)

    def remove_work(self) -> None:
        """Delete all that only a resume needs, and so every text of the data. The state stays."""
        self.remove_training()
        shutil.rmtree(self.mined, ignore_errors=True)
        for path in (self.held_out, self.pairs, self.unsplit_pairs, self.rows, self.labelled_rows, self.neighbours):
            for name in (path.name, f".{path.name}.draft"):
                if (self.work / name).exists():
                    when_unused(os.unlink, self.work / name)
        if self.draft.exists() and not files_under(self.draft):
            shutil.rmtree(self.draft)

    def _remove_file(self, name: PurePosixPath) -> None:
        """Delete a file in the output, and the subfolders that this leaves empty."""
        leads_outside = bool(name.anchor) or ".." in name.parts
        if leads_outside:
            return
        (self.path / name).unlink(missing_ok=True)
        subfolders = name.parents[:-1]  # the last is the output itself
        for subfolder in subfolders:
            with suppress(OSError):  # it is not empty
                (self.path / subfolder).rmdir()

    def publish_model(self, state: RunState) -> list[str]:
        """Move the trained model into place, and add its files to the state.

        Return the names that the user's own files have taken. The run's files of those names stay in the draft.
        """
        drafted = [name.as_posix() for name in files_under(self.draft) if not name.parts[0].startswith(".")]
        taken = [name for name in drafted if os.path.lexists(self.path / name) and name not in state.files]
        for name in taken:
            if name not in _NOT_THE_MODEL:
                raise FileExistsError(
                    f"The trained model needs the name {self.path / name}, which another file has. Move that file "
                    "away, and run the same command again. The training is kept."
                )
        published = [name for name in drafted if name not in taken]
        state.files = sorted({*state.files, *published})
        self.write_run(state)
        weights_last = sorted(published, key=lambda name: name.endswith(WEIGHT_SUFFIXES))
        for name in weights_last:
            self._publish_file(name)
        return taken

    def _publish_file(self, name: str) -> None:
        target = self.path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        when_unused(os.replace, self.draft / name, target)
        flush(target.parent)
