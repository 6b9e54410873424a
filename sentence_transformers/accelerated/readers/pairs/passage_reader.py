"""Reading the further passages that mining searches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence

from ..document_columns import DocumentColumns
from ..documents import DocumentReader, join_text
from ..formats.columns import ReadFindings
from ..options import ReadOptions
from ..passage_objects import is_passage_list
from ..rows import Fault, raise_fault
from ..shards import Shard
from .cells import body_of, text_of
from .columns import find_spelling
from .input_shards import find_input_shards
from .notes import describe_dropped, list_names
from .text_forms import remember_parts


class PassageSource(ABC):
    """The texts of a corpus, which can be read again and again."""

    @abstractmethod
    def __iter__(self) -> Iterator[str]:
        """Yield each passage."""

    def notes(self) -> list[str]:
        """Say which columns the last reading used, and what it dropped."""
        return []


class PassageReader(PassageSource):
    """The texts of a corpus in files or Python values, without blank ones. A corpus that is None has none."""

    def __init__(self, data: object, options: ReadOptions, columns: list[str], outputs: Sequence[str] = ()) -> None:
        self._shards = [] if data is None else find_input_shards(data, columns[:1] or ["text"], options, outputs)
        self._options = options
        text_columns = columns or _default_columns(self._shards)
        self._reader = DocumentReader(None, text_columns, [], options, text_argument="corpus_columns")
        self._notes: list[str] = []

    def __iter__(self) -> Iterator[str]:
        kept = 0
        blank = 0
        descriptions = []
        for shard in self._shards:
            seen = ReadFindings()
            if shard.format == "lines":
                used_columns = []
                texts = self._texts_of_lines(shard, seen)
            else:
                columns = self._reader.columns_of(shard)
                used_columns = columns.texts
                texts = self._texts_of_table(shard, columns, seen)
            for text in texts:
                if text and not text.isspace():
                    kept += 1
                    yield text
                else:
                    blank += 1
            blank += seen.blank
            descriptions.append(_describe_columns(used_columns, seen))
        if self._shards:
            dropped = describe_dropped(Counter({"blank passages": blank}))
            self._notes = [*dict.fromkeys(descriptions), f"Read {kept:,} passages. {dropped}"]

    def _texts_of_lines(self, shard: Shard, seen: ReadFindings) -> Iterator[str]:
        for documents in self._reader.documents(shard, raise_fault, seen):
            yield from documents.texts

    def _texts_of_table(self, shard: Shard, columns: DocumentColumns, seen: ReadFindings) -> Iterator[str]:
        reader = columns._replace(ids=[]).make_reader(self._options)
        for batch in reader.batches(shard, raise_fault, seen):
            for row, line, cells in batch.by_row():
                try:
                    texts = _texts_of_row(cells, columns.texts)
                except ValueError as error:
                    raise ValueError(str(Fault(shard.name, row, line or None, str(error)))) from None
                yield from texts

    def notes(self) -> list[str]:
        return self._notes


def _default_columns(shards: list[Shard]) -> list[str]:
    """Return the only column of a data set that has one, or else "text"."""
    if shards and shards[0].is_dataset and len(shards[0].dataset.column_names) == 1:
        return shards[0].dataset.column_names
    return ["text"]


def _texts_of_row(cells: list[object], columns: list[str]) -> list[str]:
    """Join a row's columns, or return each of the passages that it lists, as Tevatron's rows do."""
    lists: list[tuple[Sequence[object], str]] = []
    for cell, column in zip(cells, columns):
        if isinstance(cell, list) and (not cell or is_passage_list(cell)):
            lists.append((cell, column))
    has_only_lists = len(lists) > 0 and len(lists) + cells.count(None) == len(cells)
    if has_only_lists:
        return [text_of(passage, column) for passages, column in lists for passage in passages]
    text = join_text(cells, columns)
    bodies = [body_of(cell, column) for cell, column in zip(cells, columns)]
    return [remember_parts(text, bodies)]


def _describe_columns(used: Sequence[str], seen: ReadFindings) -> str:
    if not used:
        return "Corpus: passages from its lines."
    description = f"Corpus: passages from {list_names(used)}."
    others = [name for name in seen.columns if find_spelling(name, used) is None]
    return f"{description} Left out: {list_names(others)}." if others else description
