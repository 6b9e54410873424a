"""Parsing the values of a JSON file one by one, so that a bad value spoils no other."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from .text import UNDECODED_BYTE, TextFile

DEEPEST = 200  # levels in a value that is used; Python's recursion ends not far above
_CHUNK_CHARACTERS = 1 << 20
_SPACE = re.compile(r"[\s\ufeff]*")
_ESCAPE_OR_PUNCTUATION = re.compile(r'\\.|[][{}",\n]', re.DOTALL)

NumberedValues = Iterator[tuple[int, object]]  # a line number, and the value there or a ValueError


def parse_json(text: str, line: int) -> object:
    """Return the value in a text, or the `ValueError` that says why it holds none."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        return ValueError(f"line {line} is not JSON ({error.msg}); a file holds a record a line, or one array of them.")
    except RecursionError:
        return ValueError(f"line {line} is nested more than {DEEPEST} deep.")
    except ValueError:
        return ValueError(f"line {line} holds a number with too many digits.")


class JsonStream:
    """Parses JSON values one by one, from a buffer that grows only for a value that does not fit."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._stream = file.stream()
        self._decode = json.JSONDecoder().raw_decode
        self._buffer = ""
        self._has_undecoded_byte = False
        self._position = 0
        self._line = 1

    def values(self) -> NumberedValues:
        """Yield the file's values. An array at the top level gives each of its elements."""
        while character := self._next_character():
            if character == "[":
                yield from self._elements()
            else:
                yield self._line, self._take_value()

    def _elements(self) -> NumberedValues:
        self._position += 1
        while self._next_character() != "]":
            yield self._line, self._take_value()
            following = self._next_character()
            if following == ",":
                self._position += 1
            elif not following:
                raise EOFError(f"its array has no end, in line {self._line}")
            elif following != "]":
                raise ValueError(f"line {self._line} is not JSON: a comma must follow each record of the array.")
        self._position += 1

    def _read_more(self) -> bool:
        """Drop what has been parsed from the buffer, and add a chunk. Return False at the end of the file."""
        rest = self._buffer[self._position :]
        longest = self._file.source.longest_line
        if 0 <= longest <= len(rest):
            raise ValueError(f"the record in line {self._line} is longer than {longest:,} characters.")
        chunk = self._stream.read(max(_CHUNK_CHARACTERS, len(rest)))
        self._buffer = rest + chunk
        self._position = 0
        self._has_undecoded_byte = not self._buffer.isascii() and UNDECODED_BYTE.search(self._buffer) is not None
        return bool(chunk)

    def _advance(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._position, end)
        self._position = end

    def _next_character(self) -> str:
        """Pass over white space, and return the character after it, or "" at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            assert space is not None
            self._advance(space.end())
            if self._position < len(self._buffer):
                return self._buffer[self._position]
            if not self._read_more():
                return ""

    def _take_value(self) -> object:
        try:
            value, end = self._decode(self._buffer, self._position)
            is_whole = isinstance(value, dict | list | str)  # a number may go on in the next chunk
        except (ValueError, RecursionError):
            is_whole = False
        if not is_whole:
            end = self._read_to_end_of_value()
            value = parse_json(self._buffer[self._position : end], self._line)
        if self._has_undecoded_byte:
            error = self._file.decoding_error(self._buffer[self._position : end], self._line)
            if error is not None:
                value = error
        self._advance(end)
        return value

    def _read_to_end_of_value(self) -> int:
        """Fill the buffer until it holds the whole of the next value, and return where that value ends."""
        while True:
            end = _find_end_of_value(self._buffer, self._position)
            if end is not None:
                return end
            if not self._read_more():
                raise EOFError(f"the record in line {self._line} has no end")


def _find_end_of_value(text: str, start: int) -> int | None:
    """Find where a value ends by its brackets and quotes alone, so that a bad one can be passed over."""
    depth = 0
    is_in_string = False
    for match in _ESCAPE_OR_PUNCTUATION.finditer(text, start):
        token = match[0]
        if token == '"':
            is_in_string = not is_in_string
            if not is_in_string and depth == 0:
                return match.end()
        elif is_in_string or token.startswith("\\"):
            continue
        elif token in "[{":
            depth += 1
        elif depth == 0:
            return max(match.start(), start + 1)
        elif token in "]}":
            depth -= 1
            if depth == 0:
                return match.end()
    return None
