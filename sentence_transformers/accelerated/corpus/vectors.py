"""Encoding the documents that lack a vector, in the output's type."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
from sentence_transformers import SentenceTransformer

from ..encoding.api import streaming_call
from ..encoding.batching import Window
from ..encoding.call import Call
from ..encoding.engines.local import Engine, Job
from ..encoding.quantization import quantized
from ..encoding.streaming import Quantizer
from ..jobs.loading import default_prompt
from ..modeling.tokenizing.batch import are_truncated
from ..readers.column_types import embedding_column
from ..readers.documents import DocumentReader, Documents
from ..readers.shards import Shard
from .index import Index
from .parts import PartWriter, with_vectors

DTYPES = ("float32", "float16", "int8", "uint8", "binary", "ubinary")
_WINDOW_SECONDS, _WINDOW_CHARACTERS = 20, 1 << 25


def precision_of(dtype: str) -> str:
    """Return upstream's `precision` for an output type."""
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}.")
    return "float32" if dtype == "float16" else dtype


def prompted_call(
    model: SentenceTransformer, pool: Any, encode_as: str, options: dict[str, Any], recorded: str | None = None
) -> Call:
    """Return the encoding call. Unless `options` name a prompt, it has the `recorded` one, or else the model's."""
    call = streaming_call(model, pool, encode_as, options)
    if options["prompt"] is not None or options["prompt_name"] is not None or encode_as is None:
        return call
    prompt = default_prompt(model, encode_as) if recorded is None else recorded
    if prompt == (call.options.prompt or ""):  # a subclass's method may have its own default for a prompt of None
        return call
    return streaming_call(model, pool, encode_as, options | {"prompt": prompt})


class Converter:
    """Turns a window's vectors into the output's type, and refuses any that is not finite.

    It warns of clipping, unless the ranges are `checked` against the corpus in another way.
    """

    def __init__(self, dtype: str, ranges: np.ndarray | None, checked: bool = False) -> None:
        self._dtype, self._ranges = dtype, ranges
        self._quantize = None if checked else Quantizer(precision_of(dtype), ranges)

    def __call__(self, window: Window, vectors: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            vectors = vectors.astype(np.float16 if self._dtype == "float16" else np.float32)  # and never shared memory
        if not (finite := np.isfinite(vectors).all(axis=1)).all():
            text = window.texts[int(finite.argmin())]
            raise ValueError(f"The vector of the text {text!r:.80} is not finite in {vectors.dtype}.")
        if self._quantize is None:
            return quantized(vectors, precision_of(self._dtype), self._ranges)
        return self._quantize(window, vectors)


def missing_documents(index: Index, rank: int, shards: Sequence[Shard], reader: DocumentReader) -> Iterator[Documents]:
    """Read again the shards that have texts to encode, up to the last such text. The scan has reported the faults."""
    missing = index.missing_rows(rank)
    for shard in (shard for shard in shards if shard.number in missing):
        wanted = missing[shard.number]
        with closing(reader.documents(shard, lambda _: None, is_needed=wanted.may_have_any)) as batches:
            for documents in batches:
                rows = np.flatnonzero(wanted.has(documents.positions))
                if len(rows):
                    yield documents if len(rows) == len(documents.texts) else documents.take(rows)
                if documents.positions[-1] >= wanted.last:
                    break


class _Windows:
    """Cuts documents into windows, which start small and grow for as long as a kill would cost little."""

    def __init__(self, call: Call) -> None:
        self._rows, self._most = call.first_window_rows, call.window_rows
        self.pending: deque[list[tuple[int, pa.Table]]] = deque()  # each window's keys, with their first positions

    def of(self, batches: Iterable[Documents]) -> Iterator[Window]:
        window, keys, characters, began = Window(0, []), [], 0, time.monotonic()
        for documents in batches:
            start = 0
            while start < len(documents.texts):
                texts = documents.texts[start : start + max(1, self._rows - len(window.texts))]
                keys.append((int(documents.positions[start]), documents.table[start : start + len(texts)]))
                window.texts.extend(texts)
                start += len(texts)
                characters += sum(map(len, texts)) + keys[-1][1].nbytes
                if len(window.texts) >= self._rows or characters >= _WINDOW_CHARACTERS:
                    self.pending.append(keys)
                    yield window
                    if time.monotonic() - began < _WINDOW_SECONDS / 4:
                        self._rows = min(2 * self._rows, self._most)
                    window, keys = Window(window.first + len(window.texts), []), []
                    characters, began = 0, time.monotonic()
        if keys:
            self.pending.append(keys)
            yield window


def encode_documents(
    call: Call,
    engine: Engine,
    batches: Iterable[Documents],
    convert: Converter,
    writer: PartWriter,
    on_done: Callable[[int], Any],
) -> None:
    windows, options = _Windows(call), call.options
    try:
        with closing(engine.run(windows.of(batches), Job(options, call.chunk_size, on_done))) as results:
            for window, vectors in results:
                embedding, start = embedding_column(convert(window, vectors)), 0
                truncated = pa.array(are_truncated(call.model, window.texts, options.prompt, options.extra))
                keys = windows.pending.popleft()
                tables = []
                for _, table in keys:
                    rows = slice(start, start := start + len(table))
                    tables.append(with_vectors(table, embedding[rows], truncated[rows]))
                writer.add(tables, keys[0][0])
    finally:  # also after an error or Ctrl-C
        writer.flush()
