"""The encoding methods that the patch puts on `SentenceTransformer`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Literal

import numpy as np
import torch
from accelerate import Accelerator
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.model import BaseModel

from ..distributed import launcher
from ..utils.checks import length_of
from ..utils.compat import POOL_LIFETIME, POOL_METHODS, overrides, stock_encode, stock_stop_pool
from .batching import is_single
from .call import Call, implied_by
from .encoder import Runtime
from .engines.pool import Pool, StockPool, Workers, devices_for
from .engines.ranks import current_service
from .engines.stock_pool import start_stock_pool
from .engines.subclasses import DelegatesError, Lent, call_override, refuse_reentry
from .in_process import run_plain
from .npy.writer import encode_to_file
from .own_methods import converted, options_for_method, refuse_file_from_within
from .quantization import collect, quantized, quantized_together
from .stock_arguments import BUDGET_HELP, DEFAULT_BATCH_SIZE, inputs_and_options, named_arguments, with_added_help
from .streaming import Chunks

_ADDED = ("accelerator", "output_path", "ranges")


def start_multi_process_pool(
    self: SentenceTransformer, target_devices: list[str] | None = None, runtime: str | os.PathLike[str] = "torch"
) -> Pool | StockPool:
    """Start one worker for each of `target_devices`: by default every GPU, or else every core.

    Under a launcher the default starts none, and the ranks divide the work. The model stays where it is. The pool
    is a context manager.

    With `runtime` "onnx" or "onnx-int8" the model is exported and runs on ONNX Runtime, on CPUs. It may also be the
    path of a file from `export_onnx`.
    """
    chosen = Runtime(runtime)
    if isinstance(self, CrossEncoder) and not chosen.is_torch:
        raise ValueError("A CrossEncoder's pool needs runtime='torch'.")
    if overrides(self, *POOL_METHODS):
        if not chosen.is_torch:
            raise ValueError("The model has its own pool methods, which need runtime='torch'.")
        return StockPool(start_stock_pool(self, target_devices))
    if target_devices is None and launcher.world_size() > 1:
        return Pool(self, None, chosen)
    return Pool(self, Workers(self, devices_for(target_devices, chosen), chosen), chosen)


def stop_multi_process_pool(pool: dict[str, Any]) -> None:
    """End the pool's workers. Doing it again is harmless."""
    if isinstance(pool, Pool):
        pool.stop()
    else:
        stock_stop_pool(pool)


@wraps(stock_encode)
def encode(self: SentenceTransformer, *args: Any, **kwargs: Any) -> Any:
    added = {name: value for name in _ADDED if (value := kwargs.pop(name, None)) is not None}
    given, service = named_arguments(stock_encode, args, kwargs), current_service.get()
    pool, device = given.get("pool"), given.get("device")
    serving = service is not None and service.model is self and pool is None and device is None
    serving = serving and given.get("output_value", "sentence_embedding") == "sentence_embedding"
    if not (added or serving or uses_our_pool(self, given)):
        return run_plain(stock_encode, self, args, kwargs)
    inputs, given = inputs_and_options(stock_encode, args, kwargs)
    as_tensor, as_array = given.pop("convert_to_tensor", False), given.pop("convert_to_numpy", True)
    single = is_single(self, inputs)
    output_path = added.pop("output_path", None)
    if output_path is not None:
        refuse_file_from_within(self)
    call = Call.checked(self, **given, **added)
    result = encoded(call, [inputs] if single else inputs, output_path)
    result = converted(result, self, as_tensor, as_array, on_device=serving or call.stands_for_plain_call)
    return result[0] if single else result


encode.__doc__ = with_added_help(
    stock_encode,
    "accelerator: Its ranks divide the texts, and each gets the whole result.",
    "output_path: Write to this `.npy` file and return it memory-mapped. The same call resumes it.",
    "ranges: The calibration for int8 and uint8, such as `load_ranges(output_path)` gives.",
    BUDGET_HELP,
)


def uses_our_pool(model: BaseModel, given: dict[str, Any]) -> bool:
    """Whether a call names a pool of ours, or devices for which the model would start one."""
    pool, device = given.get("pool"), given.get("device")
    on_devices = pool is None and isinstance(device, list) and len(device) > 0
    on_devices = on_devices and not overrides(model, *POOL_LIFETIME)
    return (isinstance(pool, Pool) or on_devices) and not overrides(model, *POOL_METHODS)


