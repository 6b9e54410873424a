"""Gathering each query's right and wrong answers from all rows of labelled pairs."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable

from xxhash import xxh3_128_digest

from .row_parser import PairRow
from .text_forms import form_key, parts_of, remember_parts

_TABLES = """
    CREATE TABLE wrong (query BLOB, answer BLOB, text TEXT, body TEXT, UNIQUE (query, answer));
    CREATE TABLE answered (query BLOB, answer BLOB, UNIQUE (query, answer));
"""


class LabelledAnswers:
    """The answers of each query, in a temporary file. Queries are given by their `form_key`."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.executescript(_TABLES)

    def close(self) -> None:
        self._database.close()

    def store(self, rows: Iterable[PairRow], with_wrong_answers: bool) -> None:
        """Note the answers of all rows. An answer that any row calls right is not a wrong one."""
        for row in rows:
            query = form_key(row.query)
            for text in row.positives:
                self._database.execute("INSERT OR IGNORE INTO answered VALUES (?, ?)", (query, _answer_key(text)))
            if with_wrong_answers and row.wrong_answers:
                self._store_wrong(query, row.wrong_answers)
                if not row.positives:  # the row gives no pair that could carry its negatives
                    self._store_wrong(query, row.negatives)
        self._database.execute("DELETE FROM wrong WHERE (query, answer) IN (SELECT query, answer FROM answered)")

    def _store_wrong(self, query: bytes, texts: list[str]) -> None:
        for text in texts:
            parts = parts_of(text)
            body = parts[0] if parts else None
            values = (query, _answer_key(text), str(text), body)
            self._database.execute("INSERT OR IGNORE INTO wrong VALUES (?, ?, ?, ?)", values)

    def has_right_answer(self, query: bytes) -> bool:
        return self._database.execute("SELECT 1 FROM answered WHERE query = ?", (query,)).fetchone() is not None

    def wrong_answers(self, query: bytes) -> list[str]:
        """Return a query's wrong answers, each once, in the order of the input."""
        found = self._database.execute("SELECT text, body FROM wrong WHERE query = ? ORDER BY rowid", (query,))
        return [remember_parts(text, [body]) for text, body in found]


def _answer_key(text: str) -> bytes:
    return xxh3_128_digest(text.encode())
