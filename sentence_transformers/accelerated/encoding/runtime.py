"""The `runtime` argument, which chooses between torch and ONNX Runtime."""

from __future__ import annotations

import os
import threading
from pathlib import Path
from typing import NamedTuple

from sentence_transformers import SentenceTransformer

from ..digests import digest_bytes
from ..onnx.export import export_graph, read_graph

_NAMES = ("torch", "onnx", "onnx-int8")


class _ExportedGraph(NamedTuple):
    model_digest: str
    graph: bytes


class Runtime:
    """A checked choice of runtime. It keeps the ONNX graph of the latest weights, so no worker depends on a file."""

    def __init__(self, choice: str | os.PathLike[str] = "torch") -> None:
        is_file = isinstance(choice, str | os.PathLike) and os.fspath(choice).endswith(".onnx")
        if not is_file and choice not in _NAMES:
            raise ValueError(f"runtime must be one of {_NAMES} or the path of an .onnx file, got {choice!r}.")
        self.is_torch = choice == "torch"
        self._is_int8 = choice == "onnx-int8"
        self._file = Path(choice).absolute() if is_file else None
        self._lock = threading.Lock()
        self._latest: _ExportedGraph | None = None

    def graph(self, model: SentenceTransformer, digest: str) -> bytes | None:
        """Return the ONNX graph of the model that has this digest, or None if torch runs the model."""
        if self.is_torch:
            return None
        with self._lock:
            if self._latest is None or self._latest.model_digest != digest:
                graph = export_graph(model, self._is_int8) if self._file is None else read_graph(self._file, model)
                self._latest = _ExportedGraph(digest, graph)
            return self._latest.graph

    def quantization(self) -> str | None:
        """Name the runtime for an embedding file's record. None stands for torch's vectors, as fp32 ONNX gives too."""
        if self._file is not None and self._latest is not None:
            return f"file {digest_bytes(self._latest.graph)}"
        return "onnx-int8" if self._is_int8 else None
