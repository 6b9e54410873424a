"""The input modules' `preprocess`, made safe for threads and for very long texts. Its features stay stock's."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

from sentence_transformers.base.modality import infer_modality
from sentence_transformers.sentence_transformer.modules import Transformer
from sentence_transformers.sparse_encoder.modules import SparseStaticEmbedding
from transformers import PreTrainedTokenizerBase

from ...utils.compat import TOKENIZER_METHODS, input_length, stock_preprocess, stock_static_preprocess
from ...utils.model_settings import is_from_library
from ...utils.switches import speedups_enabled
from ..fallback import or_stock
from ..variants import is_standard_transformer
from . import shortening
from .shortening import Shortener, after_prompt, shorten_pair

UNLIMITED = 1 << 30  # tokens
_SECTIONS = ("text", "common", "chat_template")  # of `processing_kwargs`, which can set lengths
_UNTRUNCATED = {"truncation": True, "max_length": UNLIMITED, "padding": "longest"}
_NEEDS_WHOLE_TEXT = ("return_overflowing_tokens", "return_offsets_mapping", "is_split_into_words", "text_pair")
_TEXT_KEYS = {"role", "content", "type", "text"}
_SURROGATE = re.compile("[\ud800-\udfff]")
_READ_AT_ONCE = 1 << 18  # characters

Path = tuple[Any, ...]  # of keys and indexes, from an input to one of its texts
_locks: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)  # the threads that hold them are gone


def tokenizer_lock(tokenizer: Any) -> AbstractContextManager[Any]:
    """Return the lock for a tokenizer. Each call stores its truncation and padding there, and then relies on them."""
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        return nullcontext()
    return _locks.get(tokenizer) or _locks.setdefault(tokenizer, threading.RLock())


@wraps(stock_preprocess)
def preprocess(
    self: Transformer, inputs: Any, prompt: str | None = None, processing_kwargs: Any = None, **kwargs: Any
) -> Any:
    with tokenizer_lock(self.tokenizer if _may_need_tokenizer(self, inputs) else None):
        inputs = shortened_inputs(self, inputs, prompt, {**kwargs, "processing_kwargs": processing_kwargs})
        return stock_preprocess(self, inputs, prompt=prompt, processing_kwargs=processing_kwargs, **kwargs)


def _may_need_tokenizer(module: Transformer, inputs: Any) -> bool:
    """Threads that prepare images or sounds alone need not wait for each other."""
    if "message" in module.modality_config or not isinstance(inputs, list | tuple):
        return True
    return any(isinstance(item, str | dict | list | tuple) for item in inputs)


@wraps(stock_static_preprocess)
def static_preprocess(self: SparseStaticEmbedding, *args: Any, **kwargs: Any) -> Any:
    with tokenizer_lock(self.tokenizer):  # which a router's other route often shares
        return stock_static_preprocess(self, *args, **kwargs)


def shortened_inputs(module: Transformer, inputs: Any, prompt: str | None, options: Mapping[str, Any]) -> Any:
    """Cut off what truncation would drop from very long texts, before the tokenizer spends memory on it."""
    if not isinstance(inputs, list | tuple):
        return inputs
    measure: Any = len if set(map(type, inputs)) == {str} else input_length
    if max(map(measure, inputs), default=0) <= shortening.LONG or not speedups_enabled():
        return inputs

    if module.tokenizer is None:
        return inputs

    def shorten() -> Any:
        if (limit := _token_limit(module, options)) is None or not _has_library_tokenizer(module):
            return inputs
        return _Cutter(module, prompt, options, limit).shorten_all(inputs)

    return or_stock(module.tokenizer, "Shortening long texts", shorten, lambda: inputs)


def _has_library_tokenizer(module: Transformer) -> bool:
    """A tokenizer of the user's own may read any part of a text."""
    methods = (getattr(module.tokenizer, name, None) for name in (*TOKENIZER_METHODS, "tokenize"))
    return all(method is None or is_from_library(method) for method in methods)


