"""Turning a shard's rows into documents: an id, a text, carried columns and a fingerprint."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from .columns import FINGERPRINT, ID, OWN, as_array
from .shards import Shard
from .tables import MOST_CHARACTERS, Batch, Fault, OnFault, TableReader, as_list

ROW_BITS = 40  # of a position, below the shard's number


class Documents(NamedTuple):
    positions: np.ndarray
    lines: Sequence[int]
    texts: list[str]
    table: pa.Table  # the id, the carried columns and the fingerprint

    def take(self, rows: np.ndarray) -> Documents:
        picked = rows.tolist()
        lines, texts = [self.lines[row] for row in picked], [self.texts[row] for row in picked]
        return Documents(self.positions[rows], lines, texts, self.table.take(rows))


def names_of(argument: str, value: str | Sequence[str] | None) -> list[str]:
    names = [value] if isinstance(value, str) else list(value or ())
    if not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"{argument} must be column names, got {value!r}.")
    return names


def joined_text(parts: Sequence[Any], names: Sequence[str]) -> str:
    """Join a row's text columns by a space, without those that are empty or null."""
    for part, name in zip(parts, names):
        if part is not None and (isinstance(part, bool) or not isinstance(part, str | int)):
            raise ValueError(f"{name!r} is {part!r:.60}, in place of a text.")
    if all(part is None for part in parts):
        raise ValueError(f"{' and '.join(map(repr, names))} {'is' if len(names) == 1 else 'are'} null.")
    text = " ".join(str(part) for part in parts if part is not None and part != "")
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"the text has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}.")
    _check_unicode(text, "text")
    return text


def _check_unicode(text: str, what: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the {what} is not valid Unicode ({error.reason}).") from None


def _checked_id(value: Any) -> str | int:
    if value is None or value == "":
        raise ValueError("the id is null or empty.")
    if isinstance(value, UUID | Decimal):
        return str(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"the id is {value!r:.60}, in place of a text or an integer.")
    _check_unicode(str(value), "id")
    return value


def _are_plain(values: list[Any]) -> bool:
    """Whether these are texts that need no closer look."""
    if set(map(type, values)) != {str} or max(map(len, values)) > MOST_CHARACTERS:
        return False
    try:
        "".join(values).encode()
    except UnicodeEncodeError:
        return False
    return True


@dataclass(frozen=True)
class DocumentReader:
    id_column: str | None
    text_columns: list[str]
    keep_columns: list[str]
    encoding: str | None = None
    quoted: bool | None = None
    format_is_given: bool = False

    def __post_init__(self) -> None:
        folded = [name.casefold() for name in (*OWN, *self.keep_columns)]
        if taken := [name for name in self.keep_columns if folded.count(name.casefold()) > 1]:
            raise ValueError(f"The output has a column {taken[0]!r} already, so it cannot be carried along.")

    def documents(self, shard: Shard, on_fault: OnFault) -> Generator[Documents, None, None]:
        """Yield the shard's documents in batches. A file of lines has no columns, so its lines are the texts."""
        is_lines = shard.format == "lines"
        ids = [] if is_lines or self.id_column is None else [self.id_column]
        texts, kept = (["text"], []) if is_lines else (self.text_columns, self.keep_columns)
        always, sparse = ([*ids, *texts], kept) if len(texts) == 1 else (ids, [*texts, *kept])
        reader = TableReader(always, sparse, (), self.encoding, self.quoted, self.format_is_given)
        for batch in reader.batches(shard, on_fault):
            if is_lines and batch.rows and batch.rows[0] == shard.first:
                self._check_is_no_table(shard, batch)
            if batch.rows:
                columns = batch.columns if ids else [_ids_by_place(shard, batch.rows), *batch.columns]
                columns = columns + [[None] * len(batch.rows)] * (len(self.keep_columns) - len(kept))
                if documents := self._checked(shard, batch._replace(columns=columns), texts, on_fault):
                    yield documents

    def _check_is_no_table(self, shard: Shard, batch: Batch) -> None:
        line = batch.columns[0][0]
        names = {name.strip().casefold() for mark in "\t,;|" for name in line.split(mark)}
        wanted = {name.casefold() for name in self.text_columns}
        if not self.format_is_given and (
            wanted <= names or (self.id_column or "\n").casefold() in names or line.startswith('{"')
        ):
            reason = "it may be a table's header or a JSON record. Set `format` to say what the file is."
            raise ValueError(str(Fault(shard.name, batch.rows[0], batch.lines[0], reason)))

    def _checked(self, shard: Shard, batch: Batch, names: list[str], on_fault: OnFault) -> Documents | None:
        ids, *parts = map(as_list, batch.columns[: 1 + len(names)])
        plain_ids = set(map(type, ids)) == {int} or (_are_plain(ids) and all(ids))
        if plain_ids and len(parts) == 1 and _are_plain(parts[0]):
            texts = parts[0]
        else:
            good, rows, ids, texts = [], zip(ids, *parts), [], []
            for index, (given, *values) in enumerate(rows):
                try:
                    given, text = _checked_id(given), joined_text(values, names)
                except ValueError as error:
                    on_fault(Fault(shard.name, batch.rows[index], batch.lines[index] or None, str(error)))
                    continue
                good.append(index)
                ids.append(given)
                texts.append(text)
            if not good:
                return None
            batch = batch.take(good)
        given = batch.columns[0]
        is_typed = isinstance(given, pa.Array | pa.ChunkedArray) and pa.types.is_integer(given.type)
        kept = list(map(as_array, batch.columns[1 + len(names) :]))
        columns = {ID: as_array(given if is_typed else ids), **dict(zip(self.keep_columns, kept))}
        columns[FINGERPRINT] = pa.array(_fingerprints(texts, batch.columns[1 + len(names) :]), pa.string())
        positions = np.asarray(batch.rows, np.int64) + (shard.number << ROW_BITS)
        return Documents(positions, batch.lines, texts, pa.table(columns))


def _ids_by_place(shard: Shard, rows: Sequence[int]) -> list[Any]:
    return list(rows) if shard.is_dataset else [f"{shard.name}:{row}" for row in rows]


def _fingerprints(texts: list[str], kept: list[Any]) -> list[str]:
    """Return 32 hex digits for each text, and 16 more for the row's carried values if there are any."""
    digests = list(map(xxh3_128_hexdigest, map(str.encode, texts)))
    if not kept:
        return digests
    values = zip(*map(_comparable, kept))
    return [digest + xxh3_64_hexdigest(ascii(row).encode()) for digest, row in zip(digests, values)]


def _comparable(column: Any) -> list[Any]:
    is_temporal = isinstance(column, pa.Array | pa.ChunkedArray) and pa.types.is_timestamp(column.type)
    return as_list(column.cast(pa.int64()) if is_temporal else column)
