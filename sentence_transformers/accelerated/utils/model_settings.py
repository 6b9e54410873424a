"""A model's settings: all that its modules hold beside their weights, in a form that compares across processes."""

from __future__ import annotations

import enum
import re
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence, Set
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
from .compat.torch_modules import MODULE_BOOKKEEPING, unsaved_buffers

_LIBRARIES = ("torch", "transformers", "sentence_transformers", "peft", "accelerate", "kernels")
_PRIMITIVES = {str, int, float, bool, type(None)}
# In the libraries' own objects, these words mark what belongs to one process or to the way the model was loaded.
_LOCAL = re.compile(r"cache|(^|_)(device|path|dir|files?|version|verbose|warnings|dtype)($|_)|^architectures$|^init_")
# Attributes that follow from other settings, or from the loading.
_DERIVED = {
    "input_formatter",
    "data_collator",
    "model_forward_params",
    "can_flatten_inputs",
    "base_model",
    "name_or_path",
    "use_kernels",
    "kernel_config",
    "hf_device_map",
}
# Stock's attributes of the model itself. Those that bear on a vector are resolved into each call's options.
_PER_CALL = {
    "prompts",
    "default_prompt_name",
    "truncate_dim",
    "best_score",
    "model_card_data",
    "trust_remote_code",
    "is_hpu_graph_enabled",
    "module_kwargs",
    "activation_fn",
}
_DEPTH = 8  # of containers and objects within each other
_EMPTY_CELL = CellType()  # in a closure, for a name that is not bound yet


def is_from_library(thing: object) -> bool:
    """Whether a class or function is part of torch, transformers, upstream or this package."""
    claimed = str(getattr(thing, "__module__", ""))
    # `functools.wraps` changes the module that a function claims, but not its globals.
    defined_in = claimed if isinstance(thing, type) else getattr(thing, "__globals__", {}).get("__name__", claimed)
    return all(name.partition(".")[0] in _LIBRARIES for name in (claimed, defined_in))


def settings_of(module: nn.Module) -> dict[str, Any]:
    """Return the module's own attributes and unsaved buffers, without caches and what belongs to this process."""
    from_library = is_from_library(type(module))
    hides_private = from_library or isinstance(module, BaseModel | Transformer | PreTrainedModel)
    skipped = set(MODULE_BOOKKEEPING)
    if hides_private:
        skipped |= _DERIVED
    if isinstance(module, BaseModel):
        skipped |= _PER_CALL
    if getattr(module, "rope_type", None) in ("dynamic", "longrope"):  # they follow the length of the last batch
        skipped.add("inv_freq")

    def is_setting(name: str, value: object) -> bool:
        if name in skipped or "cache" in name or is_pool(value):
            return False
        if from_library and _LOCAL.search(name):
            return False
        if hides_private and name.startswith("_"):
            return name.endswith(("adapter", "adapters", "expansion"))
        replaces_method = callable(value) and hasattr(type(module), name)
        return not replaces_method  # that counts as a hook

    attributes = vars(module) | unsaved_buffers(module)
    return {name: value for name, value in attributes.items() if is_setting(name, value)}


def is_pool(value: object) -> bool:
    """Whether the value is a pool of workers, which a model may hold as in `self.pool = ...`."""
    return isinstance(value, dict) and {"input", "output", "processes"} <= value.keys()


def is_tokenizer(name: str, value: object) -> bool:
    """Whether a module's attribute of this name holds its tokenizer or processor."""
    return value is not None and name in ("tokenizer", "processor")


