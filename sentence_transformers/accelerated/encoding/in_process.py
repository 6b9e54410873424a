"""Plain `encode` and `predict`: stock's own method, run on a shallow copy of the model that has the speed-ups."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sized
from functools import partial, wraps
from itertools import accumulate
from typing import Any

import torch
from sentence_transformers import SentenceTransformer, SparseEncoder
from sentence_transformers.base.model import BaseModel

from ..modeling.cpu.streams import open_streams
from ..modeling.fallback import FASTER_PATH, or_stock
from ..modeling.optimize import optimize
from ..modeling.stock_path import stock_reason
from ..utils.checks import checked_count
from ..utils.compat import CALL_STEPS, input_length, is_served_by_ranks, overrides, place_modules, stock_sparse_encode
from ..utils.switches import default_max_batch_tokens
from .executors.cpu import use_streams
from .executors.gpu import use_pipeline
from .stock_arguments import BUDGET_HELP, named_arguments, with_added_help, with_default_batch_size

# On fewer characters, checking the model would cost more than the speed-ups gain.
_FEWEST_ON_CPU, _FEWEST_ON_GPU = 1000, 1 << 16
_TWO_BATCHES = 64
_NOT_RUN = object()


def run_plain(stock: Callable[..., Any], model: BaseModel, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a stock method, with the speed-ups where they apply. Its options and outputs stay stock's."""
    if (budget := kwargs.pop("max_batch_tokens", None)) is not None:
        budget = checked_count("max_batch_tokens", budget)
    given = named_arguments(stock, args, kwargs)
    inputs = given.get("inputs", given.get("sentences"))
    as_stock = partial(stock, model, *args, **kwargs)
    try:
        applies = not overrides(model, *CALL_STEPS) and _has_work(model, inputs, budget) and _is_usual(model, given)
    except Exception:  # stock reports what is wrong with the arguments
        applies = False
    if not applies:
        return as_stock()
    default_max_batch_tokens()  # a bad value is the user's to hear of
    result = or_stock(model, FASTER_PATH, partial(_run_fast, stock, model, args, kwargs, budget), as_stock)
    return as_stock() if result is _NOT_RUN else result


def _run_fast(
    stock: Callable[..., Any], model: BaseModel, args: Any, kwargs: dict[str, Any], budget: int | None
) -> Any:
    if stock_reason(model):
        return _NOT_RUN
    place_modules(model)
    output_value = named_arguments(stock, args, kwargs).get("output_value", "sentence_embedding")
    optimizations = optimize(model.eval())
    with open_streams(model.device) as streams:
        fast = optimizations.for_inference(
            divide=True,
            pooled_only=output_value == "sentence_embedding",
            max_tokens=budget,
            streams=1 if streams is None else streams.count,
            measures=True,
        )
        if fast is model:
            return _NOT_RUN
        if streams is not None:
            use_streams(fast, model, streams)
        if model.device.type != "cpu" and isinstance(model, SentenceTransformer):
            use_pipeline(fast, model, budget)
            kwargs = with_default_batch_size(stock, args, kwargs)
        return stock(fast, *args, **kwargs)


def _has_work(model: BaseModel, inputs: Any, budget: int | None) -> bool:
    if isinstance(inputs, str | Mapping) or not isinstance(inputs, Sized) or getattr(inputs, "ndim", 1) == 0:
        return False
    if len(inputs) < 2 or model.is_singular_input(inputs):
        return False
    if budget is not None or not isinstance(inputs, list | tuple):
        return True
    characters = next((total for total in accumulate(map(input_length, inputs)) if total >= _FEWEST_ON_CPU), 0)
    if not characters or model.device.type == "cpu":
        return characters > 0
    return len(inputs) > _TWO_BATCHES or any(total >= _FEWEST_ON_GPU for total in accumulate(map(input_length, inputs)))


def _is_usual(model: BaseModel, given: Mapping[str, Any]) -> bool:
    """Whether the call runs here, on the model as it was probed, and returns nothing from padded positions."""
    if given.get("pool") is not None or is_served_by_ranks(model):
        return False
    if given.get("output_value", "sentence_embedding") not in ("sentence_embedding", "token_embeddings"):
        return False
    if any(given.get(name) for name in ("processing_kwargs", "output_attentions")):
        return False
    device = given.get("device")
    return device is None or (not isinstance(device, list) and torch.empty(0, device=device).device == model.device)


@wraps(stock_sparse_encode)
def sparse_encode(self: SparseEncoder, *args: Any, **kwargs: Any) -> Any:
    return run_plain(stock_sparse_encode, self, args, kwargs)


sparse_encode.__doc__ = with_added_help(stock_sparse_encode, BUDGET_HELP)
