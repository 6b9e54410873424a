"""Saving the model to `output_path` on the main process, and making it available to every rank."""

from __future__ import annotations

import ctypes
import filecmp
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

from ...distributed.process_group import ProcessGroup
from ...utils.hashing import digest_file, digest_items
from ...utils.io import WEIGHT_SUFFIXES, atomic_write, files_under, flush, flush_tree, require_writable, write_json
from ..metrics import METRICS, SETTINGS
from ..weights import Weights

_BLOCK = 1 << 26
_SCORE_FILE = ".best-score.json"
# An earlier model's weights under one of these names could be loaded in place of the new ones.
_WEIGHT_FILES = (
    "model.safetensors*",
    "model-*-of-*.safetensors",
    "pytorch_model*.bin*",
    "adapter_model.*",
    "adapter_config.json",
)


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


def replace_model(folder: Path, save: Callable[[str], object]) -> list[Path]:
    """Replace the model in `folder`, and return the new files. A crash never leaves a mix of old and new."""
    folder = folder.resolve()
    with atomic_write(folder, "model") as draft:
        save(str(draft))
        names = sorted(files_under(draft), key=lambda name: name.suffix in WEIGHT_SUFFIXES)
        stale = {path.relative_to(folder) for pattern in _WEIGHT_FILES for path in folder.glob(pattern)} - set(names)
        same = [name for name in names if (folder / name).exists() and filecmp.cmp(draft / name, folder / name, False)]
        changed = [name for name in names if name not in same]
        replaced = [name for name in (*changed, *stale) if (folder / name).exists()]
        old_weights = {name for name in replaced if name.suffix in WEIGHT_SUFFIXES}
        if old_weights and len({*changed, *stale} - {Path("README.md")}) > 1:
            if _exchanged(folder, draft, changed, stale):
                draft.mkdir()  # it went with the old folder, and nothing is left to move
                return names
            stale |= old_weights  # removed first, so that a half-replaced model cannot be loaded
        for path in (*(folder / name for name in stale), *(draft / name for name in same)):
            path.unlink()
    return names


def _exchanged(folder: Path, draft: Path, changed: list[Path], stale: set[Path]) -> bool:
    """Build the new state beside the folder from hard links, and swap the two in one step. That needs Linux."""
    if Path.cwd().is_relative_to(folder):
        return False
    staging = folder.with_name(f".{folder.name}.twin")
    try:
        shutil.rmtree(staging, ignore_errors=True)
        shutil.copytree(
            folder, staging, symlinks=True, copy_function=os.link, ignore=shutil.ignore_patterns(draft.name)
        )
        for name in (*changed, *stale):
            (staging / name).unlink(missing_ok=True)
        for name in changed:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(draft / name, staging / name)
        flush_tree(staging)
        here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
        if ctypes.CDLL(None).renameat2(here, os.fsencode(staging), here, os.fsencode(folder), exchange):
            return False
    except (OSError, AttributeError):
        return False
    else:
        flush(folder.parent)
        return True
    finally:
        shutil.rmtree(staging, ignore_errors=True)
