"""Turning a shard's rows into documents: an id, a text, carried columns and a fingerprint."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import chain, count, islice
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from .column_types import FINGERPRINT, ID, OWN, as_array
from .formats.source import Seen, checked_encoding, folded, places_of
from .options import DEFAULT_OPTIONS, ReadOptions
from .passage_objects import is_passage_list, one_row_each, only_passage, passage_parts, passages_in
from .shards import Shard
from .tables import MOST_CHARACTERS, Batch, Fault, IsNeeded, OnFault, TableReader, as_list, own_rows, rows_in_turn

ROW_BITS = 40  # of a position, below the shard's number


class Documents(NamedTuple):
    positions: np.ndarray
    lines: Sequence[int]
    texts: list[str]
    table: pa.Table  # the id, the carried columns and the fingerprint
    may_repeat: bool = False  # passages that several rows list

    def take(self, rows: np.ndarray) -> Documents:
        picked = rows.tolist()
        lines, texts = [self.lines[row] for row in picked], [self.texts[row] for row in picked]
        return Documents(self.positions[rows], lines, texts, self.table.take(rows), self.may_repeat)


class Columns(NamedTuple):
    ids: list[str]  # one or none
    texts: list[str]
    kept: list[str]
    header: bool = True


def names_of(argument: str, value: str | Sequence[str] | None) -> list[str]:
    names = [value] if isinstance(value, str) else list(value or ())
    if not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"{argument} must be column names, got {value!r}.")
    return names


def joined_text(parts: Sequence[Any], names: Sequence[str]) -> str:
    """Join a row's text columns by a space, without the empty and null ones. A passage gives its title and text."""
    fields: list[tuple[str, Any]] = []
    for part, name in zip(parts, names):
        if part is None or type(part) is str:
            fields.append((name, part))
            continue
        part = only_passage(part, name) if is_passage_list(part) else part
        fields += passage_parts(part, name).items() if isinstance(part, Mapping) else [(name, part)]
    for name, part in fields:
        if part is not None and (isinstance(part, bool) or not isinstance(part, str | int)):
            raise ValueError(f"{name!r} is {part!r:.60}, in place of a text.")
    if all(part is None for _, part in fields):
        raise ValueError(
            f"{' and '.join(repr(name) for name, _ in fields)} {'is' if len(fields) == 1 else 'are'} null."
        )
    text = " ".join(str(part) for _, part in fields if part is not None and part != "")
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
    options: ReadOptions = DEFAULT_OPTIONS

    def __post_init__(self) -> None:
        if self.options.encoding is not None:
            checked_encoding(self.options.encoding)
        names = [name.casefold() for name in (*OWN, *self.keep_columns)]
        if taken := [name for name in self.keep_columns if names.count(name.casefold()) > 1]:
            raise ValueError(f"The output has a column {taken[0]!r} already, so it cannot be carried along.")

    def documents(
        self, shard: Shard, on_fault: OnFault, seen: Seen | None = None, is_needed: IsNeeded | None = None
    ) -> Generator[Documents, None, None]:
        """Yield the shard's documents in batches. Those that are not needed may be left out."""
        columns = self.columns_of(shard)
        with ExitStack() as stack:
            parts: Iterator[Batch | Fault] = stack.enter_context(
                closing(self._table(columns).parts(shard, seen, is_needed))
            )
            first = list(islice(parts, 1))
            parts = chain(first, parts)
            is_nested = bool(first) and isinstance(first[0], Fault) and self._has_ids_in_passages(shard)
            if is_nested:
                rows = stack.enter_context(closing(self._passage_table().parts(shard.whole, seen)))
                parts = one_row_each(rows, [str(self.id_column), *self.keep_columns])
                columns = columns._replace(texts=[" or ".join(columns.texts)])
            # A passage's number depends on all the rows before it, so every reader reads those.
            for batch in (rows_in_turn if is_nested else own_rows)(parts, shard, on_fault):
                if not batch.rows:
                    continue
                if shard.format == "lines" and batch.rows[0] == shard.first:
                    self._check_is_no_table(shard, batch)
                values = batch.columns if columns.ids else [_ids_by_place(shard, batch.rows), *batch.columns]
                values = values + [[None] * len(batch.rows)] * (len(self.keep_columns) - len(columns.kept))
                if documents := self._checked(shard, batch._replace(columns=values), columns.texts, on_fault):
                    yield documents._replace(may_repeat=is_nested)

    def columns_of(self, shard: Shard) -> Columns:
        """Return the columns that are read from a shard. A file of lines has none, so its lines are the texts."""
        if shard.format == "lines":
            return Columns([], ["text"], [])
        named = Columns([] if self.id_column is None else [self.id_column], self.text_columns, self.keep_columns)
        return named if self.options.header or shard.format not in ("csv", "tsv") else self._numbered(shard, named)

    def _numbered(self, shard: Shard, named: Columns) -> Columns:
        """Match the columns to those of a table without a header: names take, in order, what numbers leave over."""
        numbered = TableReader((), options=replace(self.options, header=False))
        try:
            numbers = numbered.column_names(shard)
        except ValueError:  # which reading the shard reports as its fault
            numbers = []
        with closing(replace(numbered, columns=numbers).parts(shard)) as parts:
            first = next((part for part in parts if isinstance(part, Batch)), None) if numbers else None
        cells = [] if first is None else [column[0] for column in first.columns]
        wanted = [*named.ids, *named.texts, *named.kept]
        names = list(dict.fromkeys(name for name in wanted if not name.isdecimal()))
        if names and {*map(folded, names)} <= {*map(folded, cells)}:  # this file of the job has a header
            return named
        free = [number for number in numbers if number not in wanted]
        if not cells or len(free) == len(names):
            taken = dict(zip(names, free or map(str, count(1))))
            ids, texts, kept = ([taken.get(name, name) for name in each] for each in named[:3])
            return Columns(ids, texts, kept, header=False)
        if not names:
            return named._replace(header=False)
        begins_with_ids = first is not None and all(len(cell.split()) < 2 for cell in first.columns[0])
        if wanted == ["text"] and len(cells) == 2 and begins_with_ids:  # as in MS MARCO's collection
            return Columns(["1"], ["2"], [], header=False)
        raise ValueError(
            f"{shard.name} has {len(cells)} columns and no header: {cells!r:.120}. Name the columns to read by their "
            f"numbers, from 1, such as --text {len(cells)} (text_columns=)."
        )

    def _table(self, columns: Columns) -> TableReader:
        ids, texts, kept, header = columns
        always, sparse = ([*ids, *texts], kept) if len(texts) == 1 else (ids, [*texts, *kept])
        return TableReader(always, sparse, (), replace(self.options, header=header))

    def _passage_table(self) -> TableReader:
        return TableReader((), self.text_columns)

    def _has_ids_in_passages(self, shard: Shard) -> bool:
        """Whether the rows lack the id column, and their text columns hold passages with such a field."""
        if self.id_column is None or shard.format in ("lines", "csv", "tsv"):
            return False
        seen = Seen()
        with closing(self._passage_table().parts(shard.whole, seen)) as parts:
            first = next((part for part in parts if isinstance(part, Batch)), None)
        if first is None or folded(self.id_column) in map(folded, seen.columns):
            return False
        passages = (each for column in first.columns for value in as_list(column) for each in passages_in(value))
        fields = list(dict.fromkeys(name for each in passages if isinstance(each, Mapping) for name in each))
        if folded(self.id_column) not in map(folded, fields):
            return False
        places_of(fields, self.keep_columns, (), f"{shard.name}: a passage")
        return True

    def _check_is_no_table(self, shard: Shard, batch: Batch) -> None:
        line = batch.columns[0][0]
        names = {name.strip().casefold() for mark in "\t,;|" for name in line.split(mark)}
        wanted = {name.casefold() for name in self.text_columns}
        is_header = wanted <= names or (self.id_column or "\n").casefold() in names
        is_row = line.startswith(('{"', '[{"')) or (not self.options.header and "\t" in line)
        if self.options.format is None and (is_header or is_row):
            reason = "it may be a table's header or row, or JSON. Set `format` to say what the file is."
            raise ValueError(str(Fault(shard.name, batch.rows[0], batch.lines[0], reason)))

    def _checked(self, shard: Shard, batch: Batch, names: list[str], on_fault: OnFault) -> Documents | None:
        ids, *parts = map(as_list, batch.columns[: 1 + len(names)])
        plain_ids = set(map(type, ids)) == {int} or (_are_plain(ids) and all(ids))
        if plain_ids and len(parts) == 1 and _are_plain(parts[0]):
            texts = parts[0]
        else:
            good, rows, ids, texts = [], zip(ids, *parts), [], []
            for index, (given, *values) in enumerate(rows):
                kind = "unusable id"
                try:
                    given = _checked_id(given)
                    kind = "unusable text"
                    text = joined_text(values, names)
                except ValueError as error:
                    on_fault(Fault(shard.name, batch.rows[index], batch.lines[index] or None, str(error), kind=kind))
                    continue
                good.append(index)
                ids.append(given)
                texts.append(text)
            if not good:
                return None
            batch = batch.take(good)
        given = batch.columns[0]
        is_arrow = isinstance(given, pa.Array | pa.ChunkedArray)
        is_typed = is_arrow and (pa.types.is_integer(given.type) or pa.types.is_string(given.type))
        kept = list(map(as_array, batch.columns[1 + len(names) :]))
        columns = {ID: given if is_typed else as_array(ids), **dict(zip(self.keep_columns, kept))}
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
