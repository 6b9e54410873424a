"""Tokenising a batch: stock's tokens, in bounded memory, and never zero tokens wide."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modality import infer_batch_modality
from sentence_transformers.sentence_transformer.modules import Router, Transformer
from torch import Tensor

from ..utils.compat import input_length, padded_inputs, text_route
from ..utils.model_settings import is_from_library
from .token_arrays import token_arrays
from .variants import is_plain_transformer

_LONG = 8192  # characters
_SPARE_TOKENS = 64
_UNLIMITED = 1 << 30  # tokens
_COUNTED_AT_ONCE = 1 << 16  # characters
_OVERLAP = 1024  # characters
_INPUT_METHODS = ("preprocess", "tokenize")
_SETTINGS = (
    *("max_seq_length", "query_length", "document_length", "processing_kwargs", "do_lower_case"),
    *("model_max_length", "padding_side", "truncation_side"),
)


def tokenize(
    model: SentenceTransformer, texts: Sequence[Any], prompt: str | None = None, **extra: Any
) -> dict[str, Any]:
    """Return `model.preprocess(texts)`, shortening very long texts first and padding a batch that has no tokens."""
    texts = shortened(model, list(texts), prompt, extra)
    options = extra if prompt is None else {"prompt": prompt, **extra}
    if has_plain_preprocessing(model) and (arrays := token_arrays(model, texts, options)) is not None:
        return arrays
    features = dict(model.preprocess(texts, **options))
    tokens = features.get("input_ids")
    if not (isinstance(tokens, Tensor) and tokens.ndim == 2 and tokens.shape[1] == 0):
        return features
    with padded_inputs(model):  # FlashAttention's flat batch has no place for padding
        features = dict(model.preprocess(texts, **options))
    # No network takes a sequence of length 0, so pad the empty rows as a longer text in their batch would.
    tokenizer = getattr(_input_module(model, texts, extra), "tokenizer", None)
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
    module, found = _input_module(model, texts, extra), [False] * len(texts)
    limit = getattr(module, f"{extra.get('task')}_length", None) or getattr(module, "max_seq_length", None)
    if not isinstance(module, Transformer) or not limit or limit > _UNLIMITED:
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


def shortened(model: SentenceTransformer, texts: list[Any], prompt: str | None, extra: Mapping[str, Any]) -> list[Any]:
    """Cut off what truncation would drop from very long texts, before the tokenizer spends memory on it."""
    if max(map(len if set(map(type, texts)) == {str} else input_length, texts), default=0) <= 2 * _LONG:
        return texts
    module = _input_module(model, texts, extra)
    if not is_plain_transformer(module) or module.tokenizer is None:
        return texts
    # A user's own preprocessing may read any part of a text, and these settings can change truncation.
    custom = type(model).preprocess is not SentenceTransformer.preprocess
    custom = custom or (module is not model[0] and type(model[0]) is not Router)
    custom = custom or any("preprocess" in vars(each) for each in (model, model[0], module))
    if custom or module.processing_kwargs or getattr(module, "query_expansion", None) or extra.keys() - {"task"}:
        return texts
    limit = max(getattr(module, name, None) or 0 for name in ("max_seq_length", "query_length", "document_length"))
    shortener = _Shortener(module.tokenizer, limit, prompt or "")
    return [shortener.shorten(text) for text in texts] if limit else texts


class _Shortener:
    """Shortens texts on the premise that a cut changes only the tokens near it."""

    def __init__(self, tokenizer: Any, limit: int, prompt: str) -> None:
        self._tokenizer = tokenizer
        self._wanted = limit + _SPARE_TOKENS
        self._prompt = prompt

    def shorten(self, item: Any) -> Any:
        if isinstance(item, str):
            return self._shorten_text(item, _LONG)
        if isinstance(item, dict):
            return {key: self.shorten(value) for key, value in item.items()}
        return self._shorten_pair(item) if isinstance(item, list | tuple) and len(item) == 2 else item

    def _kept(self, sequence: Any, size: int) -> Any:
        return sequence[-size:] if self._tokenizer.truncation_side == "left" else sequence[:size]

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _shorten_text(self, text: str, size: int) -> str:
        """Double an excerpt of the text until truncation keeps the same tokens of it as of the previous excerpt."""
        earlier: list[int] = []
        while max(size, self._wanted) < len(text):
            excerpt = self._kept(text, size)
            tokens = self._kept(self._tokens(excerpt), self._wanted)
            if len(tokens) == self._wanted and tokens == earlier:
                return excerpt
            earlier = tokens
            size *= 2
        return text

    def _shorten_pair(self, pair: Sequence[str]) -> Sequence[str]:
        """Shorten both texts so that the longer stays the longer: truncation gives the longer text the odd token."""
        # Small excerpts, since the tokenizer's memory grows with the product of the two lengths.
        excerpts = [self._shorten_text(text, _LONG // 8) for text in pair]
        prompts = (self._prompt, "")
        if excerpts != list(pair) and prompts[0] + pair[0] != pair[1]:
            longer = self._longer(prompts[0] + pair[0], pair[1])
            if longer is None:
                return pair
            rival = len(self._tokens(prompts[1 - longer] + excerpts[1 - longer]))
            while excerpts[longer] != pair[longer] and len(self._tokens(prompts[longer] + excerpts[longer])) <= rival:
                excerpts[longer] = self._kept(pair[longer], 2 * len(excerpts[longer]))
        elif self._prompt:  # equal only with the prompt, so their excerpts would not be
            return pair
        return tuple(excerpts) if isinstance(pair, tuple) else excerpts

    def _longer(self, *texts: str) -> int | None:
        """Return which of two texts has more tokens, or None if that is too close to call."""
        counts, read = [0, 0], [0, 0]
        while True:
            margin = 2 * sum(position // _COUNTED_AT_ONCE for position in read)  # a count may be off at each seam
            behind = int(counts[1] < counts[0])
            if read[behind] < len(texts[behind]):
                side = behind
            elif counts[1 - behind] > counts[behind] + margin:
                return 1 - behind
            elif read[1 - behind] < len(texts[1 - behind]):
                side = 1 - behind
            else:
                return None
            # What the cuts change is in both terms, and cancels.
            start, stop = max(0, read[side] - _OVERLAP), read[side] + _COUNTED_AT_ONCE
            counts[side] += len(self._tokens(texts[side][start:stop]))
            counts[side] -= len(self._tokens(texts[side][start : read[side]]))
            read[side] = stop
