"""Cutting a stream into batches whose memory is bounded, however long its texts are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")
_CHARACTERS = 1 << 22


def count_characters(item: Any) -> int:
    """Count the characters of a text, or of the texts in nested tuples and lists."""
    if isinstance(item, str):
        return len(item)
    return sum(map(count_characters, item)) if isinstance(item, tuple | list) else 0


def in_batches(
    items: Iterable[Item],
    most_items: int,
    most_size: int = _CHARACTERS,
    size_of: Callable[[Item], int] = count_characters,
) -> Iterator[list[Item]]:
    """Yield lists of the items. A list ends once it has `most_items`, or once their sizes reach `most_size`."""
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) >= most_items or size >= most_size:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
