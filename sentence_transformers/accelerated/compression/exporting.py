"""`export_onnx`: writing a model as an ONNX file, beside its tokenizer."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

from sentence_transformers import CrossEncoder, SentenceTransformer

from ..modeling.probe import SAMPLE
from ..onnx.export import graph_of, labelled
from ..utils.checks import check_is_model
from ..utils.compat import padded_inputs
from ..utils.io import atomic_write, require_writable
from ..utils.logging import logger


def export_onnx(model: SentenceTransformer, path: str | os.PathLike[str], int8: bool = False) -> Path:
    """Write the whole model as one graph, checked against torch, beside its tokenizer. Return the graph's path.

    `path` is a folder, which gets `model.onnx`, or the name of an `.onnx` file.
    """
    check_is_model("export_onnx", model)
    if isinstance(model, CrossEncoder):
        raise ValueError("export_onnx takes a SentenceTransformer. A CrossEncoder gives scores, and no embeddings.")
    target = Path(path) if Path(path).suffix == ".onnx" else Path(path, "model.onnx")
    require_writable(target.parent, "path")
    graph = graph_of(model, bool(int8), for_pool=False)
    _check_neighbours(target, model.tokenizer)
    with atomic_write(target.parent) as draft:
        tokenizer = copy.deepcopy(model.tokenizer)
        (draft / target.name).write_bytes(labelled(graph, model, bool(int8)))
        # A call leaves its padding and truncation in tokenizer.json, for those who use it without transformers.
        plain = tokenizer(SAMPLE, padding=True, truncation=True, max_length=model.max_seq_length)["input_ids"]
        with padded_inputs(model):
            if plain != model.preprocess(SAMPLE)["input_ids"].tolist():
                logger.warning("The model does more than tokenise, as with a chat template. The graph needs that too.")
        tokenizer.save_pretrained(draft)
    return target


def _check_neighbours(target: Path, tokenizer: Any) -> None:
    """Refuse to replace a different tokenizer that the folder's other graphs, or a model saved there, need."""
    folder = target.parent
    others = [path.name for path in (*folder.glob("config.json"), *folder.glob("*.onnx")) if path != target]
    if not others or not (folder / "tokenizer_config.json").exists():
        return
    try:
        present = type(tokenizer).from_pretrained(folder, local_files_only=True)
    except Exception:  # a tokenizer of another kind; the libraries have no common exception for that
        present = None
    if present is None or present.get_vocab() != tokenizer.get_vocab():
        raise ValueError(f"{str(folder)!r} holds another tokenizer, which {others[0]} needs. Export to another folder.")
    if present.model_max_length != tokenizer.model_max_length:
        logger.warning(
            f"The tokenizer in {str(folder)!r}, which {others[0]} shares, will cut texts at "
            f"{tokenizer.model_max_length} tokens in place of {present.model_max_length}."
        )
