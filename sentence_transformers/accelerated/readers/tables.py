"""Reading a shard's columns in batches of bounded size, with the place of each record and of each fault."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..storage.folder import reading
from .formats.parquet import BATCH_BYTES, BATCH_ROWS, group_tables, open_parquet, without_views
from .formats.source import DAMAGE, Seen, Source, check_compressed, opened, places_of
from .options import DEFAULT_OPTIONS, ReadOptions
from .records import numbered_records
from .row_groups import GroupShare, group_shares
from .shards import Shard, file_name_of

MOST_CHARACTERS = 1 << 24  # in a document
_READ_ERRORS = (ValueError, OSError, pa.ArrowException, *DAMAGE)
_FIRST_TRANSFORMED_ROWS = 32
_SMALL_FILE = 1 << 20  # bytes, which one request fetches sooner than several fetch their parts


class Fault(NamedTuple):
    """A row that cannot be used, or with `rest`, a shard that cannot be read from this row on."""

    file: str
    row: int
    line: int | None
    reason: str
    rest: bool = False
    kind: str = "unreadable record"  # by which a report counts the faults

    def __str__(self) -> str:
        line = None if f"line {self.line} " in self.reason else self.line
        return f"{place(self.file, self.row, line)}: {self.reason}"


OnFault = Callable[[Fault], None]
IsNeeded = Callable[[range], bool]  # whether any of these rows is wanted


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
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    try:
        return values.to_pylist()
    except (OverflowError, ValueError):  # such as a date past the year 9999
        if len(values) == 1:
            return [(values.to_string(),)]
        return [as_list(values[row : row + 1])[0] for row in range(len(values))]


def size_of(value: Any) -> int:
    """Estimate the bytes that a Python value takes."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list | dict):
        return sum(32 + size_of(each) for each in (value.values() if isinstance(value, dict) else value))
    return 0


def own_rows(parts: Iterable[Batch | Fault], shard: Shard, on_fault: OnFault) -> Iterator[Batch]:
    """Yield the rows of `TableReader.parts` that this reader of the shard takes, and report the faults among them."""
    return rows_in_turn(parts, shard.whole if shard.format == "parquet" else shard, on_fault)


def rows_in_turn(parts: Iterable[Batch | Fault], shard: Shard, on_fault: OnFault) -> Iterator[Batch]:
    """Yield every `shard.step`-th row, and report the faults among those."""
    for part in parts:
        if isinstance(part, Fault):
            if part.rest or shard.takes(part.row):
                on_fault(part)
        elif part.rows:
            yield part if shard.step == 1 else part.take([i for i, row in enumerate(part.rows) if shard.takes(row)])


