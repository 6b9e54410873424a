"""Tracing a whole model, from tokens to sentence embeddings, into one ONNX graph."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..modeling.features import Features
from ..utils.compat.torch_modules import shallow_copy
from ..utils.patching import evaluating
from .session import PROMPT_LENGTH

OUTPUT = "sentence_embedding"


def trace_model(model: SentenceTransformer, sample: Features) -> bytes:
    """Return the graph that the model runs on the sample batch, with the batch size and the length left open."""
    inputs = {name: value for name, value in sample.items() if isinstance(value, Tensor)}
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    if any(isinstance(module, Pooling) and not module.include_prompt for module in model):
        inputs[PROMPT_LENGTH] = torch.zeros(1, dtype=torch.int64)
    constants = {name: value for name, value in sample.items() if name not in inputs}
    traceable = _TraceableModel(model, list(inputs), constants)
    file: Any = io.BytesIO()  # torch annotates only paths
    # The tracer warns of every Python branch. Whether one matters shows when the graph is checked.
    with warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad(), evaluating(traceable):
        warnings.simplefilter("ignore")
        torch.onnx.export(
            traceable,
            tuple(value.clone() for value in inputs.values()),
            file,
            input_names=list(inputs),
            output_names=[OUTPUT],
            dynamic_axes={**axes, OUTPUT: {0: "batch"}},
            opset_version=17,
            dynamo=False,  # several times as fast, and needs no further package
        )
    return file.getvalue()


class _TraceableModel(nn.Module):
    """The model as a function of tensors alone, which is what the exporter takes."""

    def __init__(self, model: SentenceTransformer, input_names: list[str], constants: Features) -> None:
        super().__init__()
        self.model = shallow_copy(model)
        self.model[0] = shallow_copy(model[0])
        self._input_names = input_names
        self._constants = constants

    def forward(self, *tensors: Tensor) -> Tensor:
        features = dict(zip(self._input_names, tensors))
        prompt_length = features.pop(PROMPT_LENGTH, None)
        if prompt_length is not None:
            self._hide_prompt_from_pooling(features["attention_mask"], prompt_length)
        with _MatmulAttention():
            return self.model({**self._constants, **features})[OUTPUT]

    def _hide_prompt_from_pooling(self, mask: Tensor, prompt_length: Tensor) -> None:
        """Mask the prompt after the Transformer with tensor operations, so that its length stays an input."""
        transformer = self.model[0]
        forward = transformer.forward

        def forward_and_mask(features: Features) -> Features:
            outputs = forward(features)
            after_prompt = mask.cumsum(1) > prompt_length
            return {**outputs, "attention_mask": mask * after_prompt}

        transformer.forward = forward_and_mask


class _MatmulAttention(TorchFunctionMode):
    """Traces attention as matmuls. The exporter's own searches all scores for NaN, in a tenth of the run time."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        options = kwargs or {}
        mask = options.get("attn_mask")
        scale = options.get("scale")
        if func is not F.scaled_dot_product_attention or mask is None or scale is None or options.get("enable_gqa"):
            return func(*args, **options)
        query, key, value = args
        bias = mask if mask.is_floating_point() else torch.where(mask, 0.0, torch.finfo(query.dtype).min)
        scores = (query @ key.transpose(2, 3)) * scale + bias
        return scores.softmax(dim=-1) @ value
