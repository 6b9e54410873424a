"""Reading pairs and passages from whatever the corpus job reads, or from Python values."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from datasets import Dataset

from ..corpus.documents import DocumentReader, joined_text
from ..corpus.shards import Shard, find_shards
from ..corpus.tables import Fault, TableReader, as_list, refuse

QUERIES, POSITIVES = ("query", "anchor", "question"), ("positive", "answer", "pos")
_LISTS = ("negatives", "neg")
_LIST = re.compile(r"""\[\s*(["'].*["'])?\s*\]""", re.DOTALL)
_NEGATIVES = ("negative", *(f"negative_{number}" for number in range(257)), *_LISTS)


class Pair(NamedTuple):
    query: str
    positive: str
    negatives: list[str]


class Files(tuple[str, ...]):
    """Paths, globs or URLs, which a list of strings would leave in doubt."""


@dataclass(frozen=True)
class Reading:
    """The options for text files."""

    format: str | None = None
    encoding: str | None = None
    quoted: bool | None = None

    def table(self, columns: Sequence[str], optional: Sequence[str] = ()) -> TableReader:
        return TableReader(columns, (), optional, self.encoding, self.quoted, self.format is not None)

    def shards(self, data: Any, columns: Sequence[str]) -> list[Shard]:
        """List the shards. Python values are rows: dicts, or the values of `columns`."""
        if isinstance(data, Mapping) and any(isinstance(each, Dataset) for each in data.values()):
            raise TypeError(f"Pass one of the data set's splits: {list(data)}.")
        if hasattr(data, "iloc") and hasattr(data, "columns"):
            data = Dataset.from_pandas(data, preserve_index=False)
        elif isinstance(data, Mapping) and not all(isinstance(each, str) for each in data.values()):
            data = Dataset.from_dict(data)
        elif isinstance(data, Iterable) and not isinstance(data, str | Dataset | Files):
            data = list(data.values() if isinstance(data, Mapping) else data)  # texts by their ids
            if not data or not all(isinstance(each, os.PathLike) or _is_path(each) for each in data):
                records = [_record(row, columns) for row in data]
                names = dict.fromkeys(name for record in records for name in record)
                data = Dataset.from_dict({name: [record.get(name) for record in records] for name in names})
        if isinstance(data, Dataset) and not len(data):
            return []
        return find_shards(data, self.format)


def _record(row: Any, columns: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    values = list(row) if isinstance(row := getattr(row, "texts", row), list | tuple) else [row]
    rest = [text for each in values[len(columns) :] for text in (each if isinstance(each, list) else [each])]
    return dict(zip(columns, values)) | ({"negatives": rest} if rest else {})


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and ("/" in value or "." in value[1:]) and os.path.exists(value)


class Pairs:
    """The pairs of some shards. Columns that are not named are recognised in each shard."""

    def __init__(self, data: Any, reading: Reading, query: str | None = None, positive: str | None = None) -> None:
        if query is not None and query == positive:
            raise ValueError(f"The queries and the positives cannot both be in the column {query!r}.")
        self._reading, self._named = reading, (query, positive)
        self._shards = reading.shards(data, ["query", "positive"])
        if not self._shards:
            raise ValueError("There are no pairs.")
        self.columns = self._columns(self._shards[0])

    def _columns(self, shard: Shard) -> tuple[str, str]:
        query, positive = self._named
        choices = list(product([query] if query else QUERIES, [positive] if positive else POSITIVES))
        if shard.is_dataset and len(names := shard.system.column_names) == 2:
            is_second = names[1].casefold() in ([query.casefold()] if query else QUERIES)
            is_second |= names[0].casefold() in ([positive.casefold()] if positive else POSITIVES)
            choices.append((query or names[is_second], positive or names[not is_second]))
        errors = []
        for choice in choices:
            try:
                next(self._reading.table(choice).batches(shard, refuse), None)
                return choice
            except ValueError as error:
                errors.append(str(error))
        # A fault in the data shows only where the columns are found.
        if other := next((error for error in errors if "column" not in error), None):
            raise ValueError(other)
        raise ValueError(
            f"{errors[0]} Pairs need a column {' or '.join(QUERIES)}, and a column {' or '.join(POSITIVES)}. Others "
            "can be named with --query and --positive (query_column=, positive_column=)."
        )

    def read(self, with_negatives: bool) -> Iterator[Pair]:
        """Yield a pair for each row, or for each text in a row's list of positives."""
        for shard in self._shards:
            names = self.columns if shard.is_dataset else self._columns(shard)
            optional, in_cells = _NEGATIVES if with_negatives else (), shard.format in ("csv", "tsv")
            for batch in self._reading.table(names, optional).batches(shard, refuse):
                queries, answers, *rest = map(as_list, batch.columns)
                others = {name: values for name, values in zip(optional, rest) if any(values)}
                for row, line, query, positive, *more in zip(
                    batch.rows, batch.lines, queries, answers, *others.values()
                ):
                    try:
                        if not shard.is_dataset and "" in (query, positive):
                            raise ValueError(f"{names[query != '']!r} is empty.")
                        query, positives = joined_text([query], names[:1]), _texts(positive, names[1], in_cells)
                        negatives = [
                            text for each, name in zip(more, others) if each for text in _texts(each, name, in_cells)
                        ]
                    except ValueError as error:
                        raise ValueError(str(Fault(shard.name, row, line or None, str(error)))) from None
                    yield from (Pair(query, text, negatives) for text in positives)


def _texts(value: Any, column: str, in_cells: bool) -> list[str]:
    if (in_cells or column in _LISTS) and isinstance(value, str) and _LIST.fullmatch(value):
        try:
            value = json.loads(value)
        except ValueError:
            raise ValueError(f"{column!r} looks like a list, but is not JSON. Save JSON Lines or Parquet.") from None
    return [joined_text([text], [column]) for text in (value if isinstance(value, list) else [value])]


class Passages:
    """The texts of a corpus, without blank ones."""

    def __init__(self, data: Any, reading: Reading, columns: list[str]) -> None:
        self._shards = [] if data is None else reading.shards(data, columns[:1] or ["text"])
        names = self._shards[0].system.column_names if self._shards and self._shards[0].is_dataset else []
        only = names if len(names) == 1 else ["text"]
        self._reader = DocumentReader(
            None, columns or only, [], reading.encoding, reading.quoted, reading.format is not None
        )

    def __iter__(self) -> Iterator[str]:
        batches = (batch for shard in self._shards for batch in self._reader.documents(shard, refuse))
        return (text for batch in batches for text in batch.texts if text.strip())
