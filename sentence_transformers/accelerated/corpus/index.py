"""The joins between the input's documents and the stored vectors, in DuckDB, which spills to a scratch folder.

`documents` has a row for each input document, and `stored` for each row of a part. A fingerprint's first 32 digits are
the hash of the text. No user's text or name gets into a query.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..distributed.launcher import usable_cores
from ..readers.column_types import EMBEDDING, FINGERPRINT, ID, TRUNCATED, common_schema
from ..readers.documents import ROW_BITS
from ..readers.shards import Shard
from ..readers.tables import Fault, place
from ..storage.folder import Folder, UnreachableError, token
from ..utils.logging import logger
from .parts import WORK, damage_note, opened_part, tag_of
from .scan import LINE, POSITION, Scan

_BATCH_ROWS, _BATCH_BYTES = 1 << 15, 16 << 20
_LEAST_MEMORY, _MEMORY_A_THREAD, _MEMORY_A_ROW = 192 << 20, 96 << 20, 12
_MOST_DOUBLINGS = 6
_DOCUMENTS = pa.schema(
    {"position": "int64", "line": "int64", "id": "string", "fingerprint": "string", "reader": "int32"}
)
_STORED = pa.schema({"part": "int32", "row": "int64", "id": "string", "fingerprint": "string", "truncated": "bool"})


@contextmanager
def open_index(scratch: Path) -> Iterator[Index]:
    config: dict[str, Any] = {"autoinstall_known_extensions": False}
    with closing(duckdb.connect(scratch / f"{token()}.duckdb", config=config)) as database:
        yield Index(database)


class Index:
    def __init__(self, database: duckdb.DuckDBPyConnection) -> None:
        self._database, self._rows, self._doublings = database, 0, 0
        self._keys: list[tuple[Folder, str, int]] = []
        self.parts: list[str] = []
        self.schemas: list[pa.Schema | None] = []  # of the parts, without vectors; None if a part cannot be read
        self.damaged: set[int] = set()  # the parts whose keys can be read, but whose vectors cannot be trusted
        self.widest_rows: dict[str, int] = {}  # for each table, the most bytes a row in any batch that was loaded
        self._is_loaded = False
        self._unreadable: set[str] = set()
        self.run("SET enable_progress_bar = false")
        self._allow_for(0)

    def _allow_for(self, rows: int) -> None:
        self._rows = max(rows, self._rows)
        memory = max(_LEAST_MEMORY, self._rows * _MEMORY_A_ROW)
        threads = min(usable_cores(), memory // _MEMORY_A_THREAD)
        self._database.execute(f"SET memory_limit = '{memory << self._doublings}B'; SET threads = {threads}")

    def run(self, query: str, **parameters: Any) -> list[Any]:
        """Run statements to their end. A result that is left open would block the next one."""
        return [self._run(each, parameters or None) for each in self._database.extract_statements(query)][-1]

    def _run(self, statement: Any, parameters: Any) -> list[Any]:
        """DuckDB cannot spill everything, so a statement that fails for want of memory runs again with more."""
        while True:
            try:
                return self._database.execute(statement, parameters).fetchall()
            except duckdb.OutOfMemoryException as error:
                if self._doublings == _MOST_DOUBLINGS or "max_temp_directory_size" in str(error):
                    advice = "Give it more memory, or more room in TMPDIR, and run it again. The vectors are kept."
                    raise OSError(f"The job cannot join its ids ({str(error).splitlines()[0]}). {advice}") from None
                self._doublings += 1
                self._allow_for(0)

    def number(self, query: str) -> int:
        return int(self.run(query)[0][0] or 0)

    def batches(self, query: str, row_bytes: int = 1) -> Iterator[pa.RecordBatch]:
        self.run(f"CREATE TABLE {(name := f'result_{token()}')} AS {query}")  # a stream could not be run again
        with closing(self._database.cursor()) as cursor:
            yield from cursor.sql(f"FROM {name}").to_arrow_reader(max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes)))
        self.run(f"DROP TABLE {name}")

    def load(self, name: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        """Make a table. The rows are read in this thread, so that an error in reading them stays what it is."""
        self._database.register("arrived", schema.empty_table())
        self.run(f"CREATE OR REPLACE TABLE {name} AS FROM arrived")
        waiting: list[pa.Table] = []
        rows = size = count = 0
        self.widest_rows[name] = 1
        for table in chain(tables, [None]):
            if table is not None:
                waiting.append(table)
                rows += len(table)
                size += table.nbytes
                self.widest_rows[name] = max(self.widest_rows[name], table.nbytes // max(1, len(table)))
            if waiting and (table is None or rows >= 4 * _BATCH_ROWS or size >= _BATCH_BYTES):
                self._database.register("arrived", pa.concat_tables(waiting))
                self.run(f"INSERT INTO {name} FROM arrived")
                count += rows
                waiting, rows, size = [], 0, 0
        self._database.unregister("arrived")
        self._allow_for(count)

    def key_tables(self, columns: list[str] | None = None) -> Iterator[tuple[int, pa.Table]]:
        """Yield the keys that were loaded, with the reader that found them."""
        for folder, name, reader in self._keys:
            with folder.open(name, in_order=False) as file:
                yield reader, pq.ParquetFile(file).read(columns, use_threads=False)

    def load_documents(self, folder: Folder, scans: Sequence[Scan]) -> None:
        self._keys = [(folder, name, reader) for reader, scan in enumerate(scans) for name in scan.keys]
        tables = (
            pa.table([*keys.columns, np.full(len(keys), reader, np.int32)], names=_DOCUMENTS.names).cast(_DOCUMENTS)
            for reader, keys in self.key_tables([POSITION, LINE, ID, FINGERPRINT])
        )
        self.load("documents", _DOCUMENTS, tables)

    def key_schema(self) -> pa.Schema:
        """Return the types of the id, the carried columns and the fingerprint that suit all documents."""
        schemas = []
        for folder, name, _ in self._keys:
            with folder.open(name, in_order=False) as file:
                schemas.append(pa.schema(each for each in pq.read_schema(file) if each.name not in (POSITION, LINE)))
        return common_schema(schemas)

    def drop_repeats(self, shards: Sequence[Shard], may_repeat: bool) -> Iterator[Fault]:
        """Drop each document whose id came earlier, and yield its fault. With `may_repeat`, an exact copy is none."""
        self.run("""
            CREATE OR REPLACE TABLE repeats AS
            WITH firsts AS (
                SELECT id, min(position) AS first, arg_min(line, position) AS first_line,
                    arg_min(hash(fingerprint), position) AS content
                FROM documents
                WHERE hash(id) IN (SELECT hash(id) FROM documents GROUP BY ALL HAVING count(*) > 1) GROUP BY id
            )
            SELECT id, position, line, first, first_line, hash(fingerprint) = content AS is_copy
            FROM documents JOIN firsts USING (id) WHERE position > first
        """)

        def located(position: int, line: int) -> tuple[str, int, int | None]:
            shard, row = divmod(position, 1 << ROW_BITS)
            return shards[shard].name, row, line or None

        faults = f"SELECT * EXCLUDE is_copy FROM repeats WHERE NOT (is_copy AND {may_repeat}) ORDER BY position"
        for batch in self.batches(faults):
            for name, position, line, *first in zip(*batch.to_pydict().values()):
                reason = f"the id {name!r:.80} repeats that of {place(*located(*first))}."
                yield Fault(*located(position, line), reason, kind="repeated id")
        self.run("DELETE FROM documents WHERE position IN (SELECT position FROM repeats)")

    def load_stored(self, folder: Folder) -> None:
        """Read the keys of all parts, those in place before those that are staged."""
        names = dict.fromkeys((*folder.names(), *folder.names(WORK)))
        parts = [name for name in names if tag_of(name)]
        self.damaged = {number for number, name in enumerate(parts) if damage_note(name) in names}
        if parts != self.parts or not self._is_loaded:  # a part never changes
            self.parts = parts
            self.schemas = [None] * len(parts)
            self.load("stored", _STORED, self._stored_rows(folder))
            self._is_loaded = True

    def _stored_rows(self, folder: Folder) -> Iterator[pa.Table]:
        for number, name in enumerate(self.parts):
            try:
                with opened_part(folder, name) as file:
                    table = file.read([ID, FINGERPRINT, TRUNCATED], use_threads=False)
                    schema = pa.schema(each for each in file.schema_arrow if each.name not in (EMBEDDING, TRUNCATED))
                columns = [np.full(len(table), number, np.int32), np.arange(len(table)), *table.columns]
                rows = pa.table(columns, names=_STORED.names).cast(_STORED)
                rows.validate(full=True)
            except UnreachableError as error:
                if not error.is_missing:  # else another task has committed
                    raise
            except (pa.ArrowException, OSError, ValueError, KeyError) as error:
                if isinstance(error, MemoryError):
                    raise
                if name not in self._unreadable:
                    logger.warning(f"{folder.path(name)} is damaged ({error}), so its documents are encoded again.")
                self._unreadable.add(name)
            else:
                self.schemas[number] = schema
                yield rows

    def choose_parts(self, name: str, numbers: Iterable[int]) -> None:
        """Make a table of some parts' numbers."""
        self.run(f"CREATE OR REPLACE TABLE {name} AS SELECT unnest($numbers::INTEGER[]) AS part", numbers=list(numbers))

    def _choose_usable(self, tag: str) -> None:
        own = {number for number, name in enumerate(self.parts) if tag_of(name) == tag}
        self.choose_parts("usable", own - self.damaged)

    def parts_in_use(self, tag: str, by_any: bool) -> list[str]:
        """List the readable parts that have a vector for one of the documents, or with `by_any`, for any text."""
        self._choose_usable(tag)
        wanted = "true" if by_any else "hash(fingerprint[:32]) IN (SELECT hash(fingerprint[:32]) FROM documents)"
        found = self.run(f"SELECT DISTINCT part FROM stored SEMI JOIN usable USING (part) WHERE {wanted} ORDER BY part")
        return [self.parts[number] for (number,) in found]

    def find_missing(self, tag: str) -> tuple[int, int]:
        """Note the first document of each text that has no vector. Return how many texts and documents those are."""
        self._choose_usable(tag)
        self.run("""
            CREATE OR REPLACE TABLE missing AS
            SELECT min(position) AS position, arg_min(reader, position) AS reader, count(*) AS documents
            FROM (SELECT position, reader, unhex(fingerprint[:32]) AS text FROM documents)
            ANTI JOIN (SELECT unhex(fingerprint[:32]) AS text FROM stored SEMI JOIN usable USING (part)) USING (text)
            GROUP BY text ORDER BY position
        """)
        return self.number("SELECT count(*) FROM missing"), self.number("SELECT sum(documents) FROM missing")

    def missing_rows(self, reader: int) -> dict[int, RowSet]:
        """Return the rows that a reader must encode, for each shard that has any."""
        where = f"FROM missing WHERE reader = {reader}"
        ends = self.run(f"SELECT min(position), max(position) {where} GROUP BY position >> {ROW_BITS}")
        found = {first >> ROW_BITS: RowSet(first, last) for first, last in ends}
        for batch in self.batches(f"SELECT position {where} ORDER BY position"):
            positions = batch[0].to_numpy()
            shards, starts = np.unique(positions >> ROW_BITS, return_index=True)
            for shard, own in zip(shards.tolist(), np.split(positions, starts[1:])):
                found[shard].add(own)
        return found


class RowSet:
    """Some positions in one shard, as a bit for each row from the first to the last."""

    def __init__(self, first: int, last: int) -> None:
        self._first, self.last = first, last
        self._bits = np.zeros((last - first) // 8 + 1, np.uint8)

    def add(self, positions: np.ndarray) -> None:
        offsets = positions - self._first
        np.bitwise_or.at(self._bits, offsets >> 3, (1 << (offsets & 7)).astype(np.uint8))

    def has(self, positions: np.ndarray) -> np.ndarray:
        inside = np.clip(positions, self._first, self.last)
        offsets = inside - self._first
        return (inside == positions) & (self._bits[offsets >> 3] >> (offsets & 7) & 1).astype(bool)

    def may_have_any(self, rows: range) -> bool:
        """Whether one of the shard's `rows`, or one within a byte of them, is in the set."""
        first_row = self._first % (1 << ROW_BITS)
        start, stop = max(0, rows.start - first_row), max(0, rows.stop - first_row)
        return bool(self._bits[start // 8 : (stop + 7) // 8].any())
