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
from ..quantization import check_ranges, compute_ranges, quantize_vectors, widen_ranges
from .record import EmbeddingRecord, FinishedFile, record_path

HEADER_BYTES = 128
_NPY_MAGIC = b"\x93NUMPY\x01\x00"
_HEADER_LENGTH = struct.Struct("<H")
_ENTRY = struct.Struct("<QQ16s16s")
_DAMAGED_BITS = 24  # of 128; the hashes of different texts are this close less than once in 10**12


class WindowEntry(NamedTuple):
    """The progress file's entry for a window whose rows are on disk."""

    first: int
    rows: int
    input_digest: str
    vector_digest: str

    def describes(self, window: Window) -> bool:
        return (self.first, self.rows, self.input_digest) == (window.first, len(window.texts), window.digest)

    def is_of_other_texts(self, window: Window) -> bool:
        """Tell changed texts, whose hash differs in about half of its bits, from a damaged hash."""
        differing_bits = int(self.input_digest, 16) ^ int(window.digest, 16)
        return differing_bits.bit_count() > _DAMAGED_BITS


class EmbeddingFile:
    """An embedding file, together with its record and the files that hold its unfinished rows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._record = record_path(path)
        self._partial = path.with_name(f"{path.name}.partial")
        self._progress = path.with_name(f"{path.name}.progress")
        self._quantized = path.with_name(f"{path.name}.partial.quantized")

    def mismatch_error(self, *changes: str) -> ValueError:
        """Return the error for a call that differs from the file's in these ways."""
        return ValueError(
            f"{str(self.path)!r} belongs to another call. Changed: {'; '.join(changes)}. Repeat that call, choose "
            f"another output_path, or delete {self.path.name}* to start anew."
        )

    def find_earlier_record(self) -> EmbeddingRecord | None:
        """Return the record of an earlier call that has left rows. Refuse files that this package did not write."""
        if not self._record.exists():
            _refuse_foreign_files(self.path, self._partial, self._progress)
            return None
        record = self.read_record()
        if record.finished:
            if not self.path.exists() and self._partial.exists():
                self._publish()  # the last run ended between its last two steps
            _refuse_foreign_files(self._partial)
            return record if self.path.exists() else None
        _refuse_foreign_files(self.path)
        has_progress = self._partial.exists() and self._progress.exists() and self._progress.stat().st_size > 0
        return record if has_progress else None

    def read_record(self) -> EmbeddingRecord:
        return EmbeddingRecord.read(self._record)

    def create(self, record: EmbeddingRecord) -> None:
        """Begin the file anew, without any rows."""
        self._progress.unlink(missing_ok=True)
        self._quantized.unlink(missing_ok=True)
        record.write(self._record)
        self._partial.write_bytes(b"Unfinished embeddings. Repeat the call that made this file.\n".ljust(HEADER_BYTES))
        self._progress.touch()
        flush(self.path.parent)

    def read_entries(self) -> dict[int, WindowEntry]:
        """Return the entries of the finished windows, by window index."""
        try:
            data = self._progress.read_bytes()
        except FileNotFoundError:  # another rank has just finished the file
            return {}
        whole_entries = data[: len(data) - len(data) % _ENTRY.size]
        entries = {}
        for index, (first, rows, input_digest, vector_digest) in enumerate(_ENTRY.iter_unpack(whole_entries)):
            if rows > 0:
                entries[index] = WindowEntry(first, rows, input_digest.hex(), vector_digest.hex())
        return entries

    def keep_intact_windows(self, record: EmbeddingRecord) -> None:
        """Forget each window whose entry does not describe rows as they were written."""
        stored_rows = (self._partial.stat().st_size - HEADER_BYTES) // record.row_bytes
        for index, entry in self.read_entries().items():
            possible = entry.rows <= max(record.window_rows) and entry.first + entry.rows <= stored_rows
            if not possible or _digest_rows(self._partial, record, entry.first, entry.rows) != entry.vector_digest:
                _write_at(self._progress, index * _ENTRY.size, bytes(_ENTRY.size))

    def write_window(self, record: EmbeddingRecord, index: int, window: Window, vectors: np.ndarray) -> None:
        """Write a window's rows durably, and only then its entry in the progress file."""
        if vectors.shape != record.shape(len(window.texts)) or vectors.dtype != record.dtype:
            raise RuntimeError(f"The vectors of {window} are {vectors.dtype}{vectors.shape}, unlike the file's.")
        data = np.ascontiguousarray(vectors).data.cast("B")
        _write_at(self._partial, HEADER_BYTES + window.first * record.row_bytes, data)
        input_digest = bytes.fromhex(window.digest)
        vector_digest = bytes.fromhex(digest_bytes(data))
        entry = _ENTRY.pack(window.first, len(vectors), input_digest, vector_digest)
        _write_at(self._progress, index * _ENTRY.size, entry)

    def finish(self, record: EmbeddingRecord, input_digests: list[str]) -> None:
        """Check that every window is there, and give the file its header and its name."""
        entries = list(self.read_entries().values())
        if [entry.input_digest for entry in entries] != input_digests:
            raise self.mismatch_error("input texts")
        rows = sum(entry.rows for entry in entries)
        if record.awaits_ranges and entries:
            whole = self._quantized
            vector_digests = self._quantize(record, entries)
        else:
            whole = self._partial
            vector_digests = [entry.vector_digest for entry in entries]
        os.truncate(whole, HEADER_BYTES + rows * record.row_bytes)
        _write_at(whole, 0, _build_header(record, rows))
        record.finished = FinishedFile(
            rows=rows, input=digest_items(input_digests), vectors=digest_items(vector_digests)
        )
        record.write(self._record)
        self._publish()

    def _quantize(self, record: EmbeddingRecord, entries: list[WindowEntry]) -> list[str]:
        """Quantise the floats with the ranges of them all, and note those ranges. Return each window's digest."""
        floats = record.of_partial_file()
        precision = record.options["precision"]

        def read_vectors(entry: WindowEntry) -> np.ndarray:
            data = _read_rows(self._partial, floats, entry.first, entry.rows)
            if digest_bytes(data) != entry.vector_digest:
                raise RuntimeError(f"{str(self._partial)!r} was damaged during the job. The same call repairs it.")
            return np.frombuffer(data, floats.dtype).reshape(entry.rows, -1)

        ranges = compute_ranges(read_vectors(entries[0]))
        for entry in entries[1:]:
            ranges = widen_ranges(ranges, read_vectors(entry))
        try:
            check_ranges(ranges, sum(entry.rows for entry in entries), precision)
        except ValueError:  # the rows are copies of one vector, and would stand in the way of a call with ranges=
            for path in (self._partial, self._progress, self._record):
                when_unused(os.unlink, path)
            raise
        self._quantized.write_bytes(b"")
        digests = []
        for entry in entries:
            data = quantize_vectors(read_vectors(entry), precision, ranges).tobytes()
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

    def check_finished(self, record: EmbeddingRecord, windows: Iterable[Window]) -> None:
        """Refuse a finished file that was made from other input, or that has changed since it was written."""
        assert record.finished is not None
        input_digests = []
        vector_digests = []
        for window in windows:
            input_digests.append(window.digest)
            vector_digests.append(_digest_rows(self.path, record, window.first, len(window.texts)))
        if digest_items(input_digests) != record.finished["input"]:
            raise self.mismatch_error("input texts")
        with self.path.open("rb") as file:
            same_header = file.read(HEADER_BYTES) == _build_header(record, record.finished["rows"])
        if not same_header or digest_items(vector_digests) != record.finished["vectors"]:
            raise FileExistsError(
                f"{str(self.path)!r} has changed since it was written. Move or delete it to encode anew."
            )


