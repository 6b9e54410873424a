"""Which of a table's columns hold the queries, their positives, their negatives and a label."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..formats.columns import fold_name

QUERIES = ("query", "anchor", "question", "prompt")
# Tevatron's and DPR's rows may also have a short `answer`, so their passages come first.
PASSAGE_LISTS = ("positive_passages", "positive_ctxs")
POSITIVES = ("positive", *PASSAGE_LISTS, "answer", "pos", "positives", "chosen", "chosen_response")
LABELS = (
    "label",
    "labels",
    "gold_label",
    "relevant",
    "relevance",
    "is_relevant",
    "correct",
    "is_correct",
    "is_positive",
    "is_duplicate",
    "is_selected",
    "is_match",
    "is_answer",
)
POSSIBLE_LABELS = ("score", "target", "rel", "match", "y")  # labels only if they hold both 0 and 1, and nothing else
GRADES = ("score", "similarity", "similarity_score", "relatedness_score", "relevance", "grade", "rating")
TEACHER_SCORES = ("pos_scores", "neg_scores")  # FlagEmbedding's
# The two texts of pairs that are of use only with a grade or a label.
JUDGED_PAIRS = (
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_1", "text_2"),
    ("text_a", "text_b"),
    ("question1", "question2"),
    *(("query", passage) for passage in ("passage", "document", "text", "response")),
)
# Such as "negative", "hard_negatives", "neg_2", "rejected_response" and "wrong_answer".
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
    score: str | None = None

    def __post_init__(self) -> None:
        names = self.folded_names
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"The column {name!r} is named twice. It can hold only one of a pair's parts.")

    @property
    def folded_names(self) -> list[str]:
        """Every named column, in the form in which names are compared."""
        names = (self.query, self.positive, self.label, self.score, *self.negative_names)
        return [fold_name(name) for name in names if name]

    @property
    def negative_names(self) -> list[str]:
        names = [self.negatives] if isinstance(self.negatives, str) else self.negatives or ()
        return [name for name in names if name != ""]


@dataclass(frozen=True)
class PairLayout:
    """Which of one shard's columns hold which part of its pairs."""

    query: str
    positive: str
    negatives: tuple[str, ...] = ()
    label: str | None = None
    others: tuple[str, ...] = ()
    header: bool = True  # else the columns are numbered from 1
    grade: str | None = None  # how well the two texts of a row match
    teacher_scores: tuple[str, ...] = ()  # the columns for the positives and for the negatives

    @property
    def optional(self) -> list[str]:
        """The columns that are read after the query and the positive, in their order."""
        return [name for name in (*self.negatives, *self.teacher_scores, self.grade, self.label) if name]


def _snake_case(name: str) -> str:
    return re.sub(r"[\s-]+", "_", fold_name(name))


def find_spelling(wanted: str, names: Sequence[str]) -> str | None:
    """Return a name as the table spells it, or None if the table has no such column."""
    if wanted in names:
        return wanted
    return next((name for name in names if fold_name(name) == fold_name(wanted)), None)


def find_usual_name(usual_names: Sequence[str], names: Sequence[str]) -> str | None:
    """Return the table's spelling of the first usual name that it has, also with spaces or hyphens in it."""
    for usual in usual_names:
        spelling = find_spelling(usual, names)
        if spelling is not None:
            return spelling
        for name in names:
            if _snake_case(name) == usual:
                return name
    return None


def find_query_and_positive(names: Sequence[str], named: NamedColumns, by_place: bool) -> tuple[str, str] | None:
    """Find the two columns. With `by_place`, a column that is not named or recognised is the first that is free."""
    taken = named.folded_names
    free = [name for name in names if fold_name(name) not in taken]
    query = find_spelling(named.query, names) if named.query else find_usual_name(QUERIES, free)
    positive = find_spelling(named.positive, names) if named.positive else find_usual_name(POSITIVES, free)
    if by_place:
        unused = [name for name in free if name not in (query, positive)]
        if not query and not named.query and unused:
            query = unused.pop(0)
        if not positive and not named.positive and unused:
            positive = unused.pop(0)
    return (query, positive) if query and positive else None


def find_judged_pair(names: Sequence[str]) -> tuple[str, str] | None:
    """Find two columns such as `sentence1` and `sentence2`, whose names do not say that the texts match."""
    for first_name, second_name in JUDGED_PAIRS:
        first = find_usual_name([first_name], names)
        second = find_usual_name([second_name], names)
        if first and second:
            return first, second
    return None


def find_usual_negatives(names: Sequence[str]) -> list[str]:
    """Return the columns that are named like negatives: single ones, numbered ones, and then lists, hard ones first."""
    sort_keys = {}
    for name in names:
        match = _NEGATIVE.fullmatch(_snake_case(name))
        if match is not None:
            has_no_source = not match["source"]
            number = int(match["number"]) if match["number"] else -1
            sort_keys[name] = (holds_lists(name), has_no_source, number, _snake_case(name) == "neg")
    return sorted((name for name in names if name in sort_keys), key=lambda name: sort_keys[name])


def holds_lists(name: str) -> bool:
    """Return whether a column's name says that it holds lists."""
    name = _snake_case(name)
    return name == "neg" or (name.endswith("s") and name != "pos")


def output_names(layout: PairLayout, named: NamedColumns) -> tuple[str, str]:
    """Name the first two columns of the mined rows, which hold one text each."""
    if not layout.header:
        return "query", "positive"
    query = named.query or _usual_spelling(layout.query, QUERIES)
    positive = named.positive or _usual_spelling(layout.positive, POSITIVES)
    if not named.positive and positive in (*PASSAGE_LISTS, "positives"):
        positive = "positive"
    return query, positive


def _usual_spelling(name: str, usual_names: Sequence[str]) -> str:
    return _snake_case(name) if _snake_case(name) in usual_names else name
