"""Unpacking a bz2 or xz file that holds several streams, as pbzip2 and `cat` write them.

Python's `bz2.open` and `lzma.open` take a later stream whose start is damaged, or that follows padding, for trailing
garbage. They then end without an error, and the rows of all later streams are lost.
"""

from __future__ import annotations

import bz2
import lzma
from typing import BinaryIO

DECOMPRESSORS: dict[str, type[bz2.BZ2Decompressor | lzma.LZMADecompressor]] = {
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}
_PADDING = b"\0"
_CHUNK_BYTES = 1 << 16


class JoinedStreams:
    """Reads the unpacked content of every stream in a file, and raises an error at anything else but padding."""

    def __init__(self, file: BinaryIO, compression: str) -> None:
        self._file = file
        self._decompressor_class = DECOMPRESSORS[compression]
        self._decompressor = self._decompressor_class()

    def read(self, size: int) -> bytes:
        """Return at most `size` bytes, and none only at the end of the file."""
        while True:
            packed = b""
            if self._decompressor.eof:
                packed = self._read_start_of_next_stream()
                if not packed:
                    return b""
                self._decompressor = self._decompressor_class()
            elif self._decompressor.needs_input:
                packed = self._file.read(_CHUNK_BYTES)
                if not packed:
                    raise EOFError("Compressed file ended before the end-of-stream marker was reached")
            unpacked = self._decompressor.decompress(packed, size)
            if unpacked:
                return unpacked

    def _read_start_of_next_stream(self) -> bytes:
        start = self._decompressor.unused_data.lstrip(_PADDING)
        while not start:
            chunk = self._file.read(_CHUNK_BYTES)
            if not chunk:
                break
            start = chunk.lstrip(_PADDING)
        return start