def _refuse_foreign_files(*paths: Path) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise FileExistsError(
                f"{str(path)!r} exists and is not this job's. Move it, or choose another output_path."
            )


def _digest_rows(path: Path, record: EmbeddingRecord, first: int, rows: int) -> str:
    return digest_bytes(_read_rows(path, record, first, rows))


def _read_rows(path: Path, record: EmbeddingRecord, first: int, rows: int) -> bytes:
    with path.open("rb") as file:
        file.seek(HEADER_BYTES + first * record.row_bytes)
        return file.read(rows * record.row_bytes)


def _build_header(record: EmbeddingRecord, rows: int) -> bytes:
    """Build a `.npy` 1.0 header of fixed size, so that rows can be placed before their number is known."""
    text = repr({"descr": record.dtype, "fortran_order": False, "shape": record.shape(rows)})
    body_bytes = HEADER_BYTES - len(_NPY_MAGIC) - _HEADER_LENGTH.size
    body = text.ljust(body_bytes - 1).encode("ascii") + b"\n"
    return _NPY_MAGIC + _HEADER_LENGTH.pack(len(body)) + body


def _write_at(path: Path, offset: int, data: bytes | memoryview) -> None:
    """Write durably at an offset. O_DSYNC also keeps NFS from widening the write into another machine's rows."""
    synchronous = getattr(os, "O_DSYNC", 0)  # Windows lacks it
    binary = getattr(os, "O_BINARY", 0)  # only Windows has it
    try:
        with io.FileIO(os.open(path, os.O_WRONLY | synchronous | binary), "w") as file:
            file.seek(offset)
            rest = memoryview(data)
            while rest:
                written = file.write(rest)
                rest = rest[written:]
            if not synchronous:
                os.fsync(file.fileno())
    except OSError as error:
        raise OSError(
            error.errno, f"{error.strerror}; the same call resumes from the finished rows", str(path)
        ) from None
