"""Private names of `datasets`, and of torch's `DataLoader`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from torch.utils.data import DataLoader

if TYPE_CHECKING:
    from datasets import Dataset


def table_rows(dataset: Dataset) -> np.ndarray | None:
    """Return each row's place in a `Dataset`'s table, or None if the rows are in the table's order."""
    if dataset._indices is None:
        return None
    return dataset._indices.column(0).to_numpy().astype("int64")


def selection_start(dataset: Dataset) -> int:
    """Return about where a `Dataset`'s row numbers begin in the memory of those that it was cut from, in rows.

    `shuffle().shard(...)` slices the shuffled row numbers without copying them.
    """
    chunk = next(chunk for chunk in dataset._indices.column(0).chunks if len(chunk))
    _, own_buffer = chunk.buffers()
    whole_buffer = own_buffer
    while whole_buffer.parent is not None:
        whole_buffer = whole_buffer.parent
    return (own_buffer.address - whole_buffer.address) // chunk.type.byte_width + chunk.offset


def dataset_fingerprint(dataset: Dataset) -> str:
    """Return the hash under which `datasets` caches this data set."""
    return dataset._fingerprint


def is_split_by_node(dataset: object) -> bool:
    """Whether `datasets.distributed.split_dataset_by_node` made this streaming data set."""
    split = getattr(dataset, "_distributed", None)
    return getattr(split, "world_size", 1) > 1


def forget_workers(loader: DataLoader) -> None:
    """Detach a copy of a DataLoader from the original's persistent workers."""
    loader._iterator = None


def stop_workers(batches: Iterator[object]) -> None:
    """End the worker processes behind a DataLoader's iterator now, and not when it is collected."""
    if hasattr(batches, "_shutdown_workers"):
        batches._shutdown_workers()
    for worker in getattr(batches, "_workers", ()):  # one that is stuck may ignore the SIGTERM it has had
        worker.kill()
