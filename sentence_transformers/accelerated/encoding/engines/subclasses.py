"""Encoding through a model's own `encode`, or through a pool that this package did not start."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from ..batching import Window
from .local import Engine, Job, Results

_entry: ContextVar[_Entry | None] = ContextVar("own_encode", default=None)


class _Entry(NamedTuple):
    model: SentenceTransformer
    nested: bool  # the model's own encode was running already


class DelegatesError(BaseException):
    """The model's own `encode` is built on `encode_multi_process` or `encode_chunks`, so these must not call it."""


def refuse_reentry(model: SentenceTransformer) -> None:
    """Unwind to `call_override` if the model's own `encode` has come here for the second time in a row."""
    if (entry := _entry.get()) is not None and entry.model is model and entry.nested:
        raise DelegatesError


def call_override(model: SentenceTransformer, method: Callable[..., Any], texts: Any, **arguments: Any) -> Any:
    """Call the model's own encoding method, as stock's `encode_multi_process` does even from within that method.

    Raises `DelegatesError` where stock would recurse for ever, or fail to pass its arguments round.
    """
    outer = _entry.get()
    nested = (outer is not None and outer.model is model) or _is_running(model.encode)
    token = _entry.set(_Entry(model, nested))
    try:
        return method(texts, **arguments)
    except TypeError as error:
        if nested and any(sign in str(error) for sign in ("unexpected keyword argument", "multiple values for")):
            raise DelegatesError from None
        raise
    finally:
        _entry.reset(token)


def _is_running(method: Callable[..., Any]) -> bool:
    """Whether the caller was called, directly or not, by `method`."""
    function = getattr(method, "__func__", method)
    code = getattr(inspect.unwrap(function), "__code__", None)
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(inspect.currentframe()))


class ThroughMethod:
    """The engine that hands each window to a function like `encode`, with a pool for it to pass on."""

    def __init__(self, encode: Callable[[list[Any], Job], Any], below: Engine | None) -> None:
        self._encode = encode
        self._below = below

    def run(self, windows: Iterable[Window], job: Job) -> Results:
        for window in windows:
            try:
                vectors = _as_matrix(self._encode(list(window.texts), job), window)
            except DelegatesError:
                if self._below is None:
                    raise RuntimeError("The model's encode and encode_multi_process call each other.") from None
                yield from self._below.run([window], job)
                continue
            job.on_done(len(window.texts))
            yield window, vectors


def _as_matrix(result: Any, window: Window) -> np.ndarray:
    if isinstance(result, torch.Tensor):
        result = (result.float() if result.dtype == torch.bfloat16 else result).numpy(force=True)
    vectors = np.asarray(result)
    if vectors.ndim != 2 or len(vectors) != len(window.texts) or vectors.dtype.kind not in "fiub":
        raise ValueError(
            f"The model's own encode returned {vectors.dtype}{vectors.shape} for {len(window.texts)} texts. "
            "Chunks and files need one vector a text; call encode itself for anything else."
        )
    return vectors


class Reproducible:
    """An engine whose chunks do not depend on the number of workers, whatever job it is given."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def run(self, windows: Iterable[Window], job: Job) -> Results:
        return self._engine.run(windows, replace(job, reproducible=True))
