"""Reading records lazily from lines, CSV, TSV, JSON Lines and Parquet, gzipped or not.

A file that could be read in two ways with different rows is refused. The error names the line and the option to set.
"""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from ..utils.checks import require

_FORMATS = {"": "lines", ".txt": "lines", ".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
_FORMATS |= {".jsonl": "jsonl", ".ndjson": "jsonl"}
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
_NO_DELIMITER = "\uffff"  # Unicode keeps it out of texts
_Rows = Iterator[tuple[int, list[Any] | None]]  # a line number, and the values or None for a blank record


def read_texts(path: str | os.PathLike[str], column: str = "text", **options: Any) -> Iterator[str]:
    """Yield the text of each record: a line, or the value in `column`. The options are those of `read_records`."""
    for number, (text,) in enumerate(read_records(path, [column], **options)):
        if isinstance(text, bool) or not isinstance(text, str | int):
            raise ValueError(f"{path}: record {number} has {text!r:.60} as its {column!r}, in place of a text.")
        yield str(text)


def read_records(
    path: str | os.PathLike[str],
    columns: Sequence[str],
    *,
    optional: Sequence[str] = (),
    format: str | None = None,
    encoding: str | None = None,
    blank: str = "error",
    quoted: bool | None = None,
    header: bool = True,
) -> Iterator[list[Any]]:
    """Yield each record's values in `columns`, and then in `optional`. Column names match in any letter case.

    Args:
        path: The file.
        columns: The columns that must be there.
        optional: Columns that give None where they are missing.
        format: lines, csv, tsv, jsonl or parquet. By default the file's name decides.
        encoding: By default UTF-8, or what a byte order mark says.
        blank: What a blank record before the end of the file is: an "error", nothing ("skip") or empty texts ("keep").
        quoted: Whether quotes enclose fields, as spreadsheets write them, or are part of the text. By default they
            enclose fields in CSV, and a TSV file that is valid both ways is refused where the two readings differ.
        header: False for a CSV or TSV file that has just `columns`, in that order, and no line that names them.
    """
    path = Path(path)
    by_name = not format
    format = format or _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
    if format is None or format not in _FORMATS.values():
        raise ValueError(f"{path}: unknown format. Set `format` to lines, csv, tsv, jsonl or parquet.")
    if blank not in ("error", "skip", "keep"):
        raise ValueError(f"blank must be 'error', 'skip' or 'keep', got {blank!r}.")
    with _opened(path) as data:
        try:
            if format == "parquet":
                rows = _parquet(data, columns, optional)
            elif format == "lines":
                rows = _plain(_lines(data, encoding), columns, optional, by_name)
            elif format == "jsonl":
                rows = _json(_lines(data, encoding), columns, optional)
            else:
                names = [] if header else [_DELIMITERS[format][0].join(columns) + "\n"]
                lines = chain(enumerate(names), enumerate(_lines(data, encoding, table=True), 1))
                rows = _table(lines, columns, optional, format, quoted, cache(lambda: _may_be_quoted(path, encoding)))
            yield from _without_blanks(rows, blank, [""] * len(columns) + [None] * len(optional))
        except UnicodeError as error:
            raise ValueError(
                f"{path}: not {encoding or 'UTF-8'} text ({error}). Set `encoding`, e.g. cp1252."
            ) from None
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path}: {error}") from None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


def _without_blanks(rows: _Rows, blank: str, empty: list[Any]) -> Iterator[list[Any]]:
    first_blank = waiting = 0
    for line, values in rows:
        if values is None:
            first_blank, waiting = first_blank if waiting else line, waiting + 1
            continue
        if waiting and blank == "error":
            raise ValueError(f"line {first_blank} is blank. Set `blank` to 'skip', or to 'keep' to give it a row.")
        yield from (list(empty) for _ in range(waiting if blank == "keep" else 0))
        waiting = 0
        yield values
    yield from (list(empty) for _ in range(waiting if blank == "keep" else 0))


def _lines(data: Any, encoding: str | None, table: bool = False) -> Iterator[str]:
    """Decode the lines. Among lines that end in a line feed, a lone carriage return is part of the text."""
    start = data.peek(4)[:4]
    if encoding is None:
        marks = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
        encoding = next((name for mark, name in marks.items() if start.startswith(mark)), "utf-8")
    lines: Iterator[str] = io.TextIOWrapper(data, encoding, newline="\n")
    first = list(islice(lines, 2))
    lines = chain(first, lines)
    if first and "\r" in first[0].rstrip("\r\n") and (table or len(first) == 1):
        lines = io.StringIO("".join(lines), newline=None)
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise ValueError(f"line {number} holds a NUL character. Is the file binary, or UTF-16? Set `encoding`.")
        yield line.removeprefix("\ufeff").replace("\r\n", "\n")


