"""Reading pairs from whatever the corpus job reads, or from Python values."""

from __future__ import annotations

import sqlite3
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from ..formats.source import Seen
from ..options import DEFAULT_OPTIONS, ReadOptions
from ..shards import Shard
from ..tables import Fault, TableReader, as_list, refuse
from .cells import is_number, labels_of, text_of, values_in
from .columns import Layout, NamedColumns, find, output_names
from .forms import form_key, joined, parts_of
from .layouts import layout_of
from .notes import describe_dropped, listed
from .reading import input_shards

_FEWEST_IDS = 10  # numbers in a column without any other text, for them to be taken for ids
_WRONG_ANSWERS = """
    CREATE TABLE wrong (query BLOB, answer BLOB, text TEXT, body TEXT, UNIQUE (query, answer));
    CREATE TABLE answered (query BLOB, answer BLOB, UNIQUE (query, answer));
"""


class Pair(NamedTuple):
    query: str
    positive: str
    negatives: list[str]


class _Row(NamedTuple):
    query: str
    positives: list[str]
    wrong: list[str]  # answers with the label 0
    negatives: list[str]


class PairSource(ABC):
    """Pairs that can be read again and again."""

    columns: tuple[str, str]  # the names of the query and the positive in the output

    @abstractmethod
    def read(self, with_negatives: bool) -> Iterator[Pair]:
        """Yield a pair for each positive of each row."""

    def wrong_answers(self) -> Iterator[str]:
        """Yield the answers whose label is 0."""
        return iter(())

    def notes(self) -> list[str]:
        """Say which columns the last reading used, and what it dropped."""
        return []


