"""Reading records lazily from lines, CSV, TSV, JSON Lines and Parquet, compressed or not.

A file that could be read in two ways with different rows is refused. The error names the line and the option to set.
"""

from __future__ import annotations

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..utils.checks import require

FORMATS = {"": "lines", ".txt": "lines", ".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
FORMATS |= {".jsonl": "jsonl", ".ndjson": "jsonl"}
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError)
_ESCAPED = re.compile("[\udc80-\udcff]")  # a byte that could not be decoded
_TITLE_LINES = 20  # the most lines above a table's header
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
_NO_DELIMITER = "\uffff"  # Unicode keeps it out of texts
# A line number, and the record's values, or None if it is blank, or what is wrong with it alone.
_Rows = Iterator[tuple[int, list[Any] | ValueError | None]]


class Source(NamedTuple):
    """A file that may be opened more than once, and how to read it. The options are those of `read_records`."""

    name: str
    open: Callable[[], Any]  # gives a buffered binary file
    format: str | None = None
    encoding: str | None = None
    quoted: bool | None = None
    header: bool = True
    is_pipe: bool = False
    longest_line: int = -1  # in characters


def suffix_of(name: str) -> str:
    """Return the suffix that tells a file's format, in lower case and without that of its compression."""
    path = Path(name.lower())
    return (Path(path.stem) if path.suffix in _COMPRESSIONS else path).suffix


def format_of(source: Source) -> str:
    if (format := source.format or FORMATS.get(suffix_of(source.name))) not in FORMATS.values():
        raise ValueError("unknown format. Set `format` to lines, csv, tsv, jsonl or parquet.")
    return str(format)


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
    if blank not in ("error", "skip", "keep"):
        raise ValueError(f"blank must be 'error', 'skip' or 'keep', got {blank!r}.")
    source = Source(path.name, partial(path.open, "rb"), format, encoding, quoted, header, is_pipe=not path.is_file())
    try:
        rows = numbered_records(source, columns, optional)
        yield from _without_blanks(rows, blank, [""] * len(columns) + [None] * len(optional))
    except (ValueError, *DAMAGE) as error:
        raise ValueError(f"{path}: {error}") from None


def numbered_records(
    source: Source, columns: Sequence[str], optional: Sequence[str] = (), sparse: Sequence[str] = ()
) -> _Rows:
    """Yield each record's line number, with its values in `columns`, `sparse` and `optional`.

    The file must have the `sparse` columns, but a JSON record may leave them out, as writers do with nulls.
    """
    format, required = format_of(source), [*columns, *sparse]
    with opened(source) as data:
        try:
            if format == "parquet":
                yield from _parquet(data, required, optional)
            elif format == "lines":
                yield from _plain(_lines(data, source), required, optional, by_name=not source.format)
            elif format == "jsonl":
                yield from _json(_lines(data, source), columns, sparse, optional)
            else:
                names = [] if source.header else [_DELIMITERS[format][0].join(required) + "\n"]
                lines = chain(enumerate(names), enumerate(_lines(data, source, table=True), 1))
                yield from _table(
                    lines, required, optional, format, source.quoted, cache(lambda: _may_be_quoted(source))
                )
        except UnicodeError as error:
            raise ValueError(f"not {source.encoding or 'UTF-8'} text ({error}). Set `encoding`, e.g. cp1252.") from None


@contextmanager
def opened(source: Source) -> Iterator[Any]:
    """Open a file, and decompress it."""
    with source.open() as file:
        if (codec := _codec(file, source)) in ("zstd", "lz4"):
            require("parquet", "pyarrow")
            import pyarrow

            yield io.BufferedReader(pyarrow.CompressedInputStream(file, codec))
        elif codec is None:
            yield file
        else:
            yield {"gzip": gzip, "bz2": bz2, "xz": lzma}[codec].open(file)


def _codec(file: Any, source: Source) -> str | None:
    if file.peek(2)[:2] == b"\x1f\x8b":
        return "gzip"
    codec = _COMPRESSIONS.get(Path(source.name.lower()).suffix)
    return None if codec == "gzip" else codec  # a browser has unpacked it


def check_compressed(source: Source) -> None:
    """Read a compressed file to its checksum. Damage may garble any of its rows, and shows only there."""
    with source.open() as file:
        if _codec(file, source) is None:
            return
    with opened(source) as data:
        while data.read(1 << 20):
            pass


def _without_blanks(rows: _Rows, blank: str, empty: list[Any]) -> Iterator[list[Any]]:
    first_blank = waiting = 0
    for line, values in rows:
        if values is None:
            first_blank, waiting = first_blank if waiting else line, waiting + 1
            continue
        if isinstance(values, ValueError):
            raise values
        if waiting and blank == "error":
            raise ValueError(f"line {first_blank} is blank. Set `blank` to 'skip', or to 'keep' to give it a row.")
        yield from (list(empty) for _ in range(waiting if blank == "keep" else 0))
        waiting = 0
        yield values
    yield from (list(empty) for _ in range(waiting if blank == "keep" else 0))


