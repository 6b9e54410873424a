"""The executor for ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor

from ...modeling.branches import hidden_size
from ...modeling.features import Features, count_padded_rows
from ...modeling.packing.microbatch import MicroBatchCosts
from ...onnx.session import OnnxSession
from ...utils.compat.upstream import padded_inputs
from ..options import EncodeOptions
from .cpu import CpuExecutor

_TOKENIZER_OPTIONS = {"task", "processing_kwargs"}


class OnnxExecutor(CpuExecutor):
    """Makes the CPU's micro-batches, and runs them through an ONNX graph. The model only tokenises."""

    def __init__(self, model: SentenceTransformer, graph: bytes) -> None:
        costs = MicroBatchCosts.on_cpu(hidden_size(model), training=False)
        super().__init__(model, optimized=model, costs=costs, packs=False)
        self._session = OnnxSession(graph, torch.get_num_threads())

    def embed_batch(self, texts: Sequence[object], options: EncodeOptions) -> np.ndarray:
        """Run the texts as one padded batch."""
        return self._embed_features(self._tokenize(texts, options), options)

    def _tokenize(self, texts: Sequence[object], options: EncodeOptions) -> Features:
        if not options.gives_matrix or options.extra.keys() - _TOKENIZER_OPTIONS:
            raise ValueError("An ONNX runtime gives plain sentence embeddings only. Use a pool with runtime='torch'.")
        with padded_inputs(self._model):
            features = super()._tokenize(texts, options)
        if features.get("modality", "text") not in ("text", "message") or not count_padded_rows(features):
            raise ValueError("An ONNX runtime takes texts only. Use a pool with runtime='torch'.")
        return features

    def _forward(self, features: Features, options: EncodeOptions) -> Tensor:
        return torch.from_numpy(self._session(features))
