"""The first pass over the input: it checks every row, and notes each document's keys without its text."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ..utils.hashing import digest_file, digest_items
from .documents import DocumentReader
from .parts import WORK
from .shards import Shard
from .storage import Folder, token
from .tables import Fault, TableReader, refuse

POSITION, LINE = "accelerated.position", "accelerated.line"
_BYTES = 16 << 20


@dataclass(frozen=True)
class Scan:
    """One reader's files: in its own scratch folder, or once shared, in the output's."""

    keys: list[str] = field(default_factory=list)
    rejected: str | None = None
    digest: str = ""

    def shared(self, scratch: Folder, output: Folder) -> Scan:
        names = {name: f"{WORK}/{name}" for name in filter(None, (*self.keys, self.rejected))}
        for name, target in names.items():
            with scratch.open(name) as source, output.writing(target) as file:
                shutil.copyfileobj(source, file)
        return replace(self, keys=[names[name] for name in self.keys], rejected=self.rejected and names[self.rejected])


def rejection(fault: Fault) -> bytes:
    return json.dumps({name: value for name, value in fault._asdict().items() if value is not None}).encode() + b"\n"


def scan(
    shards: Sequence[Shard], reader: DocumentReader, skip: bool, scratch: Path, on_read: Callable[[int], object]
) -> Scan:
    paths: list[Path] = []
    tables: list[pa.Table] = []

    def flush() -> None:
        if tables:
            paths.append(scratch / f"{token()}.keys")
            pq.write_table(pa.concat_tables(tables), paths[-1], row_group_size=1 << 16, use_dictionary=False)
            tables.clear()

    held = 0
    with (rejected := scratch / f"{token()}.rejected").open("wb") as faults:
        for shard in shards:

            def reject(fault: Fault, shard: Shard = shard) -> None:
                if not fault.rest or shard.first == 0:  # each reader of a shard meets its damage
                    faults.write(rejection(fault))

            if skip and (damage := TableReader(()).damage(shard)):
                reject(damage)
                continue
            for documents in reader.documents(shard, reject if skip else refuse):
                table = documents.table.append_column(POSITION, pa.array(documents.positions))
                table = table.append_column(LINE, pa.array(documents.lines, pa.int64()))
                if tables and (held >= _BYTES or table.schema != tables[0].schema):
                    flush()
                    held = 0
                tables.append(table)
                held += table.nbytes
                on_read(0)
            on_read(shard.size)
    flush()
    digest = digest_items(map(digest_file, (*paths, rejected)))
    return Scan([path.name for path in paths], rejected.name if rejected.stat().st_size else None, digest)