def _lines(data: Any, source: Source, table: bool = False) -> Iterator[str]:
    """Decode the lines. Among lines that end in a line feed, a lone carriage return is part of the text."""
    start, encoding = data.peek(4)[:4], source.encoding
    if encoding is None:
        marks = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
        encoding = next((name for mark, name in marks.items() if start.startswith(mark)), "utf-8")
    text = io.TextIOWrapper(data, encoding, "surrogateescape", newline="\n")
    lines: Iterator[str] = iter(partial(text.readline, source.longest_line), "")
    first = list(islice(lines, 2))
    lines = chain(first, lines)
    if first and "\r" in first[0].rstrip("\r\n") and (table or len(first) == 1):
        lines = io.StringIO("".join(lines), newline=None)
    for number, line in enumerate(lines, 1):
        if len(line) == source.longest_line:
            raise ValueError(f"line {number} is longer than {source.longest_line:,} characters.")
        if "\0" in line:
            raise ValueError(f"line {number} holds a NUL character. Is the file binary, or UTF-16? Set `encoding`.")
        if not line.isascii() and (escaped := _ESCAPED.search(line)):
            raise UnicodeError(f"line {number} has the byte {ord(escaped[0]) - 0xDC00:#x}")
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


def places_of(names: Sequence[str], columns: Sequence[str], optional: Sequence[str], where: str) -> list[int | None]:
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


def _json(lines: Iterable[str], columns: Sequence[str], sparse: Sequence[str], optional: Sequence[str]) -> _Rows:
    seen: dict[str, None] = {}

    @lru_cache(256)
    def places(names: tuple[str, ...]) -> list[int | None]:
        seen.update(dict.fromkeys(names))
        return places_of(names, columns, [*sparse, *optional], "")

    for number, line in enumerate(lines, 1):
        if not line.strip():  # never a record in this format
            continue
        values: list[Any] | ValueError
        try:
            record = json.loads(line)
            if isinstance(record, str) and len(columns) == 1:
                record = {columns[0]: record}
            if not isinstance(record, dict):
                raise ValueError(f" holds a {type(record).__name__}; each line must hold one object.")
            values = _picked(list(record.values()), places(tuple(record)))
        except json.JSONDecodeError as error:
            values = ValueError(f"line {number} is not JSON ({error.msg}); each line must hold one record.")
        except ValueError as error:
            values = ValueError(f"line {number}{error}")
        yield number, values
    if seen:
        places_of(list(seen), sparse, (), "the file")


def _table(
    lines: Iterator[tuple[int, str]],
    columns: Sequence[str],
    optional: Sequence[str],
    format: str,
    quoted: bool | None,
    may_be_quoted: Callable[[], bool],
) -> _Rows:
    content = ((number, line) for number, line in lines if line.strip() and line[:4].lower() != "sep=")
    start, header = _header(content, columns, _DELIMITERS[format])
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
        places = places_of(names, columns, optional, f"the header in line {start}")
        named = max((place + 1 for place, name in enumerate(names) if name), default=0)
        for fields in reader:
            line = start - 1 + reader.line_num
            if not any(field.strip() for field in fields):
                if len(fields) > 1 or len(names) == 1:  # among several columns, an empty line is never a record
                    yield line, None
                continue
            if not named <= len(fields) <= len(names):
                yield line, ValueError(f"line {line} has {len(fields)} fields in place of {len(names)}. {advice}")
                continue
            if fields == names:
                yield line, ValueError(f"line {line} repeats the header. Remove it, so that rows and records match.")
                continue
            values = _picked(fields + [""] * names.count(""), places)
            if not (quoted or sure) and any(value and value[0] == '"' for value in values) and may_be_quoted():
                raise ValueError(f"line {line} looks quoted by a spreadsheet. Set `quoted` to say whether it is.")
            yield line, values
    except csv.Error as error:
        raise ValueError(f"line {start - 1 + reader.line_num} is malformed ({error}). {advice}") from None


def _header(lines: Iterator[tuple[int, str]], columns: Sequence[str], marks: str) -> tuple[int, str]:
    """Pass over a title, to the line that names the columns. Without such a line, return the first."""

    def named(line: str) -> int:
        return max(_fit(line, mark, columns)[0] for mark in marks)

    first = next(lines, (1, ""))
    if named(first[1]) or not columns:
        return first
    # One word alone may be a text under a header of another name, and no header.
    headers = (each for each in islice(lines, _TITLE_LINES) if named(each[1]) == len(columns))
    return next((each for each in headers if _is_wider(each[1], first[1], marks)), first)


def _is_wider(header: str, title: str, marks: str) -> bool:
    """Whether `header` has several names, and more than the `title` has filled fields."""

    def filled(line: str, mark: str) -> int:
        return sum(bool(field.strip()) for field in next(csv.reader([line.strip()], delimiter=mark)))

    return any(filled(header, mark) > max(1, filled(title, mark)) for mark in marks)


def _fit(header: str, delimiter: str, columns: Sequence[str]) -> tuple[int, int]:
    names = [_folded(name.strip().strip('"')) for name in header.split(delimiter)]
    return sum(_folded(column) in names for column in columns), len(names)


def _may_be_quoted(source: Source) -> bool:
    """Return whether a TSV file is valid if its quotes enclose fields. A text like `"Yes," he said` rules that out."""
    if source.is_pipe:  # which cannot be read twice
        return True
    with opened(source) as data:
        try:
            for _ in csv.reader(_lines(data, source, table=True), delimiter="\t", strict=True):
                pass
        except csv.Error:
            return False
    return True


def _parquet(data: IO[bytes], columns: Sequence[str], optional: Sequence[str]) -> _Rows:
    require("parquet", "pyarrow")
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(data)
    names = file.schema_arrow.names
    wanted = [None if place is None else names[place] for place in places_of(names, columns, optional, "the file")]
    for batch in file.iter_batches(4096, columns=list(dict.fromkeys(filter(None, wanted)))):
        yield from ((0, [None if name is None else row[name] for name in wanted]) for row in batch.to_pylist())
