"""Reading a text file that has one record a line."""

from __future__ import annotations

from .columns import NumberedRecords, WantedColumns
from .table_layout import DELIMITERS, count_named_columns
from .text import FlawedLine, TextFile


def read_lines(file: TextFile, wanted: WantedColumns) -> NumberedRecords:
    """Yield each line as a record. If only the file's name says that it is no table, check the first line."""
    if len(wanted.required) != 1:
        raise ValueError("a file of lines has one text a record. If it is a table, set `format` to csv or tsv.")
    (column,) = wanted.required
    missing_values = [None] * len(wanted.optional)
    may_be_table = not file.source.options.format
    for number, line in enumerate(file.lines(), 1):
        if isinstance(line, FlawedLine):
            yield number, line.error
        elif not line.strip():
            yield number, None
        else:
            if may_be_table:
                _refuse_header(line, number, column)
                may_be_table = False
            yield number, [line.rstrip("\r\n"), *missing_values]


def _refuse_header(line: str, number: int, column: str) -> None:
    names_column = any(count_named_columns(line, delimiter, [column]) for delimiter in DELIMITERS["tsv"])
    is_column_chosen = column != "text"  # "text" is asked for by default
    if names_column or (is_column_chosen and "\t" in line):
        raise ValueError(
            f"line {number} may be a table's header: {line.strip()!r:.60}. Set `format` to tsv or csv to read "
            f"the column {column!r}, or to lines to read whole lines."
        )
