"""Columns that hold a list of negatives, and their lists of scores, which upstream's collator cannot take."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from sentence_transformers.base.data_collator import DEFAULT_LABEL_COLUMNS

from ...data.arrow import has_transform, is_dataset, row_costs
from ...data.collate import RowNeeds
from ...data.dataset_rows import ColumnRules, is_list_of_texts, with_records
from ...data.list_columns import check_lists
from ...data.teacher_scores import is_list, padded_scores
from ...modeling.features import Column, Features
from ...utils.compat import without_order_warning
from ...utils.model_settings import is_from_library

Record = dict[str, Any]
OWNERS = "#owners"  # a key of the inputs: for each column, the rows that have a text in it


def _names(record: Mapping[str, Any]) -> tuple[list[str], str | None]:
    label = next((name for name in DEFAULT_LABEL_COLUMNS if name in record), None)
    return [name for name in record if name not in (label, "dataset_name")], label


def has_lists(record: Mapping[str, Any]) -> bool:
    """Whether a list follows a query and a positive. Where those are lists too, they are upstream's pairs of texts."""
    lists = [is_list_of_texts(record[name]) for name in _names(record)[0]]
    return any(lists[2:]) and not any(lists[:2])


def collate(
    collator: Callable[[list[Record]], Record], model: Any, records: list[Record], scored: bool = False
) -> Record:
    """Call the collator. Upstream's gets each place of a list as a column, with the list's prompt and route."""
    if not (records and is_from_library(type(collator)) and (scored or any(map(has_lists, records)))):
        return collator(records)
    names, label = _names(records[0])
    source = {name: records[0][name] for name in ("dataset_name",) if name in records[0]}
    has_scores = label is not None and all(is_list(record[label]) for record in records)
    single = [*names[:2], *([label] if label is not None and not has_scores else [])]
    inputs = collator([source | {name: record[name] for name in single} for record in records])
    if label is not None and has_scores:
        scores = [np.asarray(record[label], float).tolist() for record in records]
        inputs["label"] = padded_scores(scores, model)
    inputs[OWNERS] = [list(range(len(records)))] * 2
    for name in names[2:]:
        lists = [list(record[name]) if is_list_of_texts(record[name]) else [record[name]] for record in records]
        for place in range(max(map(len, lists))):
            inputs[OWNERS].append(owners := [row for row, texts in enumerate(lists) if place < len(texts)])
            column = without_order_warning(collator, name)([source | {name: lists[row][place]} for row in owners])
            inputs |= {f"{name} {place}{key[len(name) :]}": column[key] for key in column if key not in source}
    return inputs


def with_owners(columns: list[Features], inputs: Mapping[str, Any]) -> list[Features]:
    """Tell each column of a collated batch which rows it belongs to."""
    if (owners := inputs.get(OWNERS)) is None:
        return columns
    return [Column.of_rows(column, rows, len(owners[0])) for column, rows in zip(columns, owners, strict=True)]


def check_data(data: Any, needs_of: Callable[[str | None], RowNeeds | None], name: str | None = None) -> None:
    """Name a `Dataset`'s bad row before the first step, if its rows have lists."""
    if isinstance(data, Mapping):
        for key, each in data.items():
            check_data(each, needs_of, key)
    elif is_dataset(data, "Dataset") and len(data) and not has_transform(data) and (needs := needs_of(name)):
        data = with_records(data)
        if needs.scores or has_lists(data[0]):
            rules = ColumnRules(list(data[0]), f"the data set {name!r}" if name else "the data set", needs, warn=False)
            rules.row(data[gap := int(row_costs(data, rules.columns, 1).argmin())], gap)
            check_lists(data, rules)


def check_batch(records: Sequence[Record], needs: RowNeeds) -> None:
    """Name a bad row in a batch that comes from a stream or through a transform."""
    if needs.scores or any(map(has_lists, records)):
        rules = ColumnRules(list(records[0]), "a batch", needs, warn=False)
        widths = {len(rules.row(record, number).texts) for number, record in enumerate(records)}
        if needs.even and len(widths) > 1:
            raise ValueError(f"{needs.loss} needs equally many texts in all rows, but a batch has {sorted(widths)}.")
