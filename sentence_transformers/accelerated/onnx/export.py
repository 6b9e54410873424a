"""Exporting a model's ONNX graph, caching it, and labelling it with its model. Each graph is checked against torch."""

from __future__ import annotations

import copy
import io
import json
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Router, Transformer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..digests import digest_bytes, digest_items
from ..modeling.autocast import copy_in_fp32
from ..modeling.fake_quant import fake_quant_disabled, simulates_int8
from ..modeling.features import Features, padded_rows
from ..modeling.int8_scales import add_fake_quantization, was_trained_for_int8
from ..modeling.probe import SAMPLE
from ..utils.checks import require
from ..utils.compat import padded_inputs, shallow_copy
from ..utils.fingerprint import lasting_digest, model_digest
from ..utils.io import atomic_write
from ..utils.logging import logger
from ..utils.patching import evaluating
from .session import PROMPT_LENGTH, check

_REVISION = "1"  # of the graphs that this code writes
_MOST_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes
_CACHED_GRAPHS = 8
_exporting = threading.Lock()  # torch's exporter has global state
_METADATA_KEY = "sentence-transformers-accelerated"
_TRUNCATION = "truncate_dim"
VERSION = 1
OUTPUT = "sentence_embedding"


def graph_of(model: SentenceTransformer, int8: bool, *, for_pool: bool = True) -> bytes:
    """Export the model's graph, or take it from the cache. Errors name a pool's options, or else `export_onnx`'s."""
    if int8:
        model = _with_learned_scales(model)
    with _exportable(model, for_pool=for_pool) as plain:
        if simulates_int8(model) and not int8:
            option = "runtime='onnx-int8'" if for_pool else "int8=True"
            raise ValueError(f"it went through fake_quantize, and so computes what the int8 graph does. Pass {option}")
        versions = map(version, ("torch", "transformers", "sentence-transformers"))
        key = digest_items([model_digest(model), str(model[0].config), str(int8), _REVISION, *versions])
        if graph := _cached(key):
            with suppress(ValueError):  # as when a module's code has changed
                check(graph, plain, int8)
                return graph
        with _exporting, fake_quant_disabled():
            graph = traced(plain, dict(plain.preprocess(SAMPLE)))
            check(graph, plain, int8=False)
        if int8:
            from .int8 import in_int8

            check(graph := in_int8(graph, plain), plain, int8=True)
    _add_to_cache(key, graph)
    return graph


def _with_learned_scales(model: SentenceTransformer) -> SentenceTransformer:
    """A model that was trained for int8 loads without its scales. Return a copy that has them again."""
    if not isinstance(model[0], Transformer) or simulates_int8(model) or not was_trained_for_int8(model[0].model):
        return model
    restored = shallow_copy(model)
    restored[0] = copy.deepcopy(model[0])
    if not add_fake_quantization(restored[0].model):
        raise ValueError(
            "The model was trained for int8, but the files with the scales that it learned are not at hand. Load it "
            "from a local folder, or call fake_quantize on it to start with new scales."
        )
    return restored


def graph_in(path: Path, model: SentenceTransformer) -> bytes:
    """Read a graph that `export_onnx` wrote, and check that it belongs to this model."""
    graph = path.read_bytes()
    with _exportable(model, f"{str(path)!r} cannot stand for this model") as plain:
        graph = _untruncated(graph)
        check(graph, plain, is_int8_graph_of(graph, model))
    return graph


@contextmanager
def _exportable(
    model: SentenceTransformer, failure: str = "This model cannot be exported to ONNX", for_pool: bool = True
) -> Iterator[SentenceTransformer]:
    """Yield the model in fp32 on the CPU. Any error in the block becomes a ValueError that begins with `failure`."""
    require("onnx", "onnx", "onnxruntime")
    try:
        with padded_inputs(model):
            if not isinstance(model[0], Transformer):
                raise ValueError(f"its first module must be a Transformer, not {type(model[0]).__name__}")
            if not padded_rows(model.preprocess(SAMPLE)):
                raise ValueError("its Transformer does not turn texts into padded rows of tokens")
            if any(isinstance(module, Router) for module in model.modules()) or "task" in model.get_model_kwargs():
                raise ValueError("it treats queries and documents differently, and a graph could hold only one way")
            if 4 * sum(parameter.numel() for parameter in model.parameters()) > _MOST_BYTES:
                raise ValueError("in fp32 it is larger than the 2 GB that one ONNX file can hold")
            is_ready = all(p.is_cpu and p.dtype == torch.float32 for p in model.parameters())
            yield model if is_ready else copy_in_fp32(model).to("cpu")
    except Exception as error:
        advice = " It still runs with runtime='torch'." if for_pool else ""
        raise ValueError(f"{failure}: {str(error)[:500].rstrip('.')}.{advice}") from error


