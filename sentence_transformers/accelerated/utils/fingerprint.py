"""A fingerprint of everything that decides a model's vectors, by which ranks, workers and files compare models."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import FunctionType
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.base.model import BaseModel
from sentence_transformers.sentence_transformer.modules import Transformer
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..digests import digest_items, digest_tensors
from .compat import INFERENCE_METHOD, forward_hooks, stock_class, unsaved_buffers
from .model_settings import describe, describe_code, is_from_library, is_tokenizer, settings_of

# By part: weights, their order, tokenizer, configuration, attributes (of the user's own classes) and hooks.
Fingerprint = dict[str, str]
_TRAINING_ONLY = re.compile(r"dropout|drop(_prob|_rate)?$|gradient_checkpointing|initializer|update_embeddings")
_BATCH_METHODS = ("__call__", "forward", "preprocess", "tokenize", INFERENCE_METHOD)
_LENGTH_SETTINGS = ("query_length", "document_length", "processing_kwargs")
_DEPEND_ON_LIBRARIES = ("weight order", "tokenizer", "configuration")


def fingerprint(model: nn.Module) -> Fingerprint:
    """Hash the model's content. The device, the mode, training settings and unused weights do not count."""
    unused = unused_modules(model)
    parts: dict[str, list[Any]] = {"weight order": [], "tokenizer": [], "configuration": [], "attributes": []}
    weights: dict[int, str] = {}  # by id, so that a tied weight counts once
    described: dict[int, tuple[Any, str]] = {}  # all layers hold the same configuration object
    for module in model.modules():
        if module in unused or isinstance(module, nn.Dropout):
            continue
        for tensor in _saved_tensors(module):
            if id(tensor) not in weights:
                weights[id(tensor)] = digest_tensors([tensor])
            parts["weight order"].append(weights[id(tensor)])
        from_library = is_from_library(type(module))
        declared = ("config",) if isinstance(module, PreTrainedModel) else getattr(module, "config_keys", ())
        all_known = from_library and not isinstance(module, BaseModel | PreTrainedModel)
        for name, value in sorted(settings_of(module).items()) if _reads_its_settings(module) else ():
            if value is not None and not (from_library and _TRAINING_ONLY.search(name)):
                if id(value) not in described:
                    described[id(value)] = value, digest_items([repr(_for_inference(name, describe(value)))])
                known = name in declared or (all_known and not isinstance(value, Tensor | FunctionType))
                part = "tokenizer" if is_tokenizer(name, value) else "configuration" if known else "attributes"
                parts[part].append(f"{name}={described[id(value)][1]}")
        parts["attributes"].append(type(module).__name__)
    digests = {name: digest_items(found) for name, found in parts.items()}
    return {"weights": digest_items(sorted(weights.values())), **digests, "hooks": hooks_digest(model)}


def model_digest(model: nn.Module) -> str:
    """Hash the model's fingerprint to one string."""
    return digest_items(fingerprint(model).values())


def hooks_digest(model: nn.Module) -> str:
    return digest_items(
        f"{path} {describe_code(hook)}" for path, each in model.named_modules() for hook in _hooks(each)
    )


def unused_modules(model: nn.Module) -> set[nn.Module]:
    """Return the poolers that no vector depends on. A masked-LM checkpoint has none, so each load draws a new one."""
    unused: set[nn.Module] = set()
    for module in model.modules():
        if isinstance(module, Transformer) and type(module).forward is Transformer.forward:
            outputs = {(each["method"], str(each["method_output_name"])) for each in module.modality_config.values()}
            pooler = getattr(module.model, "pooler", None)
            if outputs == {("forward", "last_hidden_state")} and isinstance(pooler, nn.Module):
                unused.update(pooler.modules())
    return unused


