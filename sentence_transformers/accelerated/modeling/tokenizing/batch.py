"""Tokenising a batch: stock's tokens, in bounded memory, and never zero tokens wide."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modality import infer_batch_modality
from sentence_transformers.sentence_transformer.modules import Router, Transformer
from torch import Tensor

from ...utils.compat import padded_inputs, text_route
from ...utils.model_settings import is_from_library
from ..fallback import or_stock
from .preprocessing import UNLIMITED, shortened_inputs, tokenizer_lock
from .shortening import LONG
from .token_arrays import token_arrays

_COUNTED_AT_ONCE = 1 << 16  # tokens
_INPUT_METHODS = ("preprocess", "tokenize")
_SETTINGS = (
    *("max_seq_length", "query_length", "document_length", "processing_kwargs", "do_lower_case"),
    *("model_max_length", "padding_side", "truncation_side"),
)


def tokenize(
    model: SentenceTransformer, texts: Sequence[Any], prompt: str | None = None, **extra: Any
) -> dict[str, Any]:
    """Return `model.preprocess(texts)`, by a quicker way where there is one, and padded if the batch has no tokens."""
    texts = list(texts)
    options = {"prompt": prompt, **extra}

    def as_stock() -> dict[str, Any]:
        return _preprocessed(model, list(texts), options)

    if not has_plain_preprocessing(model):
        if prompt is None and not _takes_prompt(model):
            del options["prompt"]
        return as_stock()
    if isinstance(first := model[0], Transformer):  # now, since the model's `preprocess` copies each text several times
        with tokenizer_lock(first.tokenizer):
            texts = shortened_inputs(first, texts, prompt, extra)
    arrays = or_stock(model, "Tokenising into arrays", lambda: token_arrays(model, texts, options), as_stock)
    return as_stock() if arrays is None else arrays


def _takes_prompt(model: SentenceTransformer) -> bool:
    """Stock's `smart_batching_collate` passes no prompt, so a subclass's `preprocess` may take none."""
    parameters = inspect.signature(model.preprocess).parameters.values()
    return any(each.name == "prompt" or each.kind is each.VAR_KEYWORD for each in parameters)


def _preprocessed(model: SentenceTransformer, texts: list[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    features = dict(model.preprocess(texts, **options))
    tokens = features.get("input_ids")
    if not (isinstance(tokens, Tensor) and tokens.ndim == 2 and tokens.shape[1] == 0):
        return features
    with padded_inputs(model):  # FlashAttention's flat batch has no place for padding
        features = dict(model.preprocess(texts, **options))
    # No network takes a sequence of length 0, so pad the empty rows as a longer text in their batch would.
    tokenizer = getattr(_input_module(model, texts, options), "tokenizer", None)
    fill = {"input_ids": "pad_token_id", "token_type_ids": "pad_token_type_id"}
    for key, value in features.items():
        if isinstance(value, Tensor) and value.shape[1:] == (0,):
            padding = getattr(tokenizer, fill.get(key, ""), None) or 0
            features[key] = torch.full((len(value), 1), padding, device=value.device)
    return features


def _input_modules(model: Any) -> list[Any]:
    first = model[0]
    return [first, *(route[0] for route in first.sub_modules.values())] if isinstance(first, Router) else [first]


def has_plain_preprocessing(model: Any) -> bool:
    """Whether the libraries' own code tokenises, which gives a text the same tokens at any time and in any batch."""
    methods = (getattr(each, name, None) for each in (model, *_input_modules(model)) for name in _INPUT_METHODS)
    return all(method is None or is_from_library(method) for method in methods)


def preprocessing_settings(model: Any) -> str:
    """Describe the settings that decide a text's tokens."""
    owners = [owner for each in _input_modules(model) for owner in (each, getattr(each, "tokenizer", None))]
    stored = [getattr(owner, "__dict__", {}) for owner in owners]
    return repr([*map(id, owners), *(each[name] for each in stored for name in _SETTINGS if name in each)])


def has_own_lengths(model: Any) -> bool:
    """Whether queries or documents have a maximum length of their own."""
    return any(getattr(model[0], name, None) for name in ("query_length", "document_length"))


def _input_module(model: SentenceTransformer, texts: list[Any], extra: Mapping[str, Any]) -> Any:
    """Return the module that tokenises these texts, or None if they are not all text."""
    first, task = model[0], extra.get("task")
    try:
        if isinstance(first, Router) and task is None and isinstance(texts[0], dict) and "text" not in texts[0]:
            (task,) = {key for text in texts for key in text}  # {"query": text} names its route
            texts = [text[task] for text in texts]
            if task not in first.sub_modules or task in model.modalities:
                return None
        if infer_batch_modality(texts, supported_modalities=model.modalities) != "text":  # a string may be an image
            return None
        return first.sub_modules[text_route(first, task)][0] if isinstance(first, Router) else first
    except (ValueError, TypeError):  # `preprocess` reports it
        return None


def are_truncated(model: Any, texts: list[str], prompt: str | None, extra: Mapping[str, Any]) -> list[bool]:
    """Tell which texts have more tokens than the model reads."""
    module, found = _input_module(model, [text[:LONG] for text in texts], extra), [False] * len(texts)
    limit = getattr(module, f"{extra.get('task')}_length", None) or getattr(module, "max_seq_length", None)
    if not isinstance(module, Transformer) or not limit or limit > UNLIMITED:
        return found

    def lengths(some: list[str]) -> list[int]:
        with padded_inputs(model):
            return tokenize(model, some, prompt, **extra, max_length=limit + 1)["attention_mask"].sum(dim=1).tolist()

    # A token holds a byte or more, so most short texts need no look. Normalising can lengthen other than ASCII.
    room = limit - lengths(["a"])[0] - 2
    rows = [row for row, text in enumerate(texts) if len(text) * (1 if text.isascii() else 12) > room]
    for start in range(0, len(rows), step := max(16, _COUNTED_AT_ONCE // limit)):
        for row, length in zip(some := rows[start : start + step], lengths([texts[row] for row in some])):
            found[row] = length > limit
    return found
