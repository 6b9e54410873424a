"""`export_onnx`."""

from __future__ import annotations

import copy
import os
import tempfile
from pathlib import Path

from sentence_transformers import SentenceTransformer

from ..export.graphs import graph_of
from ..export.labels import labelled
from ..files import files_under, flush, require_writable


def export_onnx(model: SentenceTransformer, path: str | os.PathLike[str], int8: bool = False) -> Path:
    """Write the whole model as one graph, checked against torch, beside its tokenizer. Returns the graph's path.

    `path` is a folder, which gets `model.onnx`, or the name of an `.onnx` file.
    """
    target = Path(path) if Path(path).suffix == ".onnx" else Path(path, "model.onnx")
    require_writable(target.parent, "path")
    graph = graph_of(model, bool(int8))
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as name:
        draft, tokenizer = Path(name), copy.deepcopy(model.tokenizer)
        (draft / target.name).write_bytes(labelled(graph, model, bool(int8)))
        # A call leaves its padding and truncation in tokenizer.json, for those who use it without transformers.
        tokenizer(["a"], padding=True, truncation=True, max_length=model.max_seq_length)
        tokenizer.save_pretrained(draft)
        for file in files_under(draft):
            flush(draft / file)
            (target.parent / file).parent.mkdir(exist_ok=True)
            (draft / file).replace(target.parent / file)
    return target
