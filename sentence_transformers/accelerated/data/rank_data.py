"""Ranks that hold different data: did they divide it among them, or draw it at random from one source?

Training uses the main process's rows. That is right after a shuffle or a random draw, which one process would have
made too. Divided data would lose the other ranks' parts, so it is refused, and so is data that may be either.
"""

from __future__ import annotations

import gc
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sentence_transformers.base.data_collator import DEFAULT_LABEL_COLUMNS

from ..digests import digest_items, item_id
from ..distributed.process_group import ProcessGroup
from ..utils.compat import table_rows
from ..utils.trainer_compat import selection_start
from .reader import row_id
from .row_hashes import column_hashes, combined

SAMPLED_ROWS = 4096
SCANNED_ROWS = 200_000  # of a stream, which may never end
_CLEAR_OVERLAP = 0.15  # more than the few rows that most data holds twice
_FEW_REPEATS = 0.25  # of a column that holds about one row for each text
_TWISTER_WORDS = 624  # a Mersenne Twister's position after seeding, and it wraps round at the first draw
_UNSEEDED_NUMPY = (0x80000000, 623)  # its first word and its position in a new process
_DRAWN_BY_IMPORTS = 3  # words of Python's generator; importing rich takes one


class _Overlap(NamedTuple):
    found: int  # of the sample's distinct values that the other rank holds too
    shared: float  # the same as a share
    repeats: float  # the share of the other rank's distinct values that it holds several times


class _Selection(NamedTuple):
    """Which rows a rank has taken from a table or a list."""

    source: Hashable  # equal on ranks whose sources hold the same rows
    source_size: int
    places: np.ndarray  # distinct numbers that stand for the same rows on those ranks
    cut: range  # the slice of the source that the rows are, whatever its order; empty if they are none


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
    if at_random and rows.found >= 3 and rows.shared >= 0.02 + 4 * rows.repeats:
        return True
    # Each rank has the same queries or the same passages, and has drawn or varied the texts beside them.
    queries = _overlap(combined(sample.first, sample.label), combined(whole.first, whole.label))
    passages = _overlap(combined(sample.second, sample.label), combined(whole.second, whole.label))
    most = 0.75 if at_random else 0.9  # a random split leaves out some
    has_queries, has_passages = (each.shared >= most and each.repeats < _FEW_REPEATS for each in (queries, passages))
    if (has_queries or has_passages) and (at_random or augmented):
        return True
    first = _overlap(sample.first, whole.first)
    second = _overlap(sample.second, whole.second)
    if (has_queries or (at_random and queries.shared >= 0.9)) and second.shared >= _CLEAR_OVERLAP:
        return True
    # Each rank has paired the same texts at random.
    return at_random and min(first.shared, second.shared) >= 0.5


def drew_at_random(group: ProcessGroup, state: Mapping[str, Any] | None = None) -> bool:
    """Whether the ranks have drawn different numbers from Python's or NumPy's generator, now or in a captured state."""
    python = random.getstate() if state is None else state["python"]
    numpy: Any = np.random.get_state() if state is None else state["numpy"]
    at_python, at_numpy = (python[1][0], python[1][-1]), (int(numpy[1][0]), numpy[2])
    used_python = at_python[1] % _TWISTER_WORDS > _DRAWN_BY_IMPORTS
    used_numpy = at_numpy != _UNSEEDED_NUMPY and at_numpy[1] != _TWISTER_WORDS
    positions = [at_python if used_python else None, at_numpy if used_numpy else None]
    return any(len(set(by_rank)) > 1 for by_rank in zip(*group.all_gather_object(positions)))


def check_listed_rows(rows: Sequence[Any], title: str, trains: bool, at_random: bool, group: ProcessGroup) -> None:
    """Refuse lists that the ranks have divided among them. All ranks call this together."""
    selection = _selection_from_list(rows, group)
    if _are_divided(selection, partial(RowHashes.of_rows, rows), trains, at_random, group):
        raise divided_data_error(title, is_loader=True)


