"""`export_onnx`: writing a model as an ONNX file, beside its tokenizer."""

from __future__ import annotations

import copy
import os
from pathlib import Path

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ..modeling.probe import SAMPLE
from ..onnx.export import export_graph, label_graph
from ..utils.checks import check_is_model
from ..utils.compat.upstream import INFERENCE_METHOD, overrides_method, stock_class
from ..utils.io import atomic_write, require_writable
from .export_tokenizer import PROBES, tokenizer_for_export


def export_onnx(
    model: SentenceTransformer, path: str | os.PathLike[str], int8: bool = False, *, tokenizer: bool = True
) -> Path:
    """Write the whole model as one graph, checked against torch, beside its tokenizer. Return the graph's path.

    Together they give the vectors of `model.encode`, with its chat template, default prompt and `truncate_dim`.

    Args:
        model: The model to export. It is not changed.
        path: A folder, which gets `model.onnx`, or the name of an `.onnx` file.
        int8: Quantize the linear layers and the word table.
        tokenizer: With False, write the graph alone. It takes the tokens that `model.preprocess` returns.
    """
    check_is_model("export_onnx", model)
    if isinstance(model, CrossEncoder):
        raise ValueError("export_onnx takes a SentenceTransformer. A CrossEncoder gives scores, and no embeddings.")
    target = Path(path) if Path(path).suffix == ".onnx" else Path(path, "model.onnx")
    require_writable(target.parent, "path")
    graph = export_graph(model, bool(int8), for_pool=False)
    exported_tokenizer = None
    if tokenizer:
        _check_own_methods(model)
        exported_tokenizer = tokenizer_for_export(model)
        _check_neighbours(target, exported_tokenizer)
    with atomic_write(target.parent) as draft:
        (draft / target.name).write_bytes(label_graph(graph, model, bool(int8)))
        if exported_tokenizer is not None:
            exported_tokenizer.save_pretrained(draft)
    return target


def _check_own_methods(model: SentenceTransformer) -> None:
    """Refuse a subclass that changes texts or vectors outside `forward`, which is all that the graph holds."""
    for name in ("encode", "encode_query", "encode_document", INFERENCE_METHOD):
        if overrides_method(model, name) and (name == INFERENCE_METHOD or not _gives_stocks_vectors(model, name)):
            raise ValueError(
                f"The export would lack what {type(model).__name__}'s own {name} does. Move that step into a module, "
                "or pass tokenizer=False to export the graph alone."
            )


def _gives_stocks_vectors(model: SentenceTransformer, name: str) -> bool:
    own = getattr(model, name)(SAMPLE)
    stock = getattr(stock_class(model), name)(model, SAMPLE)
    if hasattr(own, "cpu"):
        own = own.float().cpu().numpy()
    return np.shape(own) == stock.shape and np.allclose(own, stock, atol=1e-5)


def _check_neighbours(target: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuse to replace a different tokenizer that the folder's other graphs, or a model saved there, need."""
    folder = target.parent
    others = [path.name for path in (*folder.glob("config.json"), *folder.glob("*.onnx")) if path != target]
    if not others or not (folder / "tokenizer_config.json").exists():
        return
    try:
        present = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception:  # a tokenizer of another kind; the libraries have no common exception for that
        present = None
    if present is None or _observe_tokenizer(present) != _observe_tokenizer(copy.deepcopy(tokenizer)):
        raise ValueError(
            f"{str(folder)!r} holds another tokenizer, which {others[0]} needs: its words, its length limit or what it "
            "puts around a text differs. Export to another folder."
        )


def _observe_tokenizer(tokenizer: PreTrainedTokenizerBase) -> list[object]:
    """Return what two tokenizers must share to stand in for each other."""
    return [tokenizer.get_vocab(), tokenizer.model_max_length, tokenizer(PROBES, verbose=False)["input_ids"]]
