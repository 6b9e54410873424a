"""Records in CSV and TSV files, and in files of lines."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice, takewhile
from typing import Any

from .source import FlawedLine, Rows, Seen, Source, TextFile, folded, opened, picked, places_of

_TITLE_LINES = 20  # the most lines above a table's header
_FIRST_CHARACTERS = 1 << 20
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
_NO_DELIMITER = "\uffff"  # Unicode keeps it out of texts
_LONGEST_FIELD = 2**31 - 1
_DIGIT = re.compile(r"\d")


def line_rows(file: TextFile, columns: Sequence[str], optional: Sequence[str], by_name: bool) -> Rows:
    """Yield each line as a record. If only the file's name says that it is no table, look at the first line."""
    if len(columns) != 1:
        raise ValueError("a file of lines has one text a record. If it is a table, set `format` to csv or tsv.")
    unchecked = by_name
    for number, line in enumerate(file.lines(), 1):
        if isinstance(line, FlawedLine):
            yield number, line.error
            continue
        if unchecked and line.strip():
            unchecked = False
            names_column = any(_fit(line, mark, columns)[0] for mark in _DELIMITERS["tsv"])
            if names_column or ("\t" in line and columns[0] != "text"):  # "text" is asked for by default
                raise ValueError(
                    f"line {number} may be a table's header: {line.strip()!r:.60}. Set `format` to tsv or csv to read "
                    f"the column {columns[0]!r}, or to lines to read whole lines."
                )
        yield number, [line.rstrip("\r\n"), *[None] * len(optional)] if line.strip() else None


class _Feed:
    """Gives lines to the `csv` module, and notes what it cannot know about the record that they make."""

    def __init__(self, lines: Iterable[str], longest: int) -> None:
        self._lines, self._longest = lines, longest
        self.begin_record()

    def begin_record(self) -> None:
        self.flaw: ValueError | None = None
        self.lines = 0
        self._characters = 0

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.lines += 1
            self._characters += len(line)
            if 0 <= self._longest < self._characters:  # a quote that is never closed would take in the whole file
                raise csv.Error(f"the record is longer than {self._longest:,} characters")
            if isinstance(line, FlawedLine):
                self.flaw = line.error
            yield line


def table_rows(
    file: TextFile, source: Source, format: str, columns: Sequence[str], optional: Sequence[str], seen: Seen
) -> Rows:
    """Yield a table's records. Without a header it has just `columns`, or if those are numbers, columns from "1"."""
    csv.field_size_limit(_LONGEST_FIELD)
    all_lines = file.lines(is_table=True)
    first_lines = [] if source.options.header else _first_lines(all_lines)
    lines = enumerate(chain(first_lines, all_lines), 1)
    content = ((number, line) for number, line in lines if _is_content(line))
    if source.options.header:
        start, first = _header(content, columns, _DELIMITERS[format])
        delimiter = max(_DELIMITERS[format], key=lambda mark: _fit(first, mark, columns))
        if format == "tsv" and "\t" in first and not _fit(first, delimiter, columns)[0] and columns:  # it is a row
            delimiter = "\t"
        if format == "csv" and delimiter not in first:  # one column, so its commas separate nothing
            delimiter = _NO_DELIMITER
    else:
        is_numbered = all(name.isdecimal() for name in columns)
        width = None if is_numbered else len(columns)
        first_lines = list(filter(_is_content, first_lines))
        title_lines = 0 if width == 1 else _count_title_lines(first_lines, format)
        start, first = next(islice(content, title_lines, None), (1, ""))
        if not first:
            return
        delimiter = _delimiter_of_rows(first_lines[title_lines:] or [""], format, width)
    quoted = source.options.quoted
    if quoted is None:
        quoted = format == "csv" or delimiter != "\t" or (source.options.header and first.startswith('"'))
    may_be_quoted = cache(partial(_may_be_quoted, source))
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    spaced = source.options.header and f"{delimiter} " in first
    feed = _Feed(chain([first], (line for _, line in lines)), file.longest)
    reader = csv.reader(feed, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=spaced)
    advice = f"Check its quotes, or set `quoted` to say that they {'are text' if quoted else 'enclose fields'}."
    records = _records(reader, feed, start, advice)

    if source.options.header:
        names = next(records, (start, []))[1]
        if isinstance(names, ValueError):
            raise names
    elif is_numbered:
        for line, fields in records:
            if not isinstance(fields, ValueError):
                break
            yield line, fields
        else:
            return
        records = chain([(line, fields)], records)
        names = [str(number + 1) for number in range(len(fields))]
    else:
        names = list(columns)
    seen.add_columns(filter(None, names))
    places = _places(names, columns, optional, source.options.header, start)
    named = max((place + 1 for place, name in enumerate(names) if name), default=0)
    if not source.options.header and delimiter not in first:
        advice = f"If line {start} is a title, remove it. {advice}"
    for line, fields in records:
        if isinstance(fields, ValueError):
            yield line, fields
        elif not any(field.strip() for field in fields):
            if len(fields) > 1 or len(names) == 1:  # among several columns, an empty line is never a record
                yield line, None
        elif not named <= len(fields) <= len(names):
            yield line, ValueError(f"line {line} has {len(fields)} fields in place of {len(names)}. {advice}")
        elif fields == names and (source.options.header or not is_numbered):
            yield line, ValueError(f"line {line} repeats the header. Remove it, so that rows and records match.")
        else:
            values = picked(fields + [""] * names.count(""), places)
            is_unsure = not quoted and source.options.quoted is None
            if is_unsure and any(value and value[0] == '"' for value in values) and may_be_quoted():
                raise ValueError(f"line {line} looks quoted by a spreadsheet. Set `quoted` to say whether it is.")
            yield line, values


