"""One job at a time for an output path."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# POSIX locks end with their process and are not passed to forked workers, but do not keep threads apart.
_held: set[Path] = set()
_held_guard = threading.Lock()


def lock_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


@contextmanager
def exclusive(path: Path, token: str) -> Iterator[None]:
    """The lock file holds `token`, by which the job's other ranks know that they see the same folder."""
    busy = RuntimeError(f"Another job is already writing to {str(path)!r}. Wait for it, or choose another output_path.")
    with _held_guard:
        if path in _held:
            raise busy
        _held.add(path)
    try:
        descriptor = _lock(lock_path(path), busy)
        try:
            os.ftruncate(descriptor, 0)
            os.write(descriptor, token.encode())
            os.fsync(descriptor)
            yield
        finally:
            lock_path(path).unlink(missing_ok=True)
            os.close(descriptor)
    finally:
        _held.discard(path)


def _lock(path: Path, busy: Exception) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            os.lockf(descriptor, os.F_TLOCK, 0)
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return descriptor
        except FileNotFoundError:  # the last holder removed the file after we opened it
            pass
        except OSError as error:
            os.close(descriptor)
            raise (busy if error.errno in (errno.EACCES, errno.EAGAIN) else error) from None
        os.close(descriptor)
