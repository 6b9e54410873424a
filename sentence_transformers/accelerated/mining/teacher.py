"""Scoring the candidates anew with a cross-encoder, the teacher."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from sentence_transformers import CrossEncoder
from torch import nn

from ..distributed import launcher
from ..encoding.collecting import encode_window
from ..encoding.engine_call import EngineCall
from ..encoding.engines.base import create_in_process_engine
from ..encoding.engines.pool import Pool
from ..encoding.runtime import Runtime
from ..jobs.context import JobContext
from ..jobs.model_record import compare_records, record_model
from ..jobs.progress import Advance
from ..readers.batches import in_batches
from ..storage.folder import Folder
from ..utils.compat.upstream import resolve_prompt
from ..utils.fingerprint import lasting_digest
from ..utils.model_settings import is_from_library, settings_of
from ..utils.stored_format import Content
from .candidates import Candidates, CandidateStore
from .texts import TextStore

# A block of pairs is scored between two writes. Its size adapts to the teacher's speed.
_BLOCK_SECONDS = 20
_FIRST_BLOCK_PAIRS = 512
_MOST_BLOCK_PAIRS = 1 << 17
_MOST_BLOCK_GROWTH = 4
_CHARACTERS_PER_CALL = 1 << 25
_PROBED_PAIRS = 16
_RECORD_FILE = "teacher.json"


def check_teacher(teacher: CrossEncoder) -> None:
    """Refuse a cross-encoder that does not give one score for a pair."""
    if teacher.num_labels != 1:
        raise ValueError(
            f"`teacher` gives {teacher.num_labels} scores for a pair, and it must give one. "
            "Name a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2."
        )


def identify_teacher(teacher: CrossEncoder) -> str:
    """Name the teacher in a way that outlasts an upgrade. `record_teacher` covers what this name leaves out."""
    activation = teacher.activation_fn
    activation_name = getattr(activation, "__qualname__", None)
    if not activation_name:  # a module, and not a function
        activation_name = (repr(activation), settings_of(activation))
    prompt = resolve_prompt(teacher, None, None)
    return repr((lasting_digest(teacher), teacher.max_seq_length, activation_name, prompt))


def record_teacher(teacher: CrossEncoder) -> Content:
    """Return the record by which stored scores are known to be this teacher's."""
    return record_model(_logits_call(teacher))


def _logits_call(teacher: CrossEncoder) -> EngineCall:
    return EngineCall.checked(teacher, scoring={"activation_fn": nn.Identity(), "apply_softmax": False})


class _DistinctPassages(NamedTuple):
    """A query's candidates without repeats. A positive that the search has also found is scored once."""

    query: int
    passages: np.ndarray
    places: np.ndarray  # of each candidate in `passages`


