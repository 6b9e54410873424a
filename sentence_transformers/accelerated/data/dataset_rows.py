"""Turning the records of a `Dataset` or `IterableDataset` into training rows, by the Trainer's column rules."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, tee
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np
from sentence_transformers.base.data_collator import BaseDataCollator
from torch import Tensor
from torch.utils.data import IterableDataset

from ..utils.compat.data_loading import is_split_by_node
from .rows import Row, RowNeeds

if TYPE_CHECKING:
    import datasets

_TABLE_FORMATS = ("arrow", "pandas", "polars")
_ROWS_SEARCHED_FOR_TEXTS = 32
_ID_NAME = re.compile(
    r"(^|[\W_])((q|p|d|u|uu|gu|doc|query|passage|pos|neg)?ids?|idx|index|docno)[\W_\d]*$"
    r"|^(unnamed: 0|__index_level_0__)$"  # the index of a pandas DataFrame
)
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12,}", re.IGNORECASE)


class ColumnRules:
    """Turns a data set's records into rows, and says what is wrong with a record that gives none.

    The label is the first of `label`, `labels`, `score` and `scores`. All other columns are texts, in order.
    A column after the first two may hold a list of texts, which join the row's negatives.
    """

    def __init__(self, names: Sequence[str], title: str, needs: RowNeeds, warn: bool) -> None:
        self.title = title
        self.needs = needs
        collator = BaseDataCollator(dict)
        self.label = next((name for name in collator.valid_label_columns if name in names), None)
        self.texts = [name for name in names if name not in (self.label, "dataset_name")]
        if needs.label and self.label is None:
            raise ValueError(
                f"Row 0 of {title} has no label column, which {needs.loss} needs. Name it one of "
                f"{collator.valid_label_columns}; the columns are {list(names)}."
            )
        if warn:
            collator.maybe_warn_about_column_order(self.texts)

    def refuse_ids(self, records: Iterable[Mapping[str, object]]) -> None:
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
        """The columns that training reads."""
        return self.texts if self.label is None else [*self.texts, self.label]

    def row(self, record: Mapping[str, object], number: int) -> Row:
        """Check a record and return it as a row. `number` names the record in errors."""
        where = f"Row {number} of {self.title}"
        missing = [name for name in self.columns if name not in record]
        if missing:
            raise ValueError(f"{where} lacks the column {missing[0]!r}; it has {list(record)}.")
        texts: list[object] = []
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
        return self.needs.adapt_label(Row(tuple(texts), label), where)


def _is_id(name: str, value: Any) -> bool:
    """Whether a column's name and value are those of ids. A sentence is none: "id" also stands for Indonesian."""
    if is_list_of_texts(value):
        value = value[0] if len(value) else ""
    if not isinstance(value, str):
        return False
    if _UUID.fullmatch(value):
        return True
    snake_case_name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()
    return _ID_NAME.search(snake_case_name) is not None and len(value.split()) < 3


def _texts_in(value: Any, where: str, column: str, position: int) -> list[object]:
    """Check a cell of the text column at `position`, and return its texts."""
    if isinstance(value, str):
        return [value]
    is_list = is_list_of_texts(value)
    texts = list(value) if is_list else [value]
    for text in texts:
        is_scalar_tensor = isinstance(text, Tensor) and text.ndim == 0
        if text is None or isinstance(text, Number | bytes) or is_scalar_tensor:
            remedy = "" if text is None else " Every column but the label is a text: remove the others."
            raise ValueError(f"{where} has {text!r:.80} in place of a text, in the column {column!r}.{remedy}")
    if is_list and position < 2:
        raise ValueError(
            f"{where} has a list in the column {column!r}. The first two columns hold one text each, and only later "
            "ones may hold a list of negatives."
        )
    return texts


def is_list_of_texts(value: Any) -> bool:
    """Whether a cell holds a list of inputs. A list of dicts is one conversation, and a float array one recording."""
    is_flat = isinstance(value, list | tuple) or getattr(value, "ndim", None) == 1
    if not is_flat:
        return False
    if len(value) == 0:
        return True
    is_recording = "float" in str(getattr(value, "dtype", ""))
    is_conversation = any(isinstance(item, dict) for item in value[:1])
    return not is_recording and not is_conversation


def _is_label(value: object) -> bool:
    if isinstance(value, list | tuple):
        holds_only_numbers = set(map(type, value)) <= {float, int}  # quick for the usual long list
        return holds_only_numbers or all(_is_label(item) for item in value)
    return isinstance(value, Number | np.bool_ | np.ndarray | Tensor)


def format_as_dicts(dataset: datasets.Dataset) -> datasets.Dataset:
    """Return the data set in a format whose rows are dicts."""
    return dataset.with_format(None) if dataset.format["type"] in _TABLE_FORMATS else dataset


class StreamedRows(IterableDataset[Row]):
    """The rows of a `datasets.IterableDataset`, in its own order."""

    def __init__(self, stream: datasets.IterableDataset, title: str, needs: RowNeeds) -> None:
        self._stream = stream.with_format(None)
        self._title = title
        self._needs = needs
        self._rules: ColumnRules | None = None
        self.sharded = True if is_split_by_node(stream) else None  # False would declare the stream whole

    def set_epoch(self, epoch: int) -> None:
        self._stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[Row]:
        records = iter(self._stream)
        if self._rules is None:
            first = next(records, None)
            if first is None:
                return
            self._rules = ColumnRules(list(first), self._title, self._needs, warn=True)
            records, searched = tee(chain([first], records))
            self._rules.refuse_ids(searched)
            del searched  # or `tee` would keep every record for it
        for number, record in enumerate(records):
            yield self._rules.row(record, number)
