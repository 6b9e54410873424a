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

from ...utils.compat.hf_transformers import TOKENIZER_METHODS
from ...utils.compat.upstream import input_length, stock_preprocess, stock_static_preprocess
from ...utils.model_settings import is_from_library
from ...utils.switches import speedups_enabled
from ..fallback import run_or_fall_back
from ..features import Features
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

KeyPath = tuple[str | int, ...]  # the keys and indexes that lead from an input to one of its texts
_locks: WeakKeyDictionary[PreTrainedTokenizerBase, AbstractContextManager[object]] = WeakKeyDictionary()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)  # the threads that hold them are gone


def tokenizer_lock(tokenizer: object) -> AbstractContextManager[object]:
    """Return the lock for a tokenizer. Each call stores its truncation and padding there, and then relies on them."""
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        return nullcontext()
    return _locks.get(tokenizer) or _locks.setdefault(tokenizer, threading.RLock())


@wraps(stock_preprocess)
def preprocess(
    self: Transformer,
    inputs: Sequence[object],
    prompt: str | None = None,
    processing_kwargs: Mapping[str, object] | None = None,
    **kwargs: object,
) -> Features:
    with tokenizer_lock(self.tokenizer if _may_need_tokenizer(self, inputs) else None):
        inputs = shorten_inputs(self, inputs, prompt, {**kwargs, "processing_kwargs": processing_kwargs})
        return stock_preprocess(self, inputs, prompt=prompt, processing_kwargs=processing_kwargs, **kwargs)


def _may_need_tokenizer(module: Transformer, inputs: Sequence[object]) -> bool:
    """Whether the inputs may hold text. Threads that prepare only images or sounds need not wait for each other."""
    if "message" in module.modality_config or not isinstance(inputs, list | tuple):
        return True
    return any(isinstance(item, str | dict | list | tuple) for item in inputs)


@wraps(stock_static_preprocess)
def static_preprocess(self: SparseStaticEmbedding, *args: object, **kwargs: object) -> Features:
    with tokenizer_lock(self.tokenizer):  # which a router's other route often shares
        return stock_static_preprocess(self, *args, **kwargs)


def shorten_inputs(
    module: Transformer, inputs: Sequence[object], prompt: str | None, options: Mapping[str, Any]
) -> Sequence[object]:
    """Cut off what truncation would drop from very long texts, before the tokenizer spends memory on it."""
    if not isinstance(inputs, list | tuple) or _longest_input(inputs) <= shortening.LONG:
        return inputs
    if not speedups_enabled() or module.tokenizer is None:
        return inputs

    def shorten() -> Sequence[object]:
        limit = _token_limit(module, options)
        if limit is None or not _has_library_tokenizer(module):
            return inputs
        return _InputShortener(module, prompt, options, limit).shorten_all(inputs)

    return run_or_fall_back(module.tokenizer, "Shortening long texts", shorten, lambda: inputs)


def _longest_input(inputs: Sequence[Any]) -> int:
    if set(map(type, inputs)) == {str}:  # the usual case, in which `len` is much quicker
        return max(map(len, inputs))
    return max(map(input_length, inputs), default=0)


def _has_library_tokenizer(module: Transformer) -> bool:
    """Whether the tokenizer is the libraries' own. One of the user's own may read any part of a text."""
    methods = (getattr(module.tokenizer, name, None) for name in (*TOKENIZER_METHODS, "tokenize"))
    return all(method is None or is_from_library(method) for method in methods)


def _processing_sections(module: Transformer, options: Mapping[str, Any]) -> dict[str, dict[str, object]]:
    """Return the sections of the module's `processing_kwargs`, overridden by those of the call."""
    call_kwargs = options.get("processing_kwargs") or {}
    sections = {}
    for name in _SECTIONS:
        of_module = module.processing_kwargs.get(name) or {}
        of_call = call_kwargs.get(name) or {}
        sections[name] = {**of_module, **of_call}
    return sections


def _without_truncation(sections: dict[str, dict[str, object]]) -> dict[str, dict[str, object]]:
    """Turn truncation off in the text section, and override each other section's own setting."""
    changed = {}
    for name, section in sections.items():
        overrides = {key: value for key, value in _UNTRUNCATED.items() if name == "text" or key in section}
        changed[name] = {**section, **overrides}
    return changed


def _token_limit(module: Transformer, options: Mapping[str, Any]) -> int | None:
    """Return a number of tokens that no row of this call exceeds, or None if whole texts may matter."""
    task = options.get("task")
    task_length = getattr(module, f"{task}_length") if task in ("query", "document") else None
    limits = [options.get("max_length") or task_length]
    if task == "query" and module.query_expansion is not None:
        limits.append(module.query_expansion["length"])
        limits.append(module.max_seq_length)
    for section in _processing_sections(module, options).values():
        truncates = section.get("truncation", True) not in (False, None, "do_not_truncate")
        if not truncates or any(section.get(name) for name in _NEEDS_WHOLE_TEXT):
            return None
        if "max_length" in section:
            limits.append(section["max_length"] or module.max_seq_length)
    largest = max((limit for limit in limits if limit), default=module.max_seq_length)
    return int(largest) if largest and largest < UNLIMITED else None


