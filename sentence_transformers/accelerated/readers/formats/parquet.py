"""Reading Parquet files in batches of bounded size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from ..batches import BATCH_BYTES, BATCH_ROWS
from .columns import NumberedRecords, ReadFindings, WantedColumns, distinct_names

_DECODED_ROWS = 32  # at a time: the metadata tells no row's size, and a dictionary hides even their sum
_NO_LINE = 0


def read_parquet_records(data: BinaryIO, wanted: WantedColumns, seen: ReadFindings) -> NumberedRecords:
    """Yield a file's rows as Python values."""
    file = open_parquet(data)
    seen.add_columns(file.schema_arrow.names)
    names = wanted.spellings_in(file.schema_arrow.names, "the file")
    for number in range(file.num_row_groups):
        for table in read_row_group(file, number, distinct_names(names)):
            for row in table.to_pylist():
                yield _NO_LINE, [None if name is None else row[name] for name in names]


def open_parquet(data: BinaryIO) -> pq.ParquetFile:
    """Open a file so that each column is fetched in order and once, a megabyte at a time."""
    return pq.ParquetFile(data, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


def read_row_group(file: pq.ParquetFile, number: int, columns: list[str]) -> Iterator[pa.Table]:
    """Yield the rows of one row group in batches."""
    group = file.metadata.row_group(number)
    if group.num_rows:
        rows_in_batch_bytes = BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
        step = max(1, min(_DECODED_ROWS, rows_in_batch_bytes))
        yield from _join_batches(file.iter_batches(step, [number], columns, use_threads=False))


def _join_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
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
