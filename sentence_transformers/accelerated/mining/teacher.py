"""Scoring the candidates anew with a cross-encoder."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
from accelerate import Accelerator
from sentence_transformers import CrossEncoder

from ..distributed import launcher
from ..encoding.encoder import Runtime
from ..encoding.engines.pool import Pool, in_process
from ..utils.compat import resolve_prompt
from ..utils.fingerprint import lasting_digest
from ..utils.model_settings import settings_of
from .candidates import Candidates, Results
from .texts import Texts

_SECONDS, _FEWEST_PAIRS, _MOST_PAIRS = 20, 512, 1 << 17  # between two writes


def described(teacher: CrossEncoder) -> str:
    """Check the teacher, and describe what its scores depend on."""
    if teacher.num_labels != 1:
        raise ValueError(f"The teacher gives {teacher.num_labels} scores for a pair. It must give one.")
    activation = teacher.activation_fn
    name = getattr(activation, "__qualname__", None) or (repr(activation), settings_of(activation))
    return repr((lasting_digest(teacher), teacher.max_seq_length, name, resolve_prompt(teacher, None, None)))


@contextmanager
def _pool(teacher: CrossEncoder, devices: Sequence[str] | None, accelerator: Accelerator | None) -> Iterator[Any]:
    if accelerator is None:
        with teacher.start_multi_process_pool(devices) as pool:
            yield pool
    else:  # each rank scores its own queries
        teacher.to(launcher.device_of(accelerator))
        yield Pool(teacher, None, Runtime(), in_process(teacher, Runtime()))


def rescore(
    teacher: CrossEncoder,
    rows: Iterator[Candidates],
    texts: Texts,
    results: Results,
    advance: Callable[[int], object],
    devices: Sequence[str] | None,
    accelerator: Accelerator | None,
    options: dict[str, Any],
) -> None:
    if (first := next(rows, None)) is None:
        return
    size = -(-_FEWEST_PAIRS // len(first.passages))
    block = [first, *islice(rows, size - 1)]
    with _pool(teacher, devices, accelerator) as pool:
        while block:
            began, distinct = time.monotonic(), [np.unique(row.passages, return_inverse=True) for row in block]
            asked = ((texts.query(row.query), passages.tolist()) for row, (passages, _) in zip(block, distinct))
            pairs = [(query, texts.passage(passage)) for query, passages in asked for passage in passages]
            scores = np.asarray(teacher.predict(pairs, pool=pool, show_progress_bar=False, **options), np.float32)
            if not (finite := np.isfinite(scores)).all():
                raise ValueError(f"The teacher's score of {pairs[int(finite.argmin())]!r:.200} is not finite.")
            by_row = np.split(scores, np.cumsum([len(passages) for passages, _ in distinct])[:-1])
            results.write([row._replace(scores=each[back]) for row, each, (_, back) in zip(block, by_row, distinct)])
            advance(len(block))
            growth = min(4, _SECONDS / (time.monotonic() - began), _MOST_PAIRS / len(pairs))
            block = list(islice(rows, size := max(1, int(size * growth))))
