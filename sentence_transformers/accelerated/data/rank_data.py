"""Ranks that hold different data: did they divide it among them, or draw it at random from one source?

Training uses the main process's rows. That is right after a shuffle or a random draw, which one process would have
made too. Divided data would lose the other ranks' parts, so it is refused, and so is data that may be either.
"""

from __future__ import annotations

import gc
import random
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..digests import digest_items
from ..distributed.process_group import ProcessGroup
from ..utils.compat.data_loading import selection_start, table_rows
from ..utils.rng import RandomState
from .arrow import describe_sampled_rows
from .row_hashes import RowHashes, combine_hashes, row_id

if TYPE_CHECKING:
    from datasets import Dataset

SCANNED_ROWS = 200_000  # of a stream, which may never end
_ROWS_IDENTIFYING_A_TABLE = 64
_CLEAR_OVERLAP = 0.15  # more than the few rows that most data holds twice
_FEW_REPEATS = 0.25  # of a column that holds about one row for each text
_TWISTER_WORDS = 624  # a Mersenne Twister's position after seeding, and it wraps round at the first draw
_DRAWN_BY_IMPORTS = 3  # words of Python's generator; importing rich takes one


class _Overlap(NamedTuple):
    """How a sample of one rank's values compares with all of another rank's."""

    found: int  # of the sample's distinct values that the other rank holds too
    shared: float  # the same as a share
    repeats: float  # the share of the other rank's distinct values that it holds several times


class _Selection(NamedTuple):
    """Which rows a rank has taken from a table or a list."""

    source_id: Hashable  # equal on ranks whose sources hold the same rows
    source_size: int
    places: np.ndarray  # distinct numbers that stand for the same rows on those ranks
    cut: range  # the slice of the source that the rows are, whatever its order; empty if they are none


class _TwisterPosition(NamedTuple):
    """Where a Mersenne Twister, the generator of Python and of NumPy, stands."""

    first_word: int
    position: int


_UNSEEDED_NUMPY = _TwisterPosition(0x80000000, 623)  # in a new process


def check_listed_rows(rows: Sequence[object], title: str, trains: bool, at_random: bool, group: ProcessGroup) -> None:
    """Refuse lists that the ranks have divided among them. All ranks call this together."""
    selection = _find_selection_in_list(rows, group)
    if _are_divided(selection, partial(RowHashes.of_rows, rows), trains, at_random, group):
        raise divided_data_error(title, is_loader=True)


def check_datasets(datasets: Sequence[Dataset], title: str, trains: bool, at_random: bool, group: ProcessGroup) -> None:
    """Refuse `Dataset`s that the ranks have divided among them. All ranks call this together."""
    counts = group.all_gather_object(len(datasets))
    if len(set(counts)) > 1:
        raise divided_data_error(title)
    for dataset in datasets:
        selection = _find_selection_in_table(dataset)
        if _are_divided(selection, partial(RowHashes.of_dataset, dataset), trains, at_random, group):
            raise divided_data_error(title)


def _are_divided(
    selection: _Selection | None, hash_rows: Callable[[], RowHashes], trains: bool, at_random: bool, group: ProcessGroup
) -> bool:
    """Judge by the rows' places if all ranks have selected from the same source, and else by the rows themselves."""
    selections = [each for each in group.all_gather_object(selection) if each is not None]
    if len(selections) == group.size:
        main, *others = selections
        if all(_lie_apart(main.cut, other.cut) for other in others):
            return True
        if all(other.source_id == main.source_id for other in others):
            return _overlap_less_than_draws(main, others, may_be_drawn=at_random or not trains)
    if at_random and not trains:  # small random draws need not meet, and the main process's will do for evaluating
        return False
    hashes = hash_rows()
    samples = group.all_gather_object(None if group.is_main else hashes.sample())
    other_samples = [sample for sample in samples if sample is not None]
    are_drawn = group.broadcast_object(
        lambda: all(are_from_one_source(each, hashes, at_random) for each in other_samples)
    )
    return not are_drawn


def _lie_apart(one: range, other: range) -> bool:
    if not one or not other:
        return False
    return one[0] not in other and other[0] not in one


def _overlap_less_than_draws(main: _Selection, others: list[_Selection], may_be_drawn: bool) -> bool:
    """Whether selections from one source have fewer rows in common than random draws would."""
    other_places = np.unique(np.concatenate([other.places for other in others]))
    overlap = np.isin(main.places, other_places).sum()
    expected_overlap = len(main.places) * len(other_places) / main.source_size
    if overlap > expected_overlap / 4:  # more than parts that were padded to one length
        return False
    cover_the_source = len(main.places) + len(other_places) >= main.source_size
    return cover_the_source or expected_overlap >= 5 or not may_be_drawn  # small draws need not meet


def _find_selection_in_list(rows: Sequence[object], group: ProcessGroup) -> _Selection | None:
    """Find the rows in the shortest longer list that the script still holds."""
    holders = gc.get_referrers(rows[0]) if len(rows) > 1 else []
    longer_lists = [each for each in holders if isinstance(each, list | tuple) and len(each) > len(rows)]
    own_addresses = _addresses_of(rows)
    for source in sorted(longer_lists, key=len):
        addresses = _addresses_of(source)
        if not np.isin(own_addresses, addresses).all():
            continue
        is_taken = np.isin(addresses, own_addresses)
        if np.array_equal(addresses[group.rank :: group.size], own_addresses):  # also if the source repeats its rows
            cut = range(group.rank, len(source), group.size)
        else:
            cut = _as_range(np.flatnonzero(is_taken))
        # Each rank may have shuffled the source. Sorted by their content, its rows have the same places on all ranks.
        ids = np.fromiter(map(row_id, source), np.uint64, len(source))
        places = np.flatnonzero(is_taken[ids.argsort(kind="stable")])
        return _Selection(int(ids.sum()), len(source), places, cut)
    return None


