"""Which columns of a shard hold a document's id, text and carried values, also in a table without a header."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from .formats.columns import fold_name
from .options import ReadOptions
from .rows import RowBatch
from .shards import Shard
from .tables import TableReader


class DocumentColumns(NamedTuple):
    """The columns that are read from one shard."""

    ids: list[str]  # one or none
    texts: list[str]
    kept: list[str]
    header: bool = True  # else the columns are numbered from 1

    def make_reader(self, options: ReadOptions) -> TableReader:
        """Return the reader of these columns. A JSON record may lack a carried column, or one of several texts."""
        options = replace(options, header=self.header)
        if len(self.texts) == 1:
            return TableReader([*self.ids, *self.texts], sparse=self.kept, options=options)
        return TableReader(self.ids, sparse=[*self.texts, *self.kept], options=options)


def match_numbered_columns(
    shard: Shard, named: DocumentColumns, options: ReadOptions, text_argument: str
) -> DocumentColumns:
    """Match the columns to those of a table without a header: names take, in order, what numbers leave over.

    `text_argument` is the argument by which the user names the text columns.
    """
    numbers, first_batch = _read_start(shard, options)
    first_row = [] if first_batch is None else [column[0] for column in first_batch.columns]
    wanted = [*named.ids, *named.texts, *named.kept]
    names = list(dict.fromkeys(name for name in wanted if not name.isdecimal()))
    if not names:
        return named._replace(header=False)
    first_cells = {fold_name(cell) for cell in first_row}
    if all(fold_name(name) in first_cells for name in names):  # this file of the job has a header
        return named

    free_numbers = [number for number in numbers if number not in wanted]
    if first_batch is None or len(free_numbers) == len(names):
        if not free_numbers:  # the file is empty or unreadable, so any numbers will do
            free_numbers = [str(index + 1) for index in range(len(names))]
        return _replace_names(named, dict(zip(names, free_numbers)))
    begins_with_ids = all(len(cell.split()) < 2 for cell in first_batch.columns[0])
    if wanted == ["text"] and len(first_row) == 2 and begins_with_ids:  # as in MS MARCO's collection
        return DocumentColumns(["1"], ["2"], [], header=False)
    raise ValueError(
        f"{shard.name} has {len(first_row)} columns and no header: {first_row!r:.120}. Name the columns to read by "
        f"their numbers, from 1. For example, set `{text_argument}` to '{len(first_row)}'."
    )


def _read_start(shard: Shard, options: ReadOptions) -> tuple[list[str], RowBatch | None]:
    """Return the numbers of all columns of a table without a header, and its first rows."""
    options = replace(options, header=False)
    try:
        numbers = TableReader((), options=options).column_names(shard)
    except ValueError:  # which reading the shard reports as its fault
        return [], None
    if not numbers:
        return [], None
    return numbers, TableReader(numbers, options=options).first_batch(shard)


def _replace_names(named: DocumentColumns, number_of_name: Mapping[str, str]) -> DocumentColumns:
    def as_numbers(names: list[str]) -> list[str]:
        return [number_of_name.get(name, name) for name in names]

    return DocumentColumns(as_numbers(named.ids), as_numbers(named.texts), as_numbers(named.kept), header=False)
