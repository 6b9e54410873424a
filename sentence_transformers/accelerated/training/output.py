"""`output_path`: written by the main process, and there for every rank when `fit` returns."""

from __future__ import annotations

import json
import os
import shutil
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..collectives import Team
from ..digests import digest_file, digest_items
from ..files import files_under, require_writable, write_json
from .journal import METRICS, SETTINGS
from .model_folder import replace_model
from .weights import Weights

_BLOCK = 1 << 26
_SCORE = ".best-score.json"


class Output:
    """Ranks may disagree on the path, as when it holds the time, and may not share a file system."""

    def __init__(self, path: Path | None, weights: Weights, team: Team) -> None:
        self._own, self._weights, self._team = path, weights, team
        self.path = team.from_main(lambda: path)
        self._saved: list[Path] = []
        if self.path is None:
            return
        marker = team.from_main(self._leave_marker)
        self._sees_main = marker.exists()
        team.sync()
        if team.is_main:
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
        """`write` puts the model into the folder that it is given."""
        if (path := self.path) is not None:
            self._team.from_main(self._weights.require_finite)
            self._saved = self._team.from_main(lambda: replace_model(path, write))

    def note_score(self, score: float, step: int) -> None:
        if self.path is not None and self._team.is_main:
            write_json(self.path / _SCORE, {"version": 1, "score": score, "step": step, "weights": self._digest()})

    def noted_score(self) -> tuple[float, int] | None:
        """The score and step of the model that is in the folder now, if they are known."""

        def read(path: Path) -> tuple[float, int] | None:
            with suppress(OSError, ValueError, KeyError, TypeError):
                note = json.loads((path / _SCORE).read_text(encoding="utf-8"))
                return (note["score"], note["step"]) if note["weights"] == self._digest() else None
            return None

        if (path := self.path) is None:
            return None
        return self._team.from_main(lambda: read(path))

    def _digest(self) -> str:
        assert self.path is not None
        return digest_items(digest_file(self.path / name) for name in self._saved if name.suffix == ".safetensors")

    def state_dict(self) -> dict[str, Any]:
        return {"path": str(self.path), "files": [name.as_posix() for name in self._saved]}

    def take_over(self, state: dict[str, Any]) -> bool:
        """Make an earlier run's saved model this one's, whose path may differ. False if that model is gone."""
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
        self._saved = names if self._team.from_main(lambda: bring(path)) else []
        return bool(self._saved)

    def publish(self) -> None:
        """Link each other path to the main process's, or copy the files where a link cannot work."""
        if self.path is None or self._team.size == 1:
            return
        own = self._own
        lacking = own is not None and not (self._sees_main and own.exists() and own.samefile(self.path))
        places = self._team.all_gather((socket.gethostname(), own) if lacking else None)
        receives = lacking and places.index(places[self._team.rank]) == self._team.rank
        if receives and self._sees_main and own is not None and not own.exists():
            try:
                own.symlink_to(self.path, target_is_directory=True)
                receives = False
            except OSError:
                receives = not (own.exists() and own.samefile(self.path))
        if any(self._team.all_gather(receives)):
            self._send_files(own if receives else None)
        self._team.sync()

    def _send_files(self, target: Path | None) -> None:
        for name, size in self._team.from_main(self._listing):
            draft = None if target is None else (target / name).with_name(f".{name.name}.rank{self._team.rank}")
            if draft is not None:
                draft.parent.mkdir(parents=True, exist_ok=True)
            with open(draft or os.devnull, "wb") as file:
                for offset in range(0, size, _BLOCK):
                    file.write(self._team.from_main(lambda: self._read(name, offset)))  # noqa: B023
            if draft is not None:
                draft.replace(draft.with_name(name.name))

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