def _sections(module: Transformer, options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    own = options.get("processing_kwargs") or {}
    return {name: {**(module.processing_kwargs.get(name) or {}), **(own.get(name) or {})} for name in _SECTIONS}


def _token_limit(module: Transformer, options: Mapping[str, Any]) -> int | None:
    """Return a number of tokens that no row of this call exceeds, or None if whole texts may matter."""
    task = options.get("task")
    own_length = getattr(module, f"{task}_length") if task in ("query", "document") else None
    limits = [options.get("max_length") or own_length]
    if task == "query" and module.query_expansion is not None:
        limits.append(module.query_expansion["length"])
        limits.append(module.max_seq_length)
    for section in _sections(module, options).values():
        if section.get("truncation", True) in (False, None, "do_not_truncate") or any(
            section.get(name) for name in _NEEDS_WHOLE_TEXT
        ):
            return None
        if "max_length" in section:
            limits.append(section["max_length"] or module.max_seq_length)
    limit = max(filter(None, limits), default=module.max_seq_length)
    return int(limit) if limit and limit < UNLIMITED else None


class _Cutter:
    """Shortens the texts within one call's inputs: plain texts, pairs, dicts and chat messages."""

    def __init__(self, module: Transformer, prompt: str | None, options: Mapping[str, Any], limit: int) -> None:
        self._module, self._prompt, self._limit = module, prompt, limit
        self._keeps_end = module.tokenizer.truncation_side == "left"
        self._task = None if module.query_expansion is not None else options.get("task")
        sections = _sections(module, options)
        self._untruncated = {
            name: section | {key: value for key, value in _UNTRUNCATED.items() if name == "text" or key in section}
            for name, section in sections.items()
        }
        self._has_template = "message" in module.modality_config
        only_tokenises = is_standard_transformer(module) and module.processor is module.tokenizer
        self._reads_bare_texts = only_tokenises and not self._has_template and not any(sections.values())

    def shorten_all(self, inputs: Sequence[Any]) -> list[Any]:
        """Tokenise the first reads of many texts in one call, so that the tokenizer can use all its threads."""
        known: dict[str, list[int]] = {}
        tokenizer = partial(self._module.tokenizer, add_special_tokens=False, verbose=False)
        alone = lru_cache(4)(lambda text: tokenizer(text)["input_ids"])
        bare = Shortener(lambda text: known[text] if text in known else alone(text), self._keeps_end)
        shortened = list(inputs)
        for rows, reads in self._groups(inputs, bare):
            known.clear()
            if reads:
                known.update(zip(reads, tokenizer(reads)["input_ids"]))
            for row in rows:
                shortened[row] = self._shorten(inputs[row], bare)
        return shortened

    def _groups(self, inputs: Sequence[Any], bare: Shortener) -> Iterator[tuple[list[int], list[str]]]:
        """Yield the rows to shorten, some at a time, with the spans that the bare tokenizer will read of them."""
        rows: list[int] = []
        reads: list[str] = []
        for row, item in enumerate(inputs):
            if input_length(item) <= shortening.LONG or not _is_valid_text(item, self._module.modalities):
                continue
            rows.append(row)
            for prompt, text in zip((self._prompt or "", ""), self._bare_texts(item)):
                reads += [prompt + span for span in after_prompt(bare, prompt).first_reads(text, self._limit)]
            if sum(map(len, reads)) >= _READ_AT_ONCE:
                yield rows, reads
                rows = []
                reads = []
        yield rows, reads

    def _bare_texts(self, item: Any) -> Sequence[str]:
        """Return the input's one or two texts if they reach the tokenizer as they are, and else none."""
        if isinstance(item, str):
            return [item] if self._reads_bare_texts else []
        is_pair = isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(text, str) for text in item)
        return item if is_pair and not self._has_template else []

    def _shorten(self, item: Any, bare: Shortener) -> Any:
        texts = self._bare_texts(item)
        if len(texts) == 2:
            excerpts = shorten_pair(bare, texts, self._prompt or "", self._limit)
            return tuple(excerpts) if isinstance(item, tuple) else excerpts
        if texts:
            return after_prompt(bare, self._prompt or "").shorten(item, self._limit)
        long = [(path, text) for path, text in _texts_in(item) if len(text) > shortening.LONG // 4]
        skeleton = item
        for path, _ in long:
            skeleton = _with_text(skeleton, path, "a")
        for path, text in long:
            shortener = Shortener(partial(self._tokens_in_place, skeleton, path), self._keeps_end)
            item = _with_text(item, path, shortener.shorten(text, self._limit))
        return item

    def _tokens_in_place(self, item: Any, path: Path, text: str) -> list[int]:
        """Tokenise as the call does, with its prompt and chat template, but without truncation."""
        inputs = [_with_text(item, path, text)]
        features = stock_preprocess(self._module, inputs, self._prompt, self._untruncated, task=self._task)
        return features["input_ids"][0].tolist()


def _is_valid_text(item: Any, modalities: list[Any]) -> bool:
    """Whether an input holds texts alone, and none that is invalid Unicode, which the tokenizer must report."""
    if isinstance(item, str):
        if not item.isascii() and _SURROGATE.search(item):
            return False
        return infer_modality(item[: shortening.LONG], modalities) == "text"  # it may be an image, or its address
    if isinstance(item, dict):
        return item.keys() <= _TEXT_KEYS and _is_valid_text(list(item.values()), modalities)
    return isinstance(item, list | tuple) and all(_is_valid_text(part, modalities) for part in item)


def _texts_in(item: Any, path: Path = ()) -> Iterator[tuple[Path, str]]:
    """Yield an input's texts. A system message is left out: truncation may put its end back as part of the template."""
    if isinstance(item, str):
        yield path, item
    elif not (isinstance(item, dict) and item.get("role") == "system"):
        for key, value in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _texts_in(value, (*path, key))


def _with_text(item: Any, path: Path, text: str) -> Any:
    if not path:
        return text
    changed: Any = dict(item) if isinstance(item, dict) else list(item)
    changed[path[0]] = _with_text(item[path[0]], path[1:], text)
    return tuple(changed) if isinstance(item, tuple) else changed
