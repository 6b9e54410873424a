"""Scoring the candidates anew with a cross-encoder."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from sentence_transformers import CrossEncoder
from torch import nn

from ..distributed import launcher
from ..encoding.call import Call
from ..encoding.encoder import Runtime
from ..encoding.engines.pool import Pool, in_process
from ..encoding.streaming import encode_now
from ..jobs.model_record import differences, record_of
from ..readers.batches import in_batches
from ..storage.folder import Folder
from ..utils.compat import resolve_prompt
from ..utils.fingerprint import lasting_digest
from ..utils.model_settings import is_from_library, settings_of
from .candidates import Candidates, Results
from .texts import Texts

_SECONDS, _FEWEST_PAIRS, _MOST_PAIRS = 20, 512, 1 << 17  # between two writes
_CHARACTERS = 1 << 25  # in one call of the teacher
_RECORD = "teacher.json"


def described(teacher: CrossEncoder) -> str:
    """Check the teacher, and name it in a way that outlasts an upgrade. `teacher_record` has the rest."""
    if teacher.num_labels != 1:
        raise ValueError(f"The teacher gives {teacher.num_labels} scores for a pair. It must give one.")
    activation = teacher.activation_fn
    name = getattr(activation, "__qualname__", None) or (repr(activation), settings_of(activation))
    return repr((lasting_digest(teacher), teacher.max_seq_length, name, resolve_prompt(teacher, None, None)))


def _logits_call(teacher: CrossEncoder) -> Call:
    return Call.checked(teacher, scoring={"activation_fn": nn.Identity(), "apply_softmax": False})


def teacher_record(teacher: CrossEncoder) -> dict[str, Any]:
    return record_of(_logits_call(teacher))


def _has_activation(teacher: CrossEncoder) -> bool:
    return type(teacher.activation_fn) is not nn.Identity


def keep_own_scores(teacher: CrossEncoder, results: Results, queries: int, texts: Texts) -> None:
    """Remove the stored scores, unless they are this teacher's and hold its logits."""
    folder = Folder(results.folder)
    stored, now = folder.read_json(_RECORD), teacher_record(teacher)
    if stored is None:
        are_own = not _has_activation(teacher) and _gives_stored_scores(teacher, results, queries, texts)
    else:
        are_own = not differences(stored, now, teacher)
    if not are_own:
        results.clear()
    folder.write_json(_RECORD, now)


def _gives_stored_scores(teacher: CrossEncoder, results: Results, queries: int, texts: Texts) -> bool:
    """Try the teacher on one query's scores of format 1, which has no record of it."""
    done = np.setdiff1d(np.arange(1, queries + 1), results.missing(queries))
    with closing(results.of_queries(done)) as rows:
        row = next(rows, None)
    if row is None:
        return False
    pairs = [(texts.query(row.query), texts.passage(passage)) for passage in row.passages[:16].tolist()]
    scores = encode_now(_logits_call(teacher), in_process(teacher, Runtime()), pairs)
    return bool(np.linalg.norm(scores - row.scores[:16]) <= 0.01 * np.linalg.norm(scores))


@dataclass(frozen=True)
class Rescoring:
    teacher: CrossEncoder
    devices: Sequence[str] | None
    accelerator: Accelerator | None
    options: dict[str, Any]  # for `predict`

    def run(self, rows: Iterator[Candidates], texts: Texts, results: Results, advance: Callable[[int], object]) -> None:
        size = float(_FEWEST_PAIRS)
        block = _take(rows, size)
        if not block:
            return
        with self._pool() as pool:
            while block:
                began = time.monotonic()
                results.write(self._rescored(block, texts, pool))
                advance(len(block))
                seconds = max(time.monotonic() - began, 1e-3)
                size = min(size * min(4, _SECONDS / seconds), _MOST_PAIRS)
                block = _take(rows, size)

    @contextmanager
    def _pool(self) -> Iterator[Any]:
        if self.accelerator is None:
            with self.teacher.start_multi_process_pool(self.devices) as pool:
                yield pool
        else:  # each rank scores its own queries
            self.teacher.to(launcher.device_of(self.accelerator))
            yield Pool(self.teacher, None, Runtime(), in_process(self.teacher, Runtime()))

    def _rescored(self, block: list[Candidates], texts: Texts, pool: Any) -> list[Candidates]:
        distinct = [np.unique(row.passages, return_inverse=True) for row in block]
        ends = np.cumsum([len(passages) for passages, _ in distinct])[:-1]

        def pairs() -> Iterator[tuple[str, str]]:
            for row, (passages, _) in zip(block, distinct):
                query = texts.query(row.query)
                yield from ((query, texts.passage(passage)) for passage in passages.tolist())

        def by_row(values: np.ndarray) -> list[np.ndarray]:
            return [own[places] for own, (_, places) in zip(np.split(values, ends), distinct)]

        if not _has_activation(self.teacher):
            scores = self._predict(pairs(), pool)
            return [row._replace(scores=own) for row, own in zip(block, by_row(scores))]
        logits = self._predict(pairs(), pool, activation_fn=nn.Identity())
        if is_from_library(type(self.teacher).predict):
            with torch.inference_mode():
                scores = self.teacher.activation_fn(torch.tensor(logits)[:, None]).reshape(-1).float().numpy()
        else:  # a subclass may do more to a score than apply the activation function
            scores = self._predict(pairs(), pool)
        return [row._replace(scores=own, logits=raw) for row, own, raw in zip(block, by_row(scores), by_row(logits))]

    def _predict(self, pairs: Iterable[tuple[str, str]], pool: Any, **options: Any) -> np.ndarray:
        found = []
        for batch in in_batches(pairs, 2 * _MOST_PAIRS, _CHARACTERS):
            predicted = self.teacher.predict(batch, pool=pool, show_progress_bar=False, **self.options, **options)
            scores = np.asarray(predicted, np.float32)
            finite = np.isfinite(scores)
            if not finite.all():
                raise ValueError(f"The teacher's score of {batch[int(finite.argmin())]!r:.200} is not finite.")
            found.append(scores)
        return np.concatenate(found)


def _take(rows: Iterator[Candidates], pairs: float) -> list[Candidates]:
    """Take whole queries until they have so many candidates."""
    block = []
    for row in rows:
        block.append(row)
        pairs -= len(row.passages)
        if pairs <= 0:
            break
    return block