def _addresses_of(objects: Sequence[object]) -> np.ndarray:
    return np.fromiter(map(id, objects), np.uint64, len(objects))


def _find_selection_in_table(dataset: Dataset) -> _Selection | None:
    """Find the rows of a `Dataset` in its table, if it is a selection from that table."""
    places = table_rows(dataset)
    if places is None or len(places) == 0:
        return None
    table = dataset.data
    source_id = (len(table), digest_items(describe_sampled_rows(table, _ROWS_IDENTIFYING_A_TABLE)))
    cut = _as_range(places)
    if not cut:
        start = selection_start(dataset)
        cut = range(start, start + len(places))
    return _Selection(source_id, len(table), np.unique(places), cut)


def _as_range(places: np.ndarray) -> range:
    """Return three or more evenly spaced places as a range, and any others as an empty range."""
    steps = np.unique(np.diff(places))
    if len(places) > 2 and len(steps) == 1:
        return range(places[0], places[-1] + 1, steps[0])
    return range(0)


def are_from_one_source(sample: RowHashes, whole: RowHashes, at_random: bool, augmented: bool = False) -> bool:
    """Judge from a sample of one rank's rows and all of another's whether the two were drawn from the same rows.

    Args:
        at_random: The script has drawn from a generator that differs between the ranks.
        augmented: The rows came from a loader, which may vary some of their texts at each reading.
    """
    if len(sample) == 0 or len(whole) == 0:
        return True
    return _share_rows(sample, whole, at_random) or _share_texts(sample, whole, at_random, augmented)


def _share_rows(sample: RowHashes, whole: RowHashes, at_random: bool) -> bool:
    """Whether the ranks have more whole rows in common than the parts of divided data would."""
    rows = _measure_overlap(sample.rows, whole.rows)
    if rows.shared >= 0.5:
        return True
    # The parts of divided data share about as many rows as each part repeats.
    explained_by_repeats = 0.0 if at_random else 1.5 * rows.repeats
    if rows.found >= 2 and rows.shared - explained_by_repeats >= _CLEAR_OVERLAP:
        return True
    return at_random and rows.found >= 3 and rows.shared >= 0.02 + 4 * rows.repeats


def _share_texts(sample: RowHashes, whole: RowHashes, at_random: bool, augmented: bool) -> bool:
    """Whether the ranks have built different rows from the same texts."""
    # Each rank has the same queries or the same passages, and has drawn or varied the texts beside them.
    queries = _measure_overlap(combine_hashes(sample.first, sample.label), combine_hashes(whole.first, whole.label))
    passages = _measure_overlap(combine_hashes(sample.second, sample.label), combine_hashes(whole.second, whole.label))
    most = 0.75 if at_random else 0.9  # a random split leaves out some
    same_queries = queries.shared >= most and queries.repeats < _FEW_REPEATS
    same_passages = passages.shared >= most and passages.repeats < _FEW_REPEATS
    if (same_queries or same_passages) and (at_random or augmented):
        return True
    first = _measure_overlap(sample.first, whole.first)
    second = _measure_overlap(sample.second, whole.second)
    if (same_queries or (at_random and queries.shared >= 0.9)) and second.shared >= _CLEAR_OVERLAP:
        return True
    # Each rank has paired the same texts at random.
    return at_random and min(first.shared, second.shared) >= 0.5


def _measure_overlap(sample: np.ndarray, whole: np.ndarray) -> _Overlap:
    values, counts = np.unique(whole, return_counts=True)
    is_found = np.isin(np.unique(sample), values)
    return _Overlap(found=int(is_found.sum()), shared=float(is_found.mean()), repeats=float((counts > 1).mean()))


def drew_at_random(group: ProcessGroup, state: RandomState | None = None) -> bool:
    """Whether the ranks have drawn different numbers from Python's or NumPy's generator, now or in a captured state."""
    python_state = random.getstate() if state is None else state["python"]
    numpy_state = np.random.get_state() if state is None else state["numpy"]
    positions = group.all_gather_object((_python_position(python_state), _numpy_position(numpy_state)))
    python_positions = {python for python, _ in positions}
    numpy_positions = {numpy for _, numpy in positions}
    return len(python_positions) > 1 or len(numpy_positions) > 1


def _python_position(state: tuple[Any, ...]) -> _TwisterPosition | None:
    """Return where Python's generator stands, or None if the script has drawn nothing from it."""
    *words, position = state[1]
    if position % _TWISTER_WORDS <= _DRAWN_BY_IMPORTS:
        return None
    return _TwisterPosition(words[0], position)


def _numpy_position(state: Any) -> _TwisterPosition | None:
    """Return where NumPy's generator stands, or None if the script has drawn nothing from it."""
    _, words, position, *_ = state
    current = _TwisterPosition(int(words[0]), position)
    if current == _UNSEEDED_NUMPY or position == _TWISTER_WORDS:
        return None
    return current


def divided_data_error(title: str, is_loader: bool = False) -> ValueError:
    """Return the error for data that the ranks have divided. The user can declare a loader as sharded."""
    message = (
        f"Each rank holds rows of its own for {title}, as after dataset.shard(...) or rows[rank::world_size], and "
        "only the main process's would be used. Give every rank all the rows: each batch is divided among the ranks "
        "for you. If the rows are shuffled or drawn at random, seed that alike on all ranks."
    )
    if is_loader:
        message += " To train on every rank's rows, set `loader.sharded = True`; for the main process's alone, False."
    return ValueError(message)
