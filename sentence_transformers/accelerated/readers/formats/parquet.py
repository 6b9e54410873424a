"""Reading Parquet in batches of bounded size, and in the Arrow types that every operation supports."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .source import Rows, Seen, places_of

BATCH_ROWS, BATCH_BYTES = 4096, 4 << 20
_STEP_ROWS = 32  # decoded at a time: the metadata tells no row's size, and a dictionary hides even their sum
_is = pa.types
_VIEWS = {kind.id for kind in (pa.string_view(), pa.binary_view(), pa.dictionary(pa.int8(), pa.int8()))}
_VIEWS |= {pa.list_view(pa.int8()).id, pa.large_list_view(pa.int8()).id}


def open_parquet(data: IO[bytes]) -> pq.ParquetFile:
    """Open a file so that each column is fetched in order and once, a megabyte at a time."""
    return pq.ParquetFile(data, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


def group_tables(file: pq.ParquetFile, number: int, columns: list[str] | None) -> Iterator[pa.Table]:
    """Yield the rows of one row group in batches."""
    group = file.metadata.row_group(number)
    if group.num_rows:
        step = max(1, min(_STEP_ROWS, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
        yield from joined(file.iter_batches(step, [number], columns, use_threads=False))


def joined(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Join small batches up to the size of one batch. If reading fails, the rows before the damage come first."""
    held: list[pa.RecordBatch] = []
    rows = size = 0
    try:
        for batch in batches:
            held.append(batch)
            rows += len(batch)
            size += batch.get_total_buffer_size()
            if rows >= BATCH_ROWS or size >= BATCH_BYTES:
                table = pa.Table.from_batches(held).combine_chunks()
                held = []
                rows = size = 0
                yield table
    except (OSError, pa.ArrowInvalid):
        if held:
            yield pa.Table.from_batches(held)
        raise
    if held:
        table = pa.Table.from_batches(held)
        yield table if len(held) == 1 else table.combine_chunks()


def parquet_rows(data: IO[bytes], columns: Sequence[str], optional: Sequence[str], seen: Seen) -> Rows:
    file = open_parquet(data)
    names = file.schema_arrow.names
    seen.add_columns(names)
    wanted = [None if place is None else names[place] for place in places_of(names, columns, optional, "the file")]
    distinct = list(dict.fromkeys(filter(None, wanted)))
    for table in (table for number in range(file.num_row_groups) for table in group_tables(file, number, distinct)):
        yield from ((0, [None if name is None else row[name] for name in wanted]) for row in table.to_pylist())


def _has_views(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return _has_views(kind.storage_type)
    return kind.id in _VIEWS or any(_has_views(kind.field(index).type) for index in range(kind.num_fields))


def without_views(column: Any) -> Any:
    """Copy views and dictionaries, at any depth, into ordinary arrays. Arrow cannot pick or cast all of them."""
    kind = column.type
    if not _has_views(kind):
        return column
    if isinstance(column, pa.ChunkedArray):
        return pa.chunked_array(list(map(without_views, column.chunks or [pa.array([], kind)])))
    if isinstance(kind, pa.BaseExtensionType):
        return without_views(column.storage)
    if _is.is_dictionary(kind):
        return without_views(column.dictionary).take(column.indices)
    if _is.is_string_view(kind) or _is.is_binary_view(kind):
        return column.cast(pa.string() if _is.is_string_view(kind) else pa.binary())
    nulls = column.is_null()
    if _is.is_struct(kind):
        return pa.StructArray.from_arrays(list(map(without_views, column.flatten())), kind.names, mask=nulls)
    if _is.is_map(kind):
        entries = without_views(column.view(pa.list_(kind.field(0))))
        return entries.view(pa.map_(*(each.type for each in entries.type.value_type)))
    lengths = pc.list_value_length(column).fill_null(0).cast(pa.int32())
    offsets = pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum(lengths)])
    return pa.ListArray.from_arrays(offsets, without_views(column.flatten()), mask=nulls)
