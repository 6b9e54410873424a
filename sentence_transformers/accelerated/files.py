"""Writing files so that a crash leaves either the old state or the new."""

from __future__ import annotations

import errno
import json
import os
import tempfile
from pathlib import Path
from typing import Any


def flush(path: Path) -> None:
    """Make a file's content, or a folder's list of names, durable, where the file system offers that."""
    if os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # as SMB and FUSE mounts answer
            raise
    finally:
        os.close(descriptor)


def files_under(folder: Path) -> list[Path]:
    """Relative to `folder`, sorted."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def flush_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        if path.is_file() or path.is_dir():
            flush(path)


def write_json(path: Path, content: Any) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    flush(draft)
    draft.replace(path)
    flush(path.parent)


def require_writable(folder: Path, argument: str) -> None:
    """Create the folder and prove that it takes files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"probe")
    except OSError as error:
        raise type(error)(f"{argument}: cannot write to the folder {str(folder)!r} ({error.strerror}).") from error
