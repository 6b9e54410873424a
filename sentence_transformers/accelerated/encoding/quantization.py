"""Quantising windows of vectors with one calibration for the whole input."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from sentence_transformers import quantize_embeddings

from ..utils.logging import logger
from .batching import Window
from .outputs import Encoded

_FEW_ROWS = 100  # as in stock
_NOTABLE_CLIPPING = 0.01  # of the values
_FEWEST_ROWS_TO_JUDGE_CLIPPING = 64


def needs_ranges(precision: str) -> bool:
    return precision.endswith("int8")


def compute_ranges(vectors: np.ndarray) -> np.ndarray:
    """Return each dimension's minimum and maximum, in the shape (2, dimensions)."""
    return np.stack([vectors.min(axis=0), vectors.max(axis=0)]).astype(np.float32)


def widen_ranges(ranges: np.ndarray | None, vectors: np.ndarray) -> np.ndarray:
    """Return the ranges that also cover these vectors."""
    if ranges is None:
        return compute_ranges(vectors)
    return compute_ranges(np.concatenate([ranges, compute_ranges(vectors)]))


def check_ranges(ranges: np.ndarray, rows: int, precision: str) -> None:
    """Check the ranges of `rows` vectors. Refuse ranges of no width, which would quantise every value alike."""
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


def quantize_vectors(vectors: Encoded, precision: str, ranges: np.ndarray | None) -> np.ndarray:
    return vectors if precision == "float32" else quantize_embeddings(vectors, precision, ranges=ranges)


class Quantizer:
    """Quantises window after window with known ranges, and warns once if the ranges do not fit the vectors."""

    def __init__(self, precision: str, ranges: np.ndarray | None) -> None:
        self._precision = precision
        self._ranges = ranges
        self._has_warned = False

    def __call__(self, window: Window, vectors: np.ndarray) -> np.ndarray:
        if self._ranges is not None and not self._has_warned and len(vectors) >= _FEWEST_ROWS_TO_JUDGE_CLIPPING:
            lowest, highest = self._ranges
            clipped = np.mean((vectors < lowest - 1e-6) | (vectors > highest + 1e-6))
            if clipped > _NOTABLE_CLIPPING:
                self._has_warned = True
                logger.warning(
                    f"{clipped:.1%} of the values in {window} lie outside the {self._precision} calibration and are "
                    "clipped. Pass ranges= from a sample of the whole corpus."
                )
        return quantize_vectors(vectors, self._precision, self._ranges)


@dataclass
class Calibration:
    """A call's int8 ranges, which may become known only when all of its vectors are."""

    precision: str
    ranges: np.ndarray | None = None

    def calibrate_and_quantize(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Quantise with the ranges of all blocks, as stock does. The floats wait in a temporary file until then."""
        ranges = None
        sizes = []
        with tempfile.TemporaryFile() as spill:
            for block in blocks:
                ranges = widen_ranges(ranges, block)
                spill.write(np.ascontiguousarray(block, np.float32).data)
                sizes.append(len(block))
            if ranges is None:
                return
            check_ranges(ranges, sum(sizes), self.precision)
            self.ranges = ranges
            row_bytes = ranges[0].nbytes
            spill.seek(0)
            for rows in sizes:
                floats = np.frombuffer(spill.read(rows * row_bytes), np.float32)
                yield quantize_vectors(floats.reshape(rows, -1), self.precision, ranges)
