"""The first pass over a rank's shards, which checks every row and notes each document's keys without its text.

A document's keys are its id, its carried columns and its fingerprint.
"""

from __future__ import annotations

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..digests import digest_file, digest_items
from ..readers.documents import DocumentBatch, DocumentReader
from ..readers.formats.columns import ReadFindings, fold_name
from ..readers.rows import Fault
from ..readers.shards import Shard
from ..readers.tables import TableReader
from ..storage.folder import Folder, random_name
from .calibration import CalibrationSample
from .parts import WORK

# The columns that a key file has besides the keys.
POSITION = "accelerated.position"
LINE = "accelerated.line"

_KEY_FILE_BYTES = 16 << 20
_BYTES_PER_ROW = 16  # for its position and its line
_BYTES_PER_BATCH = 4096  # for the objects that hold it
_MOST_LEFT_OUT = 256  # columns that a report names


@dataclass(frozen=True)
class RankScan:
    """What one rank found in its shards. The notes of tasks store these fields under their names.

    The files are in the rank's scratch folder or, once they are shared, in the output's work folder.
    """

    keys: list[str] = field(default_factory=list)  # the names of the key files
    rejected: str | None = None  # the name of the file of rejected rows, if there are any
    digest: str = ""  # of those files
    columns: list[str] = field(default_factory=list)  # as a report words them
    left_out: list[str] = field(default_factory=list)
    blank: int = 0
    may_repeat: bool = False  # whether a document that comes twice is no fault

    def share(self, scratch: Folder, output: Folder) -> RankScan:
        """Copy the files to the output's work folder, where other ranks and tasks can read them."""
        keys = [_copy_to_work_folder(name, scratch, output) for name in self.keys]
        rejected = None if self.rejected is None else _copy_to_work_folder(self.rejected, scratch, output)
        return replace(self, keys=keys, rejected=rejected)


def _copy_to_work_folder(name: str, scratch: Folder, output: Folder) -> str:
    target = f"{WORK}/{name}"
    with scratch.open(name) as source, output.writing(target) as file:
        shutil.copyfileobj(source, file)
    return target


def refuse_fault(fault: Fault) -> NoReturn:
    """End a job that does not skip bad rows."""
    if fault.rest:  # skipping would lose the rest of the shard, and the cause may be a wrong option
        raise ValueError(str(fault))
    lacks_column = "has no column" in fault.reason
    remedy = "Name the columns with `id_column` and `text_columns`" if lacks_column else "Correct this"
    raise ValueError(f"{fault} {remedy}, or leave out bad rows with --on-error skip (on_error='skip').")


def serialize_fault(fault: Fault) -> bytes:
    """Return a fault as a line of `_rejected.jsonl`."""
    entries = {name: value for name, value in fault._asdict().items() if value is not None}
    return json.dumps(entries).encode() + b"\n"


def parse_fault(line: bytes) -> Fault:
    """Return the fault that `serialize_fault` has made a line of."""
    entries = json.loads(line)
    entries.setdefault("line", None)
    return Fault(**entries)


def read_rejected_lines(folder: Folder, scans: Sequence[RankScan]) -> Iterator[bytes]:
    """Yield the serialised fault of each row that the scans have rejected."""
    for scan in scans:
        if scan.rejected is not None:
            with folder.open(scan.rejected) as file:
                yield from file


class _KeyBatch(NamedTuple):
    table: pa.Table
    positions: np.ndarray
    lines: np.ndarray


class _Savepoint(NamedTuple):
    """How far a `_KeyWriter` had come."""

    batches: list[_KeyBatch]  # the writer's own list, which may have grown since
    batch_count: int
    size: int
    file_count: int


