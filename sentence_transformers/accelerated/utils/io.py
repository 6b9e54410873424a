"""Atomic file writes, which leave either the old state or the new after a crash, and a file lock."""

from __future__ import annotations

import errno
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from .logging import logger

WEIGHT_SUFFIXES = (".safetensors", ".bin")
_IN_USE = (5, 32)  # Windows' codes for a file that is open or mapped: access denied, and sharing violation
_PATIENCE = 5.0  # seconds
_held: set[int] = set()  # descriptors


def when_unused(change: Callable[..., object], *paths: str | os.PathLike[str]) -> None:
    """Rename or remove a file or folder. Windows refuses while a reader or a virus scanner has it open, so retry."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            change(*paths)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def flush(path: Path) -> None:
    """Make a file's content, or a folder's list of names, durable, where the file system offers that."""
    if hasattr(os, "O_DIRECTORY"):
        descriptor = os.open(path, os.O_RDONLY)
    else:
        try:
            descriptor = os.open(path, os.O_RDWR)  # Windows flushes only what is open for writing
        except (PermissionError, IsADirectoryError):  # and cannot open a folder
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # as SMB and FUSE mounts answer
            raise
    finally:
        os.close(descriptor)


def files_under(folder: Path) -> list[Path]:
    """List all files below `folder`, as sorted relative paths."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def flush_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        if path.is_file() or path.is_dir():
            flush(path)


@contextmanager
def atomic_write(folder: Path, name: str | None = None) -> Iterator[Path]:
    """Yield a hidden draft folder. If the block succeeds, its content moves into `folder`, and is durable.

    Each file, and each subfolder that is new, appears whole or not at all. Weights come last. A writer that has the
    folder to itself gives the draft a `name`, so that the next write clears away what a kill has left.
    """
    draft = folder / f".{name or os.urandom(8).hex()}.tmp"
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        flush_tree(draft)
        new = {path.name for path in draft.iterdir() if path.is_dir() and not (folder / path.name).exists()}
        entries = [*map(Path, new), *(file for file in files_under(draft) if file.parts[0] not in new)]
        for entry in sorted(entries, key=lambda entry: entry.suffix in WEIGHT_SUFFIXES):
            (folder / entry).parent.mkdir(parents=True, exist_ok=True)
            when_unused(os.replace, draft / entry, folder / entry)
        for parent in {(folder / entry).parent for entry in entries}:
            flush(parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path.parent, path.name) as draft:
        (draft / path.name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def require_writable(folder: Path, argument: str) -> None:
    """Create the folder and prove that it takes files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"probe")
    except OSError as error:
        raise type(error)(f"{argument}: cannot write to the folder {str(folder)!r} ({error.strerror}).") from error


def _release_in_child() -> None:
    """Close the locks that a forked worker inherits, which it would otherwise hold after its parent is killed."""
    while _held:
        os.close(_held.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)


@contextmanager
def file_lock(path: Path, busy: Exception | None = None, required: bool = True) -> Iterator[None]:
    """Lock `path`, and remove the file afterwards. If the lock is taken, raise `busy`, or wait if `busy` is None.

    Where the file system has no locks, a lock that is not `required` is skipped with a warning.
    """
    try:
        import fcntl
    except ImportError:
        lock = _windows_lock(path, busy)
    else:
        lock = _flock(fcntl, path, busy)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except OSError as error:
            if required or error is busy:
                raise
            logger.warning(f"Cannot lock {str(path)!r} ({error}), so nothing keeps a second job out of its folder.")
            stack.callback(_remove, path)
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


@contextmanager
def _windows_lock(path: Path, busy: Exception | None) -> Iterator[None]:
    """The file is removed after the lock ends. That is safe, as Windows keeps a file that the next holder has open."""
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=busy is None)
    except filelock.Timeout as error:
        raise (busy or error) from None
    try:
        yield
    finally:
        lock.release()
        _remove(path)


@contextmanager
def _flock(fcntl: Any, path: Path, busy: Exception | None) -> Iterator[None]:
    descriptor = _acquire(fcntl, path, busy)
    try:
        yield
    finally:
        if descriptor in _held:
            _remove(path)
            _held.remove(descriptor)
            os.close(descriptor)


def _acquire(fcntl: Any, path: Path, busy: Exception | None) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _held.add(descriptor)
        locked = False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if busy is None else fcntl.LOCK_EX | fcntl.LOCK_NB)
            with suppress(FileNotFoundError):  # the last holder may have removed the file after we opened it
                locked = os.path.samestat(os.fstat(descriptor), os.stat(path))
        except BlockingIOError as error:
            raise (busy or error) from None
        finally:
            if not locked:
                _held.remove(descriptor)
                os.close(descriptor)
        if locked:
            return descriptor
