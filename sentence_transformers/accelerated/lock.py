"""A lock on a file that ends with its process, however that ends."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .log import logger

_held: set[int] = set()  # descriptors


def _release_in_child() -> None:
    """A forked worker shares its parent's locks, and would keep them for as long as it outlives a kill."""
    while _held:
        os.close(_held.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)


@contextmanager
def file_lock(path: Path, busy: Exception | None = None, required: bool = True) -> Iterator[None]:
    """Hold the lock on `path`, and remove the file afterwards. If it is taken, raise `busy`, or without that wait.

    A lock that is not `required` is done without where the file system has none.
    """
    try:
        descriptor = _acquire(path, busy)
    except (OSError, ImportError) as error:
        if required:
            raise
        logger.warning(f"Cannot lock {str(path)!r} ({error}), so nothing keeps a second job out of its folder.")
        descriptor = None
    try:
        yield
    finally:
        if descriptor is None or descriptor in _held:
            with suppress(OSError):
                path.unlink()
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


def _acquire(path: Path, busy: Exception | None) -> int:
    import fcntl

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
