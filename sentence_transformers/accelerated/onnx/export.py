"""Exporting a model's ONNX graph, labelling it with its model, and reading it back. Each is checked against torch."""

from __future__ import annotations

import copy
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Router, Transformer

from ..digests import digest_items
from ..modeling.autocast import copy_in_fp32
from ..modeling.fake_quant import fake_quant_disabled, simulates_int8
from ..modeling.features import count_padded_rows
from ..modeling.int8_scales import add_fake_quantization, was_trained_for_int8
from ..modeling.probe import SAMPLE
from ..utils.checks import require
from ..utils.compat.torch_modules import shallow_copy
from ..utils.compat.upstream import padded_inputs
from ..utils.fingerprint import lasting_digest, model_digest
from ..utils.stored_format import StoredFormat
from .cache import add_to_cache, read_from_cache
from .session import check_graph
from .tracing import OUTPUT, trace_model

if TYPE_CHECKING:
    from onnx import GraphProto

# The label is stored in the graph's metadata under `_LABEL_KEY`, which marks it as ours in place of a format's name.
_LABEL_FORMAT = StoredFormat("ONNX label", version=1)
_LABEL_KEY = "sentence-transformers-accelerated"
_REVISION = "1"  # of the graphs that this code writes
_MOST_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes
_TRUNCATION_NODE = "truncate_dim"
_exporting = threading.Lock()  # torch's exporter has global state


def export_graph(model: SentenceTransformer, int8: bool, *, for_pool: bool = True) -> bytes:
    """Export the model's graph, or take it from the cache. Errors name a pool's options, or else `export_onnx`'s."""
    if int8:
        model = _with_learned_scales(model)
    with _prepare_for_export(model, for_pool=for_pool) as exportable:
        if simulates_int8(model) and not int8:
            option = "runtime='onnx-int8'" if for_pool else "int8=True"
            raise ValueError(f"it went through fake_quantize, and so computes what the int8 graph does. Pass {option}")
        key = _cache_key(model, int8)
        cached = read_from_cache(key)
        if cached:
            with suppress(ValueError):  # as when a module's code has changed
                check_graph(cached, exportable, int8)
                return cached
        graph = _export_and_check(exportable, int8)
    add_to_cache(key, graph)
    return graph


def _cache_key(model: SentenceTransformer, int8: bool) -> str:
    versions = [version(library) for library in ("torch", "transformers", "sentence-transformers")]
    return digest_items([model_digest(model), str(model[0].config), str(int8), _REVISION, *versions])


def _export_and_check(model: SentenceTransformer, int8: bool) -> bytes:
    with _exporting, fake_quant_disabled():
        graph = trace_model(model, dict(model.preprocess(SAMPLE)))
        check_graph(graph, model, int8=False)
    if int8:
        from .int8 import quantize_graph  # it imports onnx, which is optional

        graph = quantize_graph(graph, model)
        check_graph(graph, model, int8=True)
    return graph


def _with_learned_scales(model: SentenceTransformer) -> SentenceTransformer:
    """Return a copy that has its scales again, if the model was trained for int8: it loads without them."""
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


def read_graph(path: Path, model: SentenceTransformer) -> bytes:
    """Read a graph that `export_onnx` wrote, and check that it belongs to this model."""
    graph = path.read_bytes()
    with _prepare_for_export(model, f"{str(path)!r} cannot stand for this model") as exportable:
        graph = _remove_truncation(graph)
        is_int8 = _check_label(graph, model)
        check_graph(graph, exportable, is_int8)
    return graph