def _selection_from_list(rows: Sequence[Any], group: ProcessGroup) -> _Selection | None:
    """Find the rows in the shortest longer list that the script still holds."""
    holders = gc.get_referrers(rows[0]) if len(rows) > 1 else []
    sources = (each for each in holders if isinstance(each, list | tuple) and len(each) > len(rows))
    wanted = np.fromiter(map(id, rows), np.uint64, len(rows))
    for source in sorted(sources, key=len):
        held = np.fromiter(map(id, source), np.uint64, len(source))
        if not np.isin(wanted, held).all():
            continue
        is_taken = np.isin(held, wanted)
        is_strided = np.array_equal(held[group.rank :: group.size], wanted)  # also if the source repeats its rows
        cut = range(group.rank, len(source), group.size) if is_strided else _as_slice(np.flatnonzero(is_taken))
        ids = np.fromiter(map(row_id, source), np.uint64, len(source))
        return _Selection(int(ids.sum()), len(source), np.flatnonzero(is_taken[ids.argsort(kind="stable")]), cut)
    return None


def _as_slice(places: np.ndarray) -> range:
    steps = np.unique(np.diff(places))
    return range(places[0], places[-1] + 1, steps[0]) if len(places) > 2 and len(steps) == 1 else range(0)


def check_datasets(datasets: Sequence[Any], title: str, trains: bool, at_random: bool, group: ProcessGroup) -> None:
    """Refuse `Dataset`s that the ranks have divided among them. All ranks call this together."""
    if len(set(group.all_gather_object(len(datasets)))) > 1:
        raise divided_data_error(title)
    for dataset in datasets:
        if _are_divided(_selection_of(dataset), partial(RowHashes.of_dataset, dataset), trains, at_random, group):
            raise divided_data_error(title)


def _selection_of(dataset: Any) -> _Selection | None:
    table, places = dataset.data, table_rows(dataset)
    if places is None or not len(places):
        return None
    sample = (repr(table.fast_slice(row, 1).to_pylist()) for row in range(0, len(table), 1 + len(table) // 64))
    start = selection_start(dataset)
    cut = _as_slice(places) or range(start, start + len(places))
    return _Selection((len(table), digest_items(sample)), len(table), np.unique(places), cut)


def _are_divided(
    selection: _Selection | None, hash_rows: Callable[[], RowHashes], trains: bool, at_random: bool, group: ProcessGroup
) -> bool:
    """Judge by the rows' places if all ranks have selected from the same source, and else by the rows themselves."""
    selections = [each for each in group.all_gather_object(selection) if each is not None]
    if len(selections) == group.size:
        main, *others = selections
        if all(_lie_apart(main.cut, each.cut) for each in others):
            return True
        if all(each.source == main.source for each in others):
            return _meet_too_little(main, others, may_be_drawn=at_random or not trains)
    if at_random and not trains:  # small random draws need not meet, and the main process's will do for evaluating
        return False
    hashes = hash_rows()
    samples = group.all_gather_object(None if group.is_main else hashes.sample())[1:]
    return group.broadcast_object(lambda: not all(from_one_source(each, hashes, at_random) for each in samples if each))


def _lie_apart(one: range, other: range) -> bool:
    return bool(one and other) and one[0] not in other and other[0] not in one


def _meet_too_little(main: _Selection, others: list[_Selection], may_be_drawn: bool) -> bool:
    """Whether selections from one source have fewer rows in common than random draws would."""
    theirs = np.unique(np.concatenate([each.places for each in others]))
    expected_overlap = len(main.places) * len(theirs) / main.source_size
    if np.isin(main.places, theirs).sum() > expected_overlap / 4:  # more than parts that were padded to one length
        return False
    is_complete = len(main.places) + len(theirs) >= main.source_size
    return is_complete or expected_overlap >= 5 or not may_be_drawn  # small draws need not meet


def divided_data_error(title: str, is_loader: bool = False) -> ValueError:
    message = (
        f"Each rank holds rows of its own for {title}, as after dataset.shard(...) or rows[rank::world_size], and "
        "only the main process's would be used. Give every rank all the rows: each batch is divided among the ranks "
        "for you. If the rows are shuffled or drawn at random, seed that alike on all ranks."
    )
    if is_loader:
        message += " To train on every rank's rows, set `loader.sharded = True`; for the main process's alone, False."
    return ValueError(message)
