"""Checking that a stream gives the same rows on every rank, and again after a resume."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from ...data.rank_data import SAMPLED_ROWS, SCANNED_ROWS, RowHashes, from_one_source
from ...digests import item_id
from ...distributed.process_group import ProcessGroup
from ...utils import rng

Record = dict[str, Any]
ColumnIds = dict[str, int]  # a hash of each column's values in some rows
_PROBED_ROWS = 1024


def column_ids(rows: Sequence[Mapping[str, Any]]) -> ColumnIds:
    """Hash each column's texts and numbers. Images, audio and tensors do not count."""
    columns: dict[str, list[Any]] = {}
    for row in rows:
        for name, value in row.items():
            if isinstance(value, str | int | float | list):
                columns.setdefault(name, []).append(value)
    return {name: item_id(values) for name, values in columns.items()}


def chained(before: ColumnIds, batch: ColumnIds) -> ColumnIds:
    """Add a batch to the hashes of the batches before it."""
    return before | {name: item_id([before.get(name), value]) for name, value in batch.items()}


def gives_other_rows(stream: Any, then: ColumnIds, now: ColumnIds) -> bool:
    """Compare two readings of a stream, in the columns that it does not vary at random."""
    differing = {name for name in then.keys() | now.keys() if then.get(name) != now.get(name)}
    if not differing:
        return False
    first, second = (column_ids(_first_rows(stream, _PROBED_ROWS, rng.Stream.seeded(seed))) for seed in (1, 2))
    return any(first.get(name) == second.get(name) for name in differing)


def is_divided(
    stream: Any, first_batch: ColumnIds, rows: int, start: rng.RandomState, at_random: bool, group: ProcessGroup
) -> bool:
    """Whether the ranks have divided a stream. A rank that begins otherwise must hold the main process's rows."""
    begins_alike = group.is_main or column_ids(_first_rows(stream, rows, rng.Stream(start))) == first_batch
    if all(group.all_gather_object(begins_alike)):
        return False
    own = RowHashes.of_rows(_first_rows(stream, SAMPLED_ROWS if group.is_main else SCANNED_ROWS, rng.Stream(start)))
    mains = group.broadcast_object(lambda: own)
    return not all(group.all_gather_object(from_one_source(mains, own, at_random, augmented=True)))


def _first_rows(stream: Any, count: int, draws: rng.Stream) -> list[Record]:
    with draws.active():
        return list(islice(stream, count))
