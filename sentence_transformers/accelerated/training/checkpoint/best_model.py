"""Saving the model to `output_path` on the main process, and making it available to every rank."""

from __future__ import annotations

import json
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypedDict

from sentence_transformers.base.model import BaseModel

from ...digests import digest_file, digest_items
from ...distributed.process_group import ProcessGroup
from ...distributed.saving import has_own_save
from ...utils.io import atomic_write, files_under, require_writable, write_json
from ...utils.stored_format import StoredFormat
from ..fit.metrics import METRICS, SETTINGS
from ..step.weights import Weights
from .replacing import finish_replacing, replace_model

_BLOCK_BYTES = 64 * 2**20
_EVALUATION_FOLDER = "eval"
_SCORE_FILE = ".best-score.json"
_SCORE_FORMAT = StoredFormat("best score", version=1)  # the file holds the version, and not the format's name


class NotedScore(NamedTuple):
    score: float
    step: int


class OutputFolderState(TypedDict):
    path: str
    files: list[str]  # the saved model's


class OutputFolder:
    """`fit`'s output folder. Ranks may name different paths, as with a timestamp, or have separate file systems."""

    def __init__(self, path: Path | None, weights: Weights, group: ProcessGroup) -> None:
        self._own_path = path
        self._weights = weights
        self._group = group
        self.path = group.broadcast_object(lambda: path)  # the main process's
        self._model_files: list[Path] = []
        if self.path is None:
            return
        marker = group.broadcast_object(partial(_open_with_marker, self.path))
        self._sees_main_folder = marker.exists()
        group.sync()
        if group.is_main:
            marker.unlink()
        elif path is not None:
            becomes_a_link = self._sees_main_folder and not path.exists()
            require_writable(path.parent if becomes_a_link else path, "output_path")

    def evaluation_folder(self) -> str | None:
        """Make and return the folder for the evaluator's files."""
        if self.path is None:
            return None
        folder = self.path / _EVALUATION_FOLDER
        folder.mkdir(exist_ok=True)
        return str(folder)

    def save(self, write: Callable[[str], object]) -> None:
        """Replace the saved model on the main process. `write` saves the model into the folder that it is given."""
        if self.path is not None:
            self._group.broadcast_object(self._weights.check_finite)
            join_own_save(self._weights.model, self._group)
            self._model_files = self._group.broadcast_object(partial(replace_model, self.path, write))

    def note_score(self, score: float, step: int) -> None:
        """Note the saved model's score beside it, for a run that resumes from a checkpoint before that model."""
        if self.path is not None and self._group.is_main:
            weights = self._digest_weights(self.path)
            note = {"version": _SCORE_FORMAT.version, "score": score, "step": step, "weights": weights}
            write_json(self.path / _SCORE_FILE, note)

    def read_noted_score(self) -> NotedScore | None:
        """Return the score and step of the model that is in the folder now, if they are known."""
        return None if self.path is None else self._group.broadcast_object(partial(self._read_note, self.path))

    def _read_note(self, folder: Path) -> NotedScore | None:
        file = folder / _SCORE_FILE
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(file.read_text(encoding="utf-8"))
            note = _SCORE_FORMAT.migrate(stored, stored["version"], file)
            if note["weights"] == self._digest_weights(folder):
                return NotedScore(note["score"], note["step"])
        return None

    def _digest_weights(self, folder: Path) -> str:
        return digest_items(digest_file(folder / name) for name in self._model_files if name.suffix == ".safetensors")

    def state_dict(self) -> OutputFolderState:
        return OutputFolderState(path=str(self.path), files=[name.as_posix() for name in self._model_files])

    def take_over(self, state: OutputFolderState) -> bool:
        """Adopt an earlier run's saved model, copying it if the path differs. Return False if that model is gone."""
        if self.path is None:
            return True
        names = [Path(name) for name in state["files"]]
        is_there = self._group.broadcast_object(partial(_bring_model, Path(state["path"]), names, self.path))
        self._model_files = names if is_there else []
        return is_there

    def publish(self) -> None:
        """Link each other path to the main process's, or copy the files where a link cannot work."""
        if self.path is None or self._group.size == 1:
            return
        target = self._claim_own_path(self.path)
        if target is not None and self._sees_main_folder and _try_linking(target, self.path):
            target = None
        if any(self._group.all_gather_object(target is not None)):
            self._send_files(self.path, target)
        self._group.sync()

    def _claim_own_path(self, main_path: Path) -> Path | None:
        """Return this rank's path if it lacks the model, and if this rank is the first on its machine to name it."""
        own = self._own_path
        has_model = own is None or (self._sees_main_folder and _is_same_folder(own, main_path))
        place = None if has_model else (socket.gethostname(), own)
        places = self._group.all_gather_object(place)
        if has_model or places.index(place) != self._group.rank:
            return None
        return own

    def _send_files(self, source: Path, target: Path | None) -> None:
        """Copy the run's files from the main process to each rank that gives a `target`."""
        sizes = self._group.broadcast_object(partial(self._list_files, source))
        for name, size in sizes.items():
            blocks = self._broadcast_blocks(source / name, size)
            if target is None:
                for _ in blocks:  # this rank only takes part in the broadcasts
                    pass
            else:
                with atomic_write((target / name).parent) as draft, (draft / name.name).open("wb") as file:
                    file.writelines(blocks)

    def _list_files(self, folder: Path) -> dict[Path, int]:
        """Return the sizes of the model's files, the evaluator's and the metrics', by name."""
        names = list(self._model_files)
        names += [_EVALUATION_FOLDER / name for name in files_under(folder / _EVALUATION_FOLDER)]
        names += [Path(name) for name in (METRICS, SETTINGS) if (folder / name).exists()]
        return {name: (folder / name).stat().st_size for name in names}

    def _broadcast_blocks(self, path: Path, size: int) -> Iterator[bytes]:
        for offset in range(0, size, _BLOCK_BYTES):
            yield self._group.broadcast_object(partial(_read_block, path, offset))


