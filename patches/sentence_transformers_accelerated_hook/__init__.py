"""Waits for `sentence_transformers` to be imported, then imports `sentence_transformers.accelerated`.

Every Python process of the environment runs this at start-up, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every start-up
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

UPSTREAM = "sentence_transformers"
SUBPACKAGE = f"{UPSTREAM}.accelerated"
_warned = False


def watch() -> None:
    """Install the import hook, unless it is installed already."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def activate() -> None:
    """Patch the upstream that has just been imported, or say once why not. This never raises."""
    global _warned
    watch()
    if os.environ.get("SENTENCE_TRANSFORMERS_ACCELERATED") == "0" or _warned:
        return
    try:
        __import__(SUBPACKAGE)
    except Exception as error:
        _warned = True
        _warn(f"sentence-transformers-accelerated is off, and sentence-transformers runs unchanged: {error}")


class _Finder:
    """Wraps upstream's loader, and finds our subpackage also where it lies outside upstream's folder."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == SUBPACKAGE:
            return _find_subpackage()
        if name != UPSTREAM:
            return None
        for finder in sys.meta_path:
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            # A match without a file is a bare folder, such as ours; upstream may still be behind a later finder.
            if spec is not None and spec.has_location:
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Upstream's own loader, followed by the patch."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        # `self._loader` would recurse on an instance that is being copied, and has no attributes yet.
        return getattr(self.__dict__.get("_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = self._loader
        module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        activate()


def _find_subpackage() -> ModuleSpec | None:
    """Find our subpackage, which lies beside this hook when installed, and one folder up in a checkout."""
    from importlib.util import spec_from_file_location

    beside = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    for root in (beside, os.path.dirname(beside)):
        file = os.path.join(root, UPSTREAM, "accelerated", "__init__.py")
        if os.path.isfile(file):
            return spec_from_file_location(SUBPACKAGE, file)
    return None


def _warn(message: str) -> None:
    import warnings

    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:  # `-W error` must not break the import
        print(message, file=sys.stderr)
