"""Encoding through a model's own `encode`, or through a pool that this package did not start."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.model import BaseModel

from ...utils.compat import input_length
from ...utils.fingerprint import model_digest
from ...utils.model_settings import is_from_library
from ..batching import Window
from ..encoder import Runtime
from .local import Engine, InProcess, Job, Results
from .pool import OnWorkers, in_process
from .ranks import OnRanks

_entry: ContextVar[_Entry | None] = ContextVar("own_encode", default=None)
_handed_path: ContextVar[tuple[BaseModel, str] | None] = ContextVar("handed_output_path", default=None)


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
    nested = (outer is not None and outer.model is model) or is_running(getattr(model, "encode", None))
    token = _entry.set(_Entry(model, nested))
    try:
        return method(texts, **arguments)
    except TypeError as error:
        if nested and any(sign in str(error) for sign in ("unexpected keyword argument", "multiple values for")):
            raise DelegatesError from None
        raise
    finally:
        _entry.reset(token)


@contextmanager
def handing_path_to(model: BaseModel, name: str) -> Iterator[None]:
    """Note for the length of a block that the model's own method `name` has the caller's `output_path`."""
    token = _handed_path.set((model, name))
    try:
        yield
    finally:
        _handed_path.reset(token)


def method_with_path(model: BaseModel) -> str | None:
    handed = _handed_path.get()
    return handed[1] if handed is not None and handed[0] is model else None


def is_running(method: Any) -> bool:
    """Return whether `method` is on the call stack."""
    while isinstance(method, partial):
        method = method.func
    function = getattr(method, "__func__", method)
    if not inspect.isroutine(function):
        function = type(function).__call__
    # The user's code lies beneath decorators, or is itself a decorator around a library's method.
    own = [each for each in _layers_of(function) if not is_from_library(each)]
    code = getattr(own[-1], "__code__", None) if own else None
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _layers_of(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


@dataclass(frozen=True)
class ThroughMethod:
    """The engine that hands each window to a function like `encode`, with a pool for that function to pass on."""

    encode: Callable[[list[Any], Job], Any]
    fallback: Engine | None  # takes a window if the function only calls back into this package

    def run(self, windows: Iterable[Window], job: Job) -> Results:
        is_checked = self.fallback is None
        for window in windows:
            try:
                vectors = self._encode(window, job)
                if not (is_checked or window.last or len(window.texts) < 2):
                    self._refuse_mixed_rows(window, vectors, job)
                    is_checked = True
            except DelegatesError:
                if self.fallback is None:
                    raise RuntimeError("The model's encode and encode_multi_process call each other.") from None
                yield from self.fallback.run([window], job)
                continue
            job.on_done(len(window.texts))
            yield window, vectors

    def _encode(self, window: Window, job: Job) -> np.ndarray:
        return _as_matrix(self.encode(list(window.texts), job), window, job.options.scoring is not None)

    def _refuse_mixed_rows(self, window: Window, vectors: np.ndarray, job: Job) -> None:
        """Refuse a method whose result for a text depends on the call's other texts, as centring does."""
        assert self.fallback is not None
        row = int(np.argmax(list(map(input_length, window.texts))))  # which has no padding in either call
        alone = Window(0, [window.texts[row]])
        if _agrees(self._encode(alone, job)[0], vectors, row):
            return
        (_, single), (_, together) = self.fallback.run([alone, window], Job(job.options))
        if _agrees(single[0], together, row):  # else the model's own vectors depend on their batch
            raise ValueError(
                "The model's own encode or predict gives a text a result that depends on the other texts of the call. "
                "Files and chunks call it for a part of the input at a time, and so would be wrong. Call it on the "
                "whole input, and save what it returns."
            )


def _agrees(found: np.ndarray, vectors: np.ndarray, row: int) -> bool:
    """Compare with one row of `vectors`, loosely enough for half precision and for a few flipped bits."""
    values = vectors.astype(np.float64).reshape(len(vectors), -1)
    if np.size(found) != values.shape[1]:
        return False
    typical = np.linalg.norm(values, axis=1).mean()
    differences = np.ravel(found) - values[row]
    return bool(np.linalg.norm(differences) <= 0.05 * typical or np.mean(differences != 0) <= 0.25)


def _without_tensors(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return (result.float() if result.dtype == torch.bfloat16 else result).numpy(force=True)
    if isinstance(result, list) and result and isinstance(result[0], torch.Tensor):
        return list(map(_without_tensors, result))
    return result


def _as_matrix(result: Any, window: Window, scores: bool) -> np.ndarray:
    vectors = np.asarray(_without_tensors(result))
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


class Lent:
    """A call's engine, as the model's own method gets it in `pool`.

    That method may change the model for the length of its inner call, as when it picks an adapter or a length. An
    engine keeps the model as it was, so it is then made anew.
    """

    def __init__(self, engine: Engine, model: SentenceTransformer, runtime: Runtime, is_local: bool = False) -> None:
        self.model = model
        self.is_local = is_local  # the caller named no workers, so the method expects tensors on the model's device
        self.outer_job: Job | None = None  # whose window the method is encoding
        self._engine, self._runtime = engine, runtime
        self._digest = model_digest(model)

    def run(self, windows: Iterable[Window], job: Job) -> Results:
        digest = model_digest(self.model)
        if digest != self._digest:
            self._engine = self._renewed()
            self._digest = digest
        if self.outer_job is not None:
            job = replace(job, reproducible=self.outer_job.reproducible)
        return self._engine.run(windows, job)

    def _renewed(self) -> Engine:
        if isinstance(self._engine, OnWorkers):
            return OnWorkers(self._engine.workers, self.model)
        if not isinstance(self._engine, InProcess | OnRanks):  # the others notice a change themselves
            return self._engine
        alone = in_process(self.model, self._runtime)
        if isinstance(self._engine, OnRanks):
            return OnRanks(self.model, alone.encoder, self._runtime.quantization())
        return alone
