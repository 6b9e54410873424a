"""The cache of exported graphs, which keeps the most recently used ones."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from ..digests import digest_bytes
from ..utils.io import atomic_write
from ..utils.logging import logger

_CACHED_GRAPHS = 8


def read_from_cache(key: str) -> bytes | None:
    """Return the graph that is cached under this key, if there is an undamaged one."""
    with suppress(OSError):
        for path in _cache_folder().glob(f"graph-{key}-*.onnx"):
            graph = path.read_bytes()
            if path.name == _file_name(key, graph):
                with suppress(OSError):
                    path.touch()
                return graph
    return None


def add_to_cache(key: str, graph: bytes) -> None:
    """Cache a graph, and drop the least recently used ones. A cache that cannot be written brings only a warning."""
    folder = _cache_folder()
    try:
        with atomic_write(folder) as draft:
            (draft / _file_name(key, graph)).write_bytes(graph)
    except OSError as error:
        logger.warning(f"The ONNX graph is not cached: cannot write to {str(folder)!r} ({error.strerror}).")
    with suppress(OSError):
        newest_first = sorted(folder.glob("graph-*.onnx"), key=lambda path: path.stat().st_mtime, reverse=True)
        for path in newest_first[_CACHED_GRAPHS:]:
            path.unlink()


def _cache_folder() -> Path:
    chosen = os.environ.get("SENTENCE_TRANSFORMERS_ACCELERATED_CACHE")
    if chosen:
        return Path(chosen)
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "sentence-transformers-accelerated")


def _file_name(key: str, graph: bytes) -> str:
    """Name a cached graph by its key and a checksum, since no probe reaches every row of an embedding table."""
    return f"graph-{key}-{digest_bytes(graph)}.onnx"
