"""Which of a table's columns hold the queries, their positives, their negatives and a label."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

QUERIES = ("query", "anchor", "question", "prompt")
# Tevatron's and DPR's rows may also have a short `answer`, so their passages come first.
PASSAGE_LISTS = ("positive_passages", "positive_ctxs")
POSITIVES = ("positive", *PASSAGE_LISTS, "answer", "pos", "positives", "chosen", "chosen_response")
LABELS = (
    *("label", "labels", "gold_label", "relevant", "relevance", "is_relevant"),
    *("correct", "is_correct", "is_positive", "is_duplicate", "is_selected", "is_match", "is_answer"),
)
POSSIBLE_LABELS = ("score", "target", "rel", "match", "y")  # labels only if they hold both 0 and 1, and nothing else
_NEGATIVE = re.compile(
    r"(?P<source>(hard|mined|bm25|dense|random|easy|synthetic)_?)*"
    r"(neg(ative)?s?|rejected|distractors?|(wrong|incorrect|bad)(?=_?(answer|response)))"
    r"(_?(passage|ctx|context|doc|document|text|sentence|answer|response|example|sample)s?)?"
    r"_?(?P<number>\d*)"
)


@dataclass(frozen=True)
class NamedColumns:
    """The columns that the user has named. Those that are None are recognised, and "" means that there is none."""

    query: str | None = None
    positive: str | None = None
    negatives: str | Sequence[str] | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        names = [_folded(name) for name in (self.query, self.positive, self.label, *self.negative_names) if name]
        repeated = [name for name in names if names.count(name) > 1]
        if repeated:
            raise ValueError(f"The column {repeated[0]!r} is named twice. It can hold only one of a pair's parts.")

    @property
    def negative_names(self) -> list[str]:
        names = [self.negatives] if isinstance(self.negatives, str) else self.negatives or ()
        return [name for name in names if name != ""]


@dataclass(frozen=True)
class Layout:
    """The columns of one shard."""

    query: str
    positive: str
    negatives: tuple[str, ...] = ()
    label: str | None = None
    others: tuple[str, ...] = ()
    header: bool = True  # else the columns are numbered from 1


def _folded(name: str) -> str:
    return name.strip().casefold()


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", _folded(name))


def find(wanted: str, names: Sequence[str]) -> str | None:
    """Return the name as the table spells it."""
    return wanted if wanted in names else next((name for name in names if _folded(name) == _folded(wanted)), None)


def recognise(usual: Sequence[str], names: Sequence[str]) -> str | None:
    """Return the table's spelling of the first usual name that it has."""
    found = (find(each, names) or next((name for name in names if _plain(name) == each), None) for each in usual)
    return next(filter(None, found), None)


def query_and_positive(names: Sequence[str], named: NamedColumns, by_place: bool) -> tuple[str, str] | None:
    """Find the two columns. `by_place`, a column that is not named or recognised is the first that is free."""
    taken = [_folded(name) for name in (named.query, named.positive, named.label, *named.negative_names) if name]
    free = [name for name in names if _folded(name) not in taken]
    query = find(named.query, names) if named.query else recognise(QUERIES, free)
    positive = find(named.positive, names) if named.positive else recognise(POSITIVES, free)
    if by_place:
        unused = (name for name in free if name not in (query, positive))
        query = query if query or named.query else next(unused, None)
        positive = positive if positive or named.positive else next(unused, None)
    return (query, positive) if query and positive else None


def usual_negatives(names: Sequence[str]) -> list[str]:
    """Return the columns that are named like negatives: single ones, numbered ones, and then lists, hard ones first."""

    def order(name: str) -> tuple[bool, bool, int, bool]:
        match = _NEGATIVE.fullmatch(_plain(name))
        assert match is not None
        return holds_lists(name), not match["source"], int(match["number"] or -1), _plain(name) == "neg"

    return sorted((name for name in names if _NEGATIVE.fullmatch(_plain(name))), key=order)


def holds_lists(name: str) -> bool:
    """Whether a column's name says that it holds lists."""
    return _plain(name) == "neg" or (_plain(name).endswith("s") and _plain(name) != "pos")


def output_names(layout: Layout, named: NamedColumns) -> tuple[str, str]:
    """Name the first two columns of the mined rows, which hold one text each."""
    if not layout.header:
        return "query", "positive"
    query = named.query or (_plain(layout.query) if _plain(layout.query) in QUERIES else layout.query)
    positive = named.positive or (_plain(layout.positive) if _plain(layout.positive) in POSITIVES else layout.positive)
    return query, "positive" if not named.positive and positive in (*PASSAGE_LISTS, "positives") else positive
