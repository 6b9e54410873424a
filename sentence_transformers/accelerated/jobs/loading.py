"""Loading a command's model as the kind that it was saved as, and choosing its prompts.

Upstream converts any checkpoint to the class that loads it, which drops a head or adds a random one.
"""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.util import load_file_path
from sentence_transformers.util.misc import ORIGINAL_TRANSFORMER_MODELS

DENSE, CROSS, SPARSE, MULTI_VECTOR = "SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder"
BACKBONE = "backbone"  # a plain transformers checkpoint, to which upstream adds pooling
_EITHER = "either"  # a checkpoint that upstream can use both for embedding and for scoring
_NAMES = {
    DENSE: "a dense embedding model (SentenceTransformer)",
    CROSS: "a cross-encoder (CrossEncoder)",
    SPARSE: "a sparse model such as SPLADE (SparseEncoder)",
    MULTI_VECTOR: "a multi-vector model such as ColBERT (MultiVectorEncoder)",
    BACKBONE: "a transformers model without a scoring head",
}
_PACKAGES = {"pylate": MULTI_VECTOR, "multi_vector_encoder": MULTI_VECTOR, "sparse_encoder": SPARSE}
_SPARSE_WORDS = re.compile(r"splade|(neural|learned)[-_ ]sparse|sparse[-_ ]encod", re.IGNORECASE)
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


def load_model(model: Any, trust_remote_code: bool, kind: Any = SentenceTransformer, **options: Any) -> Any:
    """Return a model of the class `kind`, after loading it if it is a name or a path. Refuse any other kind."""
    wanted = CROSS if issubclass(kind, CrossEncoder) else DENSE
    if not isinstance(model, str | os.PathLike):
        found = _kind_of_object(model)
        if found is None:
            raise TypeError(f"Expected a {kind.__name__}, or its name or path, but got a {type(model).__name__}.")
        if found != wanted:
            raise TypeError(_refusal("The model", found, wanted))
        return model
    name = os.fspath(model)
    found = saved_kind(_full_name(name, kind))
    if found not in (wanted, _EITHER) and (found, wanted) != (BACKBONE, DENSE):
        raise ValueError(_refusal(name, found, wanted))
    try:
        return kind(name, trust_remote_code=trust_remote_code, **options)
    except (ValueError, ImportError) as error:
        if trust_remote_code or "trust_remote_code" not in str(error):
            raise
        advice = "If you trust it, pass --trust-remote-code (trust_remote_code=True)."
        raise ValueError(f"{name} has code of its own. {advice}") from None


def _refusal(name: str, found: str, wanted: str) -> str:
    described = "a cross-encoder or a classifier" if found == CROSS else _NAMES.get(found, f"a {found} model")
    message = f"{name} is {described}, but this job needs {_NAMES[wanted]}."
    if wanted == CROSS:
        return f"{message} Name a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2."
    return (
        f"{message} Name a dense model. To use only this model's backbone, without its head, run "
        "SentenceTransformer(name).save('backbone') in Python, and name that folder."
    )


def _kind_of_object(model: object) -> str | None:
    for each in type(model).__mro__:
        if each.__module__.startswith("pylate."):  # whose ColBERT is a subclass of SentenceTransformer
            return MULTI_VECTOR
        if each.__name__ in _NAMES and each.__module__.startswith("sentence_transformers."):
            return each.__name__
    return None


def _full_name(name: str, kind: Any) -> str:
    """Add the organisation that upstream assumes for a name without one."""
    if os.path.exists(name) or "/" in name or name.lower() in ORIGINAL_TRANSFORMER_MODELS:
        return name
    return f"{kind.default_huggingface_organization}/{name}"