@dataclass(frozen=True)
class TableReader:
    """Reads `columns`, `sparse` and `optional`, as `numbered_records` does. Blank records are no rows."""

    columns: Sequence[str]
    sparse: Sequence[str] = ()
    optional: Sequence[str] = ()
    options: ReadOptions = DEFAULT_OPTIONS

    def batches(self, shard: Shard, on_fault: OnFault, seen: Seen | None = None) -> Iterator[Batch]:
        """Yield the rows that this reader of the shard takes."""
        with closing(self.parts(shard, seen)) as parts:
            yield from own_rows(parts, shard, on_fault)

    def parts(
        self, shard: Shard, seen: Seen | None = None, is_needed: IsNeeded | None = None
    ) -> Generator[Batch | Fault, None, None]:
        """Yield the rows and faults of the shard, in order. Rows that are not needed may be left out.

        Of a Parquet file these are this reader's alone, and of any other all.
        """
        read = self._dataset if shard.is_dataset else self._parquet if shard.format == "parquet" else self._records
        row = shard.start
        try:
            for part in read(shard, seen or Seen(), is_needed):
                if isinstance(part, Fault) or part.rows:
                    row = 1 + (part.row if isinstance(part, Fault) else part.rows[-1])
                    yield part
        except _READ_ERRORS as error:
            yield _fault_of(error, shard, row)

    def column_names(self, shard: Shard) -> list[str]:
        """Return the names in the shard's header or schema, or in its first JSON records. `columns` may be absent."""
        seen = Seen()
        with closing(self.parts(shard, seen)) as parts:
            first = next(parts, None)
        if isinstance(first, Fault) and first.rest and not seen.columns:
            refuse(first)
        return list(seen.columns)

    def damage(self, shard: Shard) -> Fault | None:
        """Return the fault of a compressed shard, none of whose rows can then be trusted."""
        try:
            if not shard.is_dataset:
                check_compressed(self._source(shard))
        except (OSError, pa.ArrowInvalid, *DAMAGE) as error:
            return Fault(shard.name, 0, None, f"the file is damaged ({error}).", rest=True, kind="damaged file")
        return None

    def _source(self, shard: Shard) -> Source:
        format = None if shard.format == "lines" and self.options.format is None else shard.format
        in_order = shard.format != "parquet" or shard.whole.size < _SMALL_FILE
        file = partial(reading, shard.system, shard.path, in_order=in_order)
        options = replace(self.options, format=format)
        return Source(file_name_of(shard.path), file, options, longest_line=8 * MOST_CHARACTERS)

    def _names(self, names: list[str], where: str, seen: Seen) -> list[str | None]:
        seen.add_columns(names)
        places = places_of(names, [*self.columns, *self.sparse], self.optional, where)
        return [None if index is None else names[index] for index in places]

    def _parquet(self, shard: Shard, seen: Seen, is_needed: IsNeeded | None) -> Iterator[Batch | Fault]:
        with opened(self._source(shard), seekable=True) as data:
            file = open_parquet(data)
            names = self._names(file.schema_arrow.names, "the file", seen)
            sizes = [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)]
            for share in group_shares(sizes, shard.turns):
                if is_needed is None or is_needed(share.rows):
                    yield from _rows_of_group(shard, file, share, names)

    def _dataset(self, shard: Shard, seen: Seen, is_needed: IsNeeded | None) -> Iterator[Batch | Fault]:
        if shard.system.format["type"] == "custom":  # a transform, which may make the columns
            yield from self._transformed(shard, seen)
            return
        dataset = shard.system.with_format("arrow")
        for row in range(shard.start, shard.stop, BATCH_ROWS):
            rows = range(row, min(shard.stop, row + BATCH_ROWS))
            if is_needed is None or is_needed(rows):
                table = dataset[rows.start : rows.stop]
                names = self._names(table.column_names, "it", seen)
                for offset, piece in bounded_slices(table.select(_distinct(names))):
                    yield _batch(piece, names, row + offset, len(piece))

    def _transformed(self, shard: Shard, seen: Seen) -> Iterator[Batch]:
        row, step = shard.start, _FIRST_TRANSFORMED_ROWS
        while row < shard.stop:
            count = min(step, shard.stop - row)
            columns = shard.system[row : row + count]
            yield _batch(columns, self._names(list(columns), "it", seen), row, count)
            row += count
            step = max(1, min(2 * step, BATCH_ROWS, count * BATCH_BYTES // (1 + size_of(dict(columns)))))

    def _records(self, shard: Shard, seen: Seen, _: IsNeeded | None) -> Iterator[Batch | Fault]:
        lines: list[int] = []
        records: list[list[Any]] = []
        row = size = 0

        def collected() -> Batch:
            nonlocal size
            batch = Batch(range(row - len(lines), row), lines[:], list(map(list, zip(*records))))
            lines.clear()
            records.clear()
            size = 0
            return batch

        try:
            for line, values in numbered_records(self._source(shard), self.columns, self.optional, self.sparse, seen):
                if isinstance(values, list):
                    lines.append(line)
                    records.append(values)
                    row += 1
                    for value in values:
                        size += len(value) if type(value) is str else size_of(value)
                    if len(lines) == BATCH_ROWS or size > BATCH_BYTES:
                        yield collected()
                elif values is not None:
                    yield collected()
                    yield Fault(shard.name, row, line, re.sub(r"^line \d+", "it", str(values)))
                    row += 1
                elif shard.first == 0:  # each reader of the shard meets it
                    seen.blank += 1
        except Exception:  # the rows before the damage are good
            yield collected()
            raise
        yield collected()


def _fault_of(error: Exception, shard: Shard, row: int) -> Fault:
    """Return the fault of a shard that cannot be read on. Raise an error that is the machine's, and not the shard's."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOSPC:
        raise error
    is_damage = not isinstance(error, ValueError) or isinstance(error, pa.ArrowException)
    reason = f"the file is damaged ({error})." if is_damage else str(error)
    kind = "damaged file" if is_damage else "unreadable file"
    return Fault(shard.name, row, None, " ".join(reason.split()), rest=True, kind=kind)


def _rows_of_group(
    shard: Shard, file: pq.ParquetFile, share: GroupShare, names: list[str | None]
) -> Iterator[Batch | Fault]:
    """Damage costs the rest of its row group and no other, since the readers of the others never meet it."""
    row = share.rows.start
    try:
        for table in group_tables(file, share.number, _distinct(names)):
            for part in _valid_rows(shard, table, names, row):
                if isinstance(part, Batch):
                    yield part.take(share.owns(part.rows))
                elif share.owns([part.row]):
                    yield part
            row += len(table)
    except _READ_ERRORS as error:
        fault = _fault_of(error, shard, row)
        if share.places.start == 0:  # one of the group's readers reports it
            yield fault._replace(reason=f"{fault.reason} Its row group ends with row {share.rows[-1]}.", rest=False)


def _distinct(names: list[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, names)))


def bounded_slices(table: Any, offset: int = 0) -> Iterator[tuple[int, Any]]:
    """Cut an Arrow table into slices of one row or at most a batch's bytes, each with its first row."""
    if len(table) < 2 or table.nbytes <= BATCH_BYTES:
        yield offset, table
    else:
        half = len(table) // 2
        yield from bounded_slices(table[:half], offset)
        yield from bounded_slices(table[half:], offset + half)


def _valid_rows(shard: Shard, table: pa.Table, names: list[str | None], row: int) -> Iterator[Batch | Fault]:
    """Parquet's writers need not check that a text is UTF-8."""
    try:
        table.validate(full=True)
    except pa.ArrowInvalid as error:
        if len(table) == 1:
            yield Fault(shard.name, row, None, f"it holds an invalid value ({error}).")
            return
        half = len(table) // 2
        table = pa.table(list(map(without_views, table.columns)), table.column_names)
        yield from _valid_rows(shard, table.take(np.arange(half)), names, row)
        yield from _valid_rows(shard, table.take(np.arange(half, len(table))), names, row + half)
    else:
        yield _batch(table, names, row, len(table))


def _batch(table: Any, names: list[str | None], row: int, count: int) -> Batch:
    columns = [table[name] if name else [None] * count for name in names]
    columns = [without_views(each) if isinstance(each, pa.Array | pa.ChunkedArray) else each for each in columns]
    return Batch(range(row, row + count), [0] * count, columns)