class _KeyWriter:
    """Collects documents' keys into files of one schema each. What came after a savepoint can be taken back."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._batches: list[_KeyBatch] = []
        self._size = 0
        self.paths: list[Path] = []

    def add(self, documents: DocumentBatch) -> None:
        if self._size >= _KEY_FILE_BYTES:
            self.flush()
        self._batches.append(_KeyBatch(documents.table, documents.positions, np.asarray(documents.lines, np.int64)))
        self._size += documents.table.nbytes + _BYTES_PER_ROW * len(documents.texts) + _BYTES_PER_BATCH

    def flush(self) -> None:
        by_types = defaultdict(list)
        for batch in self._batches:
            types = tuple(str(kind) for kind in batch.table.schema.types)
            by_types[types].append(batch)
        for batches in by_types.values():
            self._write_file(batches)
        self._batches = []
        self._size = 0

    def _write_file(self, batches: list[_KeyBatch]) -> None:
        table = pa.concat_tables([batch.table for batch in batches]).combine_chunks()
        positions = np.concatenate([batch.positions for batch in batches])
        lines = np.concatenate([batch.lines for batch in batches])
        table = table.append_column(POSITION, pa.array(positions)).append_column(LINE, pa.array(lines))
        path = self._scratch / f"{random_name()}.keys"
        pq.write_table(table, path, row_group_size=1 << 16, use_dictionary=False)
        self.paths.append(path)

    def savepoint(self) -> _Savepoint:
        return _Savepoint(self._batches, len(self._batches), self._size, len(self.paths))

    def roll_back(self, savepoint: _Savepoint) -> None:
        self._batches = savepoint.batches[: savepoint.batch_count]
        self._size = savepoint.size
        del self.paths[savepoint.file_count :]


class _Scanner:
    """Reads shard after shard into key files, and notes which columns it used."""

    def __init__(
        self,
        reader: DocumentReader,
        keys: _KeyWriter,
        rejected: IO[bytes],
        skips_bad_rows: bool,
        sample: CalibrationSample | None,
    ) -> None:
        self._reader = reader
        self._keys = keys
        self._rejected = rejected
        self._skips_bad_rows = skips_bad_rows
        self._sample = sample
        self.columns: list[str] = []
        self.left_out: list[str] = []
        self.blank = 0
        self.may_repeat = False

    def scan_shard(self, shard: Shard, advance: Callable[[int], object]) -> None:
        seen = ReadFindings()
        reject = partial(self._reject, shard, self._keys.savepoint(), self._rejected.tell())
        for documents in self._reader.documents(shard, reject, seen):
            self._keys.add(documents)
            if documents.may_repeat:
                self.may_repeat = True
            if self._sample is not None:
                self._sample.add(documents)
            advance(0)  # which raises if another rank has failed
        self._note_columns(shard, seen)
        self.blank += seen.blank
        advance(shard.size)

    def _reject(self, shard: Shard, keys_before: _Savepoint, rejected_before: int, fault: Fault) -> None:
        if not self._skips_bad_rows:
            refuse_fault(fault)
        if fault.rest:
            damage = TableReader(()).damage(shard)
            if damage is not None:  # which may have garbled any earlier row of the shard
                fault = damage
                self._keys.roll_back(keys_before)
                self._rejected.seek(rejected_before)
                self._rejected.truncate()
            if shard.first != 0:  # each reader of a shard meets its damage, and the first reports it
                return
        self._rejected.write(serialize_fault(fault))

    def _note_columns(self, shard: Shard, seen: ReadFindings) -> None:
        columns = self._reader.columns_of(shard)
        description = _describe_columns(shard, columns.ids, columns.texts, columns.kept)
        if description not in self.columns:
            self.columns.append(description)
        if len(self.left_out) < _MOST_LEFT_OUT:
            used = {fold_name(name) for name in columns.ids + columns.texts + columns.kept}
            unused = [name for name in seen.columns if fold_name(name) not in used]
            self.left_out = list(dict.fromkeys(self.left_out + unused))


def _describe_columns(shard: Shard, ids: list[str], texts: list[str], kept: list[str]) -> str:
    """Say how a shard is read, such as "id 'id', text 'title' + 'body', kept 'url'"."""
    if ids:
        id_source = f"id {ids[0]!r}"
    elif shard.is_dataset:
        id_source = "the row as id"
    else:
        id_source = "file:row as id"
    joined = " + ".join(repr(name) for name in texts)
    text_source = "whole lines as text" if shard.format == "lines" else f"text {joined}"
    kept_columns = [f"kept {name!r}" for name in kept]
    return ", ".join([id_source, text_source, *kept_columns])


def scan_shards(
    shards: Sequence[Shard],
    reader: DocumentReader,
    skips_bad_rows: bool,
    scratch: Path,
    advance: Callable[[int], object],
    sample: CalibrationSample | None = None,
) -> RankScan:
    """Write the shards' keys and rejected rows to `scratch`, and add their texts to the `sample`, if there is one."""
    keys = _KeyWriter(scratch)
    rejected_path = scratch / f"{random_name()}.rejected"
    with rejected_path.open("wb") as rejected:
        scanner = _Scanner(reader, keys, rejected, skips_bad_rows, sample)
        for shard in shards:
            scanner.scan_shard(shard, advance)
    keys.flush()
    return RankScan(
        keys=[path.name for path in keys.paths],
        rejected=rejected_path.name if rejected_path.stat().st_size else None,
        digest=digest_items(digest_file(path) for path in [*keys.paths, rejected_path]),
        columns=scanner.columns,
        left_out=scanner.left_out,
        blank=scanner.blank,
        may_repeat=scanner.may_repeat,
    )
