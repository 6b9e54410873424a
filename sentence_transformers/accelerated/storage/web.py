"""Reading files over HTTP, from servers with or without range requests."""

from __future__ import annotations

import io
import tempfile
import weakref
from typing import TYPE_CHECKING

from fsspec import AbstractFileSystem

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class WebFiles:
    """Opens URLs. Where the server cannot send a part of a file, the last such file is kept in a temporary one.

    Streaming it would not do: Parquet is read from its end, and a server drops a reader that pauses to encode.
    """

    def __init__(self, system: AbstractFileSystem) -> None:
        self._system = system
        self._download: _Download | None = None

    def open(self, url: str, mode: str, **options: object) -> io.RawIOBase:
        """Open a URL as fsspec does, but always as a file that can seek."""
        if self._download is None or self._download.url != url:
            file = self._system.open(url, mode, **options)
            if _serves_ranges(file):
                return file
            file.close()
            self._download = None  # before the next takes room
            self._download = _Download(self._system, url)
        return _DownloadReader(self._download)


def _serves_ranges(file: io.RawIOBase) -> bool:
    try:
        file.seek(1)
        file.read(1)
        file.seek(0)
    except ValueError:
        return False
    return True


class _Download:
    """A URL's content in a temporary file, which lasts as long as this object."""

    def __init__(self, system: AbstractFileSystem, url: str) -> None:
        self.url = url
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        system.get_file(url, self.file)
        self.size = self.file.tell()


class _DownloadReader(io.RawIOBase):
    """One of several readers of a download, each with its own position."""

    def __init__(self, download: _Download) -> None:
        self._download = download
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self._download.size
        self._position = offset
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        self._download.file.seek(self._position)
        count = self._download.file.readinto(buffer)
        self._position += count
        return count
