"""Looking into a shard of pairs, to find which column holds what."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import product

from ..formats.columns import ReadFindings, fold_name
from ..options import ReadOptions
from ..rows import as_list, raise_fault
from ..shards import Shard
from ..tables import TableReader
from .cells import as_label, as_score, label_values
from .columns import (
    GRADES,
    JUDGED_PAIRS,
    LABELS,
    POSITIVES,
    POSSIBLE_LABELS,
    QUERIES,
    TEACHER_SCORES,
    NamedColumns,
    PairLayout,
    find_judged_pair,
    find_query_and_positive,
    find_spelling,
    find_usual_name,
    find_usual_negatives,
)


def find_layout(shard: Shard, options: ReadOptions, named: NamedColumns, with_scores: bool) -> PairLayout | None:
    """Return a shard's columns, or None if the shard is empty. `with_scores` also finds grades and a teacher's."""
    if shard.format == "lines":
        raise ValueError(f"{shard.name} is read as lines, which hold no pairs. Set `format` to csv, tsv or jsonl.")
    has_header = options.header or not shard.is_delimited or _begins_with_header(shard, options, named)
    return _LayoutFinder(shard, replace(options, header=has_header), named, with_scores).find()


def _begins_with_header(shard: Shard, options: ReadOptions, named: NamedColumns) -> bool:
    """Return whether a table has a header despite `header=False`, which may have been meant for the corpus alone."""
    if any(name and name.isdecimal() for name in (named.query, named.positive)):
        return False
    try:
        names = TableReader((), options=replace(options, header=True)).column_names(shard)
    except ValueError:
        return False
    return find_query_and_positive(names, named, by_place=False) is not None


class _LayoutFinder:
    """Finds the columns of one shard, of which `options` say whether it has a header."""

    def __init__(self, shard: Shard, options: ReadOptions, named: NamedColumns, with_scores: bool) -> None:
        self._with_scores = with_scores
        self._shard = shard
        self._options = options
        self._named = named
        self._has_header = options.header

    def find(self) -> PairLayout | None:
        names = self._read_column_names()
        if not names:
            next(self._reader().batches(self._shard, raise_fault), None)  # raises the fault, if the shard has one
            return None
        pair_columns = self._find_pair_columns(names)
        if pair_columns is None:
            raise ValueError(self._explain_missing_columns(names))
        if self._shard.format in ("jsonl", "json"):  # any record may bring a new key
            names = self._read_all_keys(pair_columns)

        remaining = _remaining_columns(names, pair_columns)
        query, positive = pair_columns
        grade = self._find_grade(pair_columns, remaining)
        if grade is not None:
            others = [name for name in remaining if name != grade]
            return PairLayout(query, positive, others=tuple(others), header=self._has_header, grade=grade)

        label = self._find_label(pair_columns, remaining)
        if label is None and self._find_matching_columns(names) is None:
            raise ValueError(self._explain_missing_columns(names))
        remaining = [name for name in remaining if name != label]
        negatives = self._find_negatives(pair_columns, remaining)
        scores = self._find_teacher_scores(pair_columns, remaining) if negatives and label is None else ()
        others = [name for name in remaining if name not in (*negatives, *scores)]
        return PairLayout(query, positive, tuple(negatives), label, tuple(others), self._has_header, None, scores)

    def _reader(self, *columns: str) -> TableReader:
        return TableReader(columns, options=self._options)

    def _read_column_names(self) -> list[str]:
        if self._shard.is_delimited and self._has_header:
            # Below a title, the reader knows the header only by the names in it, so each pair of names is tried.
            queries = [self._named.query] if self._named.query else QUERIES
            positives = [self._named.positive] if self._named.positive else POSITIVES
            judged_pairs = JUDGED_PAIRS if self._with_scores else ()
            for wanted in [(), *product(queries, positives), *judged_pairs]:
                with suppress(ValueError):
                    names = self._reader(*wanted).column_names(self._shard)
                    if self._find_pair_columns(names) is not None:
                        return names
        return self._reader().column_names(self._shard)

    def _read_all_keys(self, pair_columns: tuple[str, str]) -> list[str]:
        seen = ReadFindings()
        for _ in self._reader(*pair_columns).batches(self._shard, raise_fault, seen):
            pass
        return list(seen.columns)

    def _find_pair_columns(self, names: list[str]) -> tuple[str, str] | None:
        columns = self._find_matching_columns(names)
        if columns is None and self._with_scores and not self._named.query and not self._named.positive:
            return find_judged_pair(names)
        return columns

    def _find_matching_columns(self, names: list[str]) -> tuple[str, str] | None:
        """Find the columns that are named, or whose names or places say that the second answers the first."""
        by_place = not self._has_header or (self._shard.is_dataset and len(names) == 2)
        return find_query_and_positive(names, self._named, by_place)

    def _explain_missing_columns(self, names: list[str]) -> str:
        given = [name for name in (self._named.query, self._named.positive) if name]
        missing = [name for name in given if find_spelling(name, names) is None]
        message = f"{self._shard.name} has the columns {names!r:.200}"
        message += f", and no column {missing[0]!r}." if missing else "."
        message += (
            " Pairs need a column query or anchor or question, and a column positive or answer or pos. Others can be "
            "named with `query_column` and `positive_column`."
        )
        if self._with_scores:
            message += " Graded pairs need sentence1, sentence2 and score."
        if self._shard.is_delimited and self._has_header:
            message += " If the first line is a pair, pass --no-header (header=False)."
        return message

    def _find_negatives(self, pair_columns: tuple[str, str], names: list[str]) -> list[str]:
        if self._named.negatives is not None:
            spellings = [find_spelling(name, names) for name in self._named.negative_names]
            return [name for name in spellings if name]
        if self._has_header:
            return find_usual_negatives(names)
        last_of_pair = max(int(number) for number in pair_columns)
        return [number for number in names if int(number) > last_of_pair]

    def _find_label(self, pair_columns: tuple[str, str], remaining: list[str]) -> str | None:
        named = self._named
        names = [name for name in remaining if not find_spelling(name, named.negative_names)]
        if named.label == "":
            return None
        if named.label is not None:
            return self._find_named_column(named.label, "labels", names)
        if not self._has_header:
            return next((name for name in reversed(names) if self._read_labels(pair_columns, name)), None)
        label = find_usual_name(LABELS, names)
        if label is not None:
            return label
        for possible in POSSIBLE_LABELS:
            name = find_spelling(possible, names)
            if name is not None and self._read_labels(pair_columns, name) == {False, True}:
                return name
        return None

    def _find_named_column(self, wanted: str, content: str, names: list[str]) -> str:
        column = find_spelling(wanted, names)
        if column is None:
            raise ValueError(
                f"{self._shard.name} has no column {wanted!r} of {content}. Its others are {names!r:.200}."
            )
        return column

    def _find_grade(self, pair_columns: tuple[str, str], names: list[str]) -> str | None:
        """Find the column that grades each pair. Rows with negatives are not graded, unless the user says so."""
        named = self._named
        if not self._with_scores or named.score == "":
            return None
        if named.score is not None:
            return self._find_named_column(named.score, "scores", names)
        if named.label or named.negative_names or find_usual_negatives(names):
            return None

        label = find_usual_name(LABELS, names) if self._has_header else next(reversed(names), None)
        grade = find_usual_name(GRADES, names)
        if label not in (None, grade):
            # Whole numbers under such a name may be classes, as in NLI, whose order means nothing.
            has_fractions = any(score % 1 for score in self._read_scores(pair_columns, label))
            return label if has_fractions else None
        if grade is None:
            return None
        scores = self._read_scores(pair_columns, grade)
        return grade if len(scores) > 1 and scores != {0, 1} else None

    def _find_teacher_scores(self, pair_columns: tuple[str, str], names: list[str]) -> tuple[str, ...]:
        if not self._with_scores or self._named.score == "":
            return ()
        positive_column, negative_column = (find_usual_name([usual], names) for usual in TEACHER_SCORES)
        if positive_column and negative_column and self._read_scores(pair_columns, positive_column):
            return positive_column, negative_column
        return ()

    def _read_scores(self, pair_columns: tuple[str, str], column: str) -> set[float]:
        """Return the numbers in a column, or as many as it takes to see a fraction among several."""
        scores: set[float] = set()
        reader = TableReader(pair_columns, optional=[column], options=self._options)
        for batch in reader.batches(self._shard, raise_fault):
            for cell in as_list(batch.columns[-1]):
                with suppress(ValueError):  # a text that looks like a list
                    # A number whose comma is in doubt counts here, so that reading it raises the error.
                    values = [
                        value.replace(",", ".") if isinstance(value, str) else value for value in label_values(cell)
                    ]
                    scores.update(score for score in map(as_score, values) if score is not None)
            if len(scores) > 1 and any(score % 1 for score in scores):
                break
        return scores

    def _read_labels(self, pair_columns: tuple[str, str], column: str) -> set[bool | None]:
        """Return the labels that a column has, or none if it has other values too."""
        labels: set[bool | None] = set()
        reader = TableReader(pair_columns, optional=[column], options=self._options)
        for batch in reader.batches(self._shard, raise_fault):
            try:
                for cell in as_list(batch.columns[-1]):
                    labels.update(as_label(value) for value in label_values(cell))
            except ValueError:  # a text that looks like a list
                return set()
            if None in labels:
                return set()
        return labels


def _remaining_columns(names: list[str], pair_columns: tuple[str, str]) -> list[str]:
    """Return the columns besides the query and the positive.

    JSON records may spell a key in several ways, which are read as one column. That column has its first spelling, and
    stands in the place of its last.
    """
    spellings: dict[str, str] = {}
    for name in names:
        if name and find_spelling(name, pair_columns) is None:
            first_spelling = spellings.pop(fold_name(name), name)
            spellings[fold_name(name)] = first_spelling
    return list(spellings.values())
