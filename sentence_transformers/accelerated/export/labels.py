"""What an exported file says about itself, in ONNX's metadata."""

from __future__ import annotations

import json

from sentence_transformers import SentenceTransformer

from ..identity import lasting_digest

_KEY = "sentence-transformers-accelerated"
VERSION = 1


def labelled(graph: bytes, model: SentenceTransformer, int8: bool) -> bytes:
    import onnx

    label = {"version": VERSION, "int8": int8, "weights": lasting_digest(model), "prompts": model.prompts}
    proto = onnx.load_from_string(graph)
    onnx.helper.set_model_props(proto, {_KEY: json.dumps({**label, "max_seq_length": model.max_seq_length})})
    return proto.SerializeToString()


def is_int8_graph_of(graph: bytes, model: SentenceTransformer) -> bool:
    """Raises if the graph has other weights, which a comparison of int8 vectors could miss."""
    import onnx

    found = [each.value for each in onnx.load_from_string(graph).metadata_props if each.key == _KEY]
    if not found:
        raise ValueError("export_onnx did not write it")
    if (label := json.loads(found[0]))["version"] > VERSION:
        raise ValueError(f"it has format {label['version']}, and this release reads up to {VERSION}")
    if label["weights"] != lasting_digest(model):
        raise ValueError("it was exported from other weights")
    return label["int8"]
