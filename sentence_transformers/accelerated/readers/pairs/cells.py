"""Reading the texts and labels in one cell of a table. A value gets the same check inside a list as alone."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Number, Real

from ..documents import join_text
from ..passage_objects import Passage, is_passage_list, title_and_body
from .columns import holds_lists
from .text_forms import remember_parts

# A list of texts or passages as Python prints it, which pandas does when it saves a CSV file.
_PYTHON_LIST = re.compile(r"""\[\s*(["'].*(["']|None|nan)|\{\s*["'].*\}|(None|nan)\s*,.*["'])\s*\]""", re.DOTALL)
_LABEL_OF_WORD = {"true": 1, "yes": 1, "false": 0, "no": 0}
_NUMBER = re.compile(r"\s*-?\d+(\.\d+)?\s*")
_DECIMAL_COMMA = re.compile(r"\s*-?(0,\d+|\d+,(\d{1,2}|\d{4,}))\s*")  # "1,200" may be a thousand and more
_LONGEST_NUMBER = 31  # characters


def values_in(cell: object, column: str, is_spreadsheet: bool) -> Sequence[object]:
    """Return the values of a list, or the one value. In a spreadsheet, a list is JSON."""
    if isinstance(cell, str) and (is_spreadsheet or holds_lists(column)):
        cell = _parse_list(cell, column)
    if isinstance(cell, Mapping) and cell and all(isinstance(field, list) for field in cell.values()):
        # `datasets` stores a list of objects as an object of lists.
        cell = [dict(zip(cell.keys(), values)) for values in zip(*cell.values())]
    if is_passage_list(cell) and _is_conversation(cell):
        return cell[-1:]
    return cell if isinstance(cell, list) else [cell]


def _is_conversation(messages: list[Passage]) -> bool:
    """Return whether these are chat messages that end in a reply, as the `chosen` of preference data does."""
    roles = [message.get("role") for message in messages]
    return "user" in roles and roles[-1] == "assistant"


def _parse_list(cell: str, column: str) -> list[object] | str:
    """Return the list that a text spells in JSON, or else the text."""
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
    has_only_numbers = len(values) > 0 and all(isinstance(value, Number | list) for value in values)
    if has_only_numbers and not holds_lists(column):  # "[1, 2]" may be an answer
        return cell
    return values


def text_of(value: object, column: str) -> str:
    """Check a text, a whole number, or a passage such as `{"title": ..., "text": ...}`, and return it as a text."""
    text = join_text([value], [column])
    return text if isinstance(value, str) else remember_parts(text, [body_of(value, column)])


def body_of(value: object, column: str) -> object:
    """Return a passage's text without its title. Any other value is its own body."""
    if is_passage_list(value):
        value = value[0]
    if not isinstance(value, Mapping):
        return value
    _, body = title_and_body(value, column)[-1]
    return body


def is_number(text: str) -> bool:
    """Return whether a text is a decimal number, as an id or a score is."""
    return len(text) <= _LONGEST_NUMBER and bool(_NUMBER.fullmatch(text))


def label_values(cell: object) -> list[object]:
    """Return the values in a cell of labels, which holds one or a list."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = _parse_list(cell, "labels")
    return cell if isinstance(cell, list) else [cell]


def as_label(value: object) -> bool | None:
    """Return whether a label calls an answer right, or None if it is neither 0 nor 1."""
    if isinstance(value, str):
        word = value.strip().casefold()
        try:
            value = float(value)
        except ValueError:
            value = _LABEL_OF_WORD.get(word)
    if isinstance(value, Number) and value in (0, 1):
        return bool(value)
    return None


def labels_of(cell: object, column: str, answer_count: int) -> list[bool]:
    """Return a label for each of a row's answers. One label stands for them all."""
    advice = "Set `label_column` to another column, or to '' if every row is a right answer."
    labels = []
    for value in label_values(cell):
        label = as_label(value)
        if label is None:
            shown = "empty" if value is None or value == "" else f"{value!r:.60}"
            raise ValueError(f"{column!r} is {shown}, in place of 1 for a right answer or 0 for a wrong one. {advice}")
        labels.append(label)
    if len(labels) == 1:
        return labels * answer_count
    if len(labels) != answer_count:
        raise ValueError(f"{column!r} has {len(labels)} labels for {answer_count} answer(s). {advice}")
    return labels


def as_score(value: object) -> float | None:
    """Return a value as a finite number, or None if it is none."""
    if isinstance(value, str):
        try:
            value = float(value.replace(",", ".") if _DECIMAL_COMMA.fullmatch(value) else value)
        except ValueError:
            return None
    if isinstance(value, Real | Decimal) and math.isfinite(value):
        return float(value)
    return None


def scores_of(cell: object, column: str, text_count: int) -> list[float]:
    """Return the one score that a cell must have for each of so many texts."""
    advice = "Correct it, or set `score_column` to '' to train without scores."
    values = [] if cell is None or cell == "" else label_values(cell)
    if len(values) != text_count:
        raise ValueError(f"{column!r} has {len(values)} score(s) for {text_count} text(s). {advice}")
    scores = []
    for value in values:
        score = as_score(value)
        if score is None:
            raise ValueError(f"{column!r} has {value!r:.60} in place of a number such as 0.5. {advice}")
        scores.append(score)
    return scores
