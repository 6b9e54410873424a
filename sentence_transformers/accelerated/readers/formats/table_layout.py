"""Finding where a CSV or TSV table begins, below any title, and which delimiter it has."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice, takewhile, tee
from typing import NamedTuple

from .columns import fold_name

DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}  # the likeliest first
_NO_DELIMITER = "\uffff"  # for a table of one column; Unicode keeps this character out of texts
_MOST_TITLE_LINES = 20
_MOST_SAMPLED_CHARACTERS = 1 << 20
_DIGIT = re.compile(r"\d")


class TableLayout(NamedTuple):
    """A table's delimiter and its lines, which begin with its header, or with its first row if it has none."""

    delimiter: str
    first_number: int
    first_line: str
    later_lines: Iterator[str]


def find_header(lines: Iterator[str], format: str, columns: Sequence[str]) -> TableLayout:
    """Pass over a title, to the line that names the columns. Without such a line, take the first."""
    delimiters = DELIMITERS[format]
    number, header = next(_content_lines(lines), (1, ""))
    if columns and not _most_named_columns(header, delimiters, columns):
        lines, lines_ahead = tee(lines)
        distance = _distance_to_header(header, lines_ahead, delimiters, columns)
        for line in islice(lines, distance):
            number += 1
            header = line
    return TableLayout(_delimiter_of_header(header, format, columns), number, header, lines)


def _distance_to_header(title: str, lines: Iterator[str], delimiters: str, columns: Sequence[str]) -> int:
    """Return how many lines below `title` a header names all the columns, or 0 if no such header follows soon."""
    for distance, line in islice(_content_lines(lines), _MOST_TITLE_LINES):
        # One word alone may be a text under a header of another name, and no header.
        if _most_named_columns(line, delimiters, columns) == len(columns) and _is_wider(line, title, delimiters):
            return distance
    return 0


def find_first_row(lines: Iterator[str], format: str, width: int | None) -> TableLayout | None:
    """Pass over a title above a table without a header, of `width` columns if known. An empty file gives None."""
    first_lines = _take_sample(lines)
    sample = [line for line in first_lines if _is_content(line)]
    title_lines = 0 if width == 1 else _count_title_lines(sample, format)
    lines = chain(first_lines, lines)
    below_title = islice(_content_lines(lines), title_lines, None)
    number, first_row = next(below_title, (1, ""))
    if not first_row:
        return None
    delimiter = _delimiter_of_rows(sample[title_lines:] or [""], format, width)
    return TableLayout(delimiter, number, first_row, lines)


def count_named_columns(line: str, delimiter: str, columns: Sequence[str]) -> int:
    """Count how many of `columns` a line names, if it is a header with this delimiter."""
    names = [fold_name(name.strip().strip('"')) for name in line.split(delimiter)]
    return sum(fold_name(column) in names for column in columns)


def _most_named_columns(line: str, delimiters: str, columns: Sequence[str]) -> int:
    return max(count_named_columns(line, delimiter, columns) for delimiter in delimiters)


def _is_content(line: str) -> bool:
    """Return whether a line is neither blank nor Excel's hint at the delimiter."""
    return bool(line.strip()) and line[:4].lower() != "sep="


def _content_lines(lines: Iterator[str]) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(lines, 1) if _is_content(line))


def _is_wider(header: str, title: str, delimiters: str) -> bool:
    """Return whether `header` has several names, and more than `title` has filled fields."""

    def count_filled(line: str, delimiter: str) -> int:
        (cells,) = _split_cells([line.strip()], delimiter)
        return len(cells) - cells.count("")

    return any(count_filled(header, each) > max(1, count_filled(title, each)) for each in delimiters)


def _delimiter_of_header(header: str, format: str, columns: Sequence[str]) -> str:
    """Choose the delimiter under which a header names most of `columns`, and then the one that it has most often."""

    def fit(delimiter: str) -> tuple[int, int]:
        return count_named_columns(header, delimiter, columns), header.count(delimiter)

    delimiter = max(DELIMITERS[format], key=fit)
    if format == "csv" and delimiter not in header:  # one column, so its commas separate nothing
        return _NO_DELIMITER
    is_row = bool(columns) and not count_named_columns(header, delimiter, columns)
    if format == "tsv" and "\t" in header and is_row:
        return "\t"
    return delimiter


def _delimiter_of_rows(lines: list[str], format: str, width: int | None) -> str:
    """Choose the delimiter of a table without a header: the first in its first row that gives all rows one width."""
    if format == "tsv":
        return "\t"
    in_order_of_appearance = sorted(DELIMITERS[format], key=lambda each: len(lines[0].partition(each)[0]))
    for delimiter in in_order_of_appearance:
        rows = _split_cells(lines, delimiter)[:_MOST_TITLE_LINES]
        widths = {len(row) for row in rows}
        if len(widths) == 1 and widths != {1} and (width is None or width in widths):
            return delimiter
    return _NO_DELIMITER if width == 1 else ","


def _take_sample(lines: Iterator[str]) -> list[str]:
    """Take enough lines to tell a table's layout, and fewer if they are long."""
    sample = []
    characters = 0
    for line in islice(lines, 2 * _MOST_TITLE_LINES):
        sample.append(line)
        characters += len(line)
        if characters > _MOST_SAMPLED_CHARACTERS:
            break
    return sample


def _count_title_lines(lines: list[str], format: str) -> int:
    """Count the lines above a table without a header: each has a first cell alone, which is unlike the ids below."""
    delimiters = "\t" if format == "tsv" else DELIMITERS[format]
    for delimiter in delimiters:
        rows = _split_cells(lines, delimiter, is_quoted=format != "tsv")
        above = list(takewhile(lambda row: not any(row[1:]), rows))
        below = [row for row in rows[len(above) :] if any(row)]
        begins_with_ids = all(len(row) > 1 and len(row[0].split()) == 1 for row in below)
        if len(below) > 1 and begins_with_ids:
            return _count_unlike_ids([row[0] for row in above], [row[0] for row in below])
    return 0


def _split_cells(lines: list[str], delimiter: str, is_quoted: bool = True) -> list[list[str]]:
    """Split sample lines into their stripped cells, without judging the lines: that is left to the table's reader."""
    cleaned = [line.replace("\r", "") for line in lines]  # `csv` raises an error at a stray carriage return
    reader = csv.reader(cleaned, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE)
    rows = []
    for row in reader:
        rows.append([cell.strip() for cell in row])
    return rows


def _count_unlike_ids(cells: list[str], ids: list[str]) -> int:
    """Count the leading cells that do not look like the ids, with the empty cells between and below them."""
    all_ids_have_digits = all(_DIGIT.search(each) for each in ids)
    count = 0
    for number, cell in enumerate(cells, 1):
        is_unlike_ids = len(cell.split()) > 1 or (all_ids_have_digits and not _DIGIT.search(cell))
        if cell and ("\n" in cell or not is_unlike_ids):
            break
        if cell or count:
            count = number
    return count