@contextmanager
def _prepare_for_export(
    model: SentenceTransformer, failure: str = "This model cannot be exported to ONNX", for_pool: bool = True
) -> Iterator[SentenceTransformer]:
    """Yield the model in fp32 on the CPU. Any error in the block becomes a ValueError that begins with `failure`."""
    require("onnx", "onnx", "onnxruntime")
    try:
        with padded_inputs(model):
            _refuse_unexportable(model)
            is_ready = all(weight.is_cpu and weight.dtype == torch.float32 for weight in model.parameters())
            yield model if is_ready else copy_in_fp32(model).to("cpu")
    except Exception as error:
        advice = " It still runs with runtime='torch'." if for_pool else ""
        reason = str(error)[:500].rstrip(".")
        raise ValueError(f"{failure}: {reason}.{advice}") from error


def _refuse_unexportable(model: SentenceTransformer) -> None:
    if not isinstance(model[0], Transformer):
        raise ValueError(f"its first module must be a Transformer, not {type(model[0]).__name__}")
    if not count_padded_rows(model.preprocess(SAMPLE)):
        raise ValueError("its Transformer does not turn texts into padded rows of tokens")
    if any(isinstance(module, Router) for module in model.modules()) or "task" in model.get_model_kwargs():
        raise ValueError("it treats queries and documents differently, and a graph could hold only one way")
    if 4 * sum(parameter.numel() for parameter in model.parameters()) > _MOST_BYTES:
        raise ValueError("in fp32 it is larger than the 2 GB that one ONNX file can hold")


def label_graph(graph: bytes, model: SentenceTransformer, int8: bool) -> bytes:
    """Return the graph as a file holds it: labelled with the model's weights and settings, and with its truncation."""
    import onnx

    label = {
        "version": _LABEL_FORMAT.version,
        "int8": int8,
        "weights": lasting_digest(model),
        "prompts": model.prompts,
        "max_seq_length": model.max_seq_length,
        "default_prompt_name": model.default_prompt_name,
        "truncate_dim": model.truncate_dim,
        "query_length": model[0].query_length,
        "document_length": model[0].document_length,
    }
    proto = onnx.load_from_string(graph)
    onnx.helper.set_model_props(proto, {_LABEL_KEY: json.dumps(label, default=int)})
    if model.truncate_dim is not None:
        _add_truncation(proto.graph, int(model.truncate_dim))
    return proto.SerializeToString()


def _add_truncation(graph: GraphProto, width: int) -> None:
    """End the graph with a node that keeps each vector's first dimensions."""
    from onnx import TensorProto, helper

    whole = f"{_TRUNCATION_NODE}/input"
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [whole if name == OUTPUT else name for name in names]
    bounds = {f"{_TRUNCATION_NODE}/start": 0, f"{_TRUNCATION_NODE}/end": width, f"{_TRUNCATION_NODE}/axis": 1}
    for name, value in bounds.items():
        graph.initializer.append(helper.make_tensor(name, TensorProto.INT64, [1], [value]))
    graph.node.append(helper.make_node("Slice", [whole, *bounds], [OUTPUT], _TRUNCATION_NODE))
    graph.output[0].type.tensor_type.shape.dim[1].dim_param = "dimensions"


def _remove_truncation(data: bytes) -> bytes:
    """Undo `_add_truncation`. A pool needs whole vectors, since each call brings its own `truncate_dim`."""
    import onnx

    proto = onnx.load_from_string(data)
    if not proto.graph.node or proto.graph.node[-1].name != _TRUNCATION_NODE:
        return data
    last = proto.graph.node[-1]
    last.op_type = "Identity"
    del last.input[1:]
    return proto.SerializeToString()


def _check_label(graph: bytes, model: SentenceTransformer) -> bool:
    """Return whether the graph is int8. Raise if it has other weights, which comparing int8 vectors could miss."""
    import onnx

    metadata = {entry.key: entry.value for entry in onnx.load_from_string(graph).metadata_props}
    if _LABEL_KEY not in metadata:
        raise ValueError("export_onnx did not write it")
    label = json.loads(metadata[_LABEL_KEY])
    _LABEL_FORMAT.check_version(label["version"], "it")
    if label["weights"] != lasting_digest(model):
        raise ValueError("it was exported from other weights")
    return label["int8"]
