"""An embedding file on disk, while it is written and afterwards.

`x.npy.partial` takes the rows at their final offsets and gets its NumPy header, and then the name `x.npy`, only
when it is whole. `x.npy.progress` has a fixed-size entry for each durable window.

Rows that await their int8 ranges are floats. At the end they are quantised into `x.npy.partial.quantized`.
"""

from __future__ import annotations

import io
import os
import struct
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...digests import digest_bytes, digest_items
from ...utils.io import flush, when_unused
from ..batching import Window
from ..quantization import checked_calibration, quantized, ranges_of, widened
from .record import Record, record_path

HEADER_BYTES = 128
_ENTRY = struct.Struct("<QQ16s16s")
_DAMAGED_BITS = 24  # of 128; the hashes of different texts are this close less than once in 10**12


class Entry(NamedTuple):
    first: int
    rows: int
    input_digest: str
    vector_digest: str

    def describes(self, window: Window) -> bool:
        return (self.first, self.rows, self.input_digest) == (window.first, len(window.texts), window.digest)

    def is_of_other_texts(self, window: Window) -> bool:
        """Tell changed texts, whose hash differs in about half of its bits, from a damaged hash."""
        return (int(self.input_digest, 16) ^ int(window.digest, 16)).bit_count() > _DAMAGED_BITS


