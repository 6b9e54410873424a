"""`output_path`: written by the main process, and there for every rank when `fit` returns."""

from __future__ import annotations

import os
import shutil
import socket
import tempfile
from pathlib import Path

from sentence_transformers import SentenceTransformer

from ..collectives import Team
from ..files import files_under, flush, flush_tree, require_writable

_BLOCK = 1 << 26


class Output:
    """Ranks may disagree on the path, as when it holds the time, and may not share a file system."""

    def __init__(self, path: Path | None, team: Team) -> None:
        self._own, self._team = path, team
        self.path = team.from_main(lambda: path)
        self._saved: set[Path] = set()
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

    def save(self, model: SentenceTransformer) -> None:
        if self.path is not None:
            self._team.from_main(lambda: self._save(model))

    def _save(self, model: SentenceTransformer) -> None:
        """The model is written aside and then moved in, so a failed save leaves the earlier one as it was."""
        assert self.path is not None
        draft = self.path / ".model-draft"
        shutil.rmtree(draft, ignore_errors=True)
        try:
            model.save(str(draft))
            flush_tree(draft)
            for name in files_under(draft):
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).replace(self.path / name)
                self._saved.add(name)
            flush(self.path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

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
        """What this run saved and evaluated. After a resumed run that saved nothing, all but the checkpoints."""
        assert self.path is not None
        names = [name for name in files_under(self.path) if not any(p.startswith("checkpoint-") for p in name.parts)]
        wanted = [name for name in names if not self._saved or name in self._saved or name.parts[0] == "eval"]
        return [(name, (self.path / name).stat().st_size) for name in wanted]

    def _read(self, name: Path, offset: int) -> bytes:
        assert self.path is not None
        with (self.path / name).open("rb") as file:
            file.seek(offset)
            return file.read(_BLOCK)
