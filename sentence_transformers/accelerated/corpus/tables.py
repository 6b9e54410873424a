"""Reading a shard's columns in batches, with the place of each record and of each fault."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..data.readers import DAMAGE, Source, check_compressed, numbered_records, opened, places_of
from .shards import Shard
from .storage import reading

MOST_CHARACTERS = 1 << 24  # in a document
_ROWS, _CHARACTERS = 4096, 1 << 24  # in a batch


class Fault(NamedTuple):
    """A row that cannot be used, or with `rest`, a shard that cannot be read from this row on."""

    file: str
    row: int
    line: int | None
    reason: str
    rest: bool = False

    def __str__(self) -> str:
        return f"{place(self.file, self.row, self.line)}: {self.reason}"


OnFault = Callable[[Fault], None]


def place(file: str, row: int, line: int | None) -> str:
    return f"{file}, row {row}" + (f" (line {line})" if line else "")


def refuse(fault: Fault) -> None:
    raise ValueError(str(fault))


class Batch(NamedTuple):
    rows: Sequence[int]
    lines: Sequence[int]  # 0 where the format has none
    columns: list[Any]  # lists or Arrow arrays

    def take(self, positions: Sequence[int]) -> Batch:
        if len(positions) == len(self.rows):
            return self

        def taken(values: Any) -> Any:
            is_arrow = isinstance(values, pa.Array | pa.ChunkedArray)
            return values.take(pa.array(positions, pa.int64())) if is_arrow else [values[each] for each in positions]

        return Batch(taken(self.rows), taken(self.lines), list(map(taken, self.columns)))


def as_list(values: Any) -> list[Any]:
    return values.to_pylist() if isinstance(values, pa.Array | pa.ChunkedArray) else values


@dataclass(frozen=True)
class TableReader:
    """Reads `columns`, `sparse` and `optional`, as `numbered_records` does. Blank records are no rows."""

    columns: Sequence[str]
    sparse: Sequence[str] = ()
    optional: Sequence[str] = ()
    encoding: str | None = None
    quoted: bool | None = None
    format_is_given: bool = False

    def batches(self, shard: Shard, on_fault: OnFault) -> Iterator[Batch]:
        """Yield the rows that this reader of the shard takes."""
        read = self._dataset if shard.is_dataset else self._parquet if shard.format == "parquet" else self._records
        parts, row = read(shard), shard.start
        while True:
            try:
                part = next(parts, None)
            except (ValueError, OSError, pa.ArrowException, *DAMAGE) as error:
                if isinstance(error, MemoryError):
                    raise
                is_damage = not isinstance(error, ValueError) or isinstance(error, pa.ArrowException)
                reason = f"the file is damaged ({error})." if is_damage else str(error)
                on_fault(Fault(shard.name, row, None, " ".join(reason.split()), rest=True))
                return
            if part is None:
                return
            if isinstance(part, Fault):
                row = part.row + 1
                if shard.takes(part.row):
                    on_fault(part)
            elif part.rows:
                row = part.rows[-1] + 1
                yield part if shard.step == 1 else part.take([i for i, at in enumerate(part.rows) if shard.takes(at)])

    def damage(self, shard: Shard) -> Fault | None:
        """Return the fault of a compressed shard, none of whose rows can then be trusted."""
        try:
            if not shard.is_dataset:
                check_compressed(self._source(shard))
        except (OSError, pa.ArrowInvalid, *DAMAGE) as error:
            return Fault(shard.name, 0, None, f"the file is damaged ({error}).", rest=True)
        return None

    def _source(self, shard: Shard) -> Source:
        format = None if shard.format == "lines" and not self.format_is_given else shard.format
        file = partial(reading, shard.system, shard.path)
        return Source(shard.name, file, format, self.encoding, self.quoted, longest_line=8 * MOST_CHARACTERS)

    def _names(self, names: list[str], where: str) -> list[str | None]:
        places = places_of(names, [*self.columns, *self.sparse], self.optional, where)
        return [None if index is None else names[index] for index in places]

    def _parquet(self, shard: Shard) -> Iterator[Batch | Fault]:
        with opened(self._source(shard)) as data:
            file = pq.ParquetFile(data, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
            names, row = self._names(file.schema_arrow.names, "the file"), 0
            for table in file.iter_batches(_ROWS, columns=list(dict.fromkeys(filter(None, names))), use_threads=False):
                yield _batch(table, names, row, len(table))
                row += len(table)

    def _dataset(self, shard: Shard) -> Iterator[Batch | Fault]:
        is_custom = shard.system.format["type"] == "custom"  # a transform, which may make the columns
        dataset = shard.system if is_custom else shard.system.with_format("arrow")
        for row in range(shard.start, stop := shard.stop, _ROWS):
            table = dataset[row : min(stop, row + _ROWS)]
            names = self._names(list(table) if is_custom else table.column_names, "it")
            yield _batch(table, names, row, min(_ROWS, stop - row))

    def _records(self, shard: Shard) -> Iterator[Batch | Fault]:
        lines: list[int] = []
        records: list[list[Any]] = []
        row = characters = 0

        def collected() -> Batch:
            nonlocal characters
            batch = Batch(range(row - len(lines), row), lines[:], list(map(list, zip(*records))))
            lines.clear()
            records.clear()
            characters = 0
            return batch

        try:
            for line, values in numbered_records(self._source(shard), self.columns, self.optional, self.sparse):
                if isinstance(values, list):
                    lines.append(line)
                    records.append(values)
                    row += 1
                    characters += sum(len(value) for value in values if type(value) is str)
                    if len(lines) == _ROWS or characters > _CHARACTERS:
                        yield collected()
                elif values is not None:
                    yield collected()
                    yield Fault(shard.name, row, line, "it" + str(values).removeprefix(f"line {line}"))
                    row += 1
        except Exception:  # the rows before the damage are good
            yield collected()
            raise
        yield collected()


def _batch(table: Any, names: list[str | None], row: int, count: int) -> Batch:
    return Batch(range(row, row + count), [0] * count, [table[name] if name else [None] * count for name in names])
