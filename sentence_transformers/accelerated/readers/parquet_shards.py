"""Reading one reader's share of a Parquet file, so that damage costs as few rows as it can."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .formats.arrow import without_views
from .formats.columns import ReadFindings, WantedColumns, distinct_names
from .formats.files import SourceFile, open_bytes
from .formats.parquet import open_parquet, read_row_group
from .row_groups import GroupShare, group_shares
from .rows import READ_ERRORS, Fault, IsNeeded, RowBatch
from .shards import Shard


def read_parquet_shard(
    shard: Shard, source: SourceFile, wanted: WantedColumns, seen: ReadFindings, is_needed: IsNeeded | None
) -> Iterator[RowBatch | Fault]:
    """Yield this reader's rows and faults. A row group without a needed row is not fetched."""
    with open_bytes(source, seekable=True) as data:
        file = open_parquet(data)
        seen.add_columns(file.schema_arrow.names)
        names = wanted.spellings_in(file.schema_arrow.names, "the file")
        sizes = [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)]
        for share in group_shares(sizes, shard.turns):
            if is_needed is None or is_needed(share.rows):
                yield from _read_share(shard, file, share, names)


def _read_share(
    shard: Shard, file: pq.ParquetFile, share: GroupShare, names: list[str | None]
) -> Iterator[RowBatch | Fault]:
    """Yield a share of one row group. Damage costs the rest of this group alone: others' readers never meet it."""
    row = share.rows.start
    try:
        for table in read_row_group(file, share.number, distinct_names(names)):
            for part in _split_at_invalid_rows(shard, table, names, row):
                if isinstance(part, RowBatch):
                    yield part.take(share.owns(part.rows))
                elif share.owns([part.row]):
                    yield part
            row += len(table)
    except READ_ERRORS as error:
        fault = Fault.of_shard(shard.name, row, error)
        if share.places.start == 0:  # one of the group's readers reports it
            yield fault._replace(reason=f"{fault.reason} Its row group ends with row {share.rows[-1]}.", rest=False)


def _split_at_invalid_rows(
    shard: Shard, table: pa.Table, names: list[str | None], first_row: int
) -> Iterator[RowBatch | Fault]:
    """Find a table's invalid rows by halving it. Parquet's writers need not check that a text is UTF-8."""
    try:
        table.validate(full=True)
    except pa.ArrowInvalid as error:
        if len(table) == 1:
            yield Fault(shard.name, first_row, None, f"it holds an invalid value ({error}).")
            return
        half = len(table) // 2
        table = pa.table([without_views(column) for column in table.columns], table.column_names)
        yield from _split_at_invalid_rows(shard, table.take(np.arange(half)), names, first_row)
        yield from _split_at_invalid_rows(shard, table.take(np.arange(half, len(table))), names, first_row + half)
    else:
        yield RowBatch.of_table(table, names, range(first_row, first_row + len(table)))
