"""The first pass over the input: it checks every row, and notes each document's keys without its text."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..digests import digest_file, digest_items
from ..readers.documents import DocumentReader, Documents
from ..readers.formats.source import Seen, folded
from ..readers.shards import Shard
from ..readers.tables import Fault, TableReader, refuse
from ..storage.folder import Folder, token
from .calibration import Sample
from .parts import WORK

POSITION, LINE = "accelerated.position", "accelerated.line"
_BYTES, _BYTES_A_BATCH = 16 << 20, 4096
_MOST_LEFT_OUT = 256
_Keys = tuple[pa.Table, np.ndarray, np.ndarray]  # with their positions and lines


@dataclass(frozen=True)
class Scan:
    """What one reader found. Its files are in its own scratch folder, or once shared, in the output's."""

    keys: list[str] = field(default_factory=list)
    rejected: str | None = None
    digest: str = ""
    columns: list[str] = field(default_factory=list)  # as a report words them
    left_out: list[str] = field(default_factory=list)
    blank: int = 0
    may_repeat: bool = False  # whether a document that comes twice is no fault

    def shared(self, scratch: Folder, output: Folder) -> Scan:
        names = {name: f"{WORK}/{name}" for name in filter(None, (*self.keys, self.rejected))}
        for name, target in names.items():
            with scratch.open(name) as source, output.writing(target) as file:
                shutil.copyfileobj(source, file)
        return replace(self, keys=[names[name] for name in self.keys], rejected=self.rejected and names[self.rejected])


def rejection(fault: Fault) -> bytes:
    return json.dumps({name: value for name, value in fault._asdict().items() if value is not None}).encode() + b"\n"


class _KeyFiles:
    """Collects documents' keys into files of one schema each. What came after a `mark` can be taken back."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._held: list[_Keys] = []
        self._bytes = 0
        self.paths: list[Path] = []

    def add(self, documents: Documents) -> None:
        if self._bytes >= _BYTES:
            self.flush()
        self._held.append((documents.table, documents.positions, np.asarray(documents.lines, np.int64)))
        self._bytes += documents.table.nbytes + 16 * len(documents.texts) + _BYTES_A_BATCH

    def flush(self) -> None:
        by_schema: dict[tuple[str, ...], list[_Keys]] = {}
        for keys in self._held:
            by_schema.setdefault(tuple(map(str, keys[0].schema.types)), []).append(keys)
        for alike in by_schema.values():
            tables, positions, lines = zip(*alike)
            table = pa.concat_tables(tables).combine_chunks()
            table = table.append_column(POSITION, pa.array(np.concatenate(positions)))
            table = table.append_column(LINE, pa.array(np.concatenate(lines)))
            self.paths.append(self._scratch / f"{token()}.keys")
            pq.write_table(table, self.paths[-1], row_group_size=1 << 16, use_dictionary=False)
        self._held = []
        self._bytes = 0

    def mark(self) -> Callable[[], None]:
        """Return a function that takes back all that is added from now on."""
        held, count, size, files = self._held, len(self._held), self._bytes, len(self.paths)

        def take_back() -> None:
            self._held = held[:count]
            self._bytes = size
            del self.paths[files:]

        return take_back


class _Scanner:
    def __init__(
        self, reader: DocumentReader, keys: _KeyFiles, faults: IO[bytes] | None, sample: Sample | None
    ) -> None:
        self._reader, self._keys, self._faults, self._sample = reader, keys, faults, sample
        self.columns: dict[str, None] = {}
        self.left_out: dict[str, None] = {}
        self.blank = 0
        self.may_repeat = False

    def read(self, shard: Shard, on_batch: Callable[[], object]) -> None:
        seen = Seen()
        take_back = self._keys.mark()
        start = 0 if self._faults is None else self._faults.tell()

        def reject(fault: Fault) -> None:
            if self._faults is None:
                return refuse(fault)
            if fault.rest and (damage := TableReader(()).damage(shard)):  # which may have garbled any earlier row
                fault = damage
                take_back()
                self._faults.seek(start)
                self._faults.truncate()
            if not fault.rest or shard.first == 0:  # each reader of a shard meets its damage
                self._faults.write(rejection(fault))

        for documents in self._reader.documents(shard, reject, seen):
            self._keys.add(documents)
            self.may_repeat |= documents.may_repeat
            if self._sample is not None:
                self._sample.add(documents)
            on_batch()
        self._note_columns(shard, seen)

    def _note_columns(self, shard: Shard, seen: Seen) -> None:
        ids, texts, kept, _ = self._reader.columns_of(shard)
        words = [f"id {ids[0]!r}" if ids else "the row as id" if shard.is_dataset else "file:row as id"]
        words += ["whole lines as text" if shard.format == "lines" else f"text {' + '.join(map(repr, texts))}"]
        words += [f"kept {name!r}" for name in kept]
        self.columns[", ".join(words)] = None
        used = set(map(folded, (*ids, *texts, *kept)))
        if len(self.left_out) < _MOST_LEFT_OUT:
            self.left_out |= dict.fromkeys(name for name in seen.columns if folded(name) not in used)
        self.blank += seen.blank


def scan(
    shards: Sequence[Shard],
    reader: DocumentReader,
    skip: bool,
    scratch: Path,
    on_read: Callable[[int], object],
    sample: Sample | None = None,
) -> Scan:
    keys = _KeyFiles(scratch)
    rejected = scratch / f"{token()}.rejected"
    with rejected.open("wb") as faults:
        scanner = _Scanner(reader, keys, faults if skip else None, sample)
        for shard in shards:
            scanner.read(shard, lambda: on_read(0))
            on_read(shard.size)
    keys.flush()
    return Scan(
        [path.name for path in keys.paths],
        rejected.name if rejected.stat().st_size else None,
        digest_items(map(digest_file, (*keys.paths, rejected))),
        list(scanner.columns),
        list(scanner.left_out),
        scanner.blank,
        scanner.may_repeat,
    )