def _is_content(line: str) -> bool:
    return bool(line.strip()) and line[:4].lower() != "sep="


def _records(reader: Any, feed: _Feed, start: int, advice: str) -> Iterator[tuple[int, list[str] | ValueError]]:
    """Yield each record's last line and its fields. After an error in several lines, no record's start is known."""
    while True:
        feed.begin_record()
        try:
            fields = next(reader, None)
        except csv.Error as cause:
            fields = ValueError(f"line {start - 1 + reader.line_num} is malformed ({cause}). {advice}")
            if feed.lines > 1:
                raise fields from None
        if fields is None:
            return
        yield start - 1 + reader.line_num, feed.flaw or fields


def _places(
    names: list[str], columns: Sequence[str], optional: Sequence[str], has_header: bool, line: int
) -> list[int | None]:
    try:
        return places_of(names, columns, optional, f"the header in line {line}" if has_header else "the file")
    except ValueError as error:
        if not names:
            raise ValueError("the file is empty, and so has no header that names its columns.") from None
        if not has_header or {*map(folded, names)} & {*map(folded, columns)}:
            raise
        raise ValueError(f"{error} If the file has no header, pass --no-header (header=False).") from None


def _first_lines(lines: Iterator[str]) -> list[str]:
    """Take enough lines to tell a table's layout, and fewer if they are long."""
    taken: list[str] = []
    for line in islice(lines, 2 * _TITLE_LINES):
        taken.append(line)
        if sum(map(len, taken)) > _FIRST_CHARACTERS:
            break
    return taken


def _count_title_lines(lines: list[str], format: str) -> int:
    """Count the lines above a table without a header: each has a first cell alone, which is unlike the ids below."""
    quoting: Any = csv.QUOTE_NONE if format == "tsv" else csv.QUOTE_MINIMAL
    for mark in "\t" if format == "tsv" else _DELIMITERS[format]:
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=mark, quoting=quoting)]
        above = list(takewhile(lambda row: not any(row[1:]), rows))
        below = [row for row in rows[len(above) :] if any(row)]
        ids = [row[0] for row in below]
        if len(below) < 2 or min(map(len, below)) < 2 or any(len(each.split()) != 1 for each in ids):
            continue
        all_have_digits = all(map(_DIGIT.search, ids))
        count = 0
        for number, (cell, *_) in enumerate(above, 1):
            is_unlike = len(cell.split()) > 1 or (all_have_digits and not _DIGIT.search(cell))
            if cell and ("\n" in cell or not is_unlike):
                break
            if cell or count:
                count = number
        return count
    return 0


def _delimiter_of_rows(lines: list[str], format: str, width: int | None) -> str:
    """Choose the delimiter of a table without a header: the first in its first row that gives all rows one width."""
    if format == "tsv":
        return "\t"
    for mark in sorted(_DELIMITERS[format], key=lambda mark: (lines[0] + mark).index(mark)):
        widths = set(map(len, islice(csv.reader(lines, delimiter=mark), _TITLE_LINES)))
        if len(widths) == 1 and widths != {1} and width in (None, *widths):
            return mark
    return _NO_DELIMITER if width == 1 else ","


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
    names = [folded(name.strip().strip('"')) for name in header.split(delimiter)]
    return sum(folded(column) in names for column in columns), len(names)


def _may_be_quoted(source: Source) -> bool:
    """Return whether a TSV file is valid if its quotes enclose fields. A text like `"Yes," he said` rules that out."""
    if source.is_pipe:  # which cannot be read twice
        return True
    with opened(source) as data:
        feed = _Feed(TextFile(data, source).lines(is_table=True), source.longest_line)
        try:
            for _ in csv.reader(feed, delimiter="\t", strict=True):
                feed.begin_record()
        except csv.Error:
            return False
    return True
