"""Streaming vectors as they finish, quantised with one calibration for the whole input."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from ..utils.checks import length_of
from ..utils.logging import logger
from .batching import Window
from .call import Call
from .engines.local import Engine, Job, Results
from .quantization import quantized, quantized_together

CALIBRATION_ROWS = 8192
_NOTABLE_CLIPPING = 0.01
_LONG_STREAM = 50_000  # rows, after which an input may be endless


def encode_now(call: Call, engine: Engine, texts: list[Any]) -> np.ndarray:
    ((_, vectors),) = engine.run([Window(0, texts)], Job(call.options, reproducible=True))
    return vectors


class Quantizer:
    """Quantises window after window, and warns once if the calibration does not fit them."""

    def __init__(self, precision: str, ranges: np.ndarray | None) -> None:
        self._precision, self._ranges, self._warned = precision, ranges, False

    def __call__(self, window: Window, vectors: np.ndarray) -> np.ndarray:
        if self._ranges is not None and not self._warned and len(vectors) >= 64:
            clipped = np.mean((vectors < self._ranges[0] - 1e-6) | (vectors > self._ranges[1] + 1e-6))
            if clipped > _NOTABLE_CLIPPING:
                self._warned = True
                logger.warning(
                    f"{clipped:.1%} of the values in {window} lie outside the {self._precision} calibration and are "
                    "clipped. Pass ranges= from a sample of the whole corpus."
                )
        return quantized(vectors, self._precision, self._ranges)


class Chunks(Iterator[tuple[int, np.ndarray]]):
    """An iterator of (first row, vectors). From the first pair on, `ranges` holds the int8 calibration, if any."""

    def __init__(self, call: Call, texts: Iterable[Any]) -> None:
        if call.options.output_value != "sentence_embedding":
            raise ValueError("encode_chunks gives sentence embeddings only.")
        # The generator gets this box, not `self`: without a cycle, dropping the iterator stops its work at once.
        self._calibration = [call.ranges]
        self._chunks = _generate(call, texts, self._calibration)

    @property
    def ranges(self) -> np.ndarray | None:
        return self._calibration[0]

    def __next__(self) -> tuple[int, np.ndarray]:
        return next(self._chunks)

    def close(self) -> None:
        self._chunks.close()


def _generate(
    call: Call, texts: Iterable[Any], calibration: list[Any]
) -> Generator[tuple[int, np.ndarray], None, None]:
    with call.engine() as engine, call.job(length_of(texts)) as job:
        windows = call.windows(texts, first_rows=call.first_window_rows)
        with closing(engine.run(windows, job)) as results:
            if call.calibrates:
                yield from _quantized_at_the_end(results, call.precision, calibration, length_of(texts))
                return
            quantize = Quantizer(call.precision, call.ranges)
            for window, vectors in results:
                owned = np.require(quantize(window, vectors), requirements="O")  # not a pool's shared memory
                yield window.first, owned


def _quantized_at_the_end(
    results: Results, precision: str, calibration: list[Any], total: int | None
) -> Iterator[tuple[int, np.ndarray]]:
    """Hold the vectors back until all are known, since ranges from the first rows would clip later ones."""

    def blocks() -> Iterator[np.ndarray]:
        for window, vectors in results:
            if total is None and window.first <= _LONG_STREAM < window.first + len(vectors):
                logger.warning(
                    f"encode_chunks yields nothing until its input ends, since the {precision} ranges must cover every "
                    "vector. Pass ranges= to get each chunk at once."
                )
            yield vectors

    first = 0
    for vectors in quantized_together(blocks(), precision, partial(calibration.__setitem__, 0)):
        yield first, vectors
        first += len(vectors)
