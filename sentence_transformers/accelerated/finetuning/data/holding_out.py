"""Holding some of the training queries out, to validate on and to report on."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ...digests import item_id
from ...readers.pairs.pair_reader import Pair
from ...retrieval.retrieval_set import RetrievalSet

_FEWEST_QUERIES = 20
_ENOUGH_TO_VALIDATE = 64
_MOST_HELD_OUT = 1000
_MOST_OTHER_PASSAGES = 10_000
_SHARE_STEPS = 1 << 32


def count_test_queries(query_count: int) -> int:
    if query_count < _FEWEST_QUERIES:
        raise ValueError(
            f"{query_count} queries are too few to hold some out. "
            f"Give {_FEWEST_QUERIES} or more, or name a BEIR folder with `evaluation`."
        )
    return min(query_count // 10, _MOST_HELD_OUT)


def count_validation_queries(query_count: int) -> int:
    """Take a tenth, or up to a fifth of small data, on which a tenth would say too little."""
    for_small_data = min(query_count // 5, _ENOUGH_TO_VALIDATE)
    return min(max(query_count // 10, for_small_data), _MOST_HELD_OUT)


def hold_out_queries(
    read_pairs: Callable[[], Iterable[Pair]], count_queries: Callable[[int], int] = count_test_queries
) -> RetrievalSet:
    """Choose some of the queries by their hashes, to be searched for among their own and other passages."""
    hashes = np.unique(np.fromiter((item_id(pair.query) for pair in read_pairs()), np.int64))
    held_out_count = count_queries(len(hashes))
    last_held_out = hashes[held_out_count - 1] if held_out_count else -1

    gains_by_query = defaultdict[str, dict[str, float]](dict)
    passage_hashes: set[int] = set()
    for pair in read_pairs():
        if item_id(pair.query) <= last_held_out:
            gains_by_query[pair.query][str(item_id(pair.positive))] = 1.0
        passage_hashes.update(item_id(text) for text in (pair.positive, *pair.negatives))
        if len(passage_hashes) > 2 * _MOST_OTHER_PASSAGES:
            passage_hashes = set(heapq.nsmallest(_MOST_OTHER_PASSAGES, passage_hashes))

    passage_ids = {str(number) for number in heapq.nsmallest(_MOST_OTHER_PASSAGES, passage_hashes)}
    for gains in gains_by_query.values():
        passage_ids.update(gains)
    read_passages = partial(_read_passages_of_pairs, read_pairs, passage_ids)
    return RetrievalSet(list(gains_by_query), list(gains_by_query.values()), read_passages, has_ids=False)


def _read_passages_of_pairs(read_pairs: Callable[[], Iterable[Pair]], ids: set[str]) -> Iterator[tuple[str, str]]:
    unseen = set(ids)
    for pair in read_pairs():
        for text in (pair.positive, *pair.negatives):
            passage_id = str(item_id(text))
            if passage_id in unseen:
                unseen.remove(passage_id)
                yield passage_id, str(text)


def read_pairs_of(queries: Collection[str], pairs: Iterable[Pair], most_a_query: int) -> list[Pair]:
    """Return the first pairs of each of these queries."""
    wanted = set(queries)
    counts = Counter[str]()
    found = []
    for pair in pairs:
        if pair.query in wanted and counts[pair.query] < most_a_query:
            counts[pair.query] += 1
            found.append(pair)
    return found


def is_in_share(text: str, share: float) -> bool:
    """Draw a share of all texts by their hashes, regardless of which ones are held out."""
    return share >= 1 or item_id(f"share {text}") % _SHARE_STEPS < share * _SHARE_STEPS


def shrink_held_out(held_out: RetrievalSet, share: float) -> RetrievalSet:
    """Keep this share of the queries, with their answers, and as much of the other passages."""
    if share >= 1:
        return held_out
    kept_count = max(round(share * len(held_out.queries)), _FEWEST_QUERIES)
    by_hash = np.argsort([item_id(query) for query in held_out.queries])  # the file may be sorted by topic
    smaller = held_out.without_queries(by_hash[kept_count:].tolist())
    relevant = {passage_id for gains in smaller.gains for passage_id in gains}

    def read_passages() -> Iterator[tuple[str, str]]:
        for passage_id, text in held_out.read_passages():
            if passage_id in relevant or is_in_share(text, share):
                yield passage_id, text

    return replace(smaller, read_passages=read_passages)
