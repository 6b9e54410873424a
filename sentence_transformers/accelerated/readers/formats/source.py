"""What all formats share: opening and decoding a file, and finding columns by name."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from posixpath import splitext
from typing import Any, NamedTuple

from ...utils.checks import require
from ..options import DEFAULT_OPTIONS, ReadOptions

DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError)
UNDECODED = re.compile("[\udc80-\udcff]")  # a byte that could not be decoded
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_GZIP_START = b"\x1f\x8b"
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SINGLE_BYTE_ENCODINGS = ("cp125", "iso8859", "mac-", "cp437", "cp850")
_START_BYTES = 1 << 18
_MOST_NAMES = 4096
# A line number, and the record's values, or None if it is blank, or what is wrong with it alone.
Rows = Iterator[tuple[int, list[Any] | ValueError | None]]


class Source(NamedTuple):
    """A file that may be opened more than once, and how to read it."""

    name: str
    open: Callable[[], Any]  # gives a binary file
    options: ReadOptions = DEFAULT_OPTIONS
    is_pipe: bool = False
    longest_line: int = -1  # in characters; also of a record that has several lines


@dataclass
class Seen:
    """What a reader has met besides the values that it was asked for."""

    columns: dict[str, None] = field(default_factory=dict)  # all names, in order of appearance
    blank: int = 0  # records without any value

    def add_columns(self, names: Iterable[str]) -> None:
        self.columns.update(dict.fromkeys(islice(names, max(0, _MOST_NAMES - len(self.columns)))))


def suffix_of(name: str) -> str:
    """Return the suffix that tells a file's format, in lower case and without that of its compression."""
    stem, suffix = splitext(name.lower())
    return splitext(stem)[1] if suffix in _COMPRESSIONS else suffix


@contextmanager
def opened(source: Source, seekable: bool = False) -> Iterator[Any]:
    """Open a file, and decompress it. With `seekable`, what is compressed or piped waits in a temporary file."""
    with source.open() as file:
        codec = _codec(file, source)
        data = file if codec is None else _decompressed(file, codec)
        if seekable and (codec is not None or source.is_pipe):
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(data, copy)
                yield copy
        else:
            yield data


def _decompressed(file: Any, codec: str) -> Any:
    if codec not in ("zstd", "lz4"):
        return {"gzip": gzip, "bz2": bz2, "xz": lzma}[codec].open(file)
    require("parquet", "pyarrow")
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, codec))


def _codec(file: Any, source: Source) -> str | None:
    if hasattr(file, "peek"):
        start = file.peek(2)[:2]
    else:
        start = file.read(2)
        file.seek(0)
    if start == _GZIP_START:
        return "gzip"
    codec = _COMPRESSIONS.get(splitext(source.name.lower())[1])
    if codec is not None and len(start) < 2:  # even an archive of nothing has a header
        raise EOFError(f"it has {len(start)} bytes, which is too few for {codec}")
    return None if codec == "gzip" else codec  # a browser has unpacked it


def check_compressed(source: Source) -> None:
    """Read a compressed file to its checksum. Damage may garble any of its rows, and shows only there."""
    with source.open() as file:
        codec = _codec(file, source)
        if codec is not None:
            data = _decompressed(file, codec)
            while data.read(1 << 20):
                pass


class FlawedLine(str):
    """A line that spoils the record that it is in, but no other."""

    error: ValueError


class TextFile:
    """The decoded content of a file, and its `start`, by which a reader can tell the layout."""

    def __init__(self, data: Any, source: Source, is_json: bool = False) -> None:
        buffered = io.BufferedReader(data, _START_BYTES)
        start = buffered.peek(_START_BYTES)
        self._encoding = _encoding_of(start, None if is_json else source.options.encoding)
        self._is_json = is_json
        self.longest = source.longest_line
        self.start = start.decode(self._encoding, "replace").removeprefix("\ufeff")
        self._buffered = buffered
        self._source = source
        self._is_longer = len(start) == _START_BYTES

    def stream(self, newline: str | None = "\n") -> io.TextIOWrapper:
        return io.TextIOWrapper(self._buffered, self._encoding, "surrogateescape", newline=newline)

    def lines(self, is_table: bool = False) -> Iterator[str]:
        """Yield the lines. Among lines that end in a line feed, a lone carriage return is part of the text."""
        first, _, rest = self.start.partition("\n")
        ends_in_returns = "\r" in first.rstrip("\r") and (is_table or not (rest or self._has_later_line_feed()))
        read = partial(self.stream(None if ends_in_returns else "\n").readline, self.longest)
        for number, line in enumerate(iter(read, ""), 1):
            error = None
            if len(line) == self.longest:
                while line and not line.endswith("\n"):
                    line = read()
                line = "?\n"
                error = ValueError(f"line {number} is longer than {self.longest:,} characters.")
            elif "\0" in line:
                advice = "Is the file binary, or UTF-16?" if self._is_json else "If it is UTF-16, set `encoding`."
                error = ValueError(f"line {number} holds a NUL character. {advice}")
                line = line.replace("\0", "?")
            elif not line.isascii():
                error = self.undecoded(line, number)
            line = line.removeprefix("\ufeff").replace("\r\n", "\n")
            if error is not None:
                line = FlawedLine(line)
                line.error = error
            yield line

    def _has_later_line_feed(self) -> bool:
        if not self._is_longer or self._source.is_pipe:
            return False
        with opened(self._source) as data:
            read = partial(TextFile(data, self._source, self._is_json).stream().read, _START_BYTES)
            return any("\n" in chunk for chunk in iter(read, ""))

    def undecoded(self, text: str, line: int) -> ValueError | None:
        """Return the error of a text that holds a byte of another encoding."""
        found = UNDECODED.search(text)
        if found is None:
            return None
        advice = "JSON is always UTF-8, so save the file as that." if self._is_json else "Set `encoding`, e.g. cp1252."
        name = "UTF-8" if self._encoding == "utf-8" else self._encoding
        return ValueError(f"not {name} text (line {line} has the byte {ord(found[0]) - 0xDC00:#x}). {advice}")


def _encoding_of(start: bytes, given: str | None) -> str:
    """Choose a file's encoding. One `encoding` is given for all files of a job, and some may be UTF-8 all the same."""
    for mark, name in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return name
    if given is None:
        return "utf-8"
    if checked_encoding(given).startswith(_SINGLE_BYTE_ENCODINGS):
        with suppress(UnicodeDecodeError):  # which the accents of a single-byte encoding raise at once
            if not codecs.getincrementaldecoder("utf-8")().decode(start).isascii():
                return "utf-8"
    return given


def checked_encoding(encoding: str) -> str:
    """Return the standard name of an encoding."""
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"`encoding` must name a text encoding such as cp1252, got {encoding!r}.") from None


def folded(name: str) -> str:
    return name.strip().casefold()


def places_of(names: Sequence[str], columns: Sequence[str], optional: Sequence[str], where: str) -> list[int | None]:
    """Find `columns` and `optional` among `names`, in any letter case."""
    places = []
    for column in (*columns, *optional):
        found = [index for index, name in enumerate(names) if name == column]
        found = found or [index for index, name in enumerate(names) if folded(name) == folded(column)]
        if len(found) > 1 or (not found and column in columns):
            raise ValueError(
                f"{where} has {'more than one' if found else 'no'} column {column!r}: {list(names)!r:.200}."
            )
        places.append(found[0] if found else None)
    return places


def picked(values: Sequence[Any], places: list[int | None]) -> list[Any]:
    return [None if place is None else values[place] for place in places]
