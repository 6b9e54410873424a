"""The distinct queries and passages, numbered from 1 in an SQLite file, so that none has to stay in memory."""

from __future__ import annotations

import os
import shutil
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_128, xxh3_128_digest

from .inputs import Pair

_FILE, _SHARD_ROWS, _AT_ONCE = "texts.sqlite", 16_384, 2048
_TABLES = """
    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -32768;
    CREATE TABLE queries (id INTEGER PRIMARY KEY, key BLOB UNIQUE, text TEXT);
    CREATE TABLE passages (id INTEGER PRIMARY KEY, key BLOB UNIQUE, text TEXT);
    CREATE TABLE links (query INTEGER, is_positive INTEGER, passage INTEGER, UNIQUE (query, is_positive, passage))
"""
_LINK = "INSERT OR IGNORE INTO links SELECT q.id, ?, p.id FROM queries q, passages p WHERE q.key = ? AND p.key = ?"


class Summary(NamedTuple):
    digest: str
    queries: int
    most_positives: int  # of one query


class Links(NamedTuple):
    """The passages that the input connects with a query."""

    positives: list[int]
    given: list[int]  # as negatives
    same: list[int]  # the query's own text, if it is a passage too


def store_texts(folder: Path, pairs: Iterable[Pair], passages: Iterable[str]) -> Summary:
    """Write the file anew, and the shards `queries/` and `passages/` for the corpus job."""
    draft, digest = folder / f"{_FILE}.draft", xxh3_128()
    draft.unlink(missing_ok=True)
    with closing(sqlite3.connect(f"{draft.as_uri()}?nolock=1", uri=True)) as database:
        database.executescript(_TABLES)

        def add(table: str, texts: list[str]) -> list[bytes]:
            keys = [xxh3_128_digest(text.encode()) for text in texts]
            digest.update(f"{table}{len(keys)}".encode() + b"".join(keys))
            database.executemany(f"INSERT OR IGNORE INTO {table} (key, text) VALUES (?, ?)", zip(keys, texts))
            return keys

        for pair in pairs:
            (query,), found = add("queries", [pair.query]), add("passages", [pair.positive, *pair.negatives])
            database.executemany(_LINK, ((place == 0, query, key) for place, key in enumerate(found)))
        rest = iter(passages)
        while texts := list(islice(rest, _AT_ONCE)):
            add("passages", texts)
        database.commit()
        queries = _export(database, "queries", folder / "queries")
        _export(database, "passages", folder / "passages")
        by_query = "SELECT count(*) AS n FROM links WHERE is_positive GROUP BY query"
        ((most,),) = database.execute(f"SELECT max(n) FROM ({by_query})")
    if not queries:
        raise ValueError("There are no pairs.")
    os.replace(draft, folder / _FILE)
    return Summary(digest.hexdigest(), queries, most)


def _export(database: sqlite3.Connection, table: str, folder: Path) -> int:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    cursor, total = database.execute(f"SELECT id, text FROM {table}"), 0
    for number in count():
        if not (rows := cursor.fetchmany(_SHARD_ROWS)):
            break
        pq.write_table(pa.table(dict(zip(("id", "text"), zip(*rows)))), folder / f"{number:06d}.parquet")
        total += len(rows)
    return total


class Texts:
    """Reads the file. Any number of ranks may do so at once."""

    def __init__(self, folder: Path) -> None:
        if not (folder / _FILE).exists():
            raise RuntimeError(f"The ranks must share the folder {folder}.")
        self._database = sqlite3.connect(f"{(folder / _FILE).as_uri()}?immutable=1", uri=True)

    def close(self) -> None:
        self._database.close()

    def query(self, number: int) -> str:
        return self._database.execute("SELECT text FROM queries WHERE id = ?", (number,)).fetchone()[0]

    def passage(self, number: int) -> str:
        return self._database.execute("SELECT text FROM passages WHERE id = ?", (number,)).fetchone()[0]

    def links(self, query: int) -> Links:
        run = self._database.execute
        found = run("SELECT is_positive, passage FROM links WHERE query = ? ORDER BY rowid", (query,)).fetchall()
        same = run("SELECT p.id FROM queries q JOIN passages p USING (key) WHERE q.id = ?", (query,))
        positives, given = ([passage for flag, passage in found if flag == kind] for kind in (1, 0))
        return Links(positives, given, [passage for (passage,) in same])