def join_own_save(model: BaseModel, group: ProcessGroup) -> None:
    """Call a subclass's `save` on the other ranks while the main process saves, since it may wait for them.

    What they write is discarded.
    """
    if not group.is_main and has_own_save(model):
        with tempfile.TemporaryDirectory() as folder:
            model.save(folder)


def _open_with_marker(folder: Path) -> Path:
    """Make the folder ready, and leave a file in it by which the other ranks can tell whether they see it."""
    require_writable(folder, "output_path")
    finish_replacing(folder)
    descriptor, name = tempfile.mkstemp(prefix=".rank-check-", dir=folder)
    os.close(descriptor)
    return Path(name)


def _bring_model(earlier: Path, names: list[Path], folder: Path) -> bool:
    """Copy a model from the `earlier` folder if that is another one. Return whether `folder` then holds the model."""
    if earlier != folder and _holds_files(earlier, names):
        finish_replacing(earlier)
        replace_model(folder, partial(_copy_files, earlier, names))
    return _holds_files(folder, names)


def _holds_files(folder: Path, names: list[Path]) -> bool:
    if not names or any(name.is_absolute() or ".." in name.parts for name in names):
        return False
    return all((folder / name).is_file() for name in names)


def _copy_files(source: Path, names: list[Path], target: str) -> None:
    for name in names:
        Path(target, name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, Path(target, name))


def _is_same_folder(path: Path, folder: Path) -> bool:
    return path.exists() and path.samefile(folder)


def _try_linking(link: Path, folder: Path) -> bool:
    """Link a path that does not exist to the folder. Return whether the path then leads there."""
    if link.exists():
        return False
    try:
        link.symlink_to(folder, target_is_directory=True)
    except OSError:
        return _is_same_folder(link, folder)  # a rank on another machine may have been first
    return True


def _read_block(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(_BLOCK_BYTES)
