"""A model's settings: all that its modules hold beside their weights, in a form that compares across processes."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Transformer
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from .compat import MODULE_BOOKKEEPING, unsaved_buffers
from .hashing import digest_bytes, digest_tensors

_LIBRARIES = ("torch", "transformers", "sentence_transformers", "peft", "accelerate", "kernels")
_PRIMITIVES = {str, int, float, bool, type(None)}
_DERIVED = re.compile(r"cache|inv_freq")  # from other settings, as the model runs
# In the libraries' classes, also what belongs to one process or to the way in which the model was loaded.
_LOCAL = re.compile(
    rf"{_DERIVED.pattern}|(^|_)(device|path|dir|files?|version|verbose|warnings|dtype)($|_)|flatten_inputs"
    r"|^(architectures|init_kwargs|init_inputs|base_model|input_formatter|data_collator|model_forward_params)$"
)
# Stock's attributes of the model itself. Those that bear on a vector are resolved into each call's options.
_PER_CALL = {
    *("prompts", "default_prompt_name", "truncate_dim", "best_score", "model_card_data", "trust_remote_code"),
    *("use_kernels", "kernel_config", "is_hpu_graph_enabled", "module_kwargs"),
}
_DEPTH = 4  # of objects within objects


def is_from_library(thing: Any) -> bool:
    """Whether a class or function is part of torch, transformers, upstream or this package."""
    claimed = str(getattr(thing, "__module__", ""))
    defined_in = getattr(thing, "__globals__", {}).get("__name__", claimed)  # `functools.wraps` changes only the first
    return all(name.partition(".")[0] in _LIBRARIES for name in (claimed, defined_in))


def settings_of(module: nn.Module) -> dict[str, Any]:
    """The module's own attributes and unsaved buffers, without caches and what belongs to this process."""
    if isinstance(module, PreTrainedModel):
        return {"config": module.config}
    known = is_from_library(type(module)) or isinstance(module, SentenceTransformer | Transformer)
    skipped = MODULE_BOOKKEEPING | _PER_CALL if isinstance(module, SentenceTransformer) else MODULE_BOOKKEEPING
    return {
        name: value
        for name, value in {**vars(module), **unsaved_buffers(module)}.items()
        if name not in skipped and not (callable(value) and hasattr(type(module), name))
        if not (_LOCAL if known else _DERIVED).search(name) and not is_pool(value)
        if not known or not name.startswith("_") or name.endswith(("adapter", "adapters", "expansion"))
    }


def is_pool(value: Any) -> bool:
    """Whether the value is a pool of workers, which a model may hold as in `self.pool = ...`."""
    return isinstance(value, dict) and {"input", "output", "processes"} <= value.keys()


def is_tokenizer(name: str, value: Any) -> bool:
    return value is not None and name in ("tokenizer", "processor")


def describe(value: Any, depth: int = _DEPTH) -> Any:
    """Reduce a setting to plain data whose `repr` is the same in every process, whatever order its sets have."""
    if type(value) in _PRIMITIVES:
        return value
    if isinstance(value, list | tuple):
        return list(value) if set(map(type, value)) <= _PRIMITIVES else [describe(item, depth) for item in value]
    if isinstance(value, Set):
        return sorted(repr(describe(item, depth)) for item in value)
    if isinstance(value, Mapping):
        return dict(sorted(zip(map(str, value), describe(list(value.values()), depth)), key=lambda item: item[0]))
    if isinstance(value, Tensor):
        return digest_tensors([value])
    if isinstance(value, np.ndarray | np.generic):
        return describe(value.tolist(), depth)
    if isinstance(value, enum.Enum | torch.dtype | re.Pattern | bytes):
        return str(value)
    if isinstance(value, PreTrainedConfig):
        return describe(_public(value.to_dict()), depth)
    if isinstance(value, Tokenizer):
        return [_pipeline(value), value.truncation, value.padding]
    if isinstance(value, PreTrainedTokenizerBase):
        backend = getattr(value, "backend_tokenizer", None)  # each call sets its truncation and padding anew
        tokens = [describe(value.get_vocab()) if backend is None else _pipeline(backend), value.special_tokens_map]
        return describe([tokens, _public(vars(value))], depth - 1)
    name = getattr(value, "__qualname__", type(value).__name__)
    if not depth or isinstance(value, nn.Module | type):
        return name
    return [name, describe(_public(getattr(value, "__dict__", {})), depth - 1)]


def _public(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not name.startswith("_") and not _LOCAL.search(name)}


def _pipeline(tokenizer: Tokenizer) -> list[Any]:
    stages = (tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.model, tokenizer.post_processor)
    return [*map(_stage, stages), repr(sorted(tokenizer.get_added_tokens_decoder().items()))]


def _stage(stage: Any) -> str | None:
    try:
        return None if stage is None else digest_bytes(stage.__getstate__())
    except Exception:  # a stage that is written in Python cannot be serialised, and tokenizers has no type for that
        return type(stage).__name__