def _cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(
        os.environ.get("SENTENCE_TRANSFORMERS_ACCELERATED_CACHE") or Path(home, "sentence-transformers-accelerated")
    )


def _file_name(key: str, graph: bytes) -> str:
    """Name a cached graph by its key and a checksum, since no probe reaches every row of an embedding table."""
    return f"graph-{key}-{digest_bytes(graph)}.onnx"


def _cached(key: str) -> bytes | None:
    with suppress(OSError):
        for path in _cache_folder().glob(f"graph-{key}-*.onnx"):
            if path.name == _file_name(key, graph := path.read_bytes()):
                with suppress(OSError):
                    path.touch()
                return graph
    return None


def _add_to_cache(key: str, graph: bytes) -> None:
    path = _cache_folder() / _file_name(key, graph)
    try:
        with atomic_write(path.parent) as draft:
            (draft / path.name).write_bytes(graph)
    except OSError as error:
        logger.warning(f"The ONNX graph is not cached: cannot write to {str(path.parent)!r} ({error.strerror}).")
    with suppress(OSError):
        for old in sorted(path.parent.glob("graph-*.onnx"), key=lambda each: -each.stat().st_mtime)[_CACHED_GRAPHS:]:
            old.unlink()


def labelled(graph: bytes, model: SentenceTransformer, int8: bool) -> bytes:
    import onnx

    label = {"version": VERSION, "int8": int8, "weights": lasting_digest(model), "prompts": model.prompts}
    proto = onnx.load_from_string(graph)
    label |= {name: getattr(model, name) for name in ("max_seq_length", "default_prompt_name", "truncate_dim")}
    label |= {name: getattr(model[0], name) for name in ("query_length", "document_length")}
    onnx.helper.set_model_props(proto, {_METADATA_KEY: json.dumps(label, default=int)})
    if model.truncate_dim is not None:
        _truncate(proto.graph, int(model.truncate_dim))
    return proto.SerializeToString()


def _truncate(graph: Any, width: int) -> None:
    """End the graph with a node that keeps each vector's first dimensions."""
    from onnx import TensorProto, helper

    whole = f"{_TRUNCATION}/input"
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [whole if name == OUTPUT else name for name in names]
    bounds = {f"{_TRUNCATION}/{name}": value for name, value in (("start", 0), ("end", width), ("axis", 1))}
    graph.initializer.extend(
        helper.make_tensor(name, TensorProto.INT64, [1], [value]) for name, value in bounds.items()
    )
    graph.node.append(helper.make_node("Slice", [whole, *bounds], [OUTPUT], _TRUNCATION))
    graph.output[0].type.tensor_type.shape.dim[1].dim_param = "dimensions"


def _untruncated(data: bytes) -> bytes:
    """Undo `_truncate`. A pool needs whole vectors, since each call brings its own `truncate_dim`."""
    import onnx

    proto = onnx.load_from_string(data)
    if not proto.graph.node or (last := proto.graph.node[-1]).name != _TRUNCATION:
        return data
    last.op_type = "Identity"
    del last.input[1:]
    return proto.SerializeToString()


def is_int8_graph_of(graph: bytes, model: SentenceTransformer) -> bool:
    """Return whether the graph is int8. Raise if it has other weights, which comparing int8 vectors could miss."""
    import onnx

    found = [each.value for each in onnx.load_from_string(graph).metadata_props if each.key == _METADATA_KEY]
    if not found:
        raise ValueError("export_onnx did not write it")
    if (label := json.loads(found[0]))["version"] > VERSION:
        raise ValueError(f"it has format {label['version']}, and this release reads up to {VERSION}")
    if label["weights"] != lasting_digest(model):
        raise ValueError("it was exported from other weights")
    return label["int8"]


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
