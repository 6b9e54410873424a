"""Tokenising plain texts straight into arrays, without the lists and dicts that transformers builds for each text."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...utils.compat import TOKENIZER_METHODS
from ..variants import is_standard_transformer
from .preprocessing import tokenizer_lock

_FEWEST = 16  # texts, which make up for the probe
_AT_ONCE = 1 << 19  # characters, each of which costs the tokenizer over 100 bytes
_PROBE = " A Probe,\tin Café  2 \n"
_ARRAYS = {"input_ids", "attention_mask", "token_type_ids"}


def token_arrays(model: Any, texts: list[Any], options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return what upstream's `preprocess` would, or None where that is not certain.

    `preprocess` runs on one probe text. That sets up the tokenizer, gives the features that are the same for all
    texts, and shows whether anything but the prompt is done to a text.
    """
    if len(texts) < _FEWEST or set(map(type, texts)) != {str} or not _only_tokenises(model, options):
        return None
    with tokenizer_lock(model[0].tokenizer):
        return _token_arrays(model, texts, options)


def _token_arrays(model: Any, texts: list[str], options: Mapping[str, Any]) -> dict[str, Any] | None:
    tokenizer, prompt = model[0].tokenizer, options.get("prompt") or ""
    backend, features = tokenizer.backend_tokenizer, dict(model.preprocess([_PROBE], **options))
    arrays = {key for key, value in features.items() if isinstance(value, Tensor)}
    settings = padding, _ = backend.padding, backend.truncation
    if not {"input_ids", "attention_mask"} <= arrays <= _ARRAYS or padding is None or padding["length"] is not None:
        return None
    if "token_type_ids" in arrays and (features["token_type_ids"].any() or padding["pad_type_id"]):
        return None
    if backend.encode(prompt + _PROBE).ids != features["input_ids"][0].tolist():
        return None
    on_left = padding["direction"] == "left"
    rows: list[list[int]] = []
    step = max(_FEWEST, _AT_ONCE // max(1, *map(len, texts)))
    for start in range(0, len(texts), step):
        some = texts[start : start + step]
        try:
            rows += _without_padding(
                backend.encode_batch_fast([prompt + text for text in some] if prompt else some), on_left
            )
        except TypeError:  # a text that is not valid Unicode, which `preprocess` reports
            return None
    if (backend.padding, backend.truncation) != settings or not any(
        rows
    ):  # by a thread that calls the tokenizer itself
        return None
    return features | {key: value for key, value in _padded(rows, padding["pad_id"], on_left).items() if key in arrays}


def _only_tokenises(model: Any, options: Mapping[str, Any]) -> bool:
    module = model[0]
    if not is_standard_transformer(module) or options.keys() - {"prompt", "task", "max_length"}:
        return False
    if module.processing_kwargs or getattr(module, "query_expansion", None) or module.can_flatten_inputs:
        return False
    tokenizer = module.processor
    methods = (method for name in TOKENIZER_METHODS if (method := getattr(tokenizer, name, None)) is not None)
    is_generic = all(
        getattr(method, "__module__", "").startswith("transformers.tokenization_utils") for method in methods
    )
    return is_generic and hasattr(tokenizer, "backend_tokenizer") and list(module.modality_config) == ["text"]


def _without_padding(encodings: list[Any], on_left: bool) -> list[list[int]]:
    width = len(encodings[0])
    lengths = (each.attention_mask.count(1) for each in encodings)
    return [each.ids[width - count :] if on_left else each.ids[:count] for each, count in zip(encodings, lengths)]


def _padded(rows: list[list[int]], pad_id: int, on_left: bool) -> dict[str, Tensor]:
    lengths = list(map(len, rows))
    real = np.arange(max(lengths))[:: -1 if on_left else 1] < np.array(lengths)[:, None]
    ids = np.full(real.shape, pad_id, np.int64)
    ids[real] = np.fromiter(chain.from_iterable(rows), np.int64, sum(lengths))
    arrays = {"input_ids": ids, "attention_mask": real.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
    return {key: torch.from_numpy(value) for key, value in arrays.items()}
