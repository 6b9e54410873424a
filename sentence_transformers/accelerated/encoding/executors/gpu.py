"""The executor for GPUs, which keeps the host ahead of the device.

A thread tokenises and pins the next batches, the vectors come back asynchronously, and the host waits for the device
once for thousands of texts.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.model import BaseModel
from torch import Tensor
from tqdm.auto import tqdm

from ...modeling.branches import hidden_size
from ...modeling.features import (
    Features,
    copy_to_device,
    count_padded_rows,
    pin_features,
    put_rows,
    real_span,
    take_rows,
    to_device,
)
from ...modeling.tokenizing.batch import tokenize
from ...utils.compat.upstream import INFERENCE_METHOD
from ...utils.switches import default_max_batch_tokens
from ..batching import longest_read_characters
from ..options import EncodeOptions
from ..outputs import to_array
from ..stock_arguments import is_default_batch_size
from .base import run_within_memory

# A batch with so many values in its hidden states fills a large GPU, and needs about 1 GB with the layers' own.
_HIDDEN_VALUES = 1 << 25
# A block is the texts that are tokenised at a time. These sizes are in characters.
_FIRST_BLOCK = 1 << 16
_LARGEST_BLOCK = 1 << 19

_ROWS_TO_COPY = 8192


class GpuExecutor:
    """Encodes texts on a GPU, tokenising the next batches while the device works."""

    on_gpu = True

    def __init__(self, model: BaseModel, optimized: BaseModel, max_batch_tokens: int | None) -> None:
        self.optimized = optimized
        self._model = model
        self._max_batch_tokens = max_batch_tokens  # for stock's loop, which has no such argument

    def embed(self, texts: list[str], options: EncodeOptions) -> np.ndarray:
        return to_array(self._embed(texts, options, to_host=True, show_progress_bar=False))

    def replace_batch_loop(self) -> None:
        """Take over the sentence embeddings of texts from stock's loop, which keeps all other work."""
        stock_loop = getattr(self.optimized, INFERENCE_METHOD, None)
        if stock_loop is not None and isinstance(self._model, SentenceTransformer):
            vars(self.optimized)[INFERENCE_METHOD] = partial(self._inference, stock_loop)

    def _inference(self, stock_loop: Callable[..., Tensor], inputs: list[Any], **arguments: Any) -> Tensor:
        if arguments["output_value"] != "sentence_embedding" or not all(isinstance(text, str) for text in inputs):
            return stock_loop(inputs, **arguments)
        arguments.pop("device", None)
        to_host = arguments.pop("save_to_cpu")
        show_progress_bar = arguments.pop("show_progress_bar")
        options = EncodeOptions(
            prompt=arguments.pop("prompt"),
            batch_size=arguments.pop("batch_size"),
            output_value=arguments.pop("output_value"),
            normalize_embeddings=arguments.pop("normalize_embeddings"),
            truncate_dim=arguments.pop("truncate_dim"),
            extra=arguments,
            max_batch_tokens=self._max_batch_tokens,
        )
        return self._embed(inputs, options, to_host, show_progress_bar)

    def _embed(self, texts: list[str], options: EncodeOptions, to_host: bool, show_progress_bar: bool) -> Tensor:
        """Return the sentence embeddings, on the host or on the model's device."""
        device = self._model.device
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        order = np.argsort(-lengths, kind="stable")
        blocks = [[texts[row] for row in rows] for rows in self._plan_blocks(order, lengths, options.batch_size)]
        tokenize_block = partial(self._tokenize_block, options=options, device=device)
        collector = _VectorCollector(order, to_host)
        bar = tqdm(total=len(texts), desc="Encoding", unit="text", disable=not show_progress_bar)
        with bar, ThreadPoolExecutor(1, "tokenize") as thread:
            for block, batches in zip(blocks, _tokenize_ahead(tokenize_block, blocks, thread)):
                for batch in batches:
                    collector.add(self._embed_batch(batch, options, device))
                bar.update(len(block))
        return collector.finish()

    def _plan_blocks(self, order: np.ndarray, lengths: np.ndarray, batch_size: int) -> Iterator[list[int]]:
        """Cut the rows into blocks that start small, so that the device soon has work."""
        longest = longest_read_characters(self._model)
        multiple = 1 if is_default_batch_size(batch_size) else batch_size
        characters = _FIRST_BLOCK
        start = 0
        while start < len(order):
            row_length = int(min(longest, max(16, lengths[order[start]])))
            fitting = characters // row_length
            end = start + max(1, fitting // multiple) * multiple
            yield order[start:end].tolist()
            start = end
            characters = min(2 * characters, _LARGEST_BLOCK)

    def _tokenize_block(self, texts: list[str], options: EncodeOptions, device: torch.device) -> list[Features]:
        """Tokenise a block, and cut it into batches in pinned memory."""
        features = tokenize(self._model, texts, options.prompt, **options.extra)
        if not count_padded_rows(features):  # as from a router's static embeddings
            size = options.batch_size
            batches = [texts[start : start + size] for start in range(0, len(texts), size)]
            return [tokenize(self._model, batch, options.prompt, **options.extra) for batch in batches]
        size = self._rows_per_batch(len(texts), features["attention_mask"].shape[1], options)
        slices = [slice(start, start + size) for start in range(0, len(texts), size)]
        return [pin_features(_slice_rows(features, rows), device) for rows in slices]

    def _rows_per_batch(self, rows: int, tokens_per_row: int, options: EncodeOptions) -> int:
        """Follow the user's batch size and token budget. Without a batch size, make large batches of equal size."""
        budget = options.max_batch_tokens or default_max_batch_tokens()
        if not is_default_batch_size(options.batch_size):
            if not budget:
                return options.batch_size
            return min(options.batch_size, max(1, budget // tokens_per_row))
        if not budget:
            budget = _HIDDEN_VALUES // hidden_size(self._model)
        batches = math.ceil(rows / max(1, budget // tokens_per_row))
        return math.ceil(rows / batches)

    def _embed_batch(self, batch: Features, options: EncodeOptions, device: torch.device) -> Tensor:
        all_rows = range(count_padded_rows(batch) or 1)

        def embed_rows(rows: Sequence[int]) -> Tensor:
            features = dict(batch) if rows is all_rows else take_rows(batch, rows)
            outputs = self.optimized(to_device(features, device), **options.extra)
            return options.truncate_and_normalize(outputs["sentence_embedding"])

        parts = run_within_memory(embed_rows, all_rows)
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _tokenize_ahead(
    tokenize_block: Callable[[list[str]], list[Features]], blocks: list[list[str]], thread: ThreadPoolExecutor
) -> Iterator[list[Features]]:
    """Yield the batches of each block, while the thread tokenises the next block."""
    batches = tokenize_block(blocks[0])
    for next_block in blocks[1:]:
        if threading.main_thread().is_alive():
            next_batches = thread.submit(tokenize_block, next_block)
            yield batches
            batches = next_batches.result()
        else:  # at interpreter shutdown, a thread pool refuses work
            yield batches
            batches = tokenize_block(next_block)
    yield batches


def _slice_rows(features: Features, rows: slice) -> Features:
    """Take these rows, without the positions that are padding in all of them."""
    tokens = real_span(features["attention_mask"][rows])
    return {
        key: value[rows, tokens].contiguous() if isinstance(value, Tensor) else value for key, value in features.items()
    }


class _PendingCopy(NamedTuple):
    vectors: Tensor
    arrived: torch.cuda.Event


class _VectorCollector:
    """Puts vectors in their rows. One copy to the host is under way while the device works on the next vectors."""

    def __init__(self, order: np.ndarray, to_host: bool) -> None:
        self._order = torch.from_numpy(order)
        self._to_host = to_host
        self._unsent: list[Tensor] = []
        self._unsent_rows = 0
        self._copy: _PendingCopy | None = None
        self._result: Tensor | None = None
        self._placed_rows = 0

    def add(self, vectors: Tensor) -> None:
        self._unsent.append(vectors)
        self._unsent_rows += len(vectors)
        if self._unsent_rows >= _ROWS_TO_COPY:
            self._send()

    def finish(self) -> Tensor:
        if self._unsent:
            self._send()
        self._receive()
        assert self._result is not None
        return self._result

    def _send(self) -> None:
        vectors = torch.cat(self._unsent)
        self._unsent = []
        self._unsent_rows = 0
        self._receive()
        if not self._to_host:
            self._place(vectors)
        elif vectors.is_cuda:
            on_host = vectors.to("cpu", non_blocking=True)
            self._copy = _PendingCopy(on_host, torch.cuda.current_stream(vectors.device).record_event())
        else:
            self._place(vectors.cpu())

    def _receive(self) -> None:
        if self._copy is not None:
            self._copy.arrived.synchronize()
            self._place(self._copy.vectors)
            self._copy = None

    def _place(self, vectors: Tensor) -> None:
        if self._result is None:
            shape = (len(self._order), *vectors.shape[1:])
            self._result = torch.empty(shape, dtype=vectors.dtype, device=vectors.device)
        rows = self._order[self._placed_rows : self._placed_rows + len(vectors)]
        put_rows(self._result, copy_to_device(rows, vectors.device), vectors)
        self._placed_rows += len(vectors)
