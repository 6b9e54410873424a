"""Atomic file writes, which leave either the old state or the new after a crash, and a file lock."""

from __future__ import annotations

import errno
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType

import filelock

from .logging import logger

WEIGHT_SUFFIXES = (".safetensors", ".bin")
_IN_USE = (5, 32)  # Windows' codes for a file that is open or mapped: access denied, and sharing violation
_PATIENCE = 5.0  # seconds that a file may stay in use
_held_locks: set[int] = set()  # the descriptors of this process's locks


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


def flush_tree(root: Path) -> None:
    """Make a file, or a folder with all that is in it, durable."""
    for path in (*root.rglob("*"), root):
        if path.is_file() or path.is_dir():
            flush(path)


@contextmanager
def atomic_file(path: Path, draft_name: str, exclusive: bool = False) -> Iterator[Path]:
    """Yield the path of a draft beside `path`. If the block succeeds, the draft becomes `path`, and is durable.

    With `exclusive`, a `path` that exists is kept, and the write fails with `FileExistsError`.
    """
    draft = path.with_name(draft_name)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield draft
        _publish({draft: path}, exclusive)
    finally:
        draft.unlink(missing_ok=True)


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
        new_folders = [path.name for path in draft.iterdir() if path.is_dir() and not (folder / path.name).exists()]
        entries = [Path(new_folder) for new_folder in new_folders]
        entries += [file for file in files_under(draft) if file.parts[0] not in new_folders]
        entries.sort(key=lambda entry: entry.suffix in WEIGHT_SUFFIXES)
        _publish({draft / entry: folder / entry for entry in entries})
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _publish(targets: Mapping[Path, Path], exclusive: bool = False) -> None:
    """Rename drafts to their targets, in order. The content is durable before any name is, and the names afterwards."""
    for draft in targets:
        flush_tree(draft)
    rename = _rename_if_free if exclusive else os.replace
    for draft, target in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        when_unused(rename, draft, target)
    for parent in {target.parent for target in targets.values()}:
        flush(parent)


def _rename_if_free(draft: Path, target: Path) -> None:
    """Give a draft the name `target`, or raise `FileExistsError`. The draft may keep its own name too."""
    try:
        os.link(draft, target)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:  # a file system without hard links
        if target.exists():
            raise FileExistsError(str(target)) from None
        os.replace(draft, target)


def write_json(path: Path, content: object) -> None:
    """Write a JSON file atomically."""
    with atomic_write(path.parent, path.name) as draft:
        (draft / path.name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def require_writable(folder: Path, argument: str) -> None:
    """Create the folder and prove that it takes files. An error names the `argument` that gave the folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"probe")
    except OSError as error:
        raise type(error)(f"{argument}: cannot write to the folder {str(folder)!r} ({error.strerror}).") from error


def _release_in_child() -> None:
    """Close the locks that a forked worker inherits, which it would otherwise hold after its parent is killed."""
    while _held_locks:
        os.close(_held_locks.pop())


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
        lock = _posix_lock(fcntl, path, busy)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except OSError as error:
            if required or error is busy:
                raise
            logger.warning(f"Cannot lock {str(path)!r} ({error}), so nothing keeps a second job out of its folder.")
            stack.callback(_remove_lock_file, path)
        yield


def _remove_lock_file(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


@contextmanager
def _windows_lock(path: Path, busy: Exception | None) -> Iterator[None]:
    """Hold a lock, and then remove its file. That is safe, as Windows keeps a file that the next holder has open."""
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=busy is None)
    except filelock.Timeout as error:
        raise (busy or error) from None
    try:
        yield
    finally:
        lock.release()
        _remove_lock_file(path)


@contextmanager
def _posix_lock(fcntl: ModuleType, path: Path, busy: Exception | None) -> Iterator[None]:
    """Hold a POSIX lock, and remove its file before the lock ends."""
    descriptor = _acquire(fcntl, path, busy)
    try:
        yield
    finally:
        if descriptor in _held_locks:  # a forked worker has closed it already
            _remove_lock_file(path)
            _held_locks.remove(descriptor)
            os.close(descriptor)


def _acquire(fcntl: ModuleType, path: Path, busy: Exception | None) -> int:
    """Return the descriptor of the locked file."""
    operation = fcntl.LOCK_EX if busy is None else fcntl.LOCK_EX | fcntl.LOCK_NB
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _held_locks.add(descriptor)
        locked = False
        try:
            fcntl.flock(descriptor, operation)
            with suppress(FileNotFoundError):  # the last holder may have removed the file after we opened it
                locked = os.path.samestat(os.fstat(descriptor), os.stat(path))
        except BlockingIOError as error:
            raise (busy or error) from None
        finally:
            if not locked:
                _held_locks.remove(descriptor)
                os.close(descriptor)
        if locked:
            return descriptor
