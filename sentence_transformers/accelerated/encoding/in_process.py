"""An `encode` or `predict` without a pool, ranks or a file: stock's own method, on a copy that has the speed-ups."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from sentence_transformers.base.model import BaseModel

from ..modeling.cpu.batch_threads import open_batch_threads
from ..modeling.fallback import FASTER_PATH, run_or_fall_back
from ..modeling.optimize import optimize
from ..modeling.stock_path import stock_reason
from ..utils.checks import checked_count
from ..utils.compat.upstream import CALL_STEPS, input_length, is_served_by_ranks, overrides_method, place_modules
from ..utils.switches import default_max_batch_tokens
from .chunk_encoder import ChunkEncoder, create_executor
from .outputs import Encoded
from .stock_arguments import named_arguments

# On fewer characters, checking the model would cost more than the speed-ups gain.
_FEWEST_ON_CPU = 1000
_FEWEST_ON_GPU = 1 << 16

_TWO_BATCHES = 64  # texts
_NO_SPEEDUPS = object()


def run_in_process(
    method: Callable[..., Encoded], model: BaseModel, args: Sequence[object], kwargs: dict[str, Any]
) -> Encoded:
    """Call a stock method, with the speed-ups where they apply. Its options and outputs stay stock's."""
    budget = kwargs.pop("max_batch_tokens", None)
    if budget is not None:
        budget = checked_count("max_batch_tokens", budget)
    as_stock = partial(method, model, *args, **kwargs)
    if not _should_speed_up(model, named_arguments(method, args, kwargs), budget):
        return as_stock()
    default_max_batch_tokens()  # a bad value must raise here, and not count as a failure of the faster path
    with_speedups = partial(_run_with_speedups, method, model, args, kwargs, budget)
    result = run_or_fall_back(model, FASTER_PATH, with_speedups, as_stock)
    return as_stock() if result is _NO_SPEEDUPS else result


def _run_with_speedups(
    method: Callable[..., Encoded], model: BaseModel, args: Sequence[object], kwargs: dict[str, Any], budget: int | None
) -> Encoded:
    """Run the call through the chunk encoder, or return `_NO_SPEEDUPS` if the model has none."""
    if stock_reason(model):
        return _NO_SPEEDUPS
    place_modules(model)
    output_value = named_arguments(method, args, kwargs).get("output_value", "sentence_embedding")
    optimizations = optimize(model.eval())
    with open_batch_threads(model.device) as batch_threads:
        executor = create_executor(
            model,
            optimizations,
            divide=True,
            pooled_only=output_value == "sentence_embedding",
            max_batch_tokens=budget,
            batch_threads=batch_threads,
            measures=True,
        )
        if executor.optimized is model:
            return _NO_SPEEDUPS
        return ChunkEncoder(model, executor).call_stock_method(method, args, kwargs)


def _should_speed_up(model: BaseModel, given: Mapping[str, Any], budget: int | None) -> bool:
    inputs = given.get("inputs", given.get("sentences"))
    try:
        if overrides_method(model, *CALL_STEPS):
            return False
        return _has_enough_work(model, inputs, budget) and _options_allow_speedups(model, given)
    except Exception:  # stock reports what is wrong with the arguments
        return False


def _has_enough_work(model: BaseModel, inputs: object, budget: int | None) -> bool:
    if isinstance(inputs, str | Mapping) or not isinstance(inputs, Sized) or getattr(inputs, "ndim", 1) == 0:
        return False
    if len(inputs) < 2 or model.is_singular_input(inputs):
        return False
    if budget is not None or not isinstance(inputs, list | tuple):
        return True
    if not _has_characters(inputs, _FEWEST_ON_CPU):
        return False
    if model.device.type == "cpu":
        return True
    return len(inputs) > _TWO_BATCHES or _has_characters(inputs, _FEWEST_ON_GPU)


def _has_characters(inputs: Iterable[object], count: int) -> bool:
    """Whether the inputs have at least so many characters. It reads no further than it must."""
    return any(total >= count for total in accumulate(map(input_length, inputs)))


def _options_allow_speedups(model: BaseModel, given: Mapping[str, Any]) -> bool:
    """Whether the call runs here, on the model as it was probed, and returns nothing from padded positions."""
    if given.get("pool") is not None or is_served_by_ranks(model):
        return False
    if given.get("output_value", "sentence_embedding") not in ("sentence_embedding", "token_embeddings"):
        return False
    if given.get("processing_kwargs") or given.get("output_attentions"):
        return False
    device = given.get("device")
    if device is None:
        return True
    return not isinstance(device, list) and torch.empty(0, device=device).device == model.device
