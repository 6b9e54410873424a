"""Records in JSON: one to a line, in one array, or indented one after another. No file is held in memory."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from .source import UNDECODED, FlawedLine, Rows, Seen, TextFile, picked, places_of

_DEEPEST = 200  # levels in a value that is used; Python's recursion ends not far above
_CHUNK = 1 << 20
_ARRAY_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_INDENTED_OBJECT = re.compile(r'\s*\{[ \t]*[\r\n]\s*"')
_SPACE = re.compile(r"[\s\ufeff]*")
_MARK = re.compile(r'\\.|[][{}",\n]', re.DOTALL)
_Values = Iterator[tuple[int, Any]]  # a line number, and the value there or a ValueError


def json_rows(
    file: TextFile, format: str, columns: Sequence[str], sparse: Sequence[str], optional: Sequence[str], seen: Seen
) -> Rows:
    """Yield the records of a JSON file. Its start tells the layout, since .json and .jsonl are used for each."""
    present: set[int] = set()

    @lru_cache(256)
    def places(names: tuple[str, ...]) -> list[int | None]:
        seen.add_columns(names)
        own.add_columns(names)
        found = places_of(names, columns, [*sparse, *optional], "")
        present.update(index for index, place in enumerate(found) if place is not None)
        return found

    own = Seen()
    is_array = _ARRAY_OF_OBJECTS.match(file.start) or (format == "json" and file.start.lstrip().startswith("["))
    records = _ValueStream(file).records() if is_array or _INDENTED_OBJECT.match(file.start) else _of_lines(file)
    for line, record in records:
        if isinstance(record, ValueError):
            yield line, record
            continue
        if isinstance(record, str) and len(columns) == 1:
            record = {columns[0]: record}
        values: list[Any] | ValueError
        try:
            if not isinstance(record, dict):
                raise ValueError(f" holds a {type(record).__name__}; each record must be one object.")
            values = picked(list(record.values()), places(tuple(record)))
            for value in values:
                if type(value) in (list, dict) and depth_of(value) > _DEEPEST:
                    raise ValueError(f" is nested more than {_DEEPEST} deep.")
        except ValueError as error:
            values = ValueError(f"line {line}{error}")
        yield line, values
    if own.columns:
        absent = [name for index, name in enumerate(sparse, len(columns)) if index not in present]
        places_of(list(own.columns), absent, (), "the file")


def depth_of(value: Any) -> int:
    """Count the levels of lists and objects in a value, without recursion."""
    depth, level = 0, [value]
    while containers := [each for each in level if isinstance(each, list | dict)]:
        depth += 1
        level = [inner for each in containers for inner in (each.values() if isinstance(each, dict) else each)]
    return depth


def _of_lines(file: TextFile) -> _Values:
    for number, line in enumerate(file.lines(), 1):
        if isinstance(line, FlawedLine):
            yield number, line.error
        elif not line.isspace() and line:  # a blank line is never a record in this format
            yield number, _parsed(line, number)


def _parsed(text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        return ValueError(f"line {line} is not JSON ({error.msg}); a file holds a record a line, or one array of them.")
    except RecursionError:
        return ValueError(f"line {line} is nested more than {_DEEPEST} deep.")
    except ValueError:
        return ValueError(f"line {line} holds a number with too many digits.")


class _ValueStream:
    """Parses JSON values one by one, from a buffer that grows only for a value that does not fit."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._stream = file.stream()
        self._decode = json.JSONDecoder().raw_decode
        self._buffer = ""
        self._has_undecoded = False
        self._at = 0
        self._line = 1

    def records(self) -> _Values:
        while character := self._next_character():
            if character == "[":
                yield from self._elements()
            else:
                yield self._line, self._value()

    def _elements(self) -> _Values:
        self._at += 1
        while self._next_character() != "]":
            yield self._line, self._value()
            following = self._next_character()
            if following == ",":
                self._at += 1
            elif not following:
                raise EOFError(f"its array has no end, in line {self._line}")
            elif following != "]":
                raise ValueError(f"line {self._line} is not JSON: a comma must follow each record of the array.")
        self._at += 1

    def _read_more(self) -> bool:
        rest = self._buffer[self._at :]
        if 0 <= self._file.longest <= len(rest):
            raise ValueError(f"the record in line {self._line} is longer than {self._file.longest:,} characters.")
        chunk = self._stream.read(max(_CHUNK, len(rest)))
        self._buffer = rest + chunk
        self._at = 0
        self._has_undecoded = not self._buffer.isascii() and UNDECODED.search(self._buffer) is not None
        return bool(chunk)

    def _advance(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _next_character(self) -> str:
        """Pass over white space, and return the character after it, or "" at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            assert space is not None
            self._advance(space.end())
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> Any:
        try:
            value, end = self._decode(self._buffer, self._at)
            is_whole = isinstance(value, dict | list | str)  # a number may go on in the next chunk
        except (ValueError, RecursionError):
            is_whole = False
        if not is_whole:
            end = self._find_end()
            value = _parsed(self._buffer[self._at : end], self._line)
        if self._has_undecoded:
            value = self._file.undecoded(self._buffer[self._at : end], self._line) or value
        self._advance(end)
        return value

    def _find_end(self) -> int:
        """Find where the next value ends by its brackets and quotes alone, so that a bad one can be passed over."""
        while True:
            depth, in_text = 0, False
            for mark in _MARK.finditer(self._buffer, self._at):
                character = mark[0]
                if character == '"':
                    in_text = not in_text
                    if not in_text and depth == 0:
                        return mark.end()
                elif in_text or len(character) == 2:
                    continue
                elif character in "[{":
                    depth += 1
                elif depth == 0:
                    return max(mark.start(), self._at + 1)
                elif character in "]}":
                    depth -= 1
                    if depth == 0:
                        return mark.end()
            if not self._read_more():
                raise EOFError(f"the record in line {self._line} has no end")