def fields_of(value: object) -> dict[str, Any] | None:
    """Return an object's public attributes, or None for what holds no settings, such as a logger, file or module."""
    from_stdlib = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if from_stdlib and not isinstance(value, SimpleNamespace | Namespace):
        return None
    if isinstance(value, nn.Module | type):
        return None
    fields = {name: field for name, field in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return _without_local(fields) if is_from_library(type(value)) else fields


def describe(value: object, within: tuple[int, ...] = ()) -> object:
    """Reduce a setting to built-in values whose `repr` is the same in every process, whatever order its sets have.

    `within` holds the ids of the containers and objects around the value, so that a cycle ends.
    """
    if type(value) in _PRIMITIVES:
        return value
    if id(value) in within or len(within) > _DEPTH:
        return type(value).__name__
    within = (*within, id(value))
    if isinstance(value, list | tuple):
        return _describe_sequence(value, within)
    if isinstance(value, Set):
        return sorted(repr(describe(item, within)) for item in value)
    if isinstance(value, Mapping):
        return _describe_mapping(value, within)
    if isinstance(value, Tensor):
        return _describe_tensor(value, within)
    if isinstance(value, np.ndarray | np.generic):
        return _describe_array(value, within)
    if isinstance(value, enum.Enum | torch.dtype | re.Pattern | bytes):
        return str(value)
    if isinstance(value, partial | FunctionType):
        return describe_code(value)
    if isinstance(value, PreTrainedConfig):
        return describe(_without_local(value.to_dict()), within)
    if isinstance(value, Tokenizer):
        return [_describe_pipeline(value), value.truncation, value.padding]
    if isinstance(value, PreTrainedTokenizerBase):
        return _describe_tokenizer(value, within)
    name = getattr(value, "__qualname__", type(value).__name__)
    return [name, describe(fields_of(value), within)]


def _describe_sequence(items: Sequence[object], within: tuple[int, ...]) -> list[object]:
    if set(map(type, items)) <= _PRIMITIVES:  # quick for a vocabulary
        return list(items)
    return [describe(item, within) for item in items]


def _describe_mapping(mapping: Mapping[object, object], within: tuple[int, ...]) -> dict[str, object]:
    # The list of values is a level of its own towards `_DEPTH`, and stored fingerprints depend on that.
    descriptions: Any = describe(list(mapping.values()), within)
    entries = zip(map(str, mapping), descriptions)
    return dict(sorted(entries, key=lambda entry: entry[0]))


def _describe_tensor(tensor: Tensor, within: tuple[int, ...]) -> object:
    if tensor.layout is torch.strided:
        return digest_tensors([tensor])
    sparse = tensor.detach().to_sparse().coalesce()
    return describe([sparse.indices(), sparse.values()], within)


def _describe_array(array: np.ndarray | np.generic, within: tuple[int, ...]) -> object:
    if array.ndim > 0 and array.dtype.kind in "biuf":
        return f"{array.dtype}{array.shape}{digest_bytes(np.ascontiguousarray(array).data)}"
    return describe(array.tolist(), within)


def _describe_tokenizer(tokenizer: PreTrainedTokenizerBase, within: tuple[int, ...]) -> object:
    backend = getattr(tokenizer, "backend_tokenizer", None)  # each call sets its truncation and padding anew
    words = tokenizer.get_vocab() if backend is None else _describe_pipeline(backend)
    return describe([words, tokenizer.special_tokens_map, _without_local(vars(tokenizer))], within)


def _describe_pipeline(tokenizer: Tokenizer) -> list[str | None]:
    stages = (tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.model, tokenizer.post_processor)
    added_tokens = sorted(tokenizer.get_added_tokens_decoder().items())
    return [*(_describe_stage(stage) for stage in stages), repr(added_tokens)]


def _describe_stage(stage: Any) -> str | None:
    if stage is None:
        return None
    try:
        return digest_bytes(stage.__getstate__())
    except Exception:  # a stage that is written in Python cannot be serialised, and tokenizers has no type for that
        return type(stage).__name__


def describe_code(function: Any) -> list[object]:
    """Describe a function or other callable by its code, and by the constants and tensors that it holds.

    Lists and other objects that the callable holds are left out, as running state that changes with each call.
    """
    code: object
    compiled = getattr(function, "__code__", None)
    if isinstance(function, partial):
        code = describe_code(function.func)
        held = [*function.args, *function.keywords.values()]
    elif compiled is None:
        code = getattr(function, "__name__", type(function).__name__)
        held = list(getattr(function, "__dict__", {}).values())
    else:
        code = [compiled.co_code.hex(), compiled.co_names]
        defaults = function.__defaults__ or ()
        cells = function.__closure__ or ()
        captured = [cell.cell_contents for cell in cells if cell != _EMPTY_CELL]
        held = [*compiled.co_consts, *defaults, *captured]
    constants = [describe(value) for value in held if isinstance(value, str | int | float | Tensor | np.ndarray)]
    return [code, constants]


def _without_local(fields: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if not name.startswith("_") and not _LOCAL.search(name)}
