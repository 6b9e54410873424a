"""Opening a file for reading, compressed or not."""

from __future__ import annotations

import bz2
import io
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from xopen import xopen

from ...utils.checks import require
from ..options import DEFAULT_OPTIONS, ReadOptions
from .joined_streams import DECOMPRESSORS, JoinedStreams

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# xopen tells gzip by the content, because a browser may unpack a download and leave its name as it is.
_COMPRESSIONS = {".gz": None, ".bz2": "bz2", ".xz": "xz", ".zst": "zst", ".zstd": "zst", ".lz4": "lz4"}
_FEWEST_ARCHIVE_BYTES = 2  # even an archive of nothing has a header
_CHUNK_BYTES = 1 << 20


class DamagedArchiveError(Exception):
    """A compressed file cannot be unpacked to its end."""


DAMAGE = (EOFError, DamagedArchiveError)  # the errors of a file that is cut short or garbled


class SourceFile(NamedTuple):
    """A file that may be opened more than once, and how to read it."""

    name: str
    open: Callable[[], BinaryIO]
    options: ReadOptions = DEFAULT_OPTIONS
    is_pipe: bool = False
    longest_line: int = -1  # in characters; also of a record that has several lines


def _last_suffix(name: str) -> str:
    return posixpath.splitext(name.lower())[1]


def is_archive_name(name: str) -> bool:
    """Return whether a file's name ends in the suffix of a compression."""
    return _last_suffix(name) in _COMPRESSIONS


def format_suffix(name: str) -> str:
    """Return the suffix that tells a file's format, in lower case and without that of its compression."""
    if is_archive_name(name):
        name = posixpath.splitext(name)[0]
    return _last_suffix(name)


@contextmanager
def open_bytes(source: SourceFile, seekable: bool = False) -> Iterator[BinaryIO]:
    """Open a file, and decompress it. With `seekable`, what is compressed or piped waits in a temporary file."""
    with source.open() as file:
        data = _decompress(file, source.name)
        can_seek = data is file and not source.is_pipe
        if seekable and not can_seek:
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(data, copy)
                yield copy
        else:
            yield data


def check_archive(source: SourceFile) -> None:
    """Read a compressed file to its checksum. Damage may garble any of its rows, and shows only there."""
    with source.open() as file:
        data = _decompress(file, source.name)
        if data is not file:
            while data.read(_CHUNK_BYTES):
                pass


def _decompress(file: BinaryIO, name: str) -> BinaryIO:
    """Return a file's unpacked content, which is the file itself if it is not compressed."""
    if is_archive_name(name):
        _refuse_empty_archive(file)
    compression = _COMPRESSIONS.get(_last_suffix(name))
    if compression in DECOMPRESSORS:
        return io.BufferedReader(_ArchiveReader(JoinedStreams(file, compression)))
    if compression == "lz4":  # which xopen lacks
        require("parquet", "pyarrow")
        import pyarrow

        data = pyarrow.CompressedInputStream(file, compression)
    else:
        data = xopen(file, "rb", threads=0, format=compression)
    if data is file or isinstance(data, bz2.BZ2File):  # xopen takes a text that begins with "BZh" for bz2
        return file
    return io.BufferedReader(_ArchiveReader(data))


def _refuse_empty_archive(file: BinaryIO) -> None:
    """Refuse what a failed download leaves, which would otherwise pass for a file without records."""
    assert isinstance(file, io.BufferedReader)
    size = len(file.peek(_FEWEST_ARCHIVE_BYTES))
    if size < _FEWEST_ARCHIVE_BYTES:
        raise DamagedArchiveError(f"it has {size} bytes, which is too few for a compressed file")


class _ArchiveReader(io.RawIOBase):
    """Raises one kind of error for damage, whichever library unpacks the file."""

    def __init__(self, data: BinaryIO | JoinedStreams) -> None:
        self._data = data

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        try:
            chunk = self._data.read(len(view))
        except (RuntimeError, MemoryError):  # the store cannot be reached, or the machine is short of memory
            raise
        except Exception as error:
            raise DamagedArchiveError(error) from error
        view[: len(chunk)] = chunk
        return len(chunk)
