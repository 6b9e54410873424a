"""Encoding texts on a GPU so that the host stays ahead of it.

A thread tokenises and pins the next batches, the vectors come back asynchronously, and the host waits for the device
once for thousands of texts.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from ...modeling.branches import hidden_size
from ...modeling.features import Features, padded_rows, pinned, put_rows, real_span, take, to_device
from ...modeling.tokenizing.batch import tokenize
from ...utils.checks import is_out_of_memory
from ...utils.compat import INFERENCE_METHOD
from ...utils.switches import default_max_batch_tokens
from ..stock_arguments import is_default

_VALUES = 1 << 25  # in a batch's hidden states, which fill a large GPU and need about 1 GB with the layers' own
_FIRST_BLOCK, _LARGEST_BLOCK = 1 << 16, 1 << 19  # characters that are tokenised at a time
_ROWS_TO_COPY = 8192


@dataclass(frozen=True)
class Pipeline:
    """One call's way through a model whose padding is inert."""

    model: Any  # tokenises
    fast: Any  # its copy with the speed-ups
    batch_size: int
    max_tokens: int | None
    prompt: str | None
    truncate_dim: int | None
    normalize: bool
    extra: dict[str, Any]

    def run(self, texts: Sequence[str], to_host: bool, show_progress_bar: bool = False) -> Tensor:
        """Return the sentence embeddings, on the CPU or on the model's device."""
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        order = np.argsort(-lengths, kind="stable")
        result, device = _Result(order, to_host), self.model.device
        blocks = [[texts[row] for row in rows] for rows in self._blocks(order, lengths)]
        bar = tqdm(total=len(texts), desc="Encoding", unit="text", disable=not show_progress_bar)
        with bar, ThreadPoolExecutor(1, "tokenize") as thread:
            batches = self._batches(blocks[0], device)
            for block, following in pairwise([*blocks, []]):
                # At interpreter shutdown an executor refuses work.
                ahead = (
                    following and threading.main_thread().is_alive() and thread.submit(self._batches, following, device)
                )
                for batch in batches:
                    result.add(self._within_memory(batch, device))
                bar.update(len(block))
                batches = ahead.result() if ahead else self._batches(following, device) if following else []
        return result.finished()

    def _blocks(self, order: np.ndarray, lengths: np.ndarray) -> Iterator[list[int]]:
        """Cut the rows into blocks that start small, so that the device soon has work."""
        longest, start, size = 5 * (self.model.max_seq_length or np.inf), 0, _FIRST_BLOCK
        unit = 1 if is_default(self.batch_size) else self.batch_size
        while start < len(order):
            rows = size // int(min(longest, max(16, lengths[order[start]])))
            yield order[start : (start := start + max(1, rows // unit) * unit)].tolist()
            size = min(2 * size, _LARGEST_BLOCK)

    def _batches(self, texts: list[str], device: torch.device) -> list[Features]:
        features = tokenize(self.model, texts, self.prompt, **self.extra)
        if not padded_rows(features):  # as from a router's static embeddings
            pieces = (texts[start : start + self.batch_size] for start in range(0, len(texts), self.batch_size))
            return [tokenize(self.model, piece, self.prompt, **self.extra) for piece in pieces]
        rows, mask = len(texts) if is_default(self.batch_size) else self.batch_size, features["attention_mask"]
        budget = self.max_tokens or default_max_batch_tokens()
        if budget or is_default(self.batch_size):
            rows = min(rows, max(1, (budget or _VALUES // hidden_size(self.model)) // mask.shape[1]))
        if is_default(self.batch_size):
            rows = -(-len(texts) // -(-len(texts) // rows))  # of equal size
        parts = (slice(start, start + rows) for start in range(0, len(texts), rows))
        return [pinned(_rows_of(features, part), device) for part in parts]

    def _within_memory(self, batch: Features, device: torch.device) -> Tensor:
        """Run a batch, and halve it for as long as it runs out of memory."""
        rows = padded_rows(batch) or 1
        try:
            vectors = self.fast(to_device(dict(batch), device), **self.extra)["sentence_embedding"]
            vectors = vectors[..., : self.truncate_dim]
            return F.normalize(vectors, dim=1) if self.normalize else vectors
        except Exception as error:
            if rows == 1 or not is_out_of_memory(error):
                raise
        # Outside the `except` block, whose traceback still holds the failed pass's tensors.
        halves = (take(batch, half) for half in (range(rows // 2), range(rows // 2, rows)))
        return torch.cat([self._within_memory(half, device) for half in halves])


def _rows_of(features: Features, rows: slice) -> Features:
    span = real_span(features["attention_mask"][rows])
    return {
        key: value[rows, span].contiguous() if isinstance(value, Tensor) else value for key, value in features.items()
    }


class _Result:
    """Puts vectors in their rows. One copy to the host is under way while the device works on the next vectors."""

    def __init__(self, order: np.ndarray, to_host: bool) -> None:
        self._order, self._to_host = torch.from_numpy(order), to_host
        self._vectors: Tensor | None = None
        self._parts: list[Tensor] = []
        self._held = self._placed = 0
        self._copy: tuple[Tensor, Any] | None = None

    def add(self, vectors: Tensor) -> None:
        self._parts.append(vectors)
        self._held += len(vectors)
        if self._held >= _ROWS_TO_COPY:
            self._send()

    def _send(self) -> None:
        vectors, self._parts, self._held = torch.cat(self._parts), [], 0
        self._receive()
        if self._to_host and vectors.is_cuda:
            self._copy = vectors.to("cpu", non_blocking=True), torch.cuda.current_stream(vectors.device).record_event()
        else:
            self._place(vectors.cpu() if self._to_host else vectors)

    def _receive(self) -> None:
        if self._copy is not None:
            (vectors, arrived), self._copy = self._copy, None
            arrived.synchronize()
            self._place(vectors)

    def _place(self, vectors: Tensor) -> None:
        if self._vectors is None:
            self._vectors = torch.empty(
                len(self._order), *vectors.shape[1:], dtype=vectors.dtype, device=vectors.device
            )
        rows = {"rows": self._order[self._placed : self._placed + len(vectors)]}
        put_rows(self._vectors, to_device(rows, vectors.device)["rows"], vectors)
        self._placed += len(vectors)

    def finished(self) -> Tensor:
        if self._parts:
            self._send()
        self._receive()
        assert self._vectors is not None
        return self._vectors


def use_pipeline(fast: Any, model: Any, max_tokens: int | None) -> None:
    """Make a shallow copy of a SentenceTransformer send plain texts through a `Pipeline`."""
    if (stock := getattr(fast, INFERENCE_METHOD, None)) is None:
        return

    def inference(inputs: list[Any], **options: Any) -> Any:
        if options["output_value"] != "sentence_embedding" or not all(isinstance(text, str) for text in inputs):
            return stock(inputs, **options)
        names = ("prompt", "truncate_dim", "normalize_embeddings", "batch_size", "save_to_cpu", "show_progress_bar")
        prompt, width, normalize, batch_size, to_host, shown = (options.pop(name) for name in names)
        extra = {name: value for name, value in options.items() if name not in ("output_value", "device")}
        return Pipeline(model, fast, batch_size, max_tokens, prompt, width, normalize, extra).run(
            inputs, to_host, shown
        )

    vars(fast)[INFERENCE_METHOD] = inference