class Pairs(PairSource):
    """The pairs of some shards. Columns that are not named are recognised in each shard."""

    def __init__(
        self,
        data: Any,
        options: ReadOptions = DEFAULT_OPTIONS,
        named: NamedColumns | None = None,
        outputs: Sequence[str] = (),
    ) -> None:
        self._options = options
        self._named = named or NamedColumns()
        self.layouts = self._find_layouts(input_shards(data, ["query", "positive"], options, outputs))
        if not self.layouts:
            raise ValueError("There are no pairs.")
        found = [name for _, layout in self.layouts for name in layout.negatives]
        for name in self._named.negative_names:
            if find(name, found) is None:
                others = list(self.layouts[0][1].others)
                raise ValueError(f"The pairs have no column {name!r} of negatives. Their others are {others!r:.200}.")
        self.columns = output_names(self.layouts[0][1], self._named)
        self._outputs: list[str] = []
        self._counts = Counter[str]()
        self._with_negatives = False
        self.has_labels = any(layout.label for _, layout in self.layouts)

    def leave_out(self, is_output: Callable[[str], bool]) -> None:
        """Pass over the files that are other runs' outputs, unless there are no others."""
        kept = [(shard, layout) for shard, layout in self.layouts if not is_output(shard.path)]
        if kept:
            names = {shard.name for shard, _ in kept}
            self._outputs = [shard.name for shard, _ in self.layouts if shard.name not in names]
            self.layouts = kept
            self.columns = output_names(kept[0][1], self._named)

    def _find_layouts(self, shards: list[Shard]) -> list[tuple[Shard, Layout]]:
        if shards and shards[0].is_dataset:  # whose runs of rows have the same columns
            shards = [replace(shards[0], stop=shards[-1].stop)]
        layouts = ((shard, layout_of(shard, self._options, self._named)) for shard in shards)
        return [(shard, layout) for shard, layout in layouts if layout is not None]

    def read(self, with_negatives: bool) -> Iterator[Pair]:
        """Yield a pair for each positive of each row. Its negatives include its query's wrong answers in any row."""
        counts = Counter[str]()
        with closing(sqlite3.connect("")) as labelled:  # a temporary file
            if self.has_labels:
                self._store_labelled(labelled, with_negatives)
            for row in self._rows(with_negatives, counts):
                wrong: list[str] = []
                if self.has_labels:
                    key = form_key(row.query)
                    if row.wrong and not labelled.execute("SELECT 1 FROM answered WHERE query = ?", (key,)).fetchone():
                        counts["rows whose query has only wrong answers"] += 1
                    else:
                        counts["wrong"] += len(row.wrong)
                    if with_negatives and row.positives:
                        found = labelled.execute("SELECT text, body FROM wrong WHERE query = ? ORDER BY rowid", (key,))
                        wrong = [joined(text, [body]) for text, body in found]
                counts["pairs"] += len(row.positives)
                yield from (Pair(row.query, text, row.negatives + wrong) for text in row.positives)
        self._counts = counts
        self._with_negatives = with_negatives
        if not counts["pairs"]:
            raise ValueError(" ".join(["There are no pairs.", *self.notes()]))

    def _store_labelled(self, database: sqlite3.Connection, with_negatives: bool) -> None:
        database.executescript(_WRONG_ANSWERS)
        for row in self._rows(with_negatives, Counter()):
            query = form_key(row.query)
            right = ((query, xxh3_128_digest(text.encode())) for text in row.positives)
            database.executemany("INSERT OR IGNORE INTO answered VALUES (?, ?)", right)
            if with_negatives and row.wrong:
                for text in row.wrong + ([] if row.positives else row.negatives):
                    values = query, xxh3_128_digest(text.encode()), str(text), next(iter(parts_of(text)), None)
                    database.execute("INSERT OR IGNORE INTO wrong VALUES (?, ?, ?, ?)", values)
        database.execute("DELETE FROM wrong WHERE (query, answer) IN (SELECT query, answer FROM answered)")

    def wrong_answers(self) -> Iterator[str]:
        if self.has_labels:
            yield from (text for row in self._rows(False, Counter()) for text in row.wrong)

    def _rows(self, with_negatives: bool, counts: Counter[str]) -> Iterator[_Row]:
        for shard, layout in self.layouts:
            layout = layout if with_negatives else replace(layout, negatives=())
            parser, seen = _RowParser(shard, layout, counts), Seen()
            optional = [*layout.negatives, *filter(None, [layout.label])]
            options = replace(self._options, header=layout.header)
            reader = TableReader([layout.query, layout.positive], optional=optional, options=options)
            for batch in reader.batches(shard, refuse, seen):
                for number, line, *cells in zip(batch.rows, batch.lines, *map(as_list, batch.columns)):
                    try:
                        row = parser.parse(*cells)
                    except ValueError as error:
                        raise ValueError(str(Fault(shard.name, number, line or None, str(error)))) from None
                    if row is not None:
                        yield row
            counts["rows"] += seen.blank
            counts["blank rows"] += seen.blank
            parser.refuse_ids(self._named)

    def notes(self) -> list[str]:
        layouts = dict.fromkeys(layout for _, layout in self.layouts)
        lines = [_describe(layout, self._with_negatives) for layout in layouts]
        if self._outputs:
            lines.append(f"Left out as the output of another run: {listed(self._outputs)}.")
        counts = Counter(self._counts)
        line = f"Read {counts.pop('rows', 0):,} rows, with {counts.pop('pairs', 0):,} pairs"
        wrong = counts.pop("wrong", 0)
        if not self.has_labels:
            line += "."
        elif self._with_negatives:
            line += f" and {wrong:,} wrong answers, which count as negatives."
        else:
            line += f" and {wrong:,} wrong answers, which may be mined as negatives; --keep-negatives keeps them all."
        return [*lines, f"{line} {describe_dropped(counts)}"]


