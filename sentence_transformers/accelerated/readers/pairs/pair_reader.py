"""Reading pairs from whatever the corpus job reads, or from Python values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from ..formats.columns import ReadFindings
from ..options import DEFAULT_OPTIONS, ReadOptions
from ..rows import Fault, raise_fault
from ..shards import Shard
from ..tables import TableReader
from .columns import NamedColumns, PairLayout, find_spelling, output_names
from .input_shards import find_input_shards
from .labelled_answers import LabelledAnswers
from .layouts import find_layout
from .notes import describe_dropped, list_names
from .row_parser import PairCounts, PairRow, RowParser
from .text_forms import form_key


class Pair(NamedTuple):
    """A query, one of its right answers, and the negatives that the input gives for it."""

    query: str
    positive: str
    negatives: list[str]
    scores: tuple[float, ...] = ()  # its grade, or a teacher's scores of the positive and then of the negatives


class PairSource(ABC):
    """Pairs that can be read again and again."""

    columns: tuple[str, str]  # the names of the query and the positive in the output
    has_labels = False
    is_graded = False  # then a "positive" matches its query only as well as its score says
    has_teacher_scores = False

    @abstractmethod
    def read(self, with_negatives: bool) -> Iterator[Pair]:
        """Yield a pair for each positive of each row."""

    def wrong_answers(self) -> Iterator[str]:
        """Yield the answers whose label is 0."""
        return iter(())

    def notes(self) -> list[str]:
        """Say which columns the last reading used, and what it dropped."""
        return []

    def counts(self) -> PairCounts:
        """Return what the last reading found and dropped."""
        return PairCounts()


class PairReader(PairSource):
    """The pairs in files or Python values. Columns that are not named are recognised in each shard."""

    def __init__(
        self,
        data: object,
        options: ReadOptions = DEFAULT_OPTIONS,
        named: NamedColumns | None = None,
        outputs: Sequence[str] = (),
        with_scores: bool = False,
    ) -> None:
        self._with_scores = with_scores
        self._options = options
        self._named = named or NamedColumns()
        self.layouts = self._find_layouts(find_input_shards(data, ["query", "positive"], options, outputs))
        if not self.layouts:
            raise ValueError("There are no pairs.")
        self._check_named_negatives()
        self._check_scores_agree()
        self.is_graded = self._first_layout.grade is not None
        self.has_teacher_scores = bool(self._first_layout.teacher_scores)
        self.columns = output_names(self._first_layout, self._named)
        self.has_labels = any(layout.label for _, layout in self.layouts)
        self._left_out_files: list[str] = []
        # What `notes` says about the last reading.
        self._counts = PairCounts()
        self._with_negatives = False

    @property
    def _first_layout(self) -> PairLayout:
        _, layout = self.layouts[0]
        return layout

    def _find_layouts(self, shards: list[Shard]) -> list[tuple[Shard, PairLayout]]:
        """Return each shard that is not empty, with its columns."""
        if shards and shards[0].is_dataset:  # whose runs of rows have the same columns
            shards = [replace(shards[0], stop=shards[-1].stop)]
        layouts = []
        for shard in shards:
            layout = find_layout(shard, self._options, self._named, self._with_scores)
            if layout is not None:
                layouts.append((shard, layout))
        return layouts

    def _check_named_negatives(self) -> None:
        found = [name for _, layout in self.layouts for name in layout.negatives]
        for name in self._named.negative_names:
            if find_spelling(name, found) is None:
                others = list(self._first_layout.others)
                raise ValueError(
                    f"The pairs have no column {name!r} of negatives. Their others are {others!r:.200}. Correct "
                    "`negative_columns`, or leave it out."
                )

    def _check_scores_agree(self) -> None:
        names_by_kind = {
            (bool(layout.grade), bool(layout.teacher_scores)): shard.name for shard, layout in self.layouts
        }
        if len(names_by_kind) > 1:
            first, second, *_ = names_by_kind.values()
            raise ValueError(
                f"{first} and {second} do not have the same kind of scores. Name their column of grades with "
                "`score_column`, or set that to '' to train without scores."
            )

    def leave_out(self, is_output: Callable[[str], bool]) -> None:
        """Pass over the files that are other runs' outputs, unless there are no others."""
        kept = [(shard, layout) for shard, layout in self.layouts if not is_output(shard.path)]
        if kept:
            kept_names = {shard.name for shard, _ in kept}
            self._left_out_files = [shard.name for shard, _ in self.layouts if shard.name not in kept_names]
            self.layouts = kept
            self.columns = output_names(self._first_layout, self._named)

    def read(self, with_negatives: bool) -> Iterator[Pair]:
        """Yield a pair for each positive of each row. Its negatives include its query's wrong answers in any row."""
        counts = PairCounts()
        read_rows = self._read_labelled_rows if self.has_labels else self._read_rows
        for row in read_rows(with_negatives, counts):
            counts.pairs += len(row.positives)
            for place, positive in enumerate(row.positives):
                scores = (row.positive_scores[place], *row.negative_scores) if row.positive_scores else ()
                yield Pair(row.query, positive, list(row.negatives), scores)
        self._counts = counts
        self._with_negatives = with_negatives
        if not counts.pairs:
            raise ValueError(" ".join(["There are no pairs.", *self.notes()]))

    def wrong_answers(self) -> Iterator[str]:
        if self.has_labels:
            for row in self._read_rows(with_negatives=False, counts=PairCounts()):
                yield from row.wrong_answers

    def _read_labelled_rows(self, with_negatives: bool, counts: PairCounts) -> Iterator[PairRow]:
        """Read the rows twice, so that each gets its query's wrong answers from all rows as further negatives."""
        with closing(LabelledAnswers()) as answers:
            answers.store(self._read_rows(with_negatives, PairCounts()), with_wrong_answers=with_negatives)
            for row in self._read_rows(with_negatives, counts):
                query = form_key(row.query)
                if row.wrong_answers and not answers.has_right_answer(query):
                    counts.dropped["rows whose query has only wrong answers"] += 1
                else:
                    counts.wrong_answers += len(row.wrong_answers)
                if with_negatives and row.positives:
                    row = row._replace(negatives=row.negatives + answers.wrong_answers(query))
                yield row

    def _read_rows(self, with_negatives: bool, counts: PairCounts) -> Iterator[PairRow]:
        for shard, layout in self.layouts:
            if not with_negatives:
                layout = replace(layout, negatives=(), teacher_scores=())
            yield from self._read_shard(shard, layout, counts)

    def _read_shard(self, shard: Shard, layout: PairLayout, counts: PairCounts) -> Iterator[PairRow]:
        options = replace(self._options, header=layout.header)
        reader = TableReader([layout.query, layout.positive], optional=layout.optional, options=options)
        parser = RowParser(shard, layout, counts)
        seen = ReadFindings()
        for batch in reader.batches(shard, raise_fault, seen):
            for number, line, cells in batch.by_row():
                try:
                    row = parser.parse(cells)
                except ValueError as error:
                    raise ValueError(str(Fault(shard.name, number, line or None, str(error)))) from None
                if row is not None:
                    yield row
        counts.rows += seen.blank
        counts.dropped["blank rows"] += seen.blank
        parser.refuse_ids(self._named)

    def notes(self) -> list[str]:
        distinct_layouts = dict.fromkeys(layout for _, layout in self.layouts)
        lines = [_describe_layout(layout, self._with_negatives) for layout in distinct_layouts]
        if self._left_out_files:
            lines.append(f"Left out as the output of another run: {list_names(self._left_out_files)}.")
        lines.append(f"{self._describe_counts()} {describe_dropped(self._counts.dropped)}")
        return lines

    def counts(self) -> PairCounts:
        return self._counts

    def _describe_counts(self) -> str:
        read = f"Read {self._counts.rows:,} rows, with {self._counts.pairs:,} pairs"
        if not self.has_labels:
            return f"{read}."
        read += f" and {self._counts.wrong_answers:,} wrong answers"
        if self._with_negatives:
            return f"{read}, which count as negatives."
        return f"{read}, which may be mined as negatives; --keep-negatives keeps them all."


def _describe_layout(layout: PairLayout, with_negatives: bool) -> str:
    if layout.grade:
        description = (
            f"Graded pairs: texts from {layout.query!r} and {layout.positive!r}; scores from {layout.grade!r}. "
            "If every pair is a match, set `score_column` to ''."
        )
        return f"{description} Left out: {list_names(layout.others)}." if layout.others else description
    parts = [f"queries from {layout.query!r}", f"positives from {layout.positive!r}"]
    if layout.label:
        parts.append(f"labels from {layout.label!r} (0 marks a wrong answer)")
    if with_negatives:
        parts.append(f"negatives from {list_names(layout.negatives)}" if layout.negatives else "no column of negatives")
    if layout.teacher_scores:
        parts.append(f"a teacher's scores from {list_names(layout.teacher_scores)}")
    description = f"Pairs: {'; '.join(parts)}."
    if layout.negatives and not with_negatives:
        description += f" Left out without --keep-negatives: {list_names(layout.negatives)}."
    if layout.others:
        description += f" Left out: {list_names(layout.others)}."
    return description