class _InputShortener:
    """Shortens the texts within one call's inputs: strings, pairs, dicts and chat messages."""

    def __init__(self, module: Transformer, prompt: str | None, options: Mapping[str, Any], limit: int) -> None:
        self._module = module
        self._prompt = prompt
        self._limit = limit
        self._keeps_end = module.tokenizer.truncation_side == "left"
        self._task = None if module.query_expansion is not None else options.get("task")
        sections = _processing_sections(module, options)
        self._untruncated = _without_truncation(sections)
        self._has_template = "message" in module.modality_config
        only_tokenises = is_standard_transformer(module) and module.processor is module.tokenizer
        self._reads_bare_texts = only_tokenises and not self._has_template and not any(sections.values())

    def shorten_all(self, inputs: Sequence[object]) -> list[object]:
        """Shorten each input. The first reads of many texts are tokenised in one call, which can use all threads."""
        tokenizer = partial(self._module.tokenizer, add_special_tokens=False, verbose=False)
        read_ahead: dict[str, list[int]] = {}

        @lru_cache(4)
        def tokenize_alone(text: str) -> list[int]:
            return tokenizer(text)["input_ids"]

        def bare_tokens(text: str) -> list[int]:
            return read_ahead[text] if text in read_ahead else tokenize_alone(text)

        bare = Shortener(bare_tokens, self._keeps_end)
        shortened = list(inputs)
        for rows, reads in self._groups(inputs, bare):
            read_ahead.clear()
            if reads:
                read_ahead.update(zip(reads, tokenizer(reads)["input_ids"]))
            for row in rows:
                shortened[row] = self._shorten(inputs[row], bare)
        return shortened

    def _groups(self, inputs: Sequence[object], bare: Shortener) -> Iterator[tuple[list[int], list[str]]]:
        """Yield the rows to shorten, some at a time, with the spans that the bare tokenizer will read of them."""
        rows: list[int] = []
        reads: list[str] = []
        for row, item in enumerate(inputs):
            if input_length(item) <= shortening.LONG or not _is_valid_text(item, self._module.modalities):
                continue
            rows.append(row)
            prompts = (self._prompt or "", "")  # a pair's second text gets none
            for prompt, text in zip(prompts, self._bare_texts(item)):
                reads += [prompt + span for span in after_prompt(bare, prompt).first_reads(text, self._limit)]
            if sum(map(len, reads)) >= _READ_AT_ONCE:
                yield rows, reads
                rows = []
                reads = []
        yield rows, reads

    def _bare_texts(self, item: object) -> Sequence[str]:
        """Return the input's one or two texts if they reach the tokenizer as they are, and else none."""
        if isinstance(item, str):
            return [item] if self._reads_bare_texts else []
        if self._has_template or not isinstance(item, list | tuple):
            return []
        is_pair = len(item) == 2 and all(isinstance(text, str) for text in item)
        return item if is_pair else []

    def _shorten(self, item: object, bare: Shortener) -> object:
        texts = self._bare_texts(item)
        if not texts:
            return self._shorten_nested(item)
        prompt = self._prompt or ""
        if len(texts) == 1:
            return after_prompt(bare, prompt).shorten(texts[0], self._limit)
        excerpts = shorten_pair(bare, texts, prompt, self._limit)
        return tuple(excerpts) if isinstance(item, tuple) else excerpts

    def _shorten_nested(self, item: object) -> object:
        """Shorten each long text of a dict or chat in its place, while a letter stands in for each of the others."""
        long_texts = [(path, text) for path, text in _texts_in(item) if len(text) > shortening.LONG // 4]
        skeleton = item
        for path, _ in long_texts:
            skeleton = _with_text(skeleton, path, "a")
        for path, text in long_texts:
            shortener = Shortener(partial(self._tokens_in_place, skeleton, path), self._keeps_end)
            item = _with_text(item, path, shortener.shorten(text, self._limit))
        return item

    def _tokens_in_place(self, item: object, path: KeyPath, text: str) -> list[int]:
        """Tokenise as the call does, with its prompt and chat template, but without truncation."""
        inputs = [_with_text(item, path, text)]
        features = stock_preprocess(self._module, inputs, self._prompt, self._untruncated, task=self._task)
        return features["input_ids"][0].tolist()


def _is_valid_text(item: object, modalities: list[object]) -> bool:
    """Whether an input holds texts alone, and none that is invalid Unicode, which the tokenizer must report."""
    if isinstance(item, str):
        if not item.isascii() and _SURROGATE.search(item):
            return False
        return infer_modality(item[: shortening.LONG], modalities) == "text"  # it may be an image, or its address
    if isinstance(item, dict):
        return item.keys() <= _TEXT_KEYS and _is_valid_text(list(item.values()), modalities)
    return isinstance(item, list | tuple) and all(_is_valid_text(part, modalities) for part in item)


def _texts_in(item: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """Yield an input's texts. A system message is left out: truncation may put its end back as part of the template."""
    if isinstance(item, str):
        yield path, item
    elif isinstance(item, list | tuple):
        for index, part in enumerate(item):
            yield from _texts_in(part, (*path, index))
    elif isinstance(item, dict) and item.get("role") != "system":
        for key, part in item.items():
            yield from _texts_in(part, (*path, key))


def _with_text(item: Any, path: KeyPath, text: str) -> object:
    """Return a copy of the input that has this text at the end of the path."""
    if not path:
        return text
    key = path[0]
    changed: Any = dict(item) if isinstance(item, dict) else list(item)
    changed[key] = _with_text(item[key], path[1:], text)
    return tuple(changed) if isinstance(item, tuple) else changed
