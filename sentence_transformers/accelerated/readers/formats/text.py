"""Reading a file as text, and finding the lines that are not text."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from charset_normalizer.utils import identify_sig_or_bom

from .files import SourceFile

UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # as the error handler "surrogateescape" leaves it in a text
_START_BYTES = 1 << 18
_BYTE_ORDER_MARK = "\ufeff"


class FlawedLine(str):
    """A line that spoils the record that it is in, but no other."""

    error: ValueError

    @classmethod
    def of(cls, text: str, error: ValueError) -> FlawedLine:
        line = cls(text)
        line.error = error
        return line


class TextFile:
    """The decoded content of a file, and its `start`, by which a format's reader can tell the layout.

    A byte order mark names the encoding. Without one, JSON is UTF-8, and other text is what `encoding` says.
    """

    def __init__(self, data: BinaryIO, source: SourceFile, is_json: bool = False) -> None:
        self.source = source
        self._is_json = is_json
        self._data = io.BufferedReader(data, _START_BYTES)  # type: ignore[type-var]
        start = self._data.peek(_START_BYTES)
        marked_encoding, _ = identify_sig_or_bom(start)
        if marked_encoding == "utf_7":  # whose mark is "+/v8", with which an ordinary text may begin
            marked_encoding = None
        given_encoding = None if is_json else source.options.encoding
        self._encoding = checked_encoding(marked_encoding or given_encoding or "utf-8")
        _refuse_to_garble_utf8(start, self._encoding)
        self.start = start.decode(self._encoding, "replace").removeprefix(_BYTE_ORDER_MARK)

    def stream(self, newline: str | None = "\n") -> io.TextIOWrapper:
        """Return the text from its start. `newline` is that of Python's `open`."""
        return io.TextIOWrapper(self._data, self._encoding, "surrogateescape", newline=newline)

    def lines(self, is_table: bool = False) -> Iterator[str]:
        """Yield the lines, with a line feed as their end. A line that cannot be used is a `FlawedLine`."""
        stream = self.stream(newline=None if self._has_cr_line_ends(is_table) else "\n")
        refuses_line_feeds = not is_table and "\n" not in self.start
        longest = self.source.longest_line
        number = 0
        while line := stream.readline(longest):
            number += 1
            if refuses_line_feeds and isinstance(stream.newlines, tuple) and "\r" in stream.newlines:
                raise ValueError("the file has both CR and LF line ends. Save it with one kind.")
            if len(line) == longest:
                while line and not line.endswith("\n"):
                    line = stream.readline(longest)
                yield FlawedLine.of("?\n", ValueError(f"line {number} is longer than {longest:,} characters."))
                continue
            # Files that were joined have a byte order mark at the start of each.
            line = line.removeprefix(_BYTE_ORDER_MARK).replace("\r\n", "\n")
            if "\0" in line:
                yield FlawedLine.of(line.replace("\0", "?"), self._nul_error(number))
            elif line.isascii():
                yield line
            else:
                error = self.decoding_error(line, number)
                yield line if error is None else FlawedLine.of(line, error)

    def _has_cr_line_ends(self, is_table: bool) -> bool:
        """Return whether a lone carriage return ends a record. In a file with line feeds it is part of a text."""
        first_line, line_feed, later_lines = self.start.partition("\n")
        if not line_feed and not is_table:  # also if the first line is longer than `start`
            return True
        if later_lines and not is_table:  # a table may have line feeds in its quoted cells
            return False
        return "\r" in first_line.rstrip("\r")

    def _nul_error(self, line: int) -> ValueError:
        advice = "Is the file binary, or UTF-16?" if self._is_json else "If it is UTF-16, set `encoding`."
        return ValueError(f"line {line} holds a NUL character. {advice}")

    def decoding_error(self, text: str, line: int) -> ValueError | None:
        """Return the error of a text that holds a byte of another encoding, or None if it holds none."""
        found = UNDECODED_BYTE.search(text)
        if found is None:
            return None
        byte = ord(found[0]) - 0xDC00
        name = "UTF-8" if self._encoding == "utf-8" else self._encoding
        advice = "JSON is always UTF-8, so save the file as that." if self._is_json else "Set `encoding`, e.g. cp1252."
        return ValueError(f"not {name} text (line {line} has the byte {byte:#x}). {advice}")


def checked_encoding(encoding: str) -> str:
    """Return the standard name of an encoding, and refuse a name that is not a text encoding's."""
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"`encoding` must name a text encoding such as cp1252, got {encoding!r}.") from None


def _refuse_to_garble_utf8(start: bytes, encoding: str) -> None:
    """Refuse UTF-8 text under another encoding. One `encoding` serves a whole job, and cp1252 would accept it."""
    if encoding.startswith("utf"):
        return
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return
    if not text.isascii():
        raise ValueError(
            f"the file is UTF-8, and reading it as {encoding} would garble it. Leave out `encoding`, and save any "
            "files that need it as UTF-8."
        )
