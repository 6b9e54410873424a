"""Reading texts lazily: in windows, each sorted by length and cut into chunks."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse, islice
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch import Tensor

from ..digests import digest_batches
from ..utils.compat import input_length, overrides

WINDOW_ROWS = 8192
_WINDOW_CHARACTERS = 1 << 25
_CHUNK_ROWS = 512
_CHUNK_CHARACTERS = 1 << 16


@dataclass
class Window:
    first: int
    texts: list[Any]
    last: bool = False  # known to end the input

    @cached_property
    def digest(self) -> str:
        return digest_batches([self.texts])

    def at(self, positions: Iterable[int]) -> list[Any]:
        return list(map(self.texts.__getitem__, positions))

    def __str__(self) -> str:
        return f"rows {self.first} to {self.first + len(self.texts) - 1}"


def is_single(model: SentenceTransformer, inputs: Any) -> bool:
    """Return whether `inputs` is one input. Unlike in stock, every iterator or column is a collection of texts."""
    if isinstance(inputs, Set):
        raise TypeError("A set has no order, so no row could be matched with its text. Pass a list.")
    if not isinstance(inputs, str) and (hasattr(inputs, "columns") or hasattr(inputs, "column_names")):
        raise TypeError(f"Pass one column of the {type(inputs).__name__}, such as data['text'].")
    may_be_a_pair = isinstance(inputs, tuple) and isinstance(model, CrossEncoder)
    decides_itself = overrides(model, "is_singular_input") and not isinstance(inputs, Iterator)
    if may_be_a_pair or decides_itself or isinstance(inputs, str | bytes | Mapping | Tensor | np.ndarray | list):
        return model.is_singular_input(inputs)
    return not isinstance(inputs, Iterable)


def checked(item: Any, row: int, any_input: bool = False) -> Any:
    if hasattr(item, "as_py"):  # an Arrow scalar
        item = item.as_py()
    if isinstance(item, str):
        try:
            item.isascii() or item.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"The text in row {row} is not valid Unicode: {error.reason}.") from None
        return str(item) if isinstance(item, np.str_) else item
    if not any_input and (
        item is None
        or isinstance(item, int | float | bytes | np.number)
        or type(item).__name__ in ("NAType", "NaTType")
    ):
        shown = "NaN" if isinstance(item, float) and math.isnan(item) else f"{item!r:.60}"
        raise ValueError(f"The input has {shown} in row {row}, in place of a text.")
    if isinstance(item, np.ndarray) and item.dtype.kind in "UO":
        item = item.tolist()
    if isinstance(item, list | tuple) and len(item) == 2 and any(isinstance(part, str) for part in item):  # a pair
        for part in item:
            checked(part, row, any_input)
    return item


def _are_short_texts(items: list[Any]) -> bool:
    """Whether these are valid texts that one window can hold. It takes no Python call for each."""
    if set(map(type, items)) != {str} or sum(map(len, items)) >= _WINDOW_CHARACTERS:
        return False
    try:
        deque(map(str.encode, filterfalse(str.isascii, items)), maxlen=0)
    except UnicodeEncodeError:
        return False
    return True


def windows_of(
    texts: Iterable[Any],
    rows: int = WINDOW_ROWS,
    first_rows: int | None = None,
    *,
    any_input: bool = False,
    sizes_all: bool = True,
) -> Iterator[Window]:
    """Yield windows of `rows` inputs, or of fewer large ones. With `first_rows`, the windows start small and double.

    With `any_input`, None, numbers and bytes are inputs too. Without `sizes_all`, only plain texts count towards a
    window's size, as in embedding files of formats 1 and 2.
    """
    window, characters, limit = Window(0, []), 0, min(first_rows or rows, rows)
    if type(texts) in (list, tuple):
        while _are_short_texts(part := list(texts[window.first : window.first + limit])):  # type: ignore[index]
            yield Window(window.first, part, last=len(part) < limit)
            window, limit = Window(window.first + len(part), []), min(2 * limit, rows)
        texts = islice(texts, window.first, None)
    for row, item in enumerate(texts, window.first):
        window.texts.append(text := checked(item, row, any_input))
        if isinstance(text, str | bytes):
            characters += len(text)
        elif sizes_all:
            characters += input_length(text)
        if len(window.texts) >= limit or characters >= _WINDOW_CHARACTERS:
            yield window
            window, characters, limit = Window(row + 1, []), 0, min(2 * limit, rows)
    if window.texts:
        window.last = True
        yield window


def chunks_of(window: Window, batch_size: int, most_rows: int, whole_batches: bool, scale: int = 1) -> list[list[int]]:
    """Split the window's positions into chunks of similar work, longest texts first.

    With `whole_batches` every chunk begins where one of stock's batches would.
    """
    measure = len if set(map(type, window.texts)) == {str} else input_length
    lengths = np.fromiter(map(measure, window.texts), np.int64, len(window.texts))
    order = np.argsort(-lengths).tolist()  # stock's own order, ties included
    chunks, start = [], 0
    while start < len(order):
        fitting = scale * min(_CHUNK_ROWS, _CHUNK_CHARACTERS // max(1, int(lengths[order[start]])))
        rows = min(most_rows, math.ceil(max(1, fitting) / batch_size) * batch_size)
        if whole_batches:
            rows = math.ceil(rows / batch_size) * batch_size
        chunks.append(order[start : start + rows])
        start += rows
    return chunks
