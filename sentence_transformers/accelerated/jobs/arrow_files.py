"""Writing and reading the Arrow files in which `mine` and `train` keep rows."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..readers.batches import in_batches
from ..storage.folder import Folder
from ..utils.io import when_unused

_TABLE_ROWS = 2048
_TABLE_CHARACTERS = 1 << 24


def build_table(rows: Sequence[Sequence[object]], schema: pa.Schema) -> pa.Table:
    """Build a table of rows whose values are in the order of the schema's columns."""
    columns = []
    for position in range(len(schema)):
        columns.append([row[position] for row in rows])
    return pa.table(columns, schema=schema)


def build_tables(rows: Iterable[Sequence[object]], schema: pa.Schema) -> Iterator[pa.Table]:
    """Cut a stream of rows into tables of bounded size."""
    for batch in in_batches(rows, _TABLE_ROWS, _TABLE_CHARACTERS):
        yield build_table(batch, schema)


@contextmanager
def open_arrow_writer(path: Path, schema: pa.Schema) -> Iterator[pa.RecordBatchStreamWriter]:
    """Yield the writer of an Arrow file that a `Dataset` can map.

    A file that has these rows already stays as it is, because Windows cannot replace one that is mapped.
    """
    draft = path.with_name(f".{path.name}.draft")
    try:
        with Folder(path.parent).writing(draft.name) as file, pa.ipc.new_stream(file, schema) as writer:
            yield writer
        is_unchanged = path.exists() and filecmp.cmp(draft, path, shallow=False)
        if not is_unchanged:
            when_unused(os.replace, draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_arrow_rows(path: Path, rows: Iterable[Sequence[object]], schema: pa.Schema) -> None:
    """Write a stream of rows to an Arrow file. If the stream raises, an existing file stays as it is."""
    with open_arrow_writer(path, schema) as writer:
        for table in build_tables(rows, schema):
            writer.write(table)


def read_arrow_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each row of an Arrow file, with its values by column."""
    with path.open("rb") as file:
        for batch in pa.ipc.open_stream(file):
            yield from batch.to_pylist()
