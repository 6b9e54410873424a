"""Telling whether two paths or URLs name the same place, however each is spelt."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from .folder import Folder, Location


class Places:
    """Some files and folders, which need not exist, with all that is in them."""

    def __init__(self, places: Sequence[Folder]) -> None:
        self._remote = [place for place in places if not place.is_local]
        paths = [_real(place.root) for place in places if place.is_local]
        self._known = dict.fromkeys(paths, True)
        self._identities = set(filter(None, map(_identity, paths)))

    def hold(self, system: Any, path: str) -> bool:
        """Whether a path of a file system is one of the places, or is inside one."""
        if isinstance(system, LocalFileSystem):
            return bool(self._known) and self._hold_local(_real(path))
        alike = (place for place in self._remote if type(place.system) is type(system))
        return any(f"{path}/".startswith(f"{place.root}/") for place in alike)

    def hold_entry(self, system: Any, path: str, details: Mapping[str, Any]) -> bool:
        """The same, but faster, for an entry of a folder that is not among the places."""
        if isinstance(system, LocalFileSystem) and not details.get("islink") and details["type"] == "file":
            return _identity(path) in self._identities
        return self.hold(system, path)

    def _hold_local(self, path: str) -> bool:
        """The identity sees through hard links, bind mounts and a file system that ignores letter case."""
        if path not in self._known:
            parent = os.path.dirname(path)
            self._known[path] = _identity(path) in self._identities or (parent != path and self._hold_local(parent))
        return self._known[path]


def _real(path: str) -> str:
    return os.path.normcase(os.path.realpath(path))


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else None


def is_within(path: Location | Folder, other: Location | Folder) -> bool:
    """Whether a file or folder is `other`, or is inside it."""
    inner, outer = (each if isinstance(each, Folder) else Folder(each) for each in (path, other))
    return Places([outer]).hold(inner.system, inner.root)
