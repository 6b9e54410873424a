"""Reading a run of the rows of a `datasets.Dataset`, in batches of bounded size."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa

from .batches import BATCH_BYTES, BATCH_ROWS, estimate_bytes
from .formats.columns import ReadFindings, WantedColumns, distinct_names
from .rows import IsNeeded, RowBatch
from .shards import Shard

_FIRST_TRANSFORMED_ROWS = 32


def read_dataset_shard(
    shard: Shard, wanted: WantedColumns, seen: ReadFindings, is_needed: IsNeeded | None
) -> Iterator[RowBatch]:
    """Yield the shard's rows. A batch without a needed row may be left out."""
    if shard.dataset.format["type"] == "custom":  # a transform, which may make the columns
        yield from _read_transformed(shard, wanted, seen)
        return
    dataset = shard.dataset.with_format("arrow")
    for start in range(shard.start, shard.stop, BATCH_ROWS):
        rows = range(start, min(shard.stop, start + BATCH_ROWS))
        if is_needed is None or is_needed(rows):
            table = dataset[rows.start : rows.stop]
            seen.add_columns(table.column_names)
            names = wanted.spellings_in(table.column_names, "it")
            yield from _cut_into_batches(table.select(distinct_names(names)), names, rows.start)


def _cut_into_batches(table: pa.Table, names: list[str | None], first_row: int) -> Iterator[RowBatch]:
    """Halve a table until each piece has one row or at most a batch's bytes."""
    if len(table) < 2 or table.nbytes <= BATCH_BYTES:
        yield RowBatch.of_table(table, names, range(first_row, first_row + len(table)))
    else:
        half = len(table) // 2
        yield from _cut_into_batches(table[:half], names, first_row)
        yield from _cut_into_batches(table[half:], names, first_row + half)


def _read_transformed(shard: Shard, wanted: WantedColumns, seen: ReadFindings) -> Iterator[RowBatch]:
    """Yield the rows that a transform makes. Their size is unknown, so batches start small and at most double."""
    start = shard.start
    step = _FIRST_TRANSFORMED_ROWS
    while start < shard.stop:
        rows = range(start, min(shard.stop, start + step))
        columns = shard.dataset[rows.start : rows.stop]
        seen.add_columns(columns)
        yield RowBatch.of_table(columns, wanted.spellings_in(list(columns), "it"), rows)
        start = rows.stop
        rows_in_batch_bytes = len(rows) * BATCH_BYTES // (1 + estimate_bytes(dict(columns)))
        step = max(1, min(2 * step, BATCH_ROWS, rows_in_batch_bytes))