def stored_fingerprint(model: SentenceTransformer) -> dict[str, Any]:
    """Return the fingerprint to store in a file, as JSON values.

    Attributes and hooks, which may only observe the model, are left out. Settings are spelled out if they can still be
    compared after an upgrade of the libraries.
    """
    parts, tokenizer = fingerprint(model), getattr(model[0], "tokenizer", None)
    return {
        **{name: parts[name] for name in ("weights", *_DEPEND_ON_LIBRARIES)},
        "libraries": _library_versions(),
        "vocabulary": vocabulary_digest(model),
        "max_seq_length": None if model.max_seq_length == float("inf") else describe(model.max_seq_length),
        **{name: getattr(tokenizer, name, None) for name in ("truncation_side", "padding_side")},
        **{name: describe(getattr(model[0], name, None) or None) for name in _LENGTH_SETTINGS},
    }


def differing_parts(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return the keys under which two results of `stored_fingerprint` differ, among those that can be compared."""
    skipped = ("libraries", *(_DEPEND_ON_LIBRARIES if stored.get("libraries") != now["libraries"] else ()))
    found = [name for name in now if name in stored and name not in skipped and stored[name] != now[name]]
    return [name for name in found if name not in _DEPEND_ON_LIBRARIES] or found


def vocabulary_digest(model: nn.Module) -> str | None:
    """Hash the words of all the model's tokenizers, in the order of their ids."""
    found = (m.tokenizer if isinstance(m, Transformer) else vars(m).get("tokenizer") for m in model.modules())
    words: list[Any] = []
    for tokenizer in {id(each): each for each in found}.values():  # None has no words
        vocabulary: Any = getattr(tokenizer, "get_vocab", dict)()
        words.extend(sorted(vocabulary, key=vocabulary.__getitem__) if isinstance(vocabulary, Mapping) else vocabulary)
    return digest_items(words) if words else None


@cache
def _library_versions() -> str:
    libraries = ("sentence_transformers.accelerated", "sentence_transformers", "transformers", "tokenizers", "torch")
    return " ".join(import_module(name).__version__.partition("+")[0] for name in libraries)


def _reads_its_settings(module: nn.Module) -> bool:
    """Whether the module's attributes can affect a batch. A subclass's `encode` runs in the caller's process."""
    if not isinstance(module, BaseModel) or _hooks(module):
        return True
    kinds = type(module), stock_class(module)
    return any(len({getattr(kind, name, None) for kind in kinds}) > 1 for name in _BATCH_METHODS)


def _saved_tensors(module: nn.Module) -> list[Tensor]:
    buffers = module.named_buffers(recurse=False)
    saved = [buffer for name, buffer in buffers if name not in unsaved_buffers(module)]
    return [*module.parameters(recurse=False), *saved]


def _for_inference(name: str, described: Any) -> Any:
    if name != "config" or not isinstance(described, dict):
        return described
    return {key: value for key, value in described.items() if not _TRAINING_ONLY.search(key)}


def _hooks(module: nn.Module) -> list[Any]:
    """Return the user's forward hooks on a module, and the methods that the user replaced on that instance."""
    own = {name: value for name, value in vars(module).items() if callable(value) and hasattr(type(module), name)}
    replaced = [own[name] for name in own if name in _BATCH_METHODS or not isinstance(module, BaseModel)]
    found = [*forward_hooks(module), *replaced]
    return [hook for hook in found if not is_from_library(getattr(hook, "func", hook))]


def format1_vocabulary_digest(model: SentenceTransformer) -> str | None:
    """Hash the first tokenizer's vocabulary as format 1 did. Return None unless it maps words to ids."""
    vocabulary = getattr(getattr(model[0], "tokenizer", None), "get_vocab", lambda: dict[str, int]())()
    return digest_items(sorted(vocabulary, key=vocabulary.__getitem__)) if isinstance(vocabulary, dict) else None


def parameters_digest(model: SentenceTransformer) -> str:
    """Hash all parameters, in any order."""
    return digest_items(sorted(digest_tensors([parameter]) for parameter in model.parameters()))


def lasting_digest(model: SentenceTransformer) -> str:
    """Hash the parameters without those that differ from one load to the next: int8 scales and poolers."""
    kept = (p for name, p in model.named_parameters() if not name.endswith("_scale") and ".pooler." not in name)
    return digest_items(sorted(digest_tensors([parameter]) for parameter in kept))
