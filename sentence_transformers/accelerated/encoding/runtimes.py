"""What runs the model in a pool: torch, or ONNX Runtime on an exported graph."""

from __future__ import annotations

import os
import threading
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor

from ..modeling.features import padded_rows
from ..modeling.microbatch import MicroBatchCosts
from ..modeling.optimize import optimize
from ..modeling.probe import Padding
from ..onnx.export import graph_in, graph_of
from ..onnx.session import Session
from ..utils.compat import INFERENCE_METHOD, overrides, padded_inputs
from ..utils.hashing import digest_bytes
from .encoder import Encoded, Encoder, Options

_NAMES = ("torch", "onnx", "onnx-int8")


class Runtime:
    """A pool's choice of runtime. It caches the ONNX graph of the latest weights, so no worker depends on a file."""

    def __init__(self, choice: str | os.PathLike[str] = "torch") -> None:
        is_file = isinstance(choice, str | os.PathLike) and os.fspath(choice).endswith(".onnx")
        if not is_file and choice not in _NAMES:
            raise ValueError(f"runtime must be one of {_NAMES} or the path of an .onnx file, got {choice!r}.")
        self._choice, self.is_torch = Path(choice).absolute() if is_file else choice, choice == "torch"
        self._lock = threading.Lock()
        self._last: tuple[str, bytes] | None = None

    def graph(self, model: SentenceTransformer, digest: str) -> bytes | None:
        if self.is_torch:
            return None
        with self._lock:
            if self._last is None or self._last[0] != digest:
                if isinstance(self._choice, Path):
                    self._last = digest, graph_in(self._choice, model)
                else:
                    self._last = digest, graph_of(model, int8=self._choice == "onnx-int8")
            return self._last[1]

    def quantization(self) -> str | None:
        """Name the runtime for an embedding file's record. None stands for torch's vectors, as fp32 ONNX gives too."""
        if isinstance(self._choice, Path) and self._last is not None:
            return f"file {digest_bytes(self._last[1])}"
        return "onnx-int8" if self._choice == "onnx-int8" else None


def encoder_for(model: SentenceTransformer, graph: bytes | None) -> Encoder:
    return Encoder(model) if graph is None else OnnxEncoder(model, graph)


class OnnxEncoder(Encoder):
    def __init__(self, model: SentenceTransformer, graph: bytes) -> None:
        if overrides(model, INFERENCE_METHOD):
            raise ValueError("An ONNX runtime cannot run the model's own _inference. Use a pool with runtime='torch'.")
        self._model, self._session = model.eval(), Session(graph, torch.get_num_threads())
        with padded_inputs(model):
            inert = not overrides(model, "preprocess") and optimize(model).padding is Padding.INERT
        self.padding = Padding.INERT if inert else Padding.MATTERS
        self._costs, self._packs = MicroBatchCosts.on_cpu(model, training=False), False

    def _features(self, texts: list[Any], options: Options) -> dict[str, Any]:
        if options.output_value != "sentence_embedding" or options.extra.keys() - {"task", "processing_kwargs"}:
            raise ValueError("An ONNX runtime gives plain sentence embeddings only. Use a pool with runtime='torch'.")
        with padded_inputs(self._model):
            features = super()._features(texts, options)
        if features.get("modality", "text") not in ("text", "message") or not padded_rows(features):
            raise ValueError("An ONNX runtime takes texts only. Use a pool with runtime='torch'.")
        return features

    def _vectors(self, features: dict[str, Any], options: Options) -> Tensor:
        return torch.from_numpy(self._session(features))

    def _as_stock(self, texts: list[Any], options: Options) -> Encoded:
        return self._finished(self._features(texts, options), options)
