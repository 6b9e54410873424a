"""Reading JSON records: one to a line, in one array, or indented one after another. No file is held in memory."""

from __future__ import annotations

import re
from functools import lru_cache

from .columns import NumberedRecords, ReadFindings, WantedColumns, find_columns, pick_values
from .json_stream import DEEPEST, JsonStream, NumberedValues, parse_json
from .text import FlawedLine, TextFile

_ARRAY_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_INDENTED_OBJECT = re.compile(r'\s*\{[ \t]*[\r\n]\s*"')


def read_json_records(file: TextFile, format: str, wanted: WantedColumns, seen: ReadFindings) -> NumberedRecords:
    """Yield the records of a JSON file. The file's start tells the layout, since .json and .jsonl are used for each."""
    picker = _ValuePicker(wanted, seen)
    is_array = _ARRAY_OF_OBJECTS.match(file.start) or (format == "json" and file.start.lstrip().startswith("["))
    records = JsonStream(file).values() if is_array or _INDENTED_OBJECT.match(file.start) else _parse_lines(file)
    for line, record in records:
        if isinstance(record, ValueError):
            yield line, record
            continue
        try:
            values = picker.pick(record)
        except ValueError as error:
            yield line, ValueError(f"line {line}{error}")
        else:
            yield line, values
    picker.check_sparse_columns()


def _parse_lines(file: TextFile) -> NumberedValues:
    for number, line in enumerate(file.lines(), 1):
        if isinstance(line, FlawedLine):
            yield number, line.error
        elif line and not line.isspace():  # a blank line is never a record in this format
            yield number, parse_json(line, number)


class _ValuePicker:
    """Takes the wanted values out of one file's records, each of which may have other keys."""

    def __init__(self, wanted: WantedColumns, seen: ReadFindings) -> None:
        self._wanted = wanted
        self._seen = seen
        self._seen_in_file = ReadFindings()
        self._found: set[int] = set()  # the wanted columns that some record has, by their index
        self._indices_for = lru_cache(256)(self._find_indices)

    def pick(self, record: object) -> list[object]:
        """Return a record's wanted values. An error's message continues a sentence whose subject is the line."""
        if isinstance(record, str) and len(self._wanted.always) == 1:
            record = {self._wanted.always[0]: record}
        if not isinstance(record, dict):
            raise ValueError(f" holds a {type(record).__name__}; each record must be one object.")
        values = pick_values(list(record.values()), self._indices_for(tuple(record)))
        for value in values:
            if type(value) in (list, dict) and nesting_depth(value) > DEEPEST:
                raise ValueError(f" is nested more than {DEEPEST} deep.")
        return values

    def _find_indices(self, keys: tuple[str, ...]) -> list[int | None]:
        self._seen.add_columns(keys)
        self._seen_in_file.add_columns(keys)
        indices = find_columns(keys, self._wanted.always, [*self._wanted.sparse, *self._wanted.optional], "")
        self._found.update(column for column, index in enumerate(indices) if index is not None)
        return indices

    def check_sparse_columns(self) -> None:
        """Refuse a file that has records, but none with one of the sparse columns."""
        if self._seen_in_file.columns:
            sparse = enumerate(self._wanted.sparse, start=len(self._wanted.always))
            absent = [name for column, name in sparse if column not in self._found]
            find_columns(list(self._seen_in_file.columns), absent, (), "the file")


def nesting_depth(value: object) -> int:
    """Count the levels of lists and objects in a value, without recursion."""
    depth = 0
    level = [value]
    while containers := [each for each in level if isinstance(each, list | dict)]:
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return depth
