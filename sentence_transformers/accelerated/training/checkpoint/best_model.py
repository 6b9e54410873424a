"""Saving the model to `output_path` on the main process, and making it available to every rank."""

from __future__ import annotations

import json
import os
import shutil
import socket
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from sentence_transformers.base.model import BaseModel

from ...digests import digest_file, digest_items
from ...distributed.process_group import ProcessGroup
from ...distributed.saving import has_own_save
from ...utils.io import atomic_write, files_under, require_writable, write_json
from ..fit.metrics import METRICS, SETTINGS
from ..step.weights import Weights
from .replacing import finish_replacing, replace_model

_BLOCK = 1 << 26
_SCORE_FILE = ".best-score.json"


class Output:
    """The output folder. Ranks may name different paths, as with a timestamp, or have separate file systems."""

    def __init__(self, path: Path | None, weights: Weights, group: ProcessGroup) -> None:
        self._own, self._weights, self._group = path, weights, group
        self.path = group.broadcast_object(lambda: path)
        self._saved: list[Path] = []
        if self.path is None:
            return
        marker = group.broadcast_object(self._leave_marker)
        self._sees_main = marker.exists()
        group.sync()
        if group.is_main:
            marker.unlink()
        elif path is not None:
            require_writable(path if path.exists() or not self._sees_main else path.parent, "output_path")

    def _leave_marker(self) -> Path:
        assert self.path is not None
        require_writable(self.path, "output_path")
        finish_replacing(self.path)
        descriptor, name = tempfile.mkstemp(prefix=".rank-check-", dir=self.path)
        os.close(descriptor)
        return Path(name)

    def evaluation_folder(self) -> str | None:
        if self.path is None:
            return None
        (self.path / "eval").mkdir(exist_ok=True)
        return str(self.path / "eval")

    def save(self, write: Callable[[str], object]) -> None:
        """Replace the saved model on the main process. `write` saves the model into the folder that it is given."""
        if (path := self.path) is not None:
            self._group.broadcast_object(self._weights.require_finite)
            join_own_save(self._weights.model, self._group)
            self._saved = self._group.broadcast_object(lambda: replace_model(path, write))

    def note_score(self, score: float, step: int) -> None:
        if self.path is not None and self._group.is_main:
            note = {"version": 1, "score": score, "step": step, "weights": self._digest(self.path)}
            write_json(self.path / _SCORE_FILE, note)

    def noted_score(self) -> tuple[float, int] | None:
        """Return the score and step of the model that is in the folder now, if they are known."""
        return None if self.path is None else self._group.broadcast_object(partial(self._read_score, self.path))

    def _read_score(self, folder: Path) -> tuple[float, int] | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            note = json.loads((folder / _SCORE_FILE).read_text(encoding="utf-8"))
            return (note["score"], note["step"]) if note["weights"] == self._digest(folder) else None
        return None

    def _digest(self, folder: Path) -> str:
        return digest_items(digest_file(folder / name) for name in self._saved if name.suffix == ".safetensors")

    def state_dict(self) -> dict[str, Any]:
        return {"path": str(self.path), "files": [name.as_posix() for name in self._saved]}

    def take_over(self, state: dict[str, Any]) -> bool:
        """Adopt an earlier run's saved model, copying it if the path differs. Return False if that model is gone."""
        earlier, names = Path(state["path"]), [Path(name) for name in state["files"]]

        def holds_it(folder: Path) -> bool:
            inside = all(not name.is_absolute() and ".." not in name.parts for name in names)
            return bool(names) and inside and all((folder / name).is_file() for name in names)

        def copy(target: str) -> None:
            for name in names:
                Path(target, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(earlier / name, Path(target, name))

        def bring(path: Path) -> bool:
            if earlier != path and holds_it(earlier):
                finish_replacing(earlier)
                replace_model(path, copy)
            return holds_it(path)

        if (path := self.path) is None:
            return True
        self._saved = names if self._group.broadcast_object(lambda: bring(path)) else []
        return bool(self._saved)

    def publish(self) -> None:
        """Link each other path to the main process's, or copy the files where a link cannot work."""
        if self.path is None or self._group.size == 1:
            return
        own = self._own
        lacking = own is not None and not (self._sees_main and own.exists() and own.samefile(self.path))
        places = self._group.all_gather_object((socket.gethostname(), own) if lacking else None)
        receives = lacking and places.index(places[self._group.rank]) == self._group.rank
        if receives and self._sees_main and own is not None and not own.exists():
            try:
                own.symlink_to(self.path, target_is_directory=True)
                receives = False
            except OSError:
                receives = not (own.exists() and own.samefile(self.path))
        if any(self._group.all_gather_object(receives)):
            self._send_files(own if receives else None)
        self._group.sync()

    def _send_files(self, target: Path | None) -> None:
        for name, size in self._group.broadcast_object(self._listing):
            blocks = (self._group.broadcast_object(partial(self._read, name, at)) for at in range(0, size, _BLOCK))
            if target is None:
                deque(blocks, maxlen=0)  # this rank only takes part in the broadcasts
                continue
            with atomic_write((target / name).parent) as draft, (draft / name.name).open("wb") as file:
                file.writelines(blocks)

    def _listing(self) -> list[tuple[Path, int]]:
        assert self.path is not None
        wanted = [*self._saved, *("eval" / name for name in files_under(self.path / "eval"))]
        wanted += [Path(name) for name in (METRICS, SETTINGS) if (self.path / name).exists()]
        return [(name, (self.path / name).stat().st_size) for name in wanted]

    def _read(self, name: Path, offset: int) -> bytes:
        assert self.path is not None
        with (self.path / name).open("rb") as file:
            file.seek(offset)
            return file.read(_BLOCK)


def join_own_save(model: BaseModel, group: ProcessGroup) -> None:
    """Call a subclass's `save` on the other ranks while the main process saves, since it may wait for them.

    What they write is discarded.
    """
    if not group.is_main and has_own_save(model):
        with tempfile.TemporaryDirectory() as folder:
            model.save(folder)
