"""Hashes of training rows, by which ranks compare their data and a resumed run recognises its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import xxhash
from sentence_transformers.base.data_collator import DEFAULT_LABEL_COLUMNS

from ..digests import digest_bytes, digest_items, item_id
from ..utils.compat.data_loading import table_rows
from .arrow import count_list_items, in_dataset_order

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import Dataset

SAMPLED_ROWS = 4096
_ROWS_AT_ONCE = 4096
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_NO_TEXT_COLUMNS = (*DEFAULT_LABEL_COLUMNS, "dataset_name")


def row_id(row: object) -> int:
    """Hash a `Row` or an `InputExample` by its strings and its numeric label, or a bare text or class number."""
    if isinstance(row, str | np.integer):
        return item_id(str(row))
    texts = getattr(row, "texts", None) or ()
    strings = [text for text in texts if isinstance(text, str)]
    label = getattr(row, "label", None)
    number = float(label) if isinstance(label, int | float | np.number) else None
    return item_id(repr((strings, number)))


def extend_running_hash(running_hash: int, rows: Iterable[object]) -> int:
    """Add rows to a running hash, which does not depend on how many are added at once."""
    for row in rows:
        running_hash = (running_hash * 1_000_003 + row_id(row)) % 2**61
    return running_hash


@dataclass(frozen=True)
class RowHashes:
    """Hashes of each row's first text, second text, further texts and label."""

    first: np.ndarray
    second: np.ndarray
    rest: np.ndarray
    label: np.ndarray

    def __len__(self) -> int:
        return len(self.first)

    @property
    def rows(self) -> np.ndarray:
        """The hash of each whole row."""
        return combine_hashes(self.first, self.second, self.rest, self.label)

    def sample(self) -> RowHashes:
        """Return the hashes of at most `SAMPLED_ROWS` rows, drawn with a fixed seed."""
        places = np.random.RandomState(0).permutation(len(self))[:SAMPLED_ROWS]
        return RowHashes(self.first[places], self.second[places], self.rest[places], self.label[places])

    @classmethod
    def of_rows(cls, rows: Iterable[object]) -> RowHashes:
        """Hash `InputExample`s, records or bare texts."""
        table = np.array([_hash_row_parts(row) for row in rows], np.uint64).reshape(-1, 4)
        first, second, rest, label = table.T
        return cls(first, second, rest, label)

    @classmethod
    def of_dataset(cls, dataset: Dataset) -> RowHashes:
        """Hash the rows of a `Dataset` as they are stored, before any transform."""
        absent = np.zeros(len(dataset), np.uint64)
        columns = {name: _hash_column(dataset, name) for name in dataset.column_names}
        label_name = _find_label_column(columns)
        label = absent if label_name is None else columns.pop(label_name)
        first, second, *rest = [*columns.values(), absent, absent]
        return cls(first, second, combine_hashes(absent, *rest), label)


def _find_label_column(record: Mapping[str, object]) -> str | None:
    return next((name for name in DEFAULT_LABEL_COLUMNS if name in record), None)


def _hash_row_parts(row: object) -> list[int]:
    """Return the row's hashes, in the order of the fields of `RowHashes`."""
    if isinstance(row, Mapping):
        label_name = _find_label_column(row)
        label = None if label_name is None else row[label_name]
        texts = [value for name, value in row.items() if name not in _NO_TEXT_COLUMNS]
    else:
        label = getattr(row, "label", None)
        texts = list(getattr(row, "texts", None) or [row])
    first, second, *rest = [*texts, None, None]
    number = float(label) if isinstance(label, Real) else None
    return [item_id(first), item_id(second), item_id(rest), item_id(number)]


def dataset_digest(dataset: Dataset, columns: Sequence[str]) -> str:
    """Hash these columns of a `Dataset` in the order of its rows, however they are stored, before any transform."""
    return digest_items(digest_bytes(_hash_column(dataset, name).data) for name in columns)


def combine_hashes(*parts: np.ndarray) -> np.ndarray:
    """Hash several arrays of hashes, element by element, into one."""
    total = np.zeros(len(parts[0]), np.uint64)
    for part in parts:
        total = (total + part.astype(np.uint64) + np.uint64(1)) * _MULTIPLIER
        total ^= total >> np.uint64(29)
    return total


def _hash_column(dataset: Dataset, name: str) -> np.ndarray:
    """Return a uint64 for each row's value in a column of a `Dataset`."""
    if len(dataset) == 0:
        return np.zeros(0, np.uint64)
    parts = []
    is_small_selection = len(dataset) < len(dataset.data) // 32 and table_rows(dataset) is not None
    if is_small_selection:
        for table in dataset.with_format("arrow", columns=[name]).iter(_ROWS_AT_ONCE):
            parts += [_hash_values(chunk) for chunk in table[name].chunks]
        return np.concatenate(parts)
    for chunk in dataset.data.column(name).chunks:
        parts += [_hash_values(chunk.slice(start, _ROWS_AT_ONCE)) for start in range(0, len(chunk), _ROWS_AT_ONCE)]
    return in_dataset_order(np.concatenate(parts), dataset)


def _hash_values(values: pa.Array) -> np.ndarray:
    import pyarrow as pa

    kind = values.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_binary(kind):
        return _hash_each(values.cast(pa.large_binary()).fill_null(b"").to_pylist())
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return values.to_numpy(zero_copy_only=False).astype(np.float64).view(np.uint64)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return _hash_lists(values)
    return _hash_each([repr(value).encode() for value in values.to_pylist()])


def _hash_each(encoded: list[bytes]) -> np.ndarray:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(encoded))


def _hash_lists(lists: pa.Array) -> np.ndarray:
    """Hash each item together with its place in its list, and add up the hashes of each list."""
    import pyarrow.compute as pc

    lengths = count_list_items(lists).astype(np.int64)
    ends = lengths.cumsum()
    starts = ends - lengths
    items = _hash_values(pc.list_flatten(lists))
    places = np.arange(len(items)) - np.repeat(starts, lengths)
    running_sums = np.concatenate([np.zeros(1, np.uint64), combine_hashes(items, places).cumsum()])
    return running_sums[ends] - running_sums[starts]
