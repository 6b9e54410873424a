"""Checking that a stream gives the same rows on every rank, and again after a resume."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice

from ...data.rank_data import SCANNED_ROWS, are_from_one_source
from ...data.row_hashes import SAMPLED_ROWS, RowHashes
from ...digests import item_id
from ...distributed.process_group import ProcessGroup
from ...utils import rng
from ..checkpoint.trainer_state import ColumnIds
from .list_columns import Record

_PROBED_ROWS = 1024


def hash_columns(rows: Sequence[Record]) -> ColumnIds:
    """Hash each column's texts and numbers. Images, audio and tensors do not count."""
    columns: dict[str, list[object]] = {}
    for row in rows:
        for name, value in row.items():
            if isinstance(value, str | int | float | list):
                columns.setdefault(name, []).append(value)
    return {name: item_id(values) for name, values in columns.items()}


def chain_hashes(before: ColumnIds, batch: ColumnIds) -> ColumnIds:
    """Add a batch to the hashes of the batches before it."""
    chained = dict(before)
    for name, value in batch.items():
        chained[name] = item_id([before.get(name), value])
    return chained


def gives_other_rows(stream: Iterable[Record], then: ColumnIds, now: ColumnIds) -> bool:
    """Compare two readings of a stream, in the columns that it does not vary at random."""
    differing = {name for name in then.keys() | now.keys() if then.get(name) != now.get(name)}
    if not differing:
        return False
    first = hash_columns(_read_first_rows(stream, _PROBED_ROWS, rng.RandomStream.seeded(1)))
    second = hash_columns(_read_first_rows(stream, _PROBED_ROWS, rng.RandomStream.seeded(2)))
    return any(first.get(name) == second.get(name) for name in differing)


def is_divided(
    stream: Iterable[Record],
    first_batch: ColumnIds,
    rows: int,
    start: rng.RandomState,
    at_random: bool,
    group: ProcessGroup,
) -> bool:
    """Whether the ranks have divided a stream. A rank that begins otherwise must hold the main process's rows."""
    begins_alike = group.is_main or hash_columns(_read_first_rows(stream, rows, rng.RandomStream(start))) == first_batch
    if all(group.all_gather_object(begins_alike)):
        return False
    count = SAMPLED_ROWS if group.is_main else SCANNED_ROWS
    own = RowHashes.of_rows(_read_first_rows(stream, count, rng.RandomStream(start)))
    on_main = group.broadcast_object(lambda: own)
    holds_same_rows = are_from_one_source(on_main, own, at_random, augmented=True)
    return not all(group.all_gather_object(holds_same_rows))


def _read_first_rows(stream: Iterable[Record], count: int, draws: rng.RandomStream) -> list[Record]:
    with draws.active():
        return list(islice(stream, count))
