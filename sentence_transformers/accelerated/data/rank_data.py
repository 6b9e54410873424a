"""Ranks that hold different data: did they divide it among them, or draw it at random from one source?

Training uses the main process's rows. That is right after a shuffle or a random draw, which one process would have
made too. Divided data would lose the other ranks' parts, so it is refused, and so is data that may be either.
"""

from __future__ import annotations

import gc
import operator
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sentence_transformers.base.data_collator import DEFAULT_LABEL_COLUMNS

from ..distributed.process_group import ProcessGroup
from ..utils.compat import table_rows
from ..utils.hashing import digest_items, item_id
from .row_hashes import column_hashes, combined

SAMPLED_ROWS = 4096
SCANNED_ROWS = 200_000  # of a stream, which may never end
_CLEAR_OVERLAP = 0.15  # more than the few rows that most data holds twice
_UNUSED_GENERATOR = 624  # the position of a Mersenne Twister that has not been drawn from


class _Overlap(NamedTuple):
    found: int  # of the sample's distinct values that the other rank holds too
    shared: float  # the same as a share
    repeats: float  # the share of the other rank's distinct values that it holds several times


@dataclass(frozen=True)
class RowHashes:
    """Hashes of each row's first text, second text, further texts and label."""

    first: np.ndarray
    second: np.ndarray
    rest: np.ndarray
    label: np.ndarray

    def __len__(self) -> int:
        return len(self.first)

    @property
    def rows(self) -> np.ndarray:
        return combined(self.first, self.second, self.rest, self.label)

    def sample(self) -> RowHashes:
        places = np.random.RandomState(0).permutation(len(self))[:SAMPLED_ROWS]
        return RowHashes(*(values[places] for values in vars(self).values()))

    @classmethod
    def of_rows(cls, rows: Iterable[Any]) -> RowHashes:
        """Hash `InputExample`s, records or plain texts."""
        table = np.array([_hashes_of(row) for row in rows], np.uint64).reshape(-1, 4)
        return cls(*table.T)

    @classmethod
    def of_dataset(cls, dataset: Any) -> RowHashes:
        zeros = np.zeros(len(dataset), np.uint64)
        columns = {name: column_hashes(dataset, name) for name in dataset.column_names}
        label = next((columns.pop(name) for name in DEFAULT_LABEL_COLUMNS if name in columns), zeros)
        first, second, *rest = [*columns.values(), zeros, zeros]
        return cls(first, second, combined(zeros, *rest), label)


def _hashes_of(row: Any) -> tuple[int, int, int, int]:
    if isinstance(row, Mapping):
        label = next((row[name] for name in DEFAULT_LABEL_COLUMNS if name in row), None)
        texts = [value for name, value in row.items() if name not in (*DEFAULT_LABEL_COLUMNS, "dataset_name")]
    else:
        label = getattr(row, "label", None)
        texts = list(getattr(row, "texts", None) or [row])
    first, second, *rest = [*texts, None, None]
    return item_id(first), item_id(second), item_id(rest), item_id(float(label) if isinstance(label, Real) else None)


def _overlap(sample: np.ndarray, whole: np.ndarray) -> _Overlap:
    values, counts = np.unique(whole, return_counts=True)
    found = np.isin(np.unique(sample), values)
    return _Overlap(int(found.sum()), float(found.mean()), float((counts > 1).mean()))


def from_one_source(sample: RowHashes, whole: RowHashes, at_random: bool, augmented: bool = False) -> bool:
    """Judge from a sample of one rank's rows and all of another's whether the two were drawn from the same rows.

    Args:
        at_random: The script has drawn from a generator that differs between the ranks.
        augmented: The rows came from a loader, which may vary some of their texts at each reading.
    """
    if not len(sample) or not len(whole):
        return True
    rows = _overlap(sample.rows, whole.rows)
    # The parts of divided data share about as many rows as each part repeats.
    by_repeats = 0.0 if at_random else 1.5 * rows.repeats
    if rows.shared >= 0.5 or (rows.found >= 2 and rows.shared - by_repeats >= _CLEAR_OVERLAP):
        return True
    first = _overlap(sample.first, whole.first)
    second = _overlap(sample.second, whole.second)
    if augmented and any(column.shared >= 0.9 and column.repeats < 0.5 for column in (first, second)):
        return True
    # Each rank has every query, and has drawn its positive or its negatives.
    queries = _overlap(combined(sample.first, sample.label), combined(whole.first, whole.label))
    if queries.shared >= 0.9 and (at_random or queries.repeats < 0.5) and second.shared >= _CLEAR_OVERLAP:
        return True
    # Each rank has paired the same texts at random.
    return at_random and min(first.shared, second.shared) >= 0.5


