"""The output's Parquet files: their names, and writing them as rows come."""

from __future__ import annotations

import io
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_hexdigest

from ..readers.column_types import EMBEDDING, FINGERPRINT, ID, TRUNCATED, common_schema, conformed
from ..readers.documents import ROW_BITS
from ..storage.folder import Folder, UnreachableError, token
from ..utils.logging import logger

WORK = "_job"  # a subfolder, whose files lack the suffix that a reader of Parquet would look for
# The settings' tag, the first row's place, a token, and from format 2 on a checksum of the file.
_STEM = r"part-([0-9a-f]{12})-\d+-\d+-[0-9a-f]{12}(?:-([0-9a-f]{16}))?"
_PART, _STAGED = re.compile(rf"{_STEM}\.parquet"), re.compile(rf"{WORK}/{_STEM}\.staged")
DAMAGE_NOTE = re.compile(rf"{WORK}/{_STEM}\.damaged")
_BYTES, _FIRST_ROWS, _SECONDS = 64 << 20, 256, 60


def staged(name: str) -> str:
    """Return where a part waits until a commit moves it to `name`."""
    return f"{WORK}/{name.removesuffix('.parquet')}.staged"


def final(name: str) -> str:
    return name.removeprefix(f"{WORK}/").replace(".staged", ".parquet")


def damage_note(name: str) -> str:
    """Return the file that tells every rank and task not to use a part's vectors."""
    return f"{WORK}/{final(name).removesuffix('.parquet')}.damaged"


def tag_of(name: str) -> str | None:
    """Return the tag of the settings that made a part's vectors, or None if the file is no part."""
    match = _PART.fullmatch(name) or _STAGED.fullmatch(name)
    return match and match[1]


@contextmanager
def opened_part(folder: Folder, name: str) -> Iterator[pq.ParquetFile]:
    with folder.open(name, in_order=False) as file:
        yield pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)


class DamagedPartError(ValueError):
    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def read_part(folder: Folder, name: str, columns: list[str]) -> pa.Table:
    """Read some columns of a part, after checking all of it. A damaged part gets a note that says so."""
    with folder.open(name, in_order=False) as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        content = file.read(size)
    match = _PART.fullmatch(final(name))
    assert match is not None
    try:
        if match[2] not in (None, xxh3_64_hexdigest(content)):
            raise OSError("its checksum differs")
        part = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
        # Format 1 has only the checksums of Parquet's pages, which are compared as each is read.
        return part.read(columns if match[2] else None, use_threads=False).select(columns)
    except (pa.ArrowException, OSError, KeyError, UnicodeError) as error:
        if isinstance(error, MemoryError):
            raise
        logger.warning(f"{folder.path(name)} is damaged ({error}), so its documents are encoded again.")
        folder.write_json(damage_note(name), str(error))
        advice = "Run the job again, with every task if there are several."
        raise DamagedPartError(f"{folder.path(name)} is damaged ({error}). {advice}", name) from None


def check_part(folder: Folder, name: str) -> None:
    try:
        with suppress(DamagedPartError):
            read_part(folder, name, [])
    except UnreachableError as error:
        if not error.is_missing:  # else another task has committed
            raise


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
        others = [name for name in table.column_names if name != EMBEDDING]
        options: dict[str, Any] = {"use_dictionary": [name for name in others if name not in (ID, FINGERPRINT)]}
        options |= {"write_statistics": others, "compression": dict.fromkeys(others, "snappy")}
        sink = io.BytesIO()
        pq.write_table(table, sink, write_page_checksum=True, **options)
        content = sink.getbuffer()
        name = f"part-{self._tag}-{shard:06d}-{row:010d}-{token()}-{xxh3_64_hexdigest(content)}.parquet"
        with self._folder.writing(staged(name) if self._is_staged else name) as file:
            file.write(content)
        self.written[name], self._written_at = len(table), time.monotonic()
        if self._after_write is not None:
            self._after_write()
