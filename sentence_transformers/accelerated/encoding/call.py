"""One encoding call: its arguments checked, its engine chosen and its progress shown."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from sentence_transformers import SentenceTransformer
from tqdm.auto import tqdm

from ..distributed import launcher
from ..modeling.tokenizing.batch import has_plain_preprocessing
from ..utils.compat import (
    POOL_LIFETIME,
    POOL_METHODS,
    is_dispatched,
    overrides,
    resolve_prompt,
    shallow_copy,
    stock_encode,
    stock_predict,
)
from ..utils.logging import logger
from ..utils.model_settings import is_pool
from .batching import WINDOW_ROWS, Window, windows_of
from .encoder import Options, Runtime
from .engines.local import Engine, Job
from .engines.pool import OnWorkers, Pool, Workers, devices_for, in_process
from .engines.ranks import OnRanks, current_service
from .engines.subclasses import Lent, ThroughMethod, call_override
from .quantization import needs_ranges, quantized
from .stock_arguments import DEFAULT_BATCH_SIZE

_PRECISIONS = ("float32", "int8", "uint8", "binary", "ubinary")
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


def implied_by(model: SentenceTransformer, encode_as: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that `encode_query` or `encode_document` adds for `encode`."""
    if encode_as not in _PROMPT_NAMES:
        raise ValueError(f"encode_as must be 'query', 'document' or None, got {encode_as!r}.")
    if "task" in options:
        raise ValueError("encode_as sets the task. Pass only one of encode_as= and task=.")
    if options.get("prompt") is not None or options.get("prompt_name") is not None:
        return {"task": encode_as}
    names = (name for name in _PROMPT_NAMES[encode_as] if name in model.prompts)
    return {"task": encode_as, "prompt_name": next(names, None)}


def _has_workers(pool: dict[str, Any] | None) -> bool:
    return pool.workers is not None if isinstance(pool, Pool) else pool is not None


