"""Reading the texts and labels in one cell of a table. A value gets the same check inside a list as alone."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from numbers import Number
from typing import Any

from ..documents import joined_text
from ..passage_objects import is_passage_list, passage_parts
from .columns import holds_lists
from .forms import joined

_PYTHON_LIST = re.compile(r"""\[\s*(["'].*(["']|None|nan)|\{\s*["'].*\}|(None|nan)\s*,.*["'])\s*\]""", re.DOTALL)
_LABELS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_NUMBER = re.compile(r"\s*-?\d+(\.\d+)?\s*")


def values_in(cell: Any, column: str, is_spreadsheet: bool) -> list[Any]:
    """Return the values of a list, or the one value. In a spreadsheet, a list is JSON."""
    if isinstance(cell, str) and (is_spreadsheet or holds_lists(column)):
        cell = _parsed(cell, column)
    if isinstance(cell, Mapping) and cell and all(isinstance(each, list) for each in cell.values()):
        cell = [dict(zip(cell, row)) for row in zip(*cell.values())]  # as `datasets` stores a list of objects
    if _is_conversation(cell):
        return cell[-1:]
    return cell if isinstance(cell, list) else [cell]


def _is_conversation(cell: Any) -> bool:
    """Whether a list holds chat messages that end in a reply, as the `chosen` of preference data does."""
    if not is_passage_list(cell):
        return False
    roles = [message.get("role") for message in cell]
    return "user" in roles and roles[-1] == "assistant"


def _parsed(cell: str, column: str) -> Any:
    text = cell.strip()
    if not (text.startswith("[") and text.endswith("]")):
        return cell
    try:
        values = json.loads(text)
    except RecursionError:
        raise ValueError(f"{column!r} is nested too deeply.") from None
    except ValueError:
        if _PYTHON_LIST.fullmatch(text):
            raise ValueError(f"{column!r} looks like a list, but is not JSON. Save JSON Lines or Parquet.") from None
        return cell
    is_text = values and not holds_lists(column) and all(isinstance(each, Number | list) for each in values)
    return cell if is_text else values  # "[1, 2]" may be an answer


def text_of(value: Any, column: str) -> str:
    """Check a text, a whole number, or a passage such as `{"title": ..., "text": ...}`."""
    text = joined_text([value], [column])
    return text if isinstance(value, str) else joined(text, [body_of(value, column)])


def body_of(value: Any, column: str) -> Any:
    """Return a passage's text without its title. Any other value is its own body."""
    value = value[0] if is_passage_list(value) else value
    return [*passage_parts(value, column).values()][-1] if isinstance(value, Mapping) else value


def is_number(text: str) -> bool:
    return len(text) < 32 and bool(_NUMBER.fullmatch(text))


def label_values(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = _parsed(cell, "labels")
    return cell if isinstance(cell, list) else [cell]


def as_label(value: Any) -> bool | None:
    """Return whether a label calls an answer right, or None if it is neither 0 nor 1."""
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            value = _LABELS.get(value.strip().casefold())
    return bool(value) if isinstance(value, Number) and value in (0, 1) else None


def labels_of(cell: Any, column: str, answers: int) -> list[bool]:
    """Return a label for each of a row's answers. One label stands for them all."""
    advice = "Name another column with --label (label_column=), or give that flag '' if every row is a right answer."
    labels = []
    for value in label_values(cell):
        label = as_label(value)
        if label is None:
            shown = "empty" if value is None or value == "" else f"{value!r:.60}"
            raise ValueError(f"{column!r} is {shown}, in place of 1 for a right answer or 0 for a wrong one. {advice}")
        labels.append(label)
    if len(labels) not in (1, answers):
        raise ValueError(f"{column!r} has {len(labels)} labels for {answers} answer(s). {advice}")
    return labels * answers if len(labels) == 1 else labels
