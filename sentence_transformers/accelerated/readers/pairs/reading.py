"""How pairs and passages are read: the options for files, and Python values as shards."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from datasets import Dataset

from ...storage.folder import Folder
from ..options import DEFAULT_OPTIONS, ReadOptions
from ..shards import Shard, find_shards


class Files(tuple[str, ...]):
    """Paths, globs or URLs, which a list of strings would leave in doubt."""


def input_shards(
    data: Any, columns: Sequence[str], options: ReadOptions = DEFAULT_OPTIONS, outputs: Sequence[str] = ()
) -> list[Shard]:
    """List the shards of files or of Python values, whose rows are dicts or the values of `columns`.

    `outputs` are the job's own files and folders, which are left out of an input folder.
    """
    if isinstance(data, Mapping) and any(isinstance(each, Dataset) for each in data.values()):
        raise TypeError(f"Pass one of the data set's splits: {list(data)}.")
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        data = Dataset.from_pandas(data, preserve_index=False)
    elif isinstance(data, Mapping) and not all(isinstance(each, str) for each in data.values()):
        data = Dataset.from_dict(data)
    elif isinstance(data, Iterable) and not isinstance(data, str | Dataset | Files):
        data = list(data.values() if isinstance(data, Mapping) else data)  # texts by their ids
        if not data or not all(isinstance(each, os.PathLike) or _is_path(each) for each in data):
            data = _dataset_of(data, columns)
    if isinstance(data, Dataset) and not len(data):
        return []
    return find_shards(data, options.format, None, list(map(Folder, outputs)))


def _dataset_of(rows: list[Any], columns: Sequence[str]) -> Dataset:
    records = [_record(row, columns) for row in rows]
    names = dict.fromkeys(name for record in records for name in record)
    table = {name: [record.get(name) for record in records] for name in names}
    labels = [getattr(row, "label", 0) for row in rows]  # an InputExample's is 0 unless one was given
    if any(not isinstance(label, Real) or label for label in labels):
        table["label"] = labels
    return Dataset.from_dict(table)


def _record(row: Any, columns: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    row = getattr(row, "texts", row)
    values = list(row) if isinstance(row, list | tuple) else [row]
    record, rest = dict(zip(columns, values)), values[len(columns) :]
    if rest and isinstance(rest[-1], Real):
        record["label"] = rest.pop()
    if rest:
        record["negatives"] = [text for each in rest for text in (each if isinstance(each, list) else [each])]
    return record


def _is_path(value: Any) -> bool:
    has_mark = isinstance(value, str) and ("/" in value or os.sep in value or "." in value[1:])
    return has_mark and os.path.exists(value)