def saved_kind(name: str) -> str:
    """Tell from its configuration files which kind of model a folder or a Hub repository holds."""
    modules = _saved_json(name, "modules.json")
    if modules is None:
        return _kind_of_checkpoint(name)
    settings = _saved_json(name, "config_sentence_transformers.json") or {}
    packages = {part for module in modules for part in module["type"].split(".")}
    stated = settings.get("model_type")
    if stated == "ColBERT" or "pylate" in packages or {"query_prefix", "skiplist_words"} <= settings.keys():
        return MULTI_VECTOR
    return stated or next((kind for package, kind in _PACKAGES.items() if package in packages), DENSE)


def _kind_of_checkpoint(name: str) -> str:
    """Tell the kind of a checkpoint that lists no sentence-transformers modules."""
    config = _saved_json(name, "config.json")
    if config is None:
        task = (_saved_json(name, "adapter_config.json") or {}).get("task_type")
        return CROSS if task == "SEQ_CLS" else _EITHER
    architecture = next(iter(config.get("architectures") or ()), "")
    if "colbert" in architecture.lower() or architecture.endswith("ForRetrieval"):
        return MULTI_VECTOR
    if architecture.endswith(("ForSequenceClassification", "ForRanking")):
        return CROSS
    # The first SPLADE models have the layers of any masked language model, and LLM rerankers those of any causal one.
    if architecture.endswith("ForMaskedLM"):
        labels = f"{_title(name)} {_title(config.get('_name_or_path') or '')} {_card_tags(name)}"
        if _SPARSE_WORDS.search(labels) or load_file_path(name, "idf.json"):  # the weights of a query's tokens
            return SPARSE
    if architecture.endswith("ForCausalLM"):
        return CROSS if "rerank" in _title(name).lower() else _EITHER
    return BACKBONE if architecture else _EITHER


def _title(name: str) -> str:
    """Return a model's own name. That of a training checkpoint, or of a snapshot in the Hub's cache, is further up."""
    parts = Path(os.path.abspath(name) if os.path.isdir(name) else name).parts
    titles = (part for part in reversed(parts) if not re.fullmatch(r"checkpoint-\d+|snapshots|[0-9a-f]{40}", part))
    return next(titles, "")


def _card_tags(name: str) -> str:
    """Return the tags in the model card's metadata, as they are written there."""
    path = load_file_path(name, "README.md")
    card = Path(path).read_text("utf-8-sig", "replace") if path else ""
    metadata = card.split("---")[1] if card.startswith("---") else ""
    tags = re.search(r"^tags:.*(\n\s*-.*)*", metadata, re.MULTILINE)
    return tags[0] if tags else ""


def _saved_json(name: str, file: str) -> Any:
    path = load_file_path(name, file)
    if path is None:
        return None
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError:
        raise ValueError(f"{path} is damaged: it is not JSON.") from None


def describe_model(model: SentenceTransformer | CrossEncoder) -> str:
    """Say which kind of model this is, such as "dense (BertModel, mean pooling, Normalize)"."""
    steps = []
    for module in model.children():
        if (network := getattr(module, "auto_model", None)) is not None:
            steps.append(type(network).__name__)
        elif mode := getattr(module, "pooling_mode", None):
            steps.append(f"{mode if isinstance(mode, str) else ' and '.join(mode)} pooling")
        else:
            steps.append(type(module).__name__)
    return f"{'cross-encoder' if isinstance(model, CrossEncoder) else 'dense'} ({', '.join(steps)})"


def default_prompt(model: SentenceTransformer, role: str) -> str:
    """Return the prompt that the commands give a "query" or a "document", or "" for none.

    Upstream gives each model an empty `query` and `document` prompt, which hide its others from `encode_document`.
    Here the first prompt of the role that is not empty counts, and then the default, unless that is the other role's.
    """
    for name in _PROMPT_NAMES[role]:
        if model.prompts.get(name):
            return model.prompts[name]
    default = model.default_prompt_name or ""
    others = _PROMPT_NAMES["query" if role == "document" else "document"]
    prompt = model.prompts.get(default) or ""
    if any(name in default.lower() or model.prompts.get(name) == prompt for name in others):
        return ""
    return prompt
