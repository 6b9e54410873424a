"""Reading inputs lazily: in windows, each sorted by length and cut into chunks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse, islice
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder
from sentence_transformers.base.model import BaseModel
from torch import Tensor

from ..digests import digest_batches
from ..utils.compat.upstream import input_length, overrides_method

WINDOW_ROWS = 8192
_WINDOW_CHARACTERS = 1 << 25
_CHUNK_ROWS = 512
_CHUNK_CHARACTERS = 1 << 16
_CHARACTERS_PER_TOKEN = 5


@dataclass
class Window:
    """Consecutive inputs that are sorted and encoded together. `first` is the row of the first one."""

    first: int
    texts: list[Any]
    last: bool = False  # known to end the input

    @cached_property
    def digest(self) -> str:
        return digest_batches([self.texts])

    def at(self, positions: Iterable[int]) -> list[Any]:
        texts = self.texts
        return [texts[position] for position in positions]

    def __str__(self) -> str:
        return f"rows {self.first} to {self.first + len(self.texts) - 1}"


def is_single_input(model: BaseModel, inputs: object) -> bool:
    """Return whether `inputs` is one input. Unlike in stock, every iterator or column is a collection of texts."""
    if isinstance(inputs, Set):
        raise TypeError("A set has no order, so no row could be matched with its text. Pass a list.")
    if not isinstance(inputs, str) and (hasattr(inputs, "columns") or hasattr(inputs, "column_names")):
        raise TypeError(f"Pass one column of the {type(inputs).__name__}, such as data['text'].")
    may_be_a_pair = isinstance(inputs, tuple) and isinstance(model, CrossEncoder)
    decides_itself = overrides_method(model, "is_singular_input") and not isinstance(inputs, Iterator)
    if may_be_a_pair or decides_itself or isinstance(inputs, str | bytes | Mapping | Tensor | np.ndarray | list):
        return model.is_singular_input(inputs)
    return not isinstance(inputs, Iterable)


def longest_read_characters(model: BaseModel) -> float:
    """Estimate how many characters of a text are left after truncation."""
    return _CHARACTERS_PER_TOKEN * (model.max_seq_length or math.inf)


def _check_input(item: object, row: int, any_input: bool) -> object:
    """Return an input in Python's own types, and refuse a missing value or a broken text by its row."""
    if hasattr(item, "as_py"):  # an Arrow scalar
        item = item.as_py()
    if isinstance(item, str):
        try:
            if not item.isascii():
                item.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"The text in row {row} is not valid Unicode: {error.reason}.") from None
        return str(item) if isinstance(item, np.str_) else item
    if not any_input and _cannot_be_a_text(item):
        shown = "NaN" if isinstance(item, float) and math.isnan(item) else f"{item!r:.60}"
        raise ValueError(f"The input has {shown} in row {row}, in place of a text.")
    if isinstance(item, np.ndarray) and item.dtype.kind in "UO":
        item = item.tolist()
    if isinstance(item, list | tuple) and len(item) == 2 and any(isinstance(part, str) for part in item):  # a pair
        for part in item:
            _check_input(part, row, any_input)
    return item


def _cannot_be_a_text(item: object) -> bool:
    is_missing_in_pandas = type(item).__name__ in ("NAType", "NaTType")
    return item is None or is_missing_in_pandas or isinstance(item, int | float | bytes | np.number)


def _are_all_strings(items: list[Any]) -> bool:
    return set(map(type, items)) == {str}


def _are_short_texts(items: list[Any]) -> bool:
    """Whether these are valid texts that one window can hold. It is much faster than `_check_input` on each."""
    if not _are_all_strings(items) or sum(map(len, items)) >= _WINDOW_CHARACTERS:
        return False
    try:
        for text in filterfalse(str.isascii, items):
            text.encode()
    except UnicodeEncodeError:
        return False
    return True


def split_into_windows(
    texts: Iterable[object],
    rows: int = WINDOW_ROWS,
    first_rows: int | None = None,
    *,
    any_input: bool = False,
    sizes_all: bool = True,
) -> Iterator[Window]:
    """Yield windows of `rows` inputs, or of fewer large ones. With `first_rows`, the windows start small and double.

    With `any_input`, None, numbers and bytes are inputs too. Without `sizes_all`, only strings count towards a
    window's size, as in embedding files of formats 1 and 2.
    """
    limit = min(first_rows or rows, rows)
    first = 0
    if type(texts) in (list, tuple):  # slicing gives the same windows faster, for as long as the texts are ordinary
        assert isinstance(texts, list | tuple)
        while True:
            part = list(texts[first : first + limit])
            if not _are_short_texts(part):
                break
            yield Window(first, part, last=len(part) < limit)
            first += len(part)
            limit = min(2 * limit, rows)
        texts = islice(texts, first, None)

    window = Window(first, [])
    characters = 0
    for row, item in enumerate(texts, first):
        text = _check_input(item, row, any_input)
        window.texts.append(text)
        if isinstance(text, str | bytes):
            characters += len(text)
        elif sizes_all:
            characters += input_length(text)
        if len(window.texts) >= limit or characters >= _WINDOW_CHARACTERS:
            yield window
            window = Window(row + 1, [])
            characters = 0
            limit = min(2 * limit, rows)
    if window.texts:
        window.last = True
        yield window


def split_into_chunks(
    window: Window, batch_size: int, most_rows: int, whole_batches: bool, scale: int = 1
) -> list[list[int]]:
    """Split the window's positions into chunks of similar work, longest texts first.

    With `whole_batches` every chunk begins where one of stock's batches would. `scale` multiplies a chunk's work.
    """
    measure = len if _are_all_strings(window.texts) else input_length
    lengths = np.fromiter(map(measure, window.texts), np.int64, len(window.texts))
    order = np.argsort(-lengths).tolist()  # stock's own order, ties included
    chunks = []
    start = 0
    while start < len(order):
        longest = max(1, int(lengths[order[start]]))
        fitting = max(1, scale * min(_CHUNK_ROWS, _CHUNK_CHARACTERS // longest))
        rows = min(most_rows, _round_up(fitting, batch_size))
        if whole_batches:
            rows = _round_up(rows, batch_size)
        chunks.append(order[start : start + rows])
        start += rows
    return chunks


def _round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
