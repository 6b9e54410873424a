"""Turning the records of a `Dataset` or `IterableDataset` into training rows, by the Trainer's column rules."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, tee
from numbers import Number
from typing import Any

import numpy as np
from sentence_transformers.base.data_collator import BaseDataCollator
from torch import Tensor
from torch.utils.data import IterableDataset

from ..utils.compat import is_split_by_node
from .collate import Row, RowNeeds

_TABLE_FORMATS = ("arrow", "pandas", "polars")
_ROWS_SEARCHED_FOR_TEXTS = 32
_ID_NAME = re.compile(
    r"(^|[\W_])((q|p|d|u|uu|gu|doc|query|passage|pos|neg)?ids?|idx|index|docno)[\W_\d]*$"
    r"|^(unnamed: 0|__index_level_0__)$"  # the index of a pandas DataFrame
)
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12,}", re.IGNORECASE)


class ColumnRules:
    """The label is the first of `label`, `labels`, `score` and `scores`. All other columns are texts, in order.

    A column after the first two may hold a list of texts, which join the row's negatives.
    """

    def __init__(self, names: Sequence[str], title: str, needs: RowNeeds, warn: bool) -> None:
        upstream, self.title, self.needs = BaseDataCollator(dict), title, needs
        self.label = next((name for name in upstream.valid_label_columns if name in names), None)
        self.texts = [name for name in names if name not in (self.label, "dataset_name")]
        if needs.label and self.label is None:
            raise ValueError(
                f"Row 0 of {title} has no label column, which {needs.loss} needs. Name it one of "
                f"{upstream.valid_label_columns}; the columns are {list(names)}."
            )
        if warn:
            upstream.maybe_warn_about_column_order(self.texts)

    def refuse_ids(self, records: Iterable[Mapping[str, Any]]) -> None:
        """Refuse columns of ids, which would be trained on as texts. Records are read while a column may be one."""
        ids = self.texts
        for record in islice(records, _ROWS_SEARCHED_FOR_TEXTS):
            ids = [name for name in ids if _is_id(name, record.get(name))]
            if not ids:
                return
        if ids:
            raise ValueError(
                f"The columns {ids} of {self.title} hold ids, and every column but the label is trained on as a text. "
                f"Remove them with dataset.remove_columns({ids}). If they do hold texts, rename them."
            )

    @property
    def columns(self) -> list[str]:
        return self.texts if self.label is None else [*self.texts, self.label]

    def row(self, record: Mapping[str, Any], number: int) -> Row:
        where = f"Row {number} of {self.title}"
        if missing := [name for name in self.columns if name not in record]:
            raise ValueError(f"{where} lacks the column {missing[0]!r}; it has {list(record)}.")
        texts: list[Any] = []
        for position, name in enumerate(self.texts):
            texts += _texts_in(record[name], where, name, position)
        if len(texts) < self.needs.texts:
            raise ValueError(
                f"{where} has {len(texts)} text(s), in the columns {self.texts}, and {self.needs.loss} needs at "
                f"least {self.needs.texts}. A column is missing."
            )
        label = None if self.label is None else record[self.label]
        if self.label is not None and not self.needs.scores and not _is_label(label):
            raise ValueError(f"{where} has {label!r:.80} in place of numbers, in the column {self.label!r}.")
        return self.needs.fitted(Row(tuple(texts), label), where)


def _is_id(name: str, value: Any) -> bool:
    """Whether a column's name and value are those of ids. A sentence is none: "id" also stands for Indonesian."""
    if is_list_of_texts(value):
        value = value[0] if len(value) else ""
    if not isinstance(value, str):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()
    return bool(_UUID.fullmatch(value) or (_ID_NAME.search(words) and len(value.split()) < 3))


def _texts_in(value: Any, where: str, column: str, position: int) -> list[Any]:
    if isinstance(value, str):
        return [value]
    is_list = is_list_of_texts(value)
    for text in (texts := list(value) if is_list else [value]):
        if text is None or isinstance(text, Number | bytes) or (isinstance(text, Tensor) and text.ndim == 0):
            remedy = "" if text is None else " Every column but the label is a text: remove the others."
            raise ValueError(f"{where} has {text!r:.80} in place of a text, in the column {column!r}.{remedy}")
    if is_list and position < 2:
        raise ValueError(
            f"{where} has a list in the column {column!r}. The first two columns hold one text each, and only later "
            "ones may hold a list of negatives."
        )
    return texts


def is_list_of_texts(value: Any) -> bool:
    """A list of dicts is one conversation, and an array of floats is one recording."""
    is_flat = isinstance(value, list | tuple) or getattr(value, "ndim", None) == 1
    is_signal = "float" in str(getattr(value, "dtype", "")) and len(value) > 0 if is_flat else False
    return is_flat and not is_signal and not any(isinstance(item, dict) for item in value[:1])


def _is_label(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return set(map(type, value)) <= {float, int} or all(map(_is_label, value))
    return isinstance(value, Number | np.bool_ | np.ndarray | Tensor)


def with_records(dataset: Any) -> Any:
    """Return the data set in a format whose rows are dicts."""
    return dataset.with_format(None) if dataset.format["type"] in _TABLE_FORMATS else dataset


class StreamedRows(IterableDataset[Row]):
    """The rows of an `IterableDataset`, in its own order."""

    def __init__(self, stream: Any, title: str, needs: RowNeeds) -> None:
        self._stream, self._title, self._needs = stream.with_format(None), title, needs
        self._rules: ColumnRules | None = None
        self.sharded = True if is_split_by_node(stream) else None

    def set_epoch(self, epoch: int) -> None:
        self._stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[Row]:
        for number, record in enumerate(self._checked_records()):
            assert self._rules is not None
            yield self._rules.row(record, number)

    def _checked_records(self) -> Iterator[Mapping[str, Any]]:
        records = iter(self._stream)
        if self._rules is None and (first := next(records, None)) is not None:
            self._rules = ColumnRules(list(first), self._title, self._needs, warn=True)
            records, searched = tee(chain([first], records))
            self._rules.refuse_ids(searched)
            del searched  # or every row would be kept for it
        yield from records
