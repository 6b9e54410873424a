"""The distinct queries and passages, numbered from 1 in an SQLite file, so that none has to stay in memory."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_128, xxh3_128_digest

from ..readers.batches import in_batches
from ..readers.pairs.forms import form_key, parts_of, without_prompt
from ..readers.pairs.inputs import Pair
from ..utils.io import when_unused
from . import database

_FILE, _SHARDS = "texts.sqlite", "[0-9]" * 6 + ".parquet"
_SHARD_ROWS, _SHARD_CHARACTERS, _AT_ONCE = 16_384, 1 << 24, 2048
# A text's `key` is its hash, and its `form` is the hash that it shares with its spellings in other case or spacing.
# `answers` has the forms of each query's positives. `forms` has those of passages, and of their titles and bodies.
_TABLES = """
    CREATE TABLE queries (id INTEGER PRIMARY KEY, key BLOB UNIQUE, text TEXT, form BLOB);
    CREATE TABLE passages (id INTEGER PRIMARY KEY, key BLOB UNIQUE, text TEXT);
    CREATE TABLE links (query INTEGER, is_positive INTEGER, passage INTEGER, UNIQUE (query, is_positive, passage));
    CREATE TABLE answers (query_form BLOB, form BLOB, PRIMARY KEY (query_form, form)) WITHOUT ROWID;
    CREATE INDEX answers_by_form ON answers (form);
    CREATE TABLE forms (form BLOB, is_whole INTEGER, passage INTEGER, PRIMARY KEY (form, is_whole, passage))
        WITHOUT ROWID;
"""
_LINK = "INSERT OR IGNORE INTO links SELECT q.id, ?, p.id FROM queries q, passages p WHERE q.key = ? AND p.key = ?"
_FORM = "INSERT OR IGNORE INTO forms SELECT ?1, ?2, id FROM passages WHERE key = ?3"
_IF_WANTED = """
    AND (EXISTS (SELECT 1 FROM answers WHERE form = ?1) OR EXISTS (SELECT 1 FROM answers WHERE query_form = ?1))