def drew_at_random(group: ProcessGroup, state: Mapping[str, Any] | None = None) -> bool:
    """Whether the ranks have drawn different numbers from Python's or NumPy's generator, now or in a captured state."""
    python = random.getstate() if state is None else state["python"]
    numpy: Any = np.random.get_state() if state is None else state["numpy"]
    positions = [(python[1][0], python[1][-1]), (int(numpy[1][0]), numpy[2])]
    for by_rank in zip(*group.all_gather_object(positions)):
        if len(set(by_rank)) > 1 and any(position != _UNUSED_GENERATOR for _, position in by_rank):
            return True
    return False


def is_strided_slice(rows: Sequence[Any], group: ProcessGroup) -> bool:
    """Whether the script still holds a list of which these rows are `all_rows[rank::world_size]`."""
    for holder in gc.get_referrers(rows[0]) if len(rows) > 1 else ():
        if isinstance(holder, list | tuple):
            part = holder[group.rank :: group.size]
            if len(part) == len(rows) and all(map(operator.is_, part, rows)):
                return True
    return False


def listed_rows_are_divided(hashes: RowHashes, at_random: bool, group: ProcessGroup) -> bool:
    """Compare the main process's rows with a sample of each other rank's. All ranks call this together."""
    samples = group.all_gather_object(None if group.is_main else hashes.sample())[1:]
    return group.broadcast_object(lambda: not all(from_one_source(each, hashes, at_random) for each in samples if each))


def check_datasets(datasets: Sequence[Any], title: str, trains: bool, group: ProcessGroup) -> None:
    """Refuse `Dataset`s that the ranks have divided among them. All ranks call this together."""
    if len(set(group.all_gather_object(len(datasets)))) > 1:
        raise divided_data_error(title)
    at_random = drew_at_random(group)
    for dataset in datasets:
        divided = _selections_are_divided(dataset, trains, group)
        if divided is None:
            divided = listed_rows_are_divided(RowHashes.of_dataset(dataset), at_random, group)
            divided = divided and (trains or not at_random)
        if divided:
            raise divided_data_error(title)


def _selections_are_divided(dataset: Any, trains: bool, group: ProcessGroup) -> bool | None:
    """Judge selections from one table by their row numbers. Return None where the ranks hold different tables."""
    table = dataset.data
    sample = (repr(table.fast_slice(row, 1).to_pylist()) for row in range(0, len(table), 1 + len(table) // 64))
    tables, selections = zip(*group.all_gather_object(((len(table), digest_items(sample)), table_rows(dataset))))
    if len(set(tables)) > 1 or any(rows is None for rows in selections):
        return None
    distinct = [np.unique(rows) for rows in selections]
    selected = np.concatenate(distinct)
    if len(np.unique(selected)) < len(selected) or not all(map(len, distinct[1:])):
        return False
    # Small random draws need not meet. That is usual for an evaluation set, whose main process's part will do.
    expected_overlap = len(distinct[0]) * len(distinct[1]) / len(table)
    is_strided = len(distinct[0]) > 2 and len(np.unique(np.diff(distinct[0]))) == 1
    return trains or is_strided or expected_overlap >= 5 or len(selected) == len(table)


def divided_data_error(title: str, is_loader: bool = False) -> ValueError:
    message = (
        f"Each rank holds rows of its own for {title}, as after dataset.shard(...) or rows[rank::world_size], and "
        "only the main process's would be used. Give every rank all the rows: each batch is divided among the ranks "
        "for you. If the rows are shuffled or drawn at random, seed that alike on all ranks."
    )
    if is_loader:
        message += " To train on every rank's rows, set `loader.sharded = True`; for the main process's alone, False."
    return ValueError(message)