def encode_multi_process(
    self: SentenceTransformer,
    sentences: Iterable[Any],
    pool: dict[str, Any] | None = None,
    prompt_name: str | None = None,
    prompt: str | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    chunk_size: int | None = None,
    show_progress_bar: bool | None = None,
    precision: str = "float32",
    normalize_embeddings: bool = False,
    truncate_dim: int | None = None,
    *,
    accelerator: Accelerator | None = None,
    output_path: str | os.PathLike[str] | None = None,
    ranges: np.ndarray | None = None,
    max_batch_tokens: int | None = None,
) -> np.ndarray:
    """Encode on a pool of workers, or on a launcher's ranks. Row i of the result belongs to text i.

    Args:
        sentences: A list, array, column or iterator of texts. It is read lazily.
        pool: From `start_multi_process_pool`. Without one, a default pool serves this call.
        prompt_name: As for `encode`.
        prompt: As for `encode`.
        batch_size: The most texts in one pass through the model. Left out, a GPU's batches are sized by tokens.
        chunk_size: The most texts that go to a worker at a time.
        show_progress_bar: Show a bar that counts texts. By default, when logging is at INFO or below.
        precision: float32, int8, uint8, binary or ubinary.
        normalize_embeddings: Scale the vectors to length 1.
        truncate_dim: Keep only so many dimensions.
        accelerator: Its ranks divide the texts, and each gets the whole result.
        output_path: Write to this `.npy` file and return it memory-mapped. The same call resumes it.
        ranges: The calibration for int8 and uint8, such as `load_ranges(output_path)` gives.
        max_batch_tokens: The most tokens in one forward pass. A longer text runs alone.
    """
    refuse_reentry(self)
    if output_path is not None:
        refuse_file_from_within(self)
    vector_options: dict[str, Any] = {
        "prompt_name": prompt_name,
        "prompt": prompt,
        "batch_size": batch_size,
        "normalize_embeddings": normalize_embeddings,
        "truncate_dim": truncate_dim,
        **({} if max_batch_tokens is None else {"max_batch_tokens": max_batch_tokens}),
    }
    options: dict[str, Any] = {"chunk_size": chunk_size, "show_progress_bar": show_progress_bar, "precision": precision}
    call = Call.checked(self, pool=pool, accelerator=accelerator, ranges=ranges, **vector_options, **options)
    single = is_single(self, sentences)
    if _has_own_encode(self):
        method = partial(self.encode, **vector_options)
        if output_path is not None or ranges is not None:
            call = replace(call, method=partial(method, precision="float32"))
        else:
            sentences = sentences if single or length_of(sentences) is not None else list(sentences)
            with suppress(DelegatesError):
                return _through_own_encode(call, partial(method, **options), sentences)
    result = encoded(call, [sentences] if single else sentences, output_path)
    return result[0] if single else result


def _has_own_encode(model: SentenceTransformer) -> bool:
    return getattr(model.encode, "__func__", None) is not encode


def _through_own_encode(call: Call, method: Callable[..., Any], texts: Any) -> Any:
    """Call the model's own `encode` once, in this process and with a pool, as stock's `encode_multi_process` does."""
    method = partial(method, output_value="sentence_embedding", convert_to_numpy=True, convert_to_tensor=False)
    if call.has_workers:
        return call_override(call.model, method, texts, pool=call.pool)
    with call.engine() as engine:
        lent = Lent(engine, call.model, call.runtime)
        return call_override(call.model, method, texts, pool=Pool(call.model, None, call.runtime, lent))


def encode_chunks(
    self: SentenceTransformer,
    sentences: Iterable[Any],
    pool: dict[str, Any] | None = None,
    *,
    encode_as: Literal["query", "document"] | None = None,
    **options: Any,
) -> Chunks:
    """Yield (first row, vectors) in input order, holding only a few chunks in memory.

    It takes the keyword arguments of `encode_multi_process`, apart from `output_path`, and `task`. With `encode_as`
    it applies the prompt and the route that `encode_query` or `encode_document` would.
    """
    call = streaming_call(self, pool, encode_as, options)
    return Chunks(call, [sentences] if is_single(self, sentences) else sentences)


def streaming_call(model: SentenceTransformer, pool: Any, encode_as: str | None, options: dict[str, Any]) -> Call:
    """Return the call that encodes window by window, through the model's own method if it has one."""
    refuse_reentry(model)
    implied = {} if encode_as is None else implied_by(model, encode_as, options)
    call = Call.checked(model, pool=pool, **{**options, **implied})
    name = "encode" if encode_as is None else f"encode_{encode_as}"
    if _has_own_encode(model) or overrides(model, name):
        call = replace(call, method=partial(getattr(model, name), **options_for_method(options)))
    return call


def encoded(call: Call, texts: Iterable[Any], output_path: Any) -> Any:
    if output_path is not None:
        return encode_to_file(call, texts, output_path)
    total, matrix = length_of(texts), call.options.output_value == "sentence_embedding"
    if total == 0:
        return call.no_rows() if matrix else []
    windows = call.windows(texts)
    with call.engine() as engine, call.job(total) as job, closing(engine.run(windows, job)) as results:
        blocks = (block for _, block in results)
        if not matrix:
            items = quantized([item for block in blocks for item in block], call.precision, call.ranges)
            return [torch.from_numpy(item) if isinstance(item, np.ndarray) else item for item in items]
        if call.calibrates:
            result = collect(quantized_together(blocks, call.precision), total)
        else:
            result = collect((quantized(block, call.precision, call.ranges) for block in blocks), total)
    return call.no_rows() if result is None else result
