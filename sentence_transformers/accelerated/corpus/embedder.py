"""`Embedder`: this package's batching and runtimes, as a callable for Ray Data's `map_batches`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from sentence_transformers import SentenceTransformer

from ..encoding.batching import windows_of
from ..encoding.encoder import Runtime
from ..encoding.engines.local import Job
from ..encoding.engines.pool import Pool, in_process
from ..encoding.quantization import needs_ranges
from ..jobs.loading import load_model
from ..readers.column_types import EMBEDDING, embedding_column
from ..readers.documents import joined_text, names_of
from ..readers.formats.source import places_of
from ..storage.folder import Location
from .vectors import Converter, precision_of, prompted_call


class Embedder:
    """Adds an `embedding` column to a batch: a dict of arrays, an Arrow table or a DataFrame.

    The model is loaded once, and runs in this process. The arguments are those of `encode_corpus`, but int8 needs
    `ranges`, since no actor sees the whole corpus. With `keep_columns`, the other columns are dropped.
    """

    def __init__(
        self,
        model: SentenceTransformer | Location,
        text_columns: str | Sequence[str] | None = None,
        prompt: str | None = None,
        dtype: str = "float32",
        *,
        keep_columns: str | Sequence[str] | None = None,
        prompt_name: str | None = None,
        encode_as: Literal["query", "document"] = "document",
        truncate_dim: int | None = None,
        normalize_embeddings: bool = False,
        ranges: np.ndarray | None = None,
        runtime: Location = "torch",
        device: str | None = None,
        batch_size: int | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self._texts = names_of("text_columns", text_columns) or ["text"]
        self._kept = None if keep_columns is None else names_of("keep_columns", keep_columns)
        if needs_ranges(precision := precision_of(dtype)) and ranges is None:
            raise ValueError(f"dtype {dtype} needs ranges=, so that all actors quantise alike.")
        chosen = Runtime(runtime)
        encoder = load_model(model, trust_remote_code, device=device if chosen.is_torch else "cpu")
        encoder = encoder if device is None else encoder.to(device)
        options: dict[str, Any] = {"precision": precision, "ranges": ranges, "truncate_dim": truncate_dim}
        options |= {"prompt": prompt, "prompt_name": prompt_name, "normalize_embeddings": normalize_embeddings}
        options |= {} if batch_size is None else {"batch_size": batch_size}
        self._call = prompted_call(
            encoder, Pool(encoder, None, chosen, in_process(encoder, chosen)), encode_as, options
        )
        self._convert, self._dtype = Converter(dtype, self._call.ranges), dtype

    def __call__(self, batch: Any) -> Any:
        is_arrow = isinstance(batch, pa.Table | pa.RecordBatch)
        names = list(batch.column_names if is_arrow else batch)

        def found(columns: Sequence[str]) -> list[str]:
            return [names[place or 0] for place in places_of(names, columns, (), "The batch")]

        vectors = self._encode([_values(batch[name]) for name in found(self._texts)])
        kept = [name for name in (names if self._kept is None else found(self._kept)) if name != EMBEDDING]
        if is_arrow:
            return batch.select(kept).append_column(EMBEDDING, embedding_column(vectors))
        if isinstance(batch, Mapping):
            return {**{name: batch[name] for name in kept}, EMBEDDING: vectors}
        return batch[kept].assign(**{EMBEDDING: list(vectors)})

    def _encode(self, columns: list[list[Any]]) -> np.ndarray:
        texts: list[str] = []
        try:
            for parts in zip(*columns):
                texts.append(joined_text(parts, self._texts))
        except ValueError as error:
            raise ValueError(f"In row {len(texts)} of the batch, {error}") from None
        if not texts:
            return self._call.no_rows().astype(np.float16) if self._dtype == "float16" else self._call.no_rows()
        with self._call.engine() as engine:
            results = engine.run(windows_of(texts), Job(self._call.options))
            return np.concatenate([self._convert(window, vectors) for window, vectors in results])


def _values(column: Any) -> list[Any]:
    """Return Python values, with None for pandas' ways of writing null."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column.to_pylist()
    try:
        return pa.array(column, from_pandas=True).to_pylist()
    except (pa.ArrowTypeError, pa.ArrowInvalid):  # values of several kinds, such as a year among titles
        return [pa.scalar(value, from_pandas=True).as_py() for value in column]
