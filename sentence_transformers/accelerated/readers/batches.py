"""Cutting a stream into batches whose memory is bounded, however long its texts are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

# The limits of one batch of a shard's rows.
BATCH_ROWS = 4096
BATCH_BYTES = 4 << 20

_MOST_CHARACTERS = 1 << 22


def count_characters(item: object) -> int:
    """Count the characters of a text, or of the texts in nested tuples and lists."""
    if isinstance(item, str):
        return len(item)
    if isinstance(item, tuple | list):
        return sum(map(count_characters, item))
    return 0


def estimate_bytes(value: object) -> int:
    """Estimate the memory that a cell's Python value takes."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return sum(32 + estimate_bytes(item) for item in items)
    return 0


def in_batches(
    items: Iterable[Item],
    most_items: int,
    most_size: int = _MOST_CHARACTERS,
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