"""
_ANSWERS = "answers a CROSS JOIN forms f ON f.form = a.form WHERE a.query_form = q.form"
_ITSELF = "forms f WHERE f.form = q.form AND f.is_whole"


class Summary(NamedTuple):
    digest: str  # of the texts
    forms_digest: str  # of how they are divided into titles and bodies
    pairs: int  # as they were read, with repeats
    positives: np.ndarray  # how many each query has
    copies: np.ndarray  # how many further passages are each query's positives, or the query, in another form

    @property
    def queries(self) -> int:
        return len(self.positives)


class Links(NamedTuple):
    """The passages that the input connects with a query."""

    positives: list[int]
    given: list[int]  # as negatives
    same: list[int]  # the query's own text in any form, if it is a passage too
    answers: list[int]  # the positives in any form, with those of the query's other spellings


class _Writer:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._run = connection.executemany
        self.digest = xxh3_128()
        self.forms_digest = xxh3_128()

    def _keys(self, table: str, texts: list[str]) -> list[bytes]:
        keys = [xxh3_128_digest(text.encode()) for text in texts]
        self.digest.update(f"{table}{len(keys)}".encode() + b"".join(keys))
        return keys

    def add_pair(self, pair: Pair) -> None:
        (query,) = self._keys("queries", [pair.query])
        form = form_key(pair.query)
        self._run("INSERT OR IGNORE INTO queries (key, text, form) VALUES (?, ?, ?)", [(query, str(pair.query), form)])
        passages = [pair.positive, *pair.negatives]
        keys = self._keys("passages", passages)
        self.add_passages(passages, keys, _FORM)
        self._run(_LINK, ((place == 0, query, key) for place, key in enumerate(keys)))
        answers = (pair.positive, *parts_of(pair.positive))
        self._run("INSERT OR IGNORE INTO answers VALUES (?, ?)", ((form, form_key(text)) for text in answers))

    def add_corpus(self, passages: Iterable[str]) -> None:
        """Add the passages that follow the pairs. Their digest does not depend on how many are in memory."""
        keys: list[bytes] = []
        for batch in in_batches(passages, _AT_ONCE):
            new = [xxh3_128_digest(text.encode()) for text in batch]
            self.add_passages(batch, new, _FORM + _IF_WANTED)
            keys += new
            while len(keys) >= _AT_ONCE:
                self.digest.update(f"passages{_AT_ONCE}".encode() + b"".join(keys[:_AT_ONCE]))
                del keys[:_AT_ONCE]
        if keys:
            self.digest.update(f"passages{len(keys)}".encode() + b"".join(keys))

    def add_passages(self, texts: list[str], keys: list[bytes], add_form: str) -> None:
        self._run("INSERT OR IGNORE INTO passages (key, text) VALUES (?, ?)", zip(keys, map(str, texts)))
        wholes = [(form_key(text), True, key) for text, key in zip(texts, keys)]
        parts = [(form_key(part), False, key) for text, key in zip(texts, keys) for part in parts_of(text)]
        self.forms_digest.update(b"".join(form + key for form, _, key in parts))
        self._run(add_form, wholes + parts)


def store_texts(folder: Path, pairs: Iterable[Pair], passages: Iterable[str], prompts: Mapping[str, str]) -> Summary:
    """Write the file anew, and the shards `queries/` and `passages/` for the corpus job, which adds the prompts."""
    draft = folder / f"{_FILE}.draft"
    with closing(database.create(draft, _TABLES)) as connection:
        writer = _Writer(connection)
        count = 0
        for pair in pairs:
            writer.add_pair(pair)
            count += 1
        if not count:
            raise ValueError("There are no pairs.")
        writer.add_corpus(passages)
        connection.commit()
        _export(connection, "queries", folder, prompts["query"])
        _export(connection, "passages", folder, prompts["document"])

        def by_query(number: str) -> np.ndarray:
            rows = connection.execute(f"SELECT ({number}) FROM queries q ORDER BY id")
            return np.fromiter((value for (value,) in rows), np.int64)

        positives = by_query("SELECT count(*) FROM links WHERE query = q.id AND is_positive")
        other_answers = by_query(f"SELECT count(DISTINCT f.passage) FROM {_ANSWERS}") - positives
        other_spellings = np.maximum(0, by_query(f"SELECT count(*) FROM {_ITSELF}") - 1)
    when_unused(os.replace, draft, folder / _FILE)
    digests = writer.digest.hexdigest(), writer.forms_digest.hexdigest()
    return Summary(*digests, count, positives, other_answers + other_spellings)


def shards_of(folder: Path, table: str) -> list[Path]:
    """List the shards of the "queries" or the "passages"."""
    return sorted((folder / table).glob(_SHARDS))


def _export(connection: sqlite3.Connection, table: str, folder: Path, prompt: str) -> None:
    (folder / table).mkdir(exist_ok=True)
    for path in shards_of(folder, table):
        path.unlink()
    stored = connection.execute(f"SELECT id, text FROM {table} ORDER BY id")
    rows = ((number, without_prompt(text, prompt)) for number, text in stored)
    for number, batch in enumerate(in_batches(rows, _SHARD_ROWS, _SHARD_CHARACTERS, lambda row: len(row[1]))):
        columns = dict(zip(("id", "text"), zip(*batch)))
        pq.write_table(pa.table(columns), folder / table / f"{number:06d}.parquet")


class Texts:
    """Reads the file. Any number of ranks may do so at once."""

    def __init__(self, folder: Path) -> None:
        if not (folder / _FILE).exists():
            raise RuntimeError(f"The ranks must share the folder {folder}.")
        self._database = database.connect(folder / _FILE, "immutable=1")

    def close(self) -> None:
        self._database.close()

    def query(self, number: int) -> str:
        return self._database.execute("SELECT text FROM queries WHERE id = ?", (number,)).fetchone()[0]

    def passage(self, number: int) -> str:
        return self._database.execute("SELECT text FROM passages WHERE id = ?", (number,)).fetchone()[0]

    def _passages(self, select: str, query: int) -> list[int]:
        return [passage for (passage,) in self._database.execute(select, (query,))]

    def scored_with(self, query: int) -> list[int]:
        """Return the query's positives, and then its given negatives."""
        return self._passages("SELECT passage FROM links WHERE query = ? ORDER BY is_positive DESC, rowid", query)

    def links(self, query: int) -> Links:
        linked = "SELECT passage FROM links WHERE query = ? AND is_positive = {} ORDER BY rowid"
        by_form = "SELECT DISTINCT f.passage FROM queries q CROSS JOIN {} AND q.id = ?"
        selects = linked.format(1), linked.format(0), by_form.format(_ITSELF), by_form.format(_ANSWERS)
        return Links(*(self._passages(select, query) for select in selects))
