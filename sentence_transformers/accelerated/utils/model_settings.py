"""A model's settings: all that its modules hold beside their weights, in a form that compares across processes."""

from __future__ import annotations

import enum
import re
import sys
from argparse import Namespace
from collections.abc import Mapping, Set
from functools import partial
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from sentence_transformers.base.model import BaseModel
from sentence_transformers.sentence_transformer.modules import Transformer
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..digests import digest_bytes, digest_tensors
from .compat import MODULE_BOOKKEEPING, unsaved_buffers

_LIBRARIES = ("torch", "transformers", "sentence_transformers", "peft", "accelerate", "kernels")
_PRIMITIVES = {str, int, float, bool, type(None)}
# In the libraries' own objects, these words mark what belongs to one process or to the way the model was loaded.
_LOCAL = re.compile(r"cache|(^|_)(device|path|dir|files?|version|verbose|warnings|dtype)($|_)|^architectures$|^init_")
_DERIVED = {  # from other settings, or from the loading
    *("input_formatter", "data_collator", "model_forward_params", "can_flatten_inputs", "base_model"),
    *("name_or_path", "use_kernels", "kernel_config", "hf_device_map"),
}
# Stock's attributes of the model itself. Those that bear on a vector are resolved into each call's options.
_PER_CALL = {
    *("prompts", "default_prompt_name", "truncate_dim", "best_score", "model_card_data", "trust_remote_code"),
    *("is_hpu_graph_enabled", "module_kwargs", "activation_fn"),
}
_DEPTH = 8  # of containers and objects within each other


def is_from_library(thing: Any) -> bool:
    """Whether a class or function is part of torch, transformers, upstream or this package."""
    claimed = str(getattr(thing, "__module__", ""))
    # `functools.wraps` changes the module that a function claims, but not its globals.
    defined_in = claimed if isinstance(thing, type) else getattr(thing, "__globals__", {}).get("__name__", claimed)
    return all(name.partition(".")[0] in _LIBRARIES for name in (claimed, defined_in))


def settings_of(module: nn.Module) -> dict[str, Any]:
    """Return the module's own attributes and unsaved buffers, without caches and what belongs to this process."""
    from_library = is_from_library(type(module))
    hides_private = from_library or isinstance(module, BaseModel | Transformer | PreTrainedModel)
    skipped = MODULE_BOOKKEEPING | (_DERIVED if hides_private else set())
    if isinstance(module, BaseModel):
        skipped |= _PER_CALL
    if getattr(module, "rope_type", None) in ("dynamic", "longrope"):  # they follow the length of the last batch
        skipped.add("inv_freq")

    def counts(name: str, value: Any) -> bool:
        if name in skipped or "cache" in name or (from_library and _LOCAL.search(name)) or is_pool(value):
            return False
        if hides_private and name.startswith("_"):
            return name.endswith(("adapter", "adapters", "expansion"))
        return not (callable(value) and hasattr(type(module), name))  # a replaced method counts as a hook

    return {name: value for name, value in {**vars(module), **unsaved_buffers(module)}.items() if counts(name, value)}


def is_pool(value: Any) -> bool:
    """Whether the value is a pool of workers, which a model may hold as in `self.pool = ...`."""
    return isinstance(value, dict) and {"input", "output", "processes"} <= value.keys()


def is_tokenizer(name: str, value: Any) -> bool:
    return value is not None and name in ("tokenizer", "processor")


def fields_of(value: Any) -> dict[str, Any] | None:
    """Return an object's public attributes, or None for what holds no settings, such as a logger, file or module."""
    from_stdlib = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if (from_stdlib and not isinstance(value, SimpleNamespace | Namespace)) or isinstance(value, nn.Module | type):
        return None
    fields = {name: field for name, field in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return _without_local(fields) if is_from_library(type(value)) else fields


def describe(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Reduce a setting to plain data whose `repr` is the same in every process, whatever order its sets have."""
    if type(value) in _PRIMITIVES:
        return value
    if id(value) in within or len(within) > _DEPTH:
        return type(value).__name__
    inner = partial(describe, within=(*within, id(value)))
    if isinstance(value, list | tuple):
        return list(value) if set(map(type, value)) <= _PRIMITIVES else list(map(inner, value))
    if isinstance(value, Set):
        return sorted(repr(inner(item)) for item in value)
    if isinstance(value, Mapping):
        return dict(sorted(zip(map(str, value), inner(list(value.values()))), key=lambda item: item[0]))
    if isinstance(value, Tensor) and value.layout is torch.strided:
        return digest_tensors([value])
    if isinstance(value, Tensor):
        sparse = value.detach().to_sparse().coalesce()
        return inner([sparse.indices(), sparse.values()])
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf":
        return f"{value.dtype}{value.shape}{digest_bytes(np.ascontiguousarray(value).data)}"
    if isinstance(value, np.ndarray | np.generic):
        return inner(value.tolist())
    if isinstance(value, enum.Enum | torch.dtype | re.Pattern | bytes):
        return str(value)
    if isinstance(value, partial | FunctionType):
        return describe_code(value)
    if isinstance(value, PreTrainedConfig):
        return inner(_without_local(value.to_dict()))
    if isinstance(value, Tokenizer):
        return [_pipeline(value), value.truncation, value.padding]
    if isinstance(value, PreTrainedTokenizerBase):
        backend = getattr(value, "backend_tokenizer", None)  # each call sets its truncation and padding anew
        words = value.get_vocab() if backend is None else _pipeline(backend)
        return inner([words, value.special_tokens_map, _without_local(vars(value))])
    return [getattr(value, "__qualname__", type(value).__name__), inner(fields_of(value))]


def describe_code(function: Any) -> list[Any]:
    """Describe a function or other callable by its code, and by the constants and tensors that it holds.

    Lists and other objects that the callable holds are left out, as running state that changes with each call.
    """
    code: Any
    if isinstance(function, partial):
        code, held = describe_code(function.func), [*function.args, *function.keywords.values()]
    elif (compiled := getattr(function, "__code__", None)) is None:
        code = getattr(function, "__name__", type(function).__name__)
        held = list(getattr(function, "__dict__", {}).values())
    else:
        code = [compiled.co_code.hex(), compiled.co_names]
        captured = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
        held = [*compiled.co_consts, *(function.__defaults__ or ()), *captured]
    return [code, [describe(value) for value in held if isinstance(value, str | int | float | Tensor | np.ndarray)]]


def _without_local(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if not name.startswith("_") and not _LOCAL.search(name)}


def _pipeline(tokenizer: Tokenizer) -> list[Any]:
    stages = (tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.model, tokenizer.post_processor)
    return [*map(_stage, stages), repr(sorted(tokenizer.get_added_tokens_decoder().items()))]


def _stage(stage: Any) -> str | None:
    try:
        return None if stage is None else digest_bytes(stage.__getstate__())
    except Exception:  # a stage that is written in Python cannot be serialised, and tokenizers has no type for that
        return type(stage).__name__
