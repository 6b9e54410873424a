"""Telling whether two paths or URLs name the same place, however each is spelt."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from .folder import Folder, Location

FileDetails = Mapping[str, Any]  # what fsspec's `info` tells about a file


class Places:
    """Some files and folders, which need not exist, with all that is in them."""

    def __init__(self, places: Sequence[Folder]) -> None:
        self._remote = [place for place in places if not place.is_local]
        paths = [_real_path(place.root) for place in places if place.is_local]
        self._is_held = dict.fromkeys(paths, True)  # for each local path that has been looked at
        self._identities = {_identity(path) for path in paths} - {None}

    def hold(self, system: AbstractFileSystem, path: str) -> bool:
        """Return whether a path of a file system is one of the places, or is inside one."""
        if isinstance(system, LocalFileSystem):
            return bool(self._is_held) and self._hold_local(_real_path(path))
        roots = [place.root for place in self._remote if type(place.system) is type(system)]
        return any(f"{path}/".startswith(f"{root}/") for root in roots)

    def hold_entry(self, system: AbstractFileSystem, path: str, details: FileDetails) -> bool:
        """Answer as `hold` does, but faster, for an entry of a folder that is not among the places."""
        if isinstance(system, LocalFileSystem) and not details.get("islink") and details["type"] == "file":
            return _identity(path) in self._identities
        return self.hold(system, path)

    def _hold_local(self, path: str) -> bool:
        if path not in self._is_held:
            parent = os.path.dirname(path)
            is_a_place = _identity(path) in self._identities
            self._is_held[path] = is_a_place or (parent != path and self._hold_local(parent))
        return self._is_held[path]


def _real_path(path: str) -> str:
    return os.path.normcase(os.path.realpath(path))


def _identity(path: str) -> tuple[int, int] | None:
    """Return a file's device and inode, which see through hard links, bind mounts and ignored letter case."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else None


def is_within(path: Location | Folder, other: Location | Folder) -> bool:
    """Return whether a file or folder is `other`, or is inside it."""
    inner = path if isinstance(path, Folder) else Folder(path)
    outer = other if isinstance(other, Folder) else Folder(other)
    return Places([outer]).hold(inner.system, inner.root)
