"""What can be learnt about a `datasets.Dataset` from its Arrow table, without decoding its rows."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..digests import digest_bytes, digest_items
from ..distributed.process_group import ProcessGroup
from ..utils.compat import dataset_fingerprint, table_rows

_SAMPLED_ROWS = 256
_ROWS_AT_ONCE = 1 << 14
_LONGEST = 1 << 16  # characters of a text that count towards its cost, whatever the model reads


def is_dataset(value: Any, *kinds: str) -> bool:
    """Whether the value is of one of these classes of `datasets`, which need not be installed."""
    library = sys.modules.get("datasets")
    return library is not None and isinstance(value, tuple(getattr(library, kind) for kind in kinds))


def has_transform(dataset: Any) -> bool:
    """Whether a user's function makes the rows as they are read. It may draw, so each row must be read only once."""
    if dataset.format["type"] != "custom":
        return False
    transform = dataset.format["format_kwargs"]["transform"]
    names_the_dataset = getattr(getattr(transform, "func", None), "__name__", "") == "add_dataset_name_transform"
    return not names_the_dataset or transform.keywords.get("transform") is not None


def is_same_on_all_ranks(datasets: Sequence[Any], group: ProcessGroup) -> bool:
    """Compare the ranks' data. Files that all ranks map from one disk are only sampled, and all else is hashed."""
    return group.size == 1 or any(
        len(set(group.all_gather_object(digest_items(part for each in datasets for part in _parts(each, quick))))) == 1
        for quick in (True, False)
    )


def _parts(dataset: Any, quick: bool) -> Iterator[str]:
    rows, table = table_rows(dataset), dataset.data
    yield repr((len(dataset), dataset.features, dataset.format["columns"], has_transform(dataset)))
    yield "" if rows is None else digest_bytes(rows.data)
    if not quick:
        yield from _content(table.table)
        return
    for block in (block for row in getattr(table, "blocks", [[table]]) for block in row):
        if not os.path.exists(path := getattr(block, "path", "")):
            yield from _content(block.table)
            continue
        file = os.stat(path)
        yield repr((socket.gethostname(), file.st_dev, file.st_ino, file.st_mtime_ns, dataset_fingerprint(dataset)))
    # Ranks that ran a random `map` at the same time have each mapped their own file under the one cache name.
    for row in range(0, len(table), 1 + len(table) // _SAMPLED_ROWS):
        yield repr(table.fast_slice(row, 1).to_pylist())


def _content(table: Any) -> Iterator[str]:
    return (digest_bytes(batch.serialize()) for batch in table.to_batches(_ROWS_AT_ONCE))


def row_costs(dataset: Any, columns: Sequence[str], longest: float) -> np.ndarray:
    """Return each row's bytes of text in these columns, at most `longest` a text, or -1 for a row with a None."""
    longest = int(min(longest, _LONGEST))
    costs, gaps = np.zeros(len(dataset.data), np.int32), np.zeros(len(dataset.data), bool)
    for name in columns:
        start = 0
        for chunk in dataset.data.column(name).chunks:
            lengths, missing = _lengths(chunk, longest)
            costs[start : start + len(chunk)] += lengths
            gaps[start : start + len(chunk)] |= missing
            start += len(chunk)
    costs[gaps] = -1
    return _in_order(costs, dataset)


def _lengths(chunk: Any, longest: int) -> tuple[Any, np.ndarray]:
    import pyarrow as pa
    import pyarrow.compute as pc

    missing = chunk.is_null().to_numpy(zero_copy_only=False)
    if pa.types.is_string(chunk.type) or pa.types.is_large_string(chunk.type):
        return pc.binary_length(chunk).fill_null(0).to_numpy().clip(max=longest), missing
    if not _is_list(chunk.type) or missing.any():
        return 0, missing
    items = pc.list_flatten(chunk)
    owners = np.repeat(np.arange(len(chunk)), pc.list_value_length(chunk).to_numpy())
    lengths, gaps = (np.broadcast_to(each, len(items)) for each in _lengths(items, longest))
    return np.bincount(owners, lengths, len(chunk)).astype(np.int32), np.bincount(owners, gaps, len(chunk)) > 0


def _is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field")


def list_lengths(dataset: Any, column: str) -> np.ndarray | None:
    """Return the length of each row's list in this column, or None if the column holds no lists."""
    import pyarrow.compute as pc

    values = dataset.data.column(column)
    return _in_order(pc.list_value_length(values).fill_null(0).to_numpy(), dataset) if _is_list(values.type) else None


def rows_not_finite(dataset: Any, column: str) -> np.ndarray:
    """Return for each row whether its list of numbers in this column holds a None, a NaN or an infinity."""
    import pyarrow.compute as pc

    found = []
    for chunk in dataset.data.column(column).chunks:
        owners = np.repeat(np.arange(len(chunk)), pc.list_value_length(chunk).fill_null(0).to_numpy())
        values = pc.list_flatten(chunk).to_numpy(zero_copy_only=False)
        bad = ~np.isfinite(values) if values.dtype.kind in "biuf" else np.ones(len(values), bool)
        found.append(np.bincount(owners, bad, len(chunk)) > 0)
    return _in_order(np.concatenate(found), dataset)


def _in_order(values: np.ndarray, dataset: Any) -> np.ndarray:
    rows = table_rows(dataset)
    return values if rows is None else values[rows]
