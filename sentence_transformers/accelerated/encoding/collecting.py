"""Collecting windows of vectors into one array, with little memory beside it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from sentence_transformers import quantize_embeddings


def collect(blocks: Iterable[np.ndarray], expected_rows: int | None) -> np.ndarray | None:
    """None if there are no rows."""
    result, filled = None, 0
    for block in blocks:
        if result is None:
            result = np.empty((expected_rows or 0, *block.shape[1:]), block.dtype)
        if filled + len(block) > len(result):
            result.resize((filled + len(block), *block.shape[1:]), refcheck=False)  # in place: pages are remapped
        result[filled : filled + len(block)] = block
        filled += len(block)
    return None if result is None else result if filled == len(result) else result[:filled]


def needs_ranges(precision: str) -> bool:
    return precision.endswith("int8")


def ranges_of(vectors: np.ndarray) -> np.ndarray:
    return np.stack([vectors.min(axis=0), vectors.max(axis=0)]).astype(np.float32)


def quantized(vectors: Any, precision: str, ranges: np.ndarray | None) -> np.ndarray:
    return vectors if precision == "float32" else quantize_embeddings(vectors, precision, ranges=ranges)


def quantized_together(blocks: Iterable[np.ndarray], precision: str) -> Iterator[np.ndarray]:
    """int8 with the ranges of all blocks, as stock has it. Until then the floats wait in a temporary file."""
    ranges, count = None, 0
    with tempfile.TemporaryFile() as spill:
        for block in blocks:
            ranges = ranges_of(block if ranges is None else np.concatenate([ranges, ranges_of(block)]))
            np.save(spill, block)
            count += 1
        spill.seek(0)
        for _ in range(count):
            yield quantized(np.load(spill), precision, ranges)
