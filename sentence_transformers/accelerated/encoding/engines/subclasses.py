"""Encoding through a model's own `encode`, or through a pool that this package did not start."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, replace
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
    """The model's own `encode` is built on `encode_multi_process` or `encode_chunks`, which must not call it back."""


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
    """Return whether `method` is on the call stack."""
    function = getattr(method, "__func__", method)
    code = getattr(inspect.unwrap(function), "__code__", None)
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(inspect.currentframe()))


@dataclass(frozen=True)
class ThroughMethod:
    """The engine that hands each window to a function like `encode`, with a pool for that function to pass on."""

    encode: Callable[[list[Any], Job], Any]
    fallback: Engine | None  # takes a window if the function only calls back into this package

    def run(self, windows: Iterable[Window], job: Job) -> Results:
        for window in windows:
            try:
                vectors = _as_matrix(self.encode(list(window.texts), job), window, job.options.scoring is not None)
            except DelegatesError:
                if self.fallback is None:
                    raise RuntimeError("The model's encode and encode_multi_process call each other.") from None
                yield from self.fallback.run([window], job)
                continue
            job.on_done(len(window.texts))
            yield window, vectors


def _as_matrix(result: Any, window: Window, scores: bool) -> np.ndarray:
    if isinstance(result, torch.Tensor):
        result = (result.float() if result.dtype == torch.bfloat16 else result).numpy(force=True)
    vectors = np.asarray(result)
    if (
        vectors.ndim not in ((1, 2) if scores else (2,))
        or len(vectors) != len(window.texts)
        or vectors.dtype.kind not in "fiub"
    ):
        raise ValueError(
            f"The model's own encode returned {vectors.dtype}{vectors.shape} for {len(window.texts)} texts. "
            "Chunks and files need one vector a text; call encode itself for anything else."
        )
    return vectors


@dataclass(frozen=True)
class Reproducible:
    """An engine whose chunks do not depend on the number of workers, whatever job it is given."""

    engine: Engine

    def run(self, windows: Iterable[Window], job: Job) -> Results:
        return self.engine.run(windows, replace(job, reproducible=True))
