"""Streaming vectors as they finish, quantised with one calibration for the whole input."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Any

import numpy as np

from ..utils.checks import length_of
from ..utils.logging import logger
from .batching import Window, checked, windows_of
from .call import Call
from .engines.local import Engine, Job
from .quantization import checked_calibration, needs_ranges, quantized, ranges_of

CALIBRATION_ROWS = 8192
_NOTABLE_CLIPPING = 0.01


def calibrate(call: Call, engine: Engine, texts: Iterable[Any]) -> tuple[np.ndarray | None, Iterable[Any]]:
    """Return the int8 ranges, and the texts to read in place of `texts`.

    The sample is spread over the input if that can be indexed, and is otherwise its beginning.
    """
    if call.ranges is not None or not needs_ranges(call.precision):
        return call.ranges, texts
    indexed: Any = getattr(texts, "iloc", texts)
    total = length_of(texts) or 0
    if total > CALIBRATION_ROWS and hasattr(indexed, "__getitem__") and not hasattr(indexed, "__next__"):
        rows = np.linspace(0, total - 1, CALIBRATION_ROWS).astype(int).tolist()
        sample = [checked(indexed[row], row) for row in rows]
    else:
        rest = iter(texts)
        sample = [checked(text, row) for row, text in enumerate(islice(rest, CALIBRATION_ROWS))]
        texts = chain(sample, rest)
    if not sample:
        return None, texts
    return checked_calibration(ranges_of(encode_now(call, engine, sample)), len(sample), call.precision), texts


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
        calibration[0], texts = calibrate(call, engine, texts)
        quantize = Quantizer(call.precision, calibration[0])
        with closing(engine.run(windows_of(texts, call.window_rows, call.first_window_rows), job)) as results:
            for window, vectors in results:
                yield (
                    window.first,
                    np.require(quantize(window, vectors), requirements="O"),
                )  # not a pool's shared memory
