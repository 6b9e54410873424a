"""A DuckDB database in a scratch folder, which keeps its memory small by spilling to that folder."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from ..distributed.launcher import usable_cores
from ..storage.folder import random_name

_BATCH_ROWS = 1 << 15
_INSERT_ROWS = 4 * _BATCH_ROWS
_BATCH_BYTES = 16 << 20
_LEAST_MEMORY = 192 << 20
_MEMORY_PER_THREAD = 96 << 20
_MEMORY_PER_ROW = 12  # of the longest table
_MOST_DOUBLINGS = 6  # of the memory limit


@contextmanager
def open_database(scratch: Path) -> Iterator[Database]:
    """Create an empty database in the scratch folder."""
    connection = duckdb.connect(scratch / f"{random_name()}.duckdb", config={"autoinstall_known_extensions": False})
    with closing(connection):
        yield Database(connection)


class Database:
    """Runs queries under a memory limit that grows with the tables, and doubles for a statement that needs more."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection
        self._most_rows = 0
        self._doublings = 0
        self.widest_rows: dict[str, int] = {}  # for each table, the most bytes a row in any batch that was loaded
        self.execute("SET enable_progress_bar = false")
        self._set_limits()

    def _set_limits(self) -> None:
        memory = max(_LEAST_MEMORY, self._most_rows * _MEMORY_PER_ROW)
        threads = min(usable_cores(), memory // _MEMORY_PER_THREAD)
        self._connection.execute(f"SET memory_limit = '{memory * 2**self._doublings}B'; SET threads = {threads}")

    def execute(self, query: str, **parameters: object) -> list[tuple[Any, ...]]:
        """Run one or more statements, and return the rows of the last."""
        rows = []
        for statement in self._connection.extract_statements(query):
            rows = self._execute_statement(statement, parameters)
            self._restore_memory_limit()
        return rows

    def _restore_memory_limit(self) -> None:
        """Undo the doublings that one statement needed, since later ones would fill the memory and not spill."""
        doublings = self._doublings
        if doublings == 0:
            return
        self._doublings = 0
        try:
            self._set_limits()
        except duckdb.OutOfMemoryException:  # more is in use, such as by a result that is being read
            self._doublings = doublings

    def _execute_statement(self, statement: duckdb.Statement, parameters: dict[str, object]) -> list[tuple[Any, ...]]:
        """DuckDB cannot spill everything, so a statement that fails for want of memory runs again with more."""
        while True:
            try:
                # A result that is left open would block the next statement.
                return self._connection.execute(statement, parameters or None).fetchall()
            except duckdb.OutOfMemoryException as error:
                disk_is_full = "max_temp_directory_size" in str(error)
                if disk_is_full or self._doublings == _MOST_DOUBLINGS:
                    cause = str(error).splitlines()[0]
                    raise OSError(
                        f"The job cannot join its ids ({cause}). Give it more memory, or more room in TMPDIR, and run "
                        "it again. The vectors are kept."
                    ) from None
                self._doublings += 1
                self._set_limits()

    def fetch_number(self, query: str) -> int:
        """Return the one value that a query selects. The sum of no rows is 0."""
        [(value,)] = self.execute(query)
        return 0 if value is None else int(value)

    def fetch_batches(self, query: str, row_bytes: int = 1) -> Iterator[pa.RecordBatch]:
        """Yield a query's rows in batches of bounded size. `row_bytes` is the size of a wide row."""
        table = f"result_{random_name()}"
        self.execute(f"CREATE TABLE {table} AS {query}")  # a stream could not be run again with more memory
        batch_rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes))
        with closing(self._connection.cursor()) as cursor:
            yield from cursor.sql(f"FROM {table}").to_arrow_reader(batch_rows)
        self.execute(f"DROP TABLE {table}")

    def load_table(self, name: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        """Create or replace a table. The rows are read in this thread, so that an error in reading keeps its type."""
        self._connection.register("arrived", schema.empty_table())
        self.execute(f"CREATE OR REPLACE TABLE {name} AS FROM arrived")
        self.widest_rows[name] = 1
        rows = 0
        for group in _group_for_insertion(tables):
            for table in group:
                rows += len(table)
                row_bytes = table.nbytes // max(1, len(table))
                self.widest_rows[name] = max(self.widest_rows[name], row_bytes)
            self._connection.register("arrived", pa.concat_tables(group))
            self.execute(f"INSERT INTO {name} FROM arrived")
        self._connection.unregister("arrived")
        self._most_rows = max(self._most_rows, rows)
        self._set_limits()


def _group_for_insertion(tables: Iterable[pa.Table]) -> Iterator[list[pa.Table]]:
    """Collect small tables, since each INSERT has a fixed cost."""
    group = []
    rows = 0
    size = 0
    for table in tables:
        group.append(table)
        rows += len(table)
        size += table.nbytes
        if rows >= _INSERT_ROWS or size >= _BATCH_BYTES:
            yield group
            group = []
            rows = 0
            size = 0
    if group:
        yield group