class Store:
    def __init__(self, path: Path) -> None:
        self.path, self._record = path, record_path(path)
        self._partial, self._progress = (path.with_name(f"{path.name}.{end}") for end in ("partial", "progress"))
        self._quantized = path.with_name(f"{path.name}.partial.quantized")

    def refuse(self, what: Iterable[str]) -> ValueError:
        return ValueError(
            f"{str(self.path)!r} belongs to another call. Changed: {'; '.join(what)}. Repeat that call, choose "
            f"another output_path, or delete {self.path.name}* to start anew."
        )

    def existing(self) -> Record | None:
        """Return the record of an earlier call for this path, if any. Refuse files that this package did not write."""
        record = Record.read(self._record) if self._record.exists() else None
        if record is not None and record.finished and not self.path.exists() and self._partial.exists():
            self._publish()  # the last run ended between its last two steps
        ours = [] if record is None else [self.path] if record.finished else [self._partial]
        for path in (self.path, self._partial, *([self._progress] if record is None else [])):
            if os.path.lexists(path) and path not in ours:
                raise FileExistsError(
                    f"{str(path)!r} exists and is not this job's. Move it, or choose another output_path."
                )
        if record is None or not ours[0].exists():
            return None
        return record if record.finished or (self._progress.exists() and self._progress.stat().st_size) else None

    def record(self) -> Record:
        return Record.read(self._record)

    def create(self, record: Record) -> None:
        self._progress.unlink(missing_ok=True)
        self._quantized.unlink(missing_ok=True)
        record.write(self._record)
        self._partial.write_bytes(b"Unfinished embeddings. Repeat the call that made this file.\n".ljust(HEADER_BYTES))
        self._progress.touch()
        flush(self.path.parent)

    def entries(self) -> dict[int, Entry]:
        """Return the entries of the finished windows, by window index."""
        try:
            data = self._progress.read_bytes()
        except FileNotFoundError:  # another rank has just finished the file
            return {}
        unpacked = _ENTRY.iter_unpack(data[: len(data) - len(data) % _ENTRY.size])
        entries = (Entry(first, rows, texts.hex(), vectors.hex()) for first, rows, texts, vectors in unpacked)
        return {index: entry for index, entry in enumerate(entries) if entry.rows}

    def keep_intact_windows(self, record: Record) -> None:
        """Forget each window whose entry does not describe rows as they were written."""
        stored_rows = (self._partial.stat().st_size - HEADER_BYTES) // record.row_bytes
        for index, entry in self.entries().items():
            possible = entry.rows <= max(record.window_rows) and entry.first + entry.rows <= stored_rows
            if not possible or self._digest(self._partial, record, entry.first, entry.rows) != entry.vector_digest:
                _write_at(self._progress, index * _ENTRY.size, bytes(_ENTRY.size))

    def write(self, record: Record, index: int, window: Window, vectors: np.ndarray) -> None:
        if vectors.shape != record.shape(len(window.texts)) or vectors.dtype != record.dtype:
            raise RuntimeError(f"The vectors of {window} are {vectors.dtype}{vectors.shape}, unlike the file's.")
        data = np.ascontiguousarray(vectors).data.cast("B")
        _write_at(self._partial, HEADER_BYTES + window.first * record.row_bytes, data)
        digests = (bytes.fromhex(window.digest), bytes.fromhex(digest_bytes(data)))
        _write_at(self._progress, index * _ENTRY.size, _ENTRY.pack(window.first, len(vectors), *digests))

    def finish(self, record: Record, input_digests: list[str]) -> None:
        entries = list(self.entries().values())
        if [entry.input_digest for entry in entries] != input_digests:
            raise self.refuse(["input texts"])
        rows = sum(entry.rows for entry in entries)
        if record.awaits_ranges and entries:
            whole, vector_digests = self._quantized, self._quantize(record, entries)
        else:
            whole, vector_digests = self._partial, [entry.vector_digest for entry in entries]
        os.truncate(whole, HEADER_BYTES + rows * record.row_bytes)
        _write_at(whole, 0, _header(record, rows))
        vectors = digest_items(vector_digests)
        record.finished = {"rows": rows, "input": digest_items(input_digests), "vectors": vectors}
        record.write(self._record)
        self._publish()

    def _quantize(self, record: Record, entries: list[Entry]) -> list[str]:
        """Quantise the floats with the ranges of them all, and note those ranges. Return each window's digest."""
        floats, precision = record.of_partial_file(), record.options["precision"]

        def vectors_of(entry: Entry) -> np.ndarray:
            data = _read(self._partial, floats, entry.first, entry.rows)
            if digest_bytes(data) != entry.vector_digest:
                raise RuntimeError(f"{str(self._partial)!r} was damaged during the job. The same call repairs it.")
            return np.frombuffer(data, floats.dtype).reshape(entry.rows, -1)

        ranges = ranges_of(vectors_of(entries[0]))
        for entry in entries[1:]:
            ranges = widened(ranges, vectors_of(entry))
        try:
            checked_calibration(ranges, sum(entry.rows for entry in entries), precision)
        except ValueError:  # the rows are copies of one vector, and would stand in the way of a call with ranges=
            for path in (self._partial, self._progress, self._record):
                when_unused(os.unlink, path)
            raise
        self._quantized.write_bytes(b"")
        digests = []
        for entry in entries:
            data = quantized(vectors_of(entry), precision, ranges).tobytes()
            _write_at(self._quantized, HEADER_BYTES + entry.first * record.row_bytes, data)
            digests.append(digest_bytes(data))
        record.ranges = ranges.tolist()
        return digests

    def _publish(self) -> None:
        if os.path.lexists(self.path):
            raise FileExistsError(f"{str(self.path)!r} appeared during the job. Move it, and repeat the call.")
        if self._quantized.exists():
            when_unused(os.replace, self._quantized, self._partial)
        when_unused(partial(Path.unlink, missing_ok=True), self._progress)
        when_unused(os.rename, self._partial, self.path)
        flush(self.path.parent)

    def check_finished(self, record: Record, windows: Iterable[Window]) -> None:
        """Refuse a finished file that was made from other input, or that has changed since it was written."""
        assert record.finished is not None
        digests = [(each.digest, self._digest(self.path, record, each.first, len(each.texts))) for each in windows]
        if digest_items(texts for texts, _ in digests) != record.finished["input"]:
            raise self.refuse(["input texts"])
        with self.path.open("rb") as file:
            same_header = file.read(HEADER_BYTES) == _header(record, record.finished["rows"])
        if not same_header or digest_items(vectors for _, vectors in digests) != record.finished["vectors"]:
            raise FileExistsError(
                f"{str(self.path)!r} has changed since it was written. Move or delete it to encode anew."
            )

    @staticmethod
    def _digest(path: Path, record: Record, first: int, rows: int) -> str:
        return digest_bytes(_read(path, record, first, rows))


def _read(path: Path, record: Record, first: int, rows: int) -> bytes:
    with path.open("rb") as file:
        file.seek(HEADER_BYTES + first * record.row_bytes)
        return file.read(rows * record.row_bytes)


def _header(record: Record, rows: int) -> bytes:
    """Build a `.npy` 1.0 header of fixed size, so that rows can be placed before their number is known."""
    text = repr({"descr": record.dtype, "fortran_order": False, "shape": record.shape(rows)})
    body = text.ljust(HEADER_BYTES - 11).encode("ascii") + b"\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(body)) + body


def _write_at(path: Path, offset: int, data: bytes | memoryview) -> None:
    """Write durably at an offset. O_DSYNC also keeps NFS from widening the write into another machine's rows."""
    synchronous = getattr(os, "O_DSYNC", 0)  # Windows lacks it
    try:
        with io.FileIO(os.open(path, os.O_WRONLY | synchronous | getattr(os, "O_BINARY", 0)), "w") as file:
            file.seek(offset)
            rest = memoryview(data)
            while rest:
                rest = rest[file.write(rest) :]
            if not synchronous:
                os.fsync(file.fileno())
    except OSError as error:
        raise OSError(
            error.errno, f"{error.strerror}; the same call resumes from the finished rows", str(path)
        ) from None
