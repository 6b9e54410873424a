"""What every format's reader shares: the columns that it is asked for, how it finds them, and what it yields."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

_MOST_NAMES = 4096

# A line number, with the record's values, or None if the record is blank, or an error that spoils this record alone.
NumberedRecords = Iterator[tuple[int, list[Any] | ValueError | None]]


@dataclass(frozen=True)
class WantedColumns:
    """The columns to read. A record's values come in the order of these fields."""

    always: Sequence[str]
    sparse: Sequence[str] = ()  # the file must have these, but a JSON record may omit them, as writers do with nulls
    optional: Sequence[str] = ()  # these give None where they are missing

    @property
    def required(self) -> list[str]:
        return [*self.always, *self.sparse]

    def find_in(self, names: Sequence[str], where: str) -> list[int | None]:
        """Return the index of each wanted column among `names`."""
        return find_columns(names, self.required, self.optional, where)

    def spellings_in(self, names: Sequence[str], where: str) -> list[str | None]:
        """Return each wanted column's name as `names` spell it."""
        return [None if index is None else names[index] for index in self.find_in(names, where)]


@dataclass
class ReadFindings:
    """What a reader has met besides the values that it was asked for."""

    columns: dict[str, None] = field(default_factory=dict)  # all names, in order of appearance
    blank: int = 0  # records without any value

    def add_columns(self, names: Iterable[str]) -> None:
        room = max(0, _MOST_NAMES - len(self.columns))
        self.columns.update(dict.fromkeys(islice(names, room)))


def fold_name(name: str) -> str:
    """Return the form in which column names are compared: without letter case and outer spaces."""
    return name.strip().casefold()


def find_columns(names: Sequence[str], columns: Sequence[str], optional: Sequence[str], where: str) -> list[int | None]:
    """Return the index among `names` of each of `columns` and then of `optional`, in any letter case.

    An optional column that is missing gives None. `where` is the subject of an error, such as "the file".
    """
    indices: list[int | None] = []
    for column in (*columns, *optional):
        matches = [index for index, name in enumerate(names) if name == column]
        if not matches:
            matches = [index for index, name in enumerate(names) if fold_name(name) == fold_name(column)]
        if len(matches) > 1:
            raise ValueError(f"{where} has more than one column {column!r}: {list(names)!r:.200}.")
        if not matches and column in columns:
            raise ValueError(f"{where} has no column {column!r}: {list(names)!r:.200}.")
        indices.append(matches[0] if matches else None)
    return indices


def pick_values(values: Sequence[object], indices: list[int | None]) -> list[Any]:
    """Return the values at `indices`, and None for a missing column."""
    return [None if index is None else values[index] for index in indices]


def distinct_names(names: Iterable[str | None]) -> list[str]:
    """Return the columns to fetch for `names`, among which some may repeat or be missing."""
    return list(dict.fromkeys(name for name in names if name))