class _RowParser:
    """Checks the rows of one shard, and counts what it drops."""

    def __init__(self, shard: Shard, layout: Layout, counts: Counter[str]) -> None:
        self._shard, self._layout, self._counts = shard, layout, counts
        self._is_spreadsheet = shard.format in ("csv", "tsv")
        self._numbers = Counter[str]()  # by column
        self._has_words: set[str] = set()

    def parse(self, query_cell: Any, answers_cell: Any, *more: Any) -> _Row | None:
        layout, counts = self._layout, self._counts
        counts["rows"] += 1
        query = self._required(query_cell, layout.query)
        values = values_in(answers_cell, layout.positive, self._is_spreadsheet)
        answers = [self._required(value, layout.positive) for value in values]
        labels = labels_of(more[-1], layout.label, len(answers)) if layout.label else [True] * len(answers)
        positives = [text for text, is_right in zip(answers, labels) if text and is_right]
        wrong = [text for text, is_right in zip(answers, labels) if text and not is_right]
        if not query or not (positives or wrong):
            counts["rows without a positive" if query else "rows with a blank query"] += 1
            return None
        counts["blank positives"] += answers.count("")
        negatives = [text for cell, column in zip(more, layout.negatives) for text in self._negatives(cell, column)]
        return _Row(str(query), positives, wrong, negatives)

    def _text(self, value: Any, column: str) -> str:
        """Return the text, or "" if it is blank."""
        text = text_of(value, column)
        if not text or text.isspace():
            return ""
        if column not in self._has_words:
            if is_number(text):
                self._numbers[column] += 1
            else:
                self._has_words.add(column)
        return text

    def _required(self, value: Any, column: str) -> str:
        text = self._text(value, column)
        if not text and not self._shard.is_dataset:  # in a file, that is a sign of a shifted or missing cell
            raise ValueError(f"{column!r} is empty.")
        return text

    def _negatives(self, cell: Any, column: str) -> list[str]:
        """A row may have fewer negatives than there are columns, so null and blank ones are passed over."""
        if cell is None or cell == "":
            return []
        values = values_in(cell, column, self._is_spreadsheet)
        texts = ["" if value is None else self._text(value, column) for value in values]
        self._counts["blank negatives"] += texts.count("")
        return list(filter(None, texts))

    def refuse_ids(self, named: NamedColumns) -> None:
        """Refuse a column of numbers that was taken for texts by its place or its name alone."""
        layout = self._layout
        numeric = {name for name, count in self._numbers.items() if count >= _FEWEST_IDS} - self._has_words
        if layout.query in numeric and not layout.header and named.query is None:
            raise ValueError(
                f"{self._shard.name}: column {layout.query} holds only numbers, which may be ids. Name the columns of "
                "the texts by their numbers, as in --query 2 --positive 3."
            )
        if {layout.query, layout.positive} <= numeric and named.query is None and not self._shard.is_dataset:
            raise ValueError(
                f"{self._shard.name}: {layout.query!r} and {layout.positive!r} hold only numbers, which may be ids. "
                "Put the texts in their place. If these are the texts, name the column with --query (query_column=)."
            )
        if named.negatives is None and layout.positive in self._has_words:
            for column in (name for name in layout.negatives if name in numeric):
                raise ValueError(
                    f"{self._shard.name}: the column {column!r} holds only numbers, which may be ids or scores. Name "
                    "the columns of negative texts with --negative (negative_columns=), or give that flag '' for none."
                )


def _describe(layout: Layout, with_negatives: bool) -> str:
    parts = [f"queries from {layout.query!r}", f"positives from {layout.positive!r}"]
    if layout.label:
        parts.append(f"labels from {layout.label!r} (0 marks a wrong answer)")
    if with_negatives:
        parts.append(f"negatives from {listed(layout.negatives)}" if layout.negatives else "no column of negatives")
    line = f"Pairs: {'; '.join(parts)}."
    if layout.negatives and not with_negatives:
        line += f" Left out without --keep-negatives: {listed(layout.negatives)}."
    return f"{line} Left out: {listed(layout.others)}." if layout.others else line
