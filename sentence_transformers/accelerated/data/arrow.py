"""What can be learnt about a `datasets.Dataset` from its Arrow table, without decoding its rows."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from ..digests import digest_bytes, digest_items
from ..distributed.process_group import ProcessGroup
from ..utils.compat.data_loading import dataset_fingerprint, table_rows

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import Dataset
    from datasets.table import Table

_SAMPLED_ROWS = 256
_ROWS_AT_ONCE = 1 << 14
_LONGEST = 1 << 16  # characters of a text that count towards its cost, whatever the model reads


def is_dataset(value: object, *class_names: str) -> bool:
    """Whether the value is of one of these classes of `datasets`, which need not be installed."""
    library = sys.modules.get("datasets")
    if library is None:
        return False
    return any(isinstance(value, getattr(library, name)) for name in class_names)


def has_transform(dataset: Dataset) -> bool:
    """Whether a user's function makes the rows as they are read. It may draw, so each row must be read only once."""
    if dataset.format["type"] != "custom":
        return False
    transform = dataset.format["format_kwargs"]["transform"]
    # Upstream's Trainer wraps the user's transform, if there is one, in a `partial` that adds the data set's name.
    wrapped_function = getattr(transform, "func", None)
    if getattr(wrapped_function, "__name__", "") == "add_dataset_name_transform":
        return transform.keywords.get("transform") is not None
    return True


def is_same_on_all_ranks(datasets: Sequence[Dataset], group: ProcessGroup) -> bool:
    """Compare the ranks' data. Files that all ranks map from one disk are only sampled, and all else is hashed."""

    def ranks_agree_on(describe: Callable[[Dataset], Iterator[str]]) -> bool:
        descriptions = chain.from_iterable(describe(dataset) for dataset in datasets)
        digests = group.all_gather_object(digest_items(descriptions))
        return len(set(digests)) == 1

    return group.size == 1 or ranks_agree_on(_describe_by_files) or ranks_agree_on(_describe_by_content)


def _describe_by_content(dataset: Dataset) -> Iterator[str]:
    yield from _describe_layout(dataset)
    yield from _hash_content(dataset.data.table)


def _describe_by_files(dataset: Dataset) -> Iterator[str]:
    yield from _describe_layout(dataset)
    blocks = getattr(dataset.data, "blocks", [[dataset.data]])  # a concatenation is a grid of tables
    for block in chain.from_iterable(blocks):
        path = getattr(block, "path", "")
        if os.path.exists(path):
            file = os.stat(path)
            yield repr((socket.gethostname(), file.st_dev, file.st_ino, file.st_mtime_ns, dataset_fingerprint(dataset)))
        else:
            yield from _hash_content(block.table)
    # Ranks that ran a random `map` at the same time have each mapped their own file under the one cache name.
    yield from describe_sampled_rows(dataset.data, _SAMPLED_ROWS)


def _describe_layout(dataset: Dataset) -> Iterator[str]:
    yield repr((len(dataset), dataset.features, dataset.format["columns"], has_transform(dataset)))
    places = table_rows(dataset)
    yield "" if places is None else digest_bytes(places.data)


def _hash_content(table: pa.Table) -> Iterator[str]:
    for batch in table.to_batches(_ROWS_AT_ONCE):
        yield digest_bytes(batch.serialize())


def describe_sampled_rows(table: Table, count: int) -> Iterator[str]:
    """Yield the `repr` of at most `count` evenly spaced rows of a `Dataset`'s table."""
    stride = 1 + len(table) // count
    for row in range(0, len(table), stride):
        yield repr(table.fast_slice(row, 1).to_pylist())


def row_costs(dataset: Dataset, columns: Sequence[str], longest: float) -> np.ndarray:
    """Return each row's bytes of text in these columns, at most `longest` a text, or -1 for a row with a None."""
    longest = int(min(longest, _LONGEST))
    costs = np.zeros(len(dataset.data), np.int32)
    has_none = np.zeros(len(dataset.data), bool)
    for name in columns:
        start = 0
        for chunk in dataset.data.column(name).chunks:
            rows = slice(start, start + len(chunk))
            lengths, is_missing = _measure_texts(chunk, longest)
            costs[rows] += lengths
            has_none[rows] |= is_missing
            start = rows.stop
    costs[has_none] = -1
    return in_dataset_order(costs, dataset)


def _measure_texts(values: pa.Array, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each value's bytes of text, and whether the value is a None or a list that holds one."""
    import pyarrow as pa
    import pyarrow.compute as pc

    is_missing = values.is_null().to_numpy(zero_copy_only=False)
    if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
        lengths = pc.binary_length(values).fill_null(0).to_numpy()
        return lengths.clip(max=longest), is_missing
    if not _is_list_type(values.type) or is_missing.any():
        return np.zeros(len(values), np.int32), is_missing
    item_lengths, is_item_missing = _measure_texts(pc.list_flatten(values), longest)
    return _sum_by_list(item_lengths, values).astype(np.int32), _sum_by_list(is_item_missing, values) > 0


def _sum_by_list(numbers: np.ndarray, lists: pa.Array) -> np.ndarray:
    """Add up, for each of the lists, the numbers that belong to its items."""
    owners = np.repeat(np.arange(len(lists)), count_list_items(lists))
    return np.bincount(owners, weights=numbers, minlength=len(lists))


def count_list_items(lists: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return the length of each list, and 0 for a None."""
    import pyarrow.compute as pc

    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _is_list_type(arrow_type: pa.DataType) -> bool:
    return hasattr(arrow_type, "value_field")


def list_lengths(dataset: Dataset, column: str) -> np.ndarray | None:
    """Return the length of each row's list in this column, or None if the column holds no lists."""
    values = dataset.data.column(column)
    if not _is_list_type(values.type):
        return None
    return in_dataset_order(count_list_items(values), dataset)


def find_non_finite_rows(dataset: Dataset, column: str) -> np.ndarray:
    """Return for each row whether its list of numbers in this column holds a None, a NaN or an infinity."""
    import pyarrow.compute as pc

    found = []
    for chunk in dataset.data.column(column).chunks:
        items = pc.list_flatten(chunk).to_numpy(zero_copy_only=False)
        are_numbers = items.dtype.kind in "biuf"
        is_bad = ~np.isfinite(items) if are_numbers else np.ones(len(items), bool)
        found.append(_sum_by_list(is_bad, chunk) > 0)
    return in_dataset_order(np.concatenate(found), dataset)


def in_dataset_order(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Take a value for each row of the table, and return those of the data set's rows after `select` or `shuffle`."""
    places = table_rows(dataset)
    return values if places is None else values[places]
