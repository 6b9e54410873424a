"""Turning the cells of one row into a query, its right and wrong answers, and its negatives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..shards import Shard
from .cells import is_number, labels_of, scores_of, text_of, values_in
from .columns import NamedColumns, PairLayout

_FEWEST_IDS = 10  # numbers in a column without any other text, for them to be taken for ids


class PairRow(NamedTuple):
    """The checked texts of one row."""

    query: str
    positives: list[str]
    wrong_answers: list[str]  # those with the label 0
    negatives: list[str]
    positive_scores: Sequence[float] = ()  # grades, or a teacher's
    negative_scores: Sequence[float] = ()


@dataclass
class PairCounts:
    """What one reading of the pairs has found."""

    rows: int = 0
    pairs: int = 0
    wrong_answers: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # by the words that a message has for them


class RowParser:
    """Checks the rows of one shard, and counts what it drops."""

    def __init__(self, shard: Shard, layout: PairLayout, counts: PairCounts) -> None:
        self._shard = shard
        self._layout = layout
        self._counts = counts
        self._is_spreadsheet = shard.is_delimited
        self._numbers_in_column = Counter[str]()
        self._columns_with_words: set[str] = set()

    def parse(self, cells: Sequence[object]) -> PairRow | None:
        """Return a row's texts, or None if it is dropped. The query and the positive precede `layout.optional`."""
        layout = self._layout
        dropped = self._counts.dropped
        self._counts.rows += 1
        query_cell, answers_cell, *further_cells = cells
        query = self._required_text(query_cell, layout.query)
        values = values_in(answers_cell, layout.positive, self._is_spreadsheet)
        answers = [self._required_text(value, layout.positive) for value in values]
        labels = labels_of(cells[-1], layout.label, len(answers)) if layout.label else [True] * len(answers)
        positives = [text for text, is_right in zip(answers, labels) if text and is_right]
        wrong_answers = [text for text, is_right in zip(answers, labels) if text and not is_right]
        if not query:
            dropped["rows with a blank query"] += 1
            return None
        if not positives and not wrong_answers:
            dropped["rows without a positive"] += 1
            return None
        dropped["blank positives"] += answers.count("")
        negatives = []
        for cell, column in zip(further_cells, layout.negatives):
            negatives += self._negatives(cell, column)
        row = PairRow(str(query), positives, wrong_answers, [text for text in negatives if text])
        cells_by_column = dict(zip(layout.optional, further_cells))
        if layout.grade:
            return row._replace(positive_scores=_scores_of_texts(cells_by_column, layout.grade, answers))
        if layout.teacher_scores:
            positive_column, negative_column = layout.teacher_scores
            return row._replace(
                positive_scores=_scores_of_texts(cells_by_column, positive_column, answers),
                negative_scores=_scores_of_texts(cells_by_column, negative_column, negatives),
            )
        return row

    def _text(self, value: object, column: str) -> str:
        """Return a value's text, or "" if it is blank, and note whether it is a number."""
        text = text_of(value, column)
        if not text or text.isspace():
            return ""
        if column not in self._columns_with_words:
            if is_number(text):
                self._numbers_in_column[column] += 1
            else:
                self._columns_with_words.add(column)
        return text

    def _required_text(self, value: object, column: str) -> str:
        text = self._text(value, column)
        if not text and not self._shard.is_dataset:  # in a file, that is a sign of a shifted or missing cell
            raise ValueError(f"{column!r} is empty. Fill it in, or remove the row.")
        return text

    def _negatives(self, cell: object, column: str) -> list[str]:
        """Return a cell's negatives, with "" for null and blank ones: a row may have fewer than there are columns."""
        if cell is None or cell == "":
            return []
        values = values_in(cell, column, self._is_spreadsheet)
        texts = ["" if value is None else self._text(value, column) for value in values]
        self._counts.dropped["blank negatives"] += texts.count("")
        return texts

    def refuse_ids(self, named: NamedColumns) -> None:
        """Refuse a column of numbers that was taken for texts by its place or its name alone."""
        layout = self._layout
        file = self._shard.name
        if named.query is None and self._has_only_numbers(layout.query):
            if not layout.header:
                raise ValueError(
                    f"{file}: column {layout.query} holds only numbers, which may be ids. Name the columns of the "
                    "texts by their numbers. For example, set `query_column` to '2' and `positive_column` to '3'."
                )
            if self._has_only_numbers(layout.positive) and not self._shard.is_dataset:
                raise ValueError(
                    f"{file}: {layout.query!r} and {layout.positive!r} hold only numbers, which may be ids. Put the "
                    "texts in their place. If these are the texts, name the queries' column with `query_column`."
                )
        if named.negatives is None and layout.positive in self._columns_with_words:
            for column in layout.negatives:
                if self._has_only_numbers(column):
                    raise ValueError(
                        f"{file}: the column {column!r} holds only numbers, which may be ids or scores. Set "
                        "`negative_columns` to the columns of negative texts, or to '' for none."
                    )

    def _has_only_numbers(self, column: str) -> bool:
        return self._numbers_in_column[column] >= _FEWEST_IDS and column not in self._columns_with_words


def _scores_of_texts(cells: Mapping[str, object], column: str, texts: list[str]) -> list[float]:
    """Return a column's scores of the texts that are not blank."""
    scores = scores_of(cells[column], column, len(texts))
    return [score for score, text in zip(scores, texts) if text]
