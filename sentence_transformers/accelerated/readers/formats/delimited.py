"""Reading the records of CSV and TSV files."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain

from .columns import NumberedRecords, ReadFindings, WantedColumns, fold_name, pick_values
from .files import SourceFile, open_bytes
from .table_layout import TableLayout, find_first_row, find_header
from .text import FlawedLine, TextFile

_LONGEST_FIELD = 2**31 - 1


def read_delimited(file: TextFile, format: str, wanted: WantedColumns, seen: ReadFindings) -> NumberedRecords:
    """Yield a table's records.

    A table without a header has just the wanted columns. If those are numbers, its columns are numbered from "1".
    """
    csv.field_size_limit(_LONGEST_FIELD)
    has_header = file.source.options.header
    is_numbered = not has_header and all(name.isdecimal() for name in wanted.required)
    lines = file.lines(is_table=True)
    layout: TableLayout | None
    if has_header:
        layout = find_header(lines, format, wanted.required)
    else:
        layout = find_first_row(lines, format, width=None if is_numbered else len(wanted.required))
    if layout is None:
        return

    table = _Table(file.source, format, layout, is_numbered)
    records = table.parse()
    if has_header:
        _, names = next(records, (0, []))
        if isinstance(names, ValueError):
            raise names
        table.name_columns(names, wanted, seen)
    elif not is_numbered:
        table.name_columns(wanted.required, wanted, seen)

    for line, fields in records:
        if isinstance(fields, ValueError):
            yield line, fields
            continue
        if is_numbered and not table.names:
            table.name_columns([str(index + 1) for index in range(len(fields))], wanted, seen)
        if any(field.strip() for field in fields):
            yield line, table.pick_values(line, fields)
        elif len(fields) > 1 or len(table.names) == 1:  # among several columns, an empty line is never a record
            yield line, None


class _Table:
    """Splits a table's lines into records, and checks each record against the table's columns."""

    def __init__(self, source: SourceFile, format: str, layout: TableLayout, is_numbered: bool) -> None:
        self._source = source
        self._layout = layout
        self._is_numbered = is_numbered
        self._has_header = source.options.header
        if source.options.quoted is None:
            has_quoted_header = self._has_header and layout.first_line.startswith('"')
            self._is_quoted = format == "csv" or layout.delimiter != "\t" or has_quoted_header
        else:
            self._is_quoted = source.options.quoted
        self._is_quoting_unsure = source.options.quoted is None and not self._is_quoted
        other_reading = "are text" if self._is_quoted else "enclose fields"
        self._advice = f"Check its quotes, or set `quoted` to say that they {other_reading}."
        self.names: list[str] = []
        self._indices: list[int | None] = []
        self._fewest_fields = 0

    def parse(self) -> Iterator[tuple[int, list[str] | ValueError]]:
        """Yield each record's last line and its fields. After an error in several lines, no record's start is known."""
        layout = self._layout
        tracker = _RecordTracker(chain([layout.first_line], layout.later_lines), self._source.longest_line)
        reader = csv.reader(
            tracker,
            delimiter=layout.delimiter,
            quoting=csv.QUOTE_MINIMAL if self._is_quoted else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace=self._has_header and f"{layout.delimiter} " in layout.first_line,
        )
        lines_above = layout.first_number - 1
        while True:
            tracker.begin_record()
            fields: list[str] | ValueError
            try:
                fields = next(reader)
            except StopIteration:
                return
            except csv.Error as cause:
                fields = ValueError(f"line {lines_above + reader.line_num} is malformed ({cause}). {self._advice}")
                if tracker.lines_in_record > 1:
                    raise fields from None
            yield lines_above + reader.line_num, tracker.flaw or fields

    def name_columns(self, names: list[str], wanted: WantedColumns, seen: ReadFindings) -> None:
        """Give the table's columns their names, and find the wanted ones among them."""
        seen.add_columns(name for name in names if name)
        where = f"the header in line {self._layout.first_number}" if self._has_header else "the file"
        try:
            self._indices = wanted.find_in(names, where)
        except ValueError as error:
            if not names:
                raise ValueError("the file is empty, and so has no header that names its columns.") from None
            names_any_column = {fold_name(name) for name in names} & {fold_name(name) for name in wanted.required}
            if self._has_header and not names_any_column:
                raise ValueError(f"{error} If the file has no header, pass --no-header (header=False).") from None
            raise
        self.names = names
        # A record may end before the header's last columns if those have no name.
        self._fewest_fields = max((index + 1 for index, name in enumerate(names) if name), default=0)

    def pick_values(self, line: int, fields: list[str]) -> list[str | None] | ValueError:
        """Return a record's wanted values, or the error that spoils the record."""
        width = len(self.names)
        if not self._fewest_fields <= len(fields) <= width:
            return ValueError(f"line {line} has {len(fields)} fields in place of {width}. {self._advice_on_width()}")
        if fields == self.names and not self._is_numbered:
            return ValueError(f"line {line} repeats the header. Remove it, so that rows and records match.")
        values = pick_values(fields + [""] * (width - len(fields)), self._indices)
        if self._is_quoting_unsure and any(value and value[0] == '"' for value in values) and self._is_valid_if_quoted:
            raise ValueError(f"line {line} looks quoted by a spreadsheet. Set `quoted` to say whether it is.")
        return values

    def _advice_on_width(self) -> str:
        if not self._has_header and self._layout.delimiter not in self._layout.first_line:
            return f"If line {self._layout.first_number} is a title, remove it. {self._advice}"
        return self._advice

    @cached_property
    def _is_valid_if_quoted(self) -> bool:
        """Whether a TSV file is valid if its quotes enclose fields. A text like `"Yes," he said` rules that out."""
        if self._source.is_pipe:  # which cannot be read twice
            return True
        with open_bytes(self._source) as data:
            tracker = _RecordTracker(TextFile(data, self._source).lines(is_table=True), self._source.longest_line)
            try:
                for _ in csv.reader(tracker, delimiter="\t", strict=True):
                    tracker.begin_record()
            except csv.Error:
                return False
        return True


class _RecordTracker:
    """Gives lines to the `csv` module, and notes what that module cannot know about the record that they make."""

    def __init__(self, lines: Iterable[str], longest_record: int) -> None:
        self._lines = lines
        self._longest_record = longest_record
        self.begin_record()

    def begin_record(self) -> None:
        self.flaw: ValueError | None = None
        self.lines_in_record = 0
        self._characters = 0

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.lines_in_record += 1
            self._characters += len(line)
            if 0 <= self._longest_record < self._characters:  # a quote that never closes would take in the whole file
                raise csv.Error(f"the record is longer than {self._longest_record:,} characters")
            if isinstance(line, FlawedLine):
                self.flaw = line.error
            yield line
