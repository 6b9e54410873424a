"""A window's vectors in shared memory, where workers put their rows, so that the parent need not copy them."""

from __future__ import annotations

import mmap
import os
import weakref
from typing import NamedTuple

import numpy as np

from .channels import has_socket_pairs


def can_share_rows() -> bool:
    return hasattr(os, "memfd_create") and has_socket_pairs()


class RowPlaces(NamedTuple):
    """Where a chunk's vectors belong among a window's `total` rows."""

    rows: np.ndarray
    total: int


class RowLayout(NamedTuple):
    """A worker's answer once it has put its vectors in their places."""

    shape: tuple[int, ...]
    dtype: str


class SharedRows:
    """An anonymous file in memory, which ends with its last user. Unlike `/dev/shm`, it has no size limit."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("vectors")
        weakref.finalize(self, os.close, self.descriptor)

    def read_vectors(self, layouts: set[RowLayout]) -> np.ndarray:
        """Map the vectors into this process, given the layouts that the workers have answered with."""
        if len(layouts) > 1:
            raise RuntimeError(f"The model returned vectors of different shapes or types: {sorted(layouts)}.")
        [layout] = layouts
        memory = mmap.mmap(self.descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        return np.ndarray(layout.shape, layout.dtype, memory)


def write_rows(vectors: np.ndarray, places: RowPlaces, descriptor: int) -> RowLayout:
    """Put a chunk's vectors in their places in the shared memory that has this descriptor."""
    if len(vectors) != len(places.rows):
        raise RuntimeError(f"The model returned {len(vectors)} vectors for {len(places.rows)} texts.")
    layout = RowLayout((places.total, *vectors.shape[1:]), vectors.dtype.str)
    size = max(1, places.total * vectors[:1].nbytes)
    os.posix_fallocate(descriptor, size - 1, 1)  # which, unlike truncating, never shrinks the file
    window_vectors = np.ndarray(layout.shape, layout.dtype, mmap.mmap(descriptor, size))
    window_vectors[places.rows] = vectors
    return layout
