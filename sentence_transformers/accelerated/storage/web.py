"""Reading files over HTTP, from servers with or without range requests."""

from __future__ import annotations

import io
import tempfile
import weakref
from typing import IO, Any


class WebFiles:
    """Opens URLs. Where the server cannot send a part of a file, the last such file is kept in a temporary one.

    Streaming it would not do: Parquet is read from its end, and a server drops a reader that pauses to encode.
    """

    def __init__(self, system: Any) -> None:
        self._system = system
        self._kept: tuple[str, _Download] | None = None

    def open(self, url: str, mode: str, **options: Any) -> Any:
        if self._kept is None or self._kept[0] != url:
            file = self._system.open(url, mode, **options)
            if _has_ranges(file):
                return file
            file.close()
            self._kept = None  # before the next takes room
            self._kept = url, _Download(self._system, url)
        return _DownloadReader(self._kept[1])


def _has_ranges(file: Any) -> bool:
    try:
        file.seek(1)
        file.read(1)
        file.seek(0)
    except ValueError:
        return False
    return True


class _Download:
    def __init__(self, system: Any, url: str) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        system.get_file(url, self.file)
        self.size = self.file.tell()


class _DownloadReader(io.RawIOBase):
    """One of several readers of a download, each with its own position."""

    def __init__(self, download: _Download) -> None:
        self._download = download
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (
            offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._download.size}[whence]
        )
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._download.file.seek(self._position)
        data = self._download.file.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