def _plain(lines: Iterable[str], columns: Sequence[str], optional: Sequence[str], by_name: bool) -> _Rows:
    if len(columns) != 1:
        raise ValueError("a file of lines has one text a record. If it is a table, set `format` to csv or tsv.")
    unchecked = by_name
    for number, line in enumerate(lines, 1):
        if unchecked and line.strip():
            unchecked = False
            names_column = any(_fit(line, mark, columns)[0] for mark in _DELIMITERS["tsv"])
            if names_column or ("\t" in line and columns[0] != "text"):  # "text" is asked for by default
                raise ValueError(
                    f"line {number} may be a table's header: {line.strip()!r:.60}. Set `format` to tsv or csv to read "
                    f"the column {columns[0]!r}, or to lines to read whole lines."
                )
        yield number, [line.rstrip("\r\n"), *[None] * len(optional)] if line.strip() else None


def _folded(name: str) -> str:
    return name.strip().casefold()


def _places(names: Sequence[str], columns: Sequence[str], optional: Sequence[str], where: str) -> list[int | None]:
    places = []
    for column in (*columns, *optional):
        found = [index for index, name in enumerate(names) if name == column]
        found = found or [index for index, name in enumerate(names) if _folded(name) == _folded(column)]
        if len(found) > 1 or (not found and column in columns):
            raise ValueError(
                f"{where} has {'more than one' if found else 'no'} column {column!r}: {list(names)!r:.200}."
            )
        places.append(found[0] if found else None)
    return places


def _picked(values: Sequence[Any], places: list[int | None]) -> list[Any]:
    return [None if place is None else values[place] for place in places]


def _json(lines: Iterable[str], columns: Sequence[str], optional: Sequence[str]) -> _Rows:
    for number, line in enumerate(lines, 1):
        if not line.strip():  # never a record in this format
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON ({error.msg}); each line must hold one record.") from None
        if isinstance(record, str) and len(columns) == 1:
            record = {columns[0]: record}
        if not isinstance(record, dict):
            raise ValueError(f"line {number} holds a {type(record).__name__}; each line must hold one object.")
        yield number, _picked(list(record.values()), _places(list(record), columns, optional, f"line {number}"))


def _table(
    lines: Iterator[tuple[int, str]],
    columns: Sequence[str],
    optional: Sequence[str],
    format: str,
    quoted: bool | None,
    may_be_quoted: Callable[[], bool],
) -> _Rows:
    content = ((number, line) for number, line in lines if line.strip() and line[:4].lower() != "sep=")
    start, header = next(content, (1, ""))
    delimiter = max(_DELIMITERS[format], key=lambda mark: _fit(header, mark, columns))
    if format == "csv" and delimiter not in header:  # one column, so its commas separate nothing
        delimiter = _NO_DELIMITER
    sure = quoted is not None
    quoted = quoted if sure else format == "csv" or delimiter != "\t" or header.startswith('"')
    csv.field_size_limit(2**31 - 1)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    spaced = f"{delimiter} " in header
    rest = chain([header], (line for _, line in lines))
    reader = csv.reader(rest, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=spaced)
    advice = f"Check its quotes, or set `quoted` to say that they {'are text' if quoted else 'enclose fields'}."
    try:
        names = next(reader, [])
        places = _places(names, columns, optional, f"the header in line {start}")
        for fields in reader:
            line = start - 1 + reader.line_num
            if not any(field.strip() for field in fields):
                if len(fields) > 1 or len(names) == 1:  # among several columns, an empty line is never a record
                    yield line, None
                continue
            if not len(names) - names.count("") <= len(fields) <= len(names):
                raise ValueError(f"line {line} has {len(fields)} fields in place of {len(names)}. {advice}")
            if fields == names:
                raise ValueError(f"line {line} repeats the header. Remove it, so that rows and records match.")
            values = _picked(fields + [""] * names.count(""), places)
            if not (quoted or sure) and any(value and value[0] == '"' for value in values) and may_be_quoted():
                raise ValueError(f"line {line} looks quoted by a spreadsheet. Set `quoted` to say whether it is.")
            yield line, values
    except csv.Error as error:
        raise ValueError(f"line {start - 1 + reader.line_num} is malformed ({error}). {advice}") from None


def _fit(header: str, delimiter: str, columns: Sequence[str]) -> tuple[int, int]:
    names = [_folded(name.strip().strip('"')) for name in header.split(delimiter)]
    return sum(_folded(column) in names for column in columns), len(names)


def _may_be_quoted(path: Path, encoding: str | None) -> bool:
    """Return whether a TSV file is valid if its quotes enclose fields. A text like `"Yes," he said` rules that out."""
    if not path.is_file():  # a pipe cannot be read twice
        return True
    with _opened(path) as data:
        try:
            for _ in csv.reader(_lines(data, encoding, table=True), delimiter="\t", strict=True):
                pass
        except csv.Error:
            return False
    return True


def _parquet(data: IO[bytes], columns: Sequence[str], optional: Sequence[str]) -> _Rows:
    require("parquet", "pyarrow")
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(data)
    names = file.schema_arrow.names
    wanted = [None if place is None else names[place] for place in _places(names, columns, optional, "the file")]
    for batch in file.iter_batches(4096, columns=list(dict.fromkeys(filter(None, wanted)))):
        yield from ((0, [None if name is None else row[name] for name in wanted]) for row in batch.to_pylist())
