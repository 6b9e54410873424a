"""Reading the further passages that mining searches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..documents import DocumentReader, joined_text
from ..formats.source import Seen
from ..options import ReadOptions
from ..passage_objects import is_passage_list
from ..shards import Shard
from ..tables import Fault, TableReader, as_list, refuse
from .cells import body_of, text_of
from .columns import find
from .forms import joined
from .notes import describe_dropped, listed
from .reading import input_shards


class PassageSource(ABC):
    """The texts of a corpus, which can be read again and again."""

    @abstractmethod
    def __iter__(self) -> Iterator[str]: ...

    def notes(self) -> list[str]:
        """Say which columns the last reading used, and what it dropped."""
        return []


class Passages(PassageSource):
    """The texts of a corpus, without blank ones."""

    def __init__(self, data: Any, options: ReadOptions, columns: list[str], outputs: Sequence[str] = ()) -> None:
        self._shards = [] if data is None else input_shards(data, columns[:1] or ["text"], options, outputs)
        names = self._shards[0].system.column_names if self._shards and self._shards[0].is_dataset else []
        only = names if len(names) == 1 else ["text"]
        self._options = options
        self._reader = DocumentReader(None, columns or only, [], options)
        self._notes: list[str] = []

    def __iter__(self) -> Iterator[str]:
        kept = 0
        dropped = Counter[str]()
        layouts: dict[str, None] = {}
        for shard in self._shards:
            seen = Seen()
            texts: Iterator[str]
            if shard.format == "lines":
                texts = (text for batch in self._reader.documents(shard, refuse, seen) for text in batch.texts)
                used = []
            else:
                columns = self._reader.columns_of(shard)
                used = columns.texts
                texts = self._texts_of_table(shard, used, columns.header, seen)
            for text in texts:
                if text and not text.isspace():
                    kept += 1
                    yield text
                else:
                    dropped["blank passages"] += 1
            dropped["blank passages"] += seen.blank
            layouts[_describe(used, [name for name in seen.columns if used and find(name, used) is None])] = None
        self._notes = [*layouts, f"Read {kept:,} passages. {describe_dropped(dropped)}"] if self._shards else []

    def _texts_of_table(self, shard: Shard, columns: list[str], header: bool, seen: Seen) -> Iterator[str]:
        always, sparse = (columns, []) if len(columns) == 1 else ([], columns)
        for batch in TableReader(always, sparse, (), replace(self._options, header=header)).batches(
            shard, refuse, seen
        ):
            for row, line, *cells in zip(batch.rows, batch.lines, *map(as_list, batch.columns)):
                try:
                    texts = _texts_of_row(cells, columns)
                except ValueError as error:
                    raise ValueError(str(Fault(shard.name, row, line or None, str(error)))) from None
                yield from texts

    def notes(self) -> list[str]:
        return self._notes


def _texts_of_row(cells: list[Any], columns: list[str]) -> list[str]:
    """Join a row's columns, or return each of the passages that it lists, as Tevatron's rows do."""
    lists = [(cell, column) for cell, column in zip(cells, columns) if cell == [] or is_passage_list(cell)]
    if lists and len(lists) + cells.count(None) == len(cells):
        return [text_of(passage, column) for cell, column in lists for passage in cell]
    return [joined(joined_text(cells, columns), map(body_of, cells, columns))]


def _describe(used: Sequence[str], others: Sequence[str]) -> str:
    line = f"Corpus: passages from {listed(used) if used else 'its lines'}."
    return f"{line} Left out: {listed(others)}." if others else line
