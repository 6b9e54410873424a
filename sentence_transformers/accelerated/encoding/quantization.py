"""Collecting windows of vectors into one array, and quantising them with one calibration."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from sentence_transformers import quantize_embeddings

from ..utils.logging import logger

_FEW_ROWS = 100  # as in stock


def collect(blocks: Iterable[np.ndarray], expected_rows: int | None) -> np.ndarray | None:
    """Concatenate the blocks without holding them all. Return None if there are none."""
    result, filled = None, 0
    for block in blocks:
        if result is None:
            result = np.empty((expected_rows or 0, *block.shape[1:]), block.dtype)
        if filled + len(block) > len(result):
            result.resize((filled + len(block), *block.shape[1:]), refcheck=False)  # in place: pages are remapped
        result[filled : filled + len(block)] = block
        filled += len(block)
    return result if result is None or filled == len(result) else result[:filled]


def needs_ranges(precision: str) -> bool:
    return precision.endswith("int8")


def ranges_of(vectors: np.ndarray) -> np.ndarray:
    return np.stack([vectors.min(axis=0), vectors.max(axis=0)]).astype(np.float32)


def checked_calibration(ranges: np.ndarray, rows: int, precision: str) -> np.ndarray:
    """Return the ranges of `rows` vectors. Refuse ranges of no width, which would quantise every value alike."""
    if not np.isfinite(ranges).all():
        raise ValueError(
            f"Cannot compute {precision} quantization ranges, since a vector is not finite. If the model runs in fp16, "
            "it may have overflowed: load it in bf16 or fp32."
        )
    if np.max(ranges[1] - ranges[0]) <= 1e-5 * np.max(np.abs(ranges)):
        raise ValueError(
            f"Cannot compute {precision} quantization ranges from a single embedding, or from copies of one. Pass "
            "ranges= from a representative set, such as load_ranges(output_path) of your corpus."
        )
    if rows < _FEW_ROWS:
        logger.warning(f"The {precision} ranges come from only {rows} embeddings. Pass ranges= from a larger set.")
    return ranges


def quantized(vectors: Any, precision: str, ranges: np.ndarray | None) -> np.ndarray:
    return vectors if precision == "float32" else quantize_embeddings(vectors, precision, ranges=ranges)


def widened(ranges: np.ndarray | None, vectors: np.ndarray) -> np.ndarray:
    """Return the ranges that also cover these vectors."""
    return ranges_of(vectors if ranges is None else np.concatenate([ranges, ranges_of(vectors)]))


def quantized_together(
    blocks: Iterable[np.ndarray], precision: str, on_ranges: Callable[[np.ndarray], Any] = lambda ranges: None
) -> Iterator[np.ndarray]:
    """Quantise with the ranges of all blocks, as stock does. The floats wait in a temporary file for those ranges."""
    ranges, sizes = None, []
    with tempfile.TemporaryFile() as spill:
        for block in blocks:
            ranges = widened(ranges, block)
            spill.write(np.ascontiguousarray(block, np.float32).data)
            sizes.append(len(block))
        if ranges is None:
            return
        on_ranges(checked_calibration(ranges, sum(sizes), precision))
        spill.seek(0)
        for rows in sizes:
            floats = np.frombuffer(spill.read(rows * ranges[0].nbytes), np.float32)
            yield quantized(floats.reshape(rows, -1), precision, ranges)
