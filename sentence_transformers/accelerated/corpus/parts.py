"""The output's Parquet files: their names, and writing them as rows come."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .columns import EMBEDDING, FINGERPRINT, ID, TRUNCATED, common_schema, conformed
from .documents import ROW_BITS
from .storage import Folder, token

WORK = "_job"  # a subfolder, whose files lack the suffix that a reader of Parquet would look for
_PART = re.compile(r"part-(\w{12})-\d+-\d+-\w{12}\.parquet")
_BYTES, _FIRST_ROWS, _SECONDS = 64 << 20, 256, 60


def staged(name: str) -> str:
    """Return where a part waits until a commit moves it to `name`."""
    return f"{WORK}/{name.removesuffix('.parquet')}.staged"


def final(name: str) -> str:
    return name.removeprefix(f"{WORK}/").replace(".staged", ".parquet")


def tag_of(name: str) -> str | None:
    """Return the tag of the settings that made a part's vectors, or None if the file is no part."""
    match = _PART.fullmatch(final(name))
    return match and match[1]


@contextmanager
def opened_part(folder: Folder, name: str) -> Iterator[pq.ParquetFile]:
    with folder.open(name, in_order=False) as file:
        yield pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)


def with_vectors(keys: pa.Table, embedding: Any, truncated: Any) -> pa.Table:
    """Make a part's rows from the id, carried columns and fingerprint of some documents."""
    return keys.add_column(1, EMBEDDING, embedding).append_column(TRUNCATED, truncated)


class PartWriter:
    """Collects rows into parts. With `soon`, parts start small and come every minute, so that a kill costs little."""

    def __init__(
        self, folder: Folder, tag: str, is_staged: bool, soon: bool, after_write: Callable[[], None] | None = None
    ) -> None:
        self._after_write = after_write
        self._folder, self._tag, self._is_staged, self._soon = folder, tag, is_staged, soon
        self._tables: list[pa.Table] = []
        self._position = self._rows = self._bytes = 0
        self._written_at = time.monotonic()
        self.written: dict[str, int] = {}  # the rows of each part, by its final name

    def add(self, tables: list[pa.Table], position: int) -> None:
        self._position = self._position if self._tables else position
        self._tables += tables
        self._rows += sum(map(len, tables))
        self._bytes += sum(table.nbytes for table in tables)
        rows = max(_FIRST_ROWS, sum(self.written.values())) if self._soon else math.inf
        is_late = self._soon and time.monotonic() - self._written_at > _SECONDS
        if self._bytes >= _BYTES or self._rows >= rows or is_late:
            self.flush()

    def flush(self) -> None:
        if not self._tables:
            return
        schema = common_schema([table.schema for table in self._tables])
        table = pa.concat_tables(conformed(each, schema) for each in self._tables)
        self._tables, self._rows, self._bytes = [], 0, 0
        shard, row = divmod(self._position, 1 << ROW_BITS)
        name = f"part-{self._tag}-{shard:06d}-{row:010d}-{token()}.parquet"
        others = [name for name in table.column_names if name != EMBEDDING]
        options: dict[str, Any] = {"use_dictionary": [name for name in others if name not in (ID, FINGERPRINT)]}
        options |= {"write_statistics": others, "compression": dict.fromkeys(others, "snappy")}
        with self._folder.writing(staged(name) if self._is_staged else name) as file:
            pq.write_table(table, file, write_page_checksum=True, **options)
        self.written[name], self._written_at = len(table), time.monotonic()
        if self._after_write is not None:
            self._after_write()