@dataclass(frozen=True)
class Call:
    model: SentenceTransformer
    options: Options
    precision: str
    ranges: np.ndarray | None
    pool: dict[str, Any] | None
    devices: list[Any] | None
    accelerator: Accelerator | None
    chunk_size: int | None
    show_progress_bar: bool | None
    method: Callable[..., Any] | None = None  # the model's own `encode`, with its arguments, if windows go through it

    @classmethod
    def checked(
        cls,
        model: SentenceTransformer,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        show_progress_bar: bool | None = None,
        output_value: str | None = "sentence_embedding",
        precision: str | None = "float32",
        device: Any = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        pool: dict[str, Any] | None = None,
        chunk_size: int | None = None,
        accelerator: Accelerator | None = None,
        ranges: Any = None,
        max_batch_tokens: int | None = None,
        scoring: dict[str, Any] | None = None,
        **extra: Any,
    ) -> Call:
        counts = {"chunk_size": chunk_size, "truncate_dim": truncate_dim, "max_batch_tokens": max_batch_tokens}
        for name, value in {"batch_size": batch_size, **counts}.items():
            if (value is not None or name == "batch_size") and not (isinstance(value, Integral) and value > 0):
                raise ValueError(f"{name} must be a positive integer, got {value!r}.")
        if (precision := precision or "float32") not in _PRECISIONS:
            raise ValueError(f"Precision {precision!r} is not supported, must be one of {_PRECISIONS}.")
        if scoring is None and (unused := extra.keys() - {*model.get_model_kwargs(), "task", "processing_kwargs"}):
            raise ValueError(
                f"encode was called with keyword arguments that this model does not use: {sorted(unused)}."
            )
        if ranges is not None and not (needs_ranges(precision) and np.ndim(ranges) == 2 and len(ranges) == 2):
            raise ValueError("ranges goes with precision 'int8' or 'uint8', and has the shape (2, dimensions).")
        if pool is not None and not is_pool(pool):
            raise TypeError(
                "pool must come from start_multi_process_pool(), or be a dict with 'input', 'output' and 'processes'."
            )
        devices = device if isinstance(device, list) else None if device is None else [device]
        if accelerator is not None:
            launcher.check_accelerator(accelerator)
            if devices or _has_workers(pool):
                raise ValueError("With accelerator=, its ranks are the workers; leave out the pool or device list.")
        prompt = resolve_prompt(model, prompt, prompt_name)
        if scoring is None:
            truncate_dim = truncate_dim or model.truncate_dim
        options = Options(
            prompt, batch_size, output_value, normalize_embeddings, truncate_dim, extra, max_batch_tokens, scoring
        )
        ranges = None if ranges is None else np.asarray(ranges, np.float32)
        return cls(model, options, precision, ranges, pool, devices or None, accelerator, chunk_size, show_progress_bar)

    @property
    def calibrates(self) -> bool:
        """Whether the int8 ranges come from the call's own vectors."""
        return needs_ranges(self.precision) and self.ranges is None

    @property
    def has_workers(self) -> bool:
        return _has_workers(self.pool) if self.pool is not None else self.devices is not None

    @property
    def runtime(self) -> Runtime:
        return self.pool.runtime if isinstance(self.pool, Pool) else Runtime()

    @property
    def lent(self) -> Lent | None:
        """The outer call's engine, if this call comes from a model's own method."""
        engine = self.pool.engine if isinstance(self.pool, Pool) else None
        return engine if isinstance(engine, Lent) else None

    @property
    def stands_for_plain_call(self) -> bool:
        """Whether the call has a pool only because this package has passed one to a model's own method."""
        return self.lent is not None and self.lent.is_local

    @property
    def on_ranks(self) -> bool:
        return launcher.world_size() > 1 and not self.has_workers

    @property
    def window_rows(self) -> int:
        """The window size at which every worker gets several chunks."""
        workers = launcher.world_size() if self.on_ranks else len(self.pool["processes"]) if self.pool else 1
        return max(WINDOW_ROWS, 1024 * workers, self.options.batch_size)

    @property
    def first_window_rows(self) -> int:
        """The size of a stream's first window, which is small so that the first results come soon."""
        return min(256, int(self.chunk_size or 256))

    def windows(
        self, texts: Iterable[Any], rows: int | None = None, first_rows: int | None = None, sizes_all: bool = True
    ) -> Iterator[Window]:
        """Cut the input into windows. A `preprocess` of the user's own may take inputs that are no texts."""
        any_input = not has_plain_preprocessing(self.model)
        return windows_of(texts, rows or self.window_rows, first_rows, any_input=any_input, sizes_all=sizes_all)

    @contextmanager
    def engine(self, shared: bool = True) -> Iterator[Engine]:
        """Open the engine for this call. Without `shared`, a rank works alone on the windows that it is given."""
        with ExitStack() as stack:
            pool = self.pool
            needs_pool = self.accelerator is None and (current_service.get() is None or self.has_workers)
            starts_its_own = overrides(self.model, *POOL_LIFETIME) and not self.on_ranks
            if pool is None and needs_pool and (starts_its_own or overrides(self.model, *POOL_METHODS)):
                pool = self.model.start_multi_process_pool(self.devices)
                stack.callback(self.model.stop_multi_process_pool, pool)
            if pool is not None and not isinstance(pool, Pool):
                if self.options.output_value != "sentence_embedding":
                    raise ValueError("With a stock pool, output_path and ranges take sentence embeddings only.")
                yield ThroughMethod(partial(self._encode_on, pool), None)
                return
            engine = replace(self, pool=pool)._own_engine(shared, stack)
            if self.method is None:
                yield engine
            else:
                lent = Lent(engine, self.model, self.runtime, is_local=not self.has_workers)
                yield ThroughMethod(partial(self._encode_with, lent), engine)

    def _encode_with(self, lent: Lent, texts: list[Any], job: Job) -> Any:
        lent.outer_job = job
        return self._encode_on(Pool(self.model, None, self.runtime, lent), texts, job)

    def _encode_on(self, pool: dict[str, Any], texts: list[Any], job: Job) -> Any:
        arguments: dict[str, Any] = {"pool": pool}
        if job.chunk_size is not None:
            arguments["chunk_size"] = job.chunk_size
        if self.method is not None:  # it gets no other option, since it may set that itself beside its **kwargs
            return call_override(self.model, self.method, texts, **arguments)
        stock = stock_encode if job.options.scoring is None else stock_predict
        return stock(self.model, texts, show_progress_bar=False, **arguments, **job.options.as_keywords())

    def _own_engine(self, shared: bool, cleanup: ExitStack) -> Engine:
        runtime = self.runtime
        service = current_service.get() if runtime.is_torch else None
        if self.lent is not None and self.lent.model is not self.model:  # its options went on to a second model
            return in_process(self.model, Runtime())
        if isinstance(self.pool, Pool) and self.pool.engine is not None:
            return self.pool.engine
        if isinstance(self.pool, Pool) and self.pool.workers is not None:
            return OnWorkers(self.pool.workers, self.model)
        if shared and service is not None and service.model is self.model and not self.has_workers:
            return service
        if self.on_ranks or self.accelerator is not None:
            if self.accelerator is not None and not is_dispatched(self.model):
                with torch.inference_mode(False):
                    self.model.to(launcher.device_of(self.accelerator))
            alone = in_process(self.model, runtime)
            return OnRanks(self.model, alone.encoder, runtime.quantization()) if shared and self.on_ranks else alone
        workers = Workers(self.model, devices_for(self.devices, runtime), runtime)
        cleanup.callback(workers.stop)
        return OnWorkers(workers, self.model)

    @contextmanager
    def job(self, total: int | None, reproducible: bool = False) -> Iterator[Job]:
        show = logger.isEnabledFor(logging.INFO) if self.show_progress_bar is None else self.show_progress_bar
        show = show and (launcher.is_local_main() or not self.on_ranks)
        show = show and (self.lent is None or self.lent.outer_job is None)  # the outer job has the bar
        with tqdm(total=total, desc="Encoding", unit="text", disable=not show) as bar:
            yield Job(self.options, self.chunk_size, bar.update, reproducible)

    def no_rows(self) -> np.ndarray:
        if self.options.scoring is not None:
            return np.zeros(0, np.float32)
        model = shallow_copy(self.model)  # other threads may be encoding with the model's own `truncate_dim`
        model.truncate_dim = self.options.truncate_dim
        width = model.get_embedding_dimension() or 0
        return quantized(np.zeros((1, width), np.float32), self.precision, np.zeros((2, width)))[:0]
