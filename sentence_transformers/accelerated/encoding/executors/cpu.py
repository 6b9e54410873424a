"""Dividing one plain `encode` or `predict` between two streams on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from sentence_transformers.base.model import BaseModel
from torch import Tensor, nn
from tqdm.auto import tqdm

from ...modeling.cpu.streams import Streams
from ...modeling.hooks import has_user_hooks
from ...modeling.tokenizing.batch import tokenize
from ...utils.compat import INFERENCE_METHOD, input_length

_SMALLEST_CHUNK, _LARGEST_CHUNK = 1000, 8192  # in characters, like all sizes here
# Each stream has a heap of its own. Together they need about the memory of one padded batch of this size.
_FEWEST_CHARACTERS = 20_000
_ELEMENTWISE = (nn.Identity, nn.Sigmoid, nn.Tanh)


def use_streams(fast: BaseModel, model: BaseModel, streams: Streams) -> None:
    """Make a shallow copy of a model, whose padding is inert, run its batches on the streams."""
    if (stock := getattr(fast, INFERENCE_METHOD, None)) is not None:
        longest = 5 * (fast.max_seq_length or np.inf)  # about the characters that truncation leaves
        vars(fast)[INFERENCE_METHOD] = partial(_inference, stock, streams, longest)
        vars(fast)["preprocess"] = partial(tokenize, model)


def _inference(stock: Callable[..., Any], streams: Streams, longest: float, inputs: list[Any], **options: Any) -> Any:
    lengths = [int(max(1, min(input_length(item), longest))) for item in inputs]
    stocks_largest = min(len(inputs), options["batch_size"]) * max(lengths, default=0)
    if stocks_largest < _FEWEST_CHARACTERS or not _may_be_regrouped(inputs, options.get("activation_fn")):
        return stock(inputs, **options)
    chunks, rows = chunks_for_streams(lengths, options["batch_size"]), [None] * len(inputs)

    def run(chunk: list[int]) -> Any:
        own = {"batch_size": len(chunk), "show_progress_bar": False}
        return stock([inputs[row] for row in chunk], **options | own)

    parts = zip(chunks, streams.map(run, chunks))
    for chunk, part in tqdm(parts, "Batches", len(chunks), disable=not options["show_progress_bar"]):
        for row, item in zip(chunk, part, strict=True):
            rows[row] = item
    return torch.stack(rows) if isinstance(part, Tensor) else rows  # type: ignore[arg-type]


def _may_be_regrouped(inputs: list[Any], activation: Any) -> bool:
    """Dicts may name routes that cannot share a batch, and an activation may be a softmax over the documents."""
    if activation is not None and (type(activation) not in _ELEMENTWISE or has_user_hooks(nn.Sequential(activation))):
        return False
    if all(isinstance(item, str) for item in inputs):
        return True
    return all(isinstance(item, list | tuple) and all(isinstance(text, str) for text in item) for item in inputs)


def chunks_for_streams(lengths: Sequence[int], batch_size: int) -> list[list[int]]:
    """Cut the rows, longest first, into chunks that are no larger with their padding than stock's first batch."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    most, left, start, chunks = min(_LARGEST_CHUNK, batch_size * max(lengths)), sum(lengths), 0, []
    while start < len(order):
        size = min(most, max(_SMALLEST_CHUNK, left // 3))  # small ones last, so that the streams end together
        chunks.append(order[start : start + max(1, size // lengths[order[start]])])
        start, left = start + len(chunks[-1]), left - sum(lengths[row] for row in chunks[-1])
    return chunks
