"""Ranking a `RetrievalSet`'s passages with a model, as a search of the corpus job's vectors would, and scoring that."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, islice
from statistics import fmean
from typing import Any, Literal

import numpy as np
import torch
from accelerate import Accelerator
from sentence_transformers.base.model import BaseModel
from torch import Tensor

from ..corpus.calibration import CalibrationSample, calibrate_ranges
from ..corpus.chunking.splitter import Splitter
from ..corpus.options import VectorOptions
from ..corpus.vector_kinds import vector_kind_of
from ..corpus.vectors import VectorConverter, build_call, build_splitter, prompt_of, restore_floats, window_rows_of
from ..encoding.engine_call import EngineCall
from ..encoding.outputs import Encoded, concatenate
from ..encoding.quantization import needs_ranges
from ..encoding.runtime_check.choice import announce
from ..encoding.runtime_check.sample import spread_candidates
from ..encoding.settling import choose_for_calls
from ..readers.batches import in_batches
from ..readers.pairs.text_forms import without_prompt
from .metrics import DEEPEST
from .nearest import NearestPassages
from .passage_table import PassageTable
from .rankings import Rankings
from .retrieval_set import RetrievalSet
from .similarity import Prepared, similarity_of

_PASSAGES_AT_ONCE = 4096


@dataclass(frozen=True)
class RetrievalScores:
    """How a model did on a set of queries."""

    by_query: dict[str, list[float]]  # for each metric; the queries without a relevant passage come last
    texts_a_second: float  # of distinct passages, or of whole documents where they are split
    runtime: str  # that was really used
    prompts: dict[str, str]  # by role

    def means(self) -> dict[str, float]:
        return {metric: fmean(scores) for metric, scores in self.by_query.items()}


@dataclass(frozen=True)
class RetrievalScorer:
    """Scores a model by its own similarity, with a pool of its workers or with the ranks of an accelerator.

    `options` say how the passages are split and stored. Queries stay in float32, as in `search_corpus`.
    """

    model: BaseModel
    prompts: Mapping[str, str | None]  # by role; None is the model's own
    pool: dict[str, Any]
    accelerator: Accelerator | None = None
    options: VectorOptions = field(default_factory=VectorOptions)
    runtime: str | None = None  # of each call
    show_progress_bar: bool = False

    def score(self, retrieval_set: RetrievalSet) -> RetrievalScores:
        """Return each query's metrics. As in BEIR, a passage with the query's own id competes only if relevant."""
        rankings = self.rank(retrieval_set)
        return RetrievalScores(rankings.score(), rankings.texts_a_second, rankings.runtime, rankings.prompts)

    def rank(self, retrieval_set: RetrievalSet) -> Rankings:
        """Return each query's best passages."""
        (rankings,) = self.rank_at_sizes(retrieval_set, [None])
        return rankings

    def rank_at_sizes(self, retrieval_set: RetrievalSet, sizes: Sequence[int | None]) -> list[Rankings]:
        """Encode the texts once, and rank by each number of first dimensions. None stands for the whole vectors."""
        if not retrieval_set.has_ids:
            retrieval_set = retrieval_set.with_ids_from_words()
        table = PassageTable(retrieval_set)
        distinct_count = int(table.is_first.sum())
        query_call, passage_call = self._build_calls(retrieval_set)
        splitter = build_splitter(passage_call, self.options)
        read_passages = partial(_read_passage_texts, retrieval_set, table, prompt_of(passage_call), splitter)
        ranges = _calibrate(passage_call, read_passages()) if needs_ranges(self.options.precision) else None

        similarity = similarity_of(self.model, keeps_ties=True)
        query_texts = [without_prompt(query, prompt_of(query_call)) for query in retrieval_set.queries]
        queries = concatenate([vectors for _, vectors in _encode(query_call, enumerate(query_texts), "float32")])

        def prepare(vectors: Encoded, size: int | None) -> Prepared:
            return similarity.prepare_encoded(vectors if size is None else np.asarray(vectors)[:, :size])

        # One more than are scored makes up for the passage with the query's own id.
        searches = [
            NearestPassages(prepare(queries, size), DEEPEST + 1, similarity, breaks_ties=True) for size in sizes
        ]
        began = time.perf_counter()
        total = distinct_count if splitter is None else None
        blocks = _encode(passage_call, read_passages(), self.options.dtype, ranges, total)
        for rows, vectors in blocks if splitter is None else _with_whole_documents(blocks):
            distinct_rows, owners = np.unique(rows, return_inverse=True)
            numbers, copies = table.with_copies(distinct_rows)
            for size, nearest in zip(sizes, searches):
                nearest.add(numbers, prepare(vectors, size), partial(_score_passages, owners, copies))

        speed = distinct_count / (time.perf_counter() - began)
        prompts = {"query": prompt_of(query_call), "document": prompt_of(passage_call)}
        runtime = passage_call.runtime_name
        return [Rankings(retrieval_set, table, nearest.ids(), speed, runtime, prompts) for nearest in searches]

    def _build_calls(self, retrieval_set: RetrievalSet) -> tuple[EngineCall, EngineCall]:
        """Return the calls for the queries and for the passages, which run in the same precision."""
        query_call = self._build_call("query", replace(self.options, dtype="float32"))
        passage_call = self._build_call("document", self.options)
        passages = [text for _, text in islice(retrieval_set.read_passages(), _PASSAGES_AT_ONCE)]
        samples = [(passage_call, spread_candidates(passages)), (query_call, spread_candidates(retrieval_set.queries))]
        with passage_call.engine() as engine:
            choice = choose_for_calls(engine, samples)
        announce(self.model, choice)
        return query_call.with_runtime(choice), passage_call.with_runtime(choice)

    def _build_call(self, role: Literal["query", "document"], options: VectorOptions) -> EngineCall:
        options = replace(options, encode_as=role, prompt=self.prompts[role])
        call = build_call(self.model, self.pool, options, self.accelerator, runtime=self.runtime)
        return replace(call, show_progress_bar=self.show_progress_bar)


