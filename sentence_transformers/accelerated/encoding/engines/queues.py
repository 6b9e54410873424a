"""A pool's "input" and "output" queues, for code that speaks stock's message format."""

from __future__ import annotations

import inspect
import os
import queue
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from ...utils.compat import INFERENCE_METHOD, stock_class
from ...utils.torch_settings import TorchSettings
from ..batching import Window
from ..encoder import VECTOR_OPTIONS, Options, in_models_dtype
from .local import Engine, Job


class OutputQueue(queue.Queue[Any]):
    """A queue between threads, with the extra methods of a `multiprocessing.Queue` as no-ops."""

    def close(self) -> None:
        pass

    join_thread = cancel_join_thread = close


class InputQueue(OutputQueue):
    """Answers each `[id, inputs, keyword arguments]` with `[id, embeddings or the exception]` on `output`."""

    def __init__(
        self, model: SentenceTransformer, engine: Callable[[], Engine], pool_of: Callable[[Engine], Any], threads: int
    ) -> None:
        super().__init__()
        self.output = OutputQueue()
        self._model = model
        self._new_engine, self._pool_of = engine, pool_of
        self._engine: Engine | None = None  # kept while there is work, since making one hashes the weights
        self._unanswered = 0
        self._spare_threads = threads
        self._lock = threading.Lock()
        self._owner = os.getpid()
        self._closed = False

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        if self._closed or os.getpid() != self._owner:
            raise ValueError("A pool's queues work until it is stopped, and only in the process that started it.")
        if not (isinstance(item, list | tuple) and len(item) == 3):
            raise ValueError(f"A pool's input takes [chunk id, inputs, keyword arguments], got {item!r:.80}.")
        with self._lock:
            self._engine = self._engine or self._new_engine()
            self._unanswered += 1
            super().put((self._engine, item[0], list(item[1]), item[2], TorchSettings.current()))
            if self._spare_threads:
                self._spare_threads -= 1
                threading.Thread(target=self._drain, daemon=True, name="encoding-queue").start()

    def close(self) -> None:
        self._closed = True

    def _drain(self) -> None:
        while True:
            with self._lock:
                if self.empty():
                    self._spare_threads += 1
                    return
                engine, name, inputs, arguments, settings = self.get()
            try:
                with settings.in_thread():
                    answer = self._encode(engine, inputs, arguments)
            except Exception as error:
                answer = error
            with self._lock:
                self._unanswered -= 1
                self._engine = self._engine if self._unanswered else None
            self.output.put([name, answer])

    def _encode(self, engine: Engine, inputs: list[Any], arguments: dict[str, Any]) -> Any:
        if not hasattr(stock_class(self._model), INFERENCE_METHOD):  # in 6.0, the arguments are the public method's
            method: Any = self._model.predict if isinstance(self._model, CrossEncoder) else self._model.encode
            return method(inputs, pool=self._pool_of(engine), **arguments)
        options = self._options(inputs, arguments)
        if not inputs:
            return torch.tensor([]) if options.output_value == "sentence_embedding" else []
        ((_, result),) = engine.run([Window(0, inputs)], Job(options, chunk_size=len(inputs)))
        if not isinstance(result, np.ndarray):
            return result
        vectors = torch.from_numpy(np.require(result, requirements="O"))  # not a pool's shared memory
        return in_models_dtype(vectors, self._model)

    def _options(self, inputs: list[Any], arguments: dict[str, Any]) -> Options:
        signature = inspect.signature(getattr(stock_class(self._model), INFERENCE_METHOD))
        given = signature.bind(self._model, inputs, **arguments).arguments
        options = Options(given["prompt"], given["batch_size"], extra=given.get("kwargs", {}))
        if isinstance(self._model, CrossEncoder):
            return replace(options, scoring={name: given[name] for name in ("activation_fn", "apply_softmax")})
        return replace(options, **{name: given[name] for name in VECTOR_OPTIONS})


class ThisProcess:
    """Stands in `pool["processes"]` for a rank, which works on its own queue and is not the pool's to end."""

    exitcode = None

    def __init__(self) -> None:
        self.pid = os.getpid()

    def is_alive(self) -> bool:
        return True

    def join(self, timeout: float | None = None) -> None:
        pass

    terminate = kill = close = join
