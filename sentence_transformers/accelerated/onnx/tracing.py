"""Tracing a model to an ONNX graph, from token ids to the sentence embedding."""

from __future__ import annotations

import io
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..modeling.features import Features
from ..utils.compat import shallow_copy
from ..utils.patching import evaluating

OUTPUT = "sentence_embedding"
PROMPT_LENGTH = "prompt_length"  # an input only of models whose pooling leaves the prompt out


def traced(model: SentenceTransformer, sample: Features) -> bytes:
    inputs = {name: value for name, value in sample.items() if isinstance(value, Tensor)}
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    if any(isinstance(module, Pooling) and not module.include_prompt for module in model):
        inputs[PROMPT_LENGTH] = torch.zeros(1, dtype=torch.int64)
    whole = _Whole(model, list(inputs), {name: value for name, value in sample.items() if name not in inputs})
    file: Any = io.BytesIO()
    # The tracer warns of every Python branch. Whether one matters shows when the graph is checked.
    with warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad(), evaluating(whole):
        warnings.simplefilter("ignore")
        torch.onnx.export(
            whole,
            tuple(value.clone() for value in inputs.values()),
            file,
            input_names=list(inputs),
            output_names=[OUTPUT],
            dynamic_axes={**axes, OUTPUT: {0: "batch"}},
            opset_version=17,
            dynamo=False,  # several times as fast, and needs no further package
        )
    return file.getvalue()


class _Whole(nn.Module):
    def __init__(self, model: SentenceTransformer, names: list[str], constants: Features) -> None:
        super().__init__()
        self.model, self._names, self._constants = shallow_copy(model), names, constants
        self.model[0] = shallow_copy(model[0])

    def forward(self, *tensors: Tensor) -> Tensor:
        features, first = dict(zip(self._names, tensors)), self.model[0]
        if (prompt_length := features.pop(PROMPT_LENGTH, None)) is not None:
            mask, forward = features["attention_mask"], first.forward
            first.forward = lambda given: {**forward(given), "attention_mask": mask * (mask.cumsum(1) > prompt_length)}
        with _PlainAttention():
            return self.model({**self._constants, **features})[OUTPUT]


class _PlainAttention(TorchFunctionMode):
    """Traces attention as plain matmuls. The exporter's own searches all scores for NaN, in a tenth of the run time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        mask, scale = options.get("attn_mask"), options.get("scale")
        if func is not F.scaled_dot_product_attention or mask is None or scale is None or options.get("enable_gqa"):
            return func(*args, **options)
        query, key, value = args
        bias = mask if mask.is_floating_point() else torch.where(mask, 0.0, torch.finfo(query.dtype).min)
        return ((query @ key.transpose(2, 3)) * scale + bias).softmax(dim=-1) @ value