@dataclass(frozen=True)
class TeacherStage:
    """Replaces the model's scores of the candidates with a teacher's."""

    context: JobContext
    teacher: CrossEncoder
    texts: TextStore

    def run(self, found: CandidateStore) -> CandidateStore:
        """Score this rank's share of the queries that have no stored scores of this teacher yet."""
        context = self.context
        scored = CandidateStore(found.folder.parent, "scored", [*found.made_of, identify_teacher(self.teacher)])
        context.run_on_main(partial(self._discard_stale_scores, scored))
        own_queries, missing_count = scored.divide_missing(self.texts.summary.queries, context.group)
        with context.progress("Scoring", missing_count, "query") as advance, closing(found.read(own_queries)) as rows:
            self._score_in_blocks(rows, scored, advance)
        return scored

    @property
    def _has_activation(self) -> bool:
        return type(self.teacher.activation_fn) is not nn.Identity

    def _discard_stale_scores(self, scored: CandidateStore) -> None:
        """Remove the stored scores, unless they are this teacher's and hold its logits."""
        folder = Folder(scored.folder)
        stored_record = folder.read_json(_RECORD_FILE)
        record = record_teacher(self.teacher)
        if stored_record is None:
            are_current = not self._has_activation and self._reproduces_scores(scored)
        else:
            are_current = not compare_records(stored_record, record, self.teacher)
        if not are_current:
            scored.clear()
        folder.write_json(_RECORD_FILE, record)

    def _reproduces_scores(self, scored: CandidateStore) -> bool:
        """Try the teacher on one query's scores of format 1, which has no record of its teacher."""
        query_count = self.texts.summary.queries
        done = np.setdiff1d(np.arange(1, query_count + 1), scored.find_missing(query_count))
        with closing(scored.read(done)) as rows:
            row = next(rows, None)
        if row is None:
            return False
        query = self.texts.query(row.query)
        pairs = [(query, self.texts.passage(number)) for number in row.passages[:_PROBED_PAIRS].tolist()]
        logits = encode_window(_logits_call(self.teacher), create_in_process_engine(self.teacher, Runtime()), pairs)
        error = np.linalg.norm(logits - row.scores[:_PROBED_PAIRS])
        return bool(error <= 0.01 * np.linalg.norm(logits))

    def _score_in_blocks(self, rows: Iterator[Candidates], scored: CandidateStore, advance: Advance) -> None:
        block_pairs = float(_FIRST_BLOCK_PAIRS)
        block = _take_block(rows, block_pairs)
        if not block:
            return
        with self._start_workers() as pool:
            while block:
                began = time.monotonic()
                scored.write(self._score_block(block, pool))
                advance(len(block))
                seconds = max(time.monotonic() - began, 1e-3)
                growth = min(_MOST_BLOCK_GROWTH, _BLOCK_SECONDS / seconds)
                block_pairs = min(block_pairs * growth, _MOST_BLOCK_PAIRS)
                block = _take_block(rows, block_pairs)

    @contextmanager
    def _start_workers(self) -> Iterator[dict[str, Any]]:
        accelerator = self.context.accelerator
        if accelerator is None:
            with self.teacher.start_multi_process_pool(self.context.options.devices) as pool:
                yield pool
        else:  # each rank scores its own queries
            self.teacher.to(launcher.device_of(accelerator))
            yield Pool(self.teacher, None, Runtime(), create_in_process_engine(self.teacher, Runtime()))

    def _score_block(self, block: list[Candidates], pool: dict[str, Any]) -> list[Candidates]:
        """Return the rows with the teacher's scores, and with its logits if those are other numbers."""
        distinct = []
        for row in block:
            passages, places = np.unique(row.passages, return_inverse=True)
            distinct.append(_DistinctPassages(row.query, passages, places))

        if not self._has_activation:
            scores_by_row = _split_by_row(self._predict(distinct, pool), distinct)
            return [row._replace(scores=scores) for row, scores in zip(block, scores_by_row)]

        all_logits = self._predict(distinct, pool, activation_fn=nn.Identity())
        if is_from_library(type(self.teacher).predict):
            all_scores = self._activate(all_logits)
        else:  # a subclass may do more to a score than apply the activation function
            all_scores = self._predict(distinct, pool)
        rows = zip(block, _split_by_row(all_scores, distinct), _split_by_row(all_logits, distinct))
        return [row._replace(scores=scores, logits=logits) for row, scores, logits in rows]

    @torch.inference_mode()
    def _activate(self, logits: np.ndarray) -> np.ndarray:
        scores = self.teacher.activation_fn(torch.tensor(logits)[:, None])
        return scores.reshape(-1).float().numpy()

    def _predict(self, rows: list[_DistinctPassages], pool: dict[str, Any], **options: object) -> np.ndarray:
        """Return the teacher's scores of all the rows' pairs, in one array."""
        if self.context.options.batch_size is not None:
            options["batch_size"] = self.context.options.batch_size
        all_scores = []
        for pairs in in_batches(self._read_pairs(rows), 2 * _MOST_BLOCK_PAIRS, _CHARACTERS_PER_CALL):
            predicted = self.teacher.predict(pairs, pool=pool, show_progress_bar=False, **options)
            scores = np.asarray(predicted, np.float32)
            is_finite = np.isfinite(scores)
            if not is_finite.all():
                pair = pairs[int(is_finite.argmin())]
                raise ValueError(f"The teacher's score of {pair!r:.200} is not finite. Name another `teacher`.")
            all_scores.append(scores)
        return np.concatenate(all_scores)

    def _read_pairs(self, rows: list[_DistinctPassages]) -> Iterator[tuple[str, str]]:
        for row in rows:
            query = self.texts.query(row.query)
            for number in row.passages.tolist():
                yield query, self.texts.passage(number)


def _split_by_row(scores: np.ndarray, rows: list[_DistinctPassages]) -> list[np.ndarray]:
    """Turn the scores of all distinct pairs into each row's scores of its candidates."""
    ends = np.cumsum([len(row.passages) for row in rows])
    pieces = np.split(scores, ends[:-1])
    return [piece[row.places] for piece, row in zip(pieces, rows)]


def _take_block(rows: Iterator[Candidates], wanted_pairs: float) -> list[Candidates]:
    """Take whole queries until they have so many candidates."""
    block = []
    pair_count = 0
    for row in rows:
        block.append(row)
        pair_count += len(row.passages)
        if pair_count >= wanted_pairs:
            break
    return block
