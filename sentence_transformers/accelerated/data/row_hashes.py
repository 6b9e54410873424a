"""Hashes of a data set's rows, by which ranks compare their data and a resumed run recognises its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from ..digests import digest_bytes, digest_items
from ..utils.compat import table_rows

_ROWS_AT_ONCE = 4096
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def dataset_digest(dataset: Any, columns: Sequence[str]) -> str:
    """Hash these columns of a `Dataset` in the order of its rows, however they are stored, before any transform."""
    return digest_items(digest_bytes(column_hashes(dataset, name).data) for name in columns)


def column_hashes(dataset: Any, name: str) -> np.ndarray:
    """Return a uint64 for each row's value in a column of a `Dataset`."""
    if not len(dataset):
        return np.zeros(0, np.uint64)
    rows = table_rows(dataset)
    if rows is not None and len(rows) < len(dataset.data) // 32:  # a small selection from a large table
        tables = dataset.with_format("arrow", columns=[name]).iter(_ROWS_AT_ONCE)
        return np.concatenate([_hashes(chunk) for table in tables for chunk in table[name].chunks])
    parts = []
    for chunk in dataset.data.column(name).chunks:
        parts += [_hashes(chunk.slice(start, _ROWS_AT_ONCE)) for start in range(0, len(chunk), _ROWS_AT_ONCE)]
    hashes = np.concatenate(parts)
    return hashes if rows is None else hashes[rows]


def combined(*parts: np.ndarray) -> np.ndarray:
    """Hash several arrays of hashes, element by element, into one."""
    total = np.zeros(len(parts[0]), np.uint64)
    for part in parts:
        total = (total + part.astype(np.uint64) + np.uint64(1)) * _MULTIPLIER
        total ^= total >> np.uint64(29)
    return total


def _hashes(values: Any) -> np.ndarray:
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = values.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_binary(kind):
        encoded = values.cast(pa.large_binary()).fill_null(b"").to_pylist()
        return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(values))
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return values.to_numpy(zero_copy_only=False).astype(np.float64).view(np.uint64)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy().astype(np.int64)
        ends = lengths.cumsum()
        items = _hashes(pc.list_flatten(values))
        places = np.arange(len(items)) - np.repeat(ends - lengths, lengths)
        sums = np.concatenate([np.zeros(1, np.uint64), combined(items, places).cumsum()])
        return sums[ends] - sums[ends - lengths]
    described = (repr(value).encode() for value in values.to_pylist())
    return np.fromiter(map(xxhash.xxh3_64_intdigest, described), np.uint64, len(values))
