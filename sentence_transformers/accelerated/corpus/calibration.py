"""The int8 ranges of a corpus: from a sample of all its documents, however they are sorted and divided."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ..encoding.call import Call
from ..encoding.engines.local import Engine
from ..encoding.quantization import ranges_of
from ..encoding.streaming import CALIBRATION_ROWS, encode_now
from ..readers.column_types import FINGERPRINT
from ..readers.documents import DocumentReader, Documents
from ..readers.shards import Shard

_LONGEST, _CHARACTERS = 1 << 14, 1 << 25  # of a text in the sample, and of all
_SHARDS = 64  # that a task reads for a sample of the other tasks' documents
_CHECKED_ROWS = 256
_LARGE_ERROR = 0.14  # of a vector's length, which is a cosine of 0.99 to the vector before clipping
_MOST_MISFITS = 0.05


class Sample:
    """The texts with the lowest hashes, which are the same in whichever order and shares the documents come."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._bound = "g"  # the lowest hash that has been dropped
        self._characters = 0

    def add(self, documents: Documents) -> None:
        for fingerprint, text in zip(documents.table[FINGERPRINT].to_pylist(), documents.texts):
            if fingerprint < self._bound:
                self._texts[fingerprint[:32]] = text[:_LONGEST]
                self._characters += min(len(text), _LONGEST)
        if len(self._texts) > 2 * CALIBRATION_ROWS or self._characters > _CHARACTERS + _CHARACTERS // 4:
            self._trim()

    def _trim(self) -> None:
        kept: dict[str, str] = {}
        self._characters = 0
        for key in sorted(key for key in self._texts if key < self._bound):
            if len(kept) == CALIBRATION_ROWS or self._characters >= _CHARACTERS:
                self._bound = key
                break
            kept[key] = self._texts[key]
            self._characters += len(kept[key])
        self._texts = kept

    def texts(self) -> list[str]:
        self._trim()
        return list(self._texts.values())

    @classmethod
    def merged(cls, samples: Iterable[Sample]) -> Sample:
        whole = cls()
        for sample in samples:
            whole._texts |= sample._texts
            whole._bound = min(whole._bound, sample._bound)
        whole._trim()
        return whole

    @classmethod
    def of_shards(cls, shards: Sequence[Shard], reader: DocumentReader) -> Sample:
        """Read shards all over the corpus, the first and the last among them. Their own tasks report the faults."""
        count = len(shards) if shards[0].is_dataset else min(len(shards), _SHARDS)
        chosen = set(np.linspace(0, len(shards) - 1, count).round().astype(int).tolist())
        others = np.random.default_rng(0).permutation(sorted(set(range(len(shards))) - chosen)).tolist()
        sample = cls()
        for number in (*chosen, *others):
            if number in chosen or len(sample._texts) < CALIBRATION_ROWS:  # many small shards
                for documents in reader.documents(shards[number], lambda _: None):
                    sample.add(documents)
        return sample


def calibrated(call: Call, engine: Engine, sample: Sample) -> np.ndarray:
    ranges = ranges_of(encode_now(call, engine, sample.texts()))
    if np.max(ranges[1] - ranges[0]) <= 1e-5 * np.max(np.abs(ranges)):
        advice = "Give it more documents, or use --dtype float16 (dtype='float16')."
        raise ValueError(f"Cannot compute {call.precision} ranges from a single embedding, or copies of one. {advice}")
    return ranges


def ranges_fit(call: Call, engine: Engine, sample: Sample, ranges: np.ndarray) -> bool:
    """Whether clipping to the ranges leaves nearly all of a corpus's vectors as good as unchanged."""
    vectors = encode_now(call, engine, sample.texts()[:_CHECKED_ROWS]).astype(np.float32)
    errors = np.linalg.norm(vectors - np.clip(vectors, *ranges), axis=1)
    return bool(np.mean(errors > _LARGE_ERROR * np.linalg.norm(vectors, axis=1)) <= _MOST_MISFITS)