def _read_passage_texts(
    retrieval_set: RetrievalSet, table: PassageTable, prompt: str, splitter: Splitter | None
) -> Iterator[tuple[int, str]]:
    """Yield each text to encode, with the row of the passage that it is, or is a chunk of."""
    all_passages = enumerate(without_prompt(text, prompt) for _, text in retrieval_set.read_passages())
    passages = compress(all_passages, table.is_first)
    if splitter is None:
        yield from passages
        return
    for batch in in_batches(passages, _PASSAGES_AT_ONCE):
        for (row, text), spans in zip(batch, splitter.split([text for _, text in batch])):
            for start, end in spans:
                yield row, text[start:end]


def _calibrate(call: EngineCall, texts: Iterable[tuple[int, str]]) -> np.ndarray:
    """Return the int8 ranges that the corpus job would find."""
    sample = CalibrationSample()
    for batch in in_batches(texts, _PASSAGES_AT_ONCE):
        sample.add(text for _, text in batch)
    with call.engine() as engine:
        return calibrate_ranges(call, engine, sample)


def _encode(
    call: EngineCall,
    texts: Iterable[tuple[int, str]],
    dtype: str,
    ranges: np.ndarray | None = None,
    total: int | None = None,
) -> Iterator[tuple[np.ndarray, Encoded]]:
    """Yield the rows of some texts, and their vectors as they come back from being stored in `dtype`."""
    kind = vector_kind_of(call.model)
    convert = VectorConverter(kind, dtype, ranges, warns_of_clipping=False)
    waiting_rows = deque[int]()

    def read_texts() -> Iterator[str]:
        for row, text in texts:
            waiting_rows.append(row)
            yield text

    windows = call.windows(read_texts(), window_rows_of(call), call.first_window_rows)
    with call.engine() as engine, call.job(total) as job, closing(engine.run(windows, job)) as results:
        for window, vectors in results:
            dimensions = kind.values(vectors[:1]).shape[-1]
            restore = partial(restore_floats, dtype=dtype, ranges=ranges, dimensions=dimensions)
            rows = np.array([waiting_rows.popleft() for _ in window.texts])
            yield rows, kind.map_values(convert(window, vectors), restore)


def _with_whole_documents(blocks: Iterable[tuple[np.ndarray, Encoded]]) -> Iterator[tuple[np.ndarray, Encoded]]:
    """Regroup blocks of chunks, so that all of a document's chunks are in one block."""
    held = None
    for rows, vectors in blocks:
        if held is not None:
            rows = np.concatenate([held[0], rows])
            vectors = concatenate([held[1], vectors])
        last_start = int(rows.searchsorted(rows[-1]))
        if last_start > 0:
            yield rows[:last_start], vectors[:last_start]
        held = (rows[last_start:], vectors[last_start:])
    if held is not None:
        yield held


def _score_passages(owners: np.ndarray, copies: np.ndarray, scores: Tensor) -> Tensor:
    """Give each passage the score of its best chunk, and then each of its copies the same."""
    places = torch.from_numpy(owners).expand_as(scores)
    best = scores.new_full((len(scores), int(owners.max()) + 1), -torch.inf).scatter_reduce(1, places, scores, "amax")
    return best[:, torch.from_numpy(copies)]
