"""One job at a time for an output path."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..files import flush
from ..lock import file_lock


def lock_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


@contextmanager
def exclusive(path: Path, token: str) -> Iterator[None]:
    """The lock file holds `token`, by which the job's other ranks know that they see the same folder."""
    busy = RuntimeError(f"Another job is already writing to {str(path)!r}. Wait for it, or choose another output_path.")
    with file_lock(lock_path(path), busy):
        lock_path(path).write_text(token)
        flush(lock_path(path))
        yield
