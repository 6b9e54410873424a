"""Scoring a block of queries against passages that go by in blocks, so that no corpus has to fit in memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .embedding import MOST_BLOCK_VALUES
from .similarity import Similarity

_CPU_SCORES_AT_ONCE = 1 << 23
_GPU_SCORES_AT_ONCE = 1 << 27


class NearestPassages:
    """Keeps each query's `k` best of the passages that it has been shown."""

    def __init__(self, queries: Tensor, k: int, similarity: Similarity) -> None:
        self._queries = queries
        self._k = k
        self._similarity = similarity
        self._scores = queries.new_full((len(queries), k), -torch.inf)
        self._ids = torch.full_like(self._scores, -1, dtype=torch.int64)

    def add(self, ids: np.ndarray, passages: Tensor) -> None:
        passage_ids = torch.from_numpy(ids).to(passages.device)
        scores_at_once = _CPU_SCORES_AT_ONCE if passages.is_cpu else _GPU_SCORES_AT_ONCE
        step = max(1, scores_at_once // len(ids))
        for start in range(0, len(self._queries), step):
            self._keep_best(slice(start, start + step), passage_ids, passages)

    def _keep_best(self, rows: slice, passage_ids: Tensor, passages: Tensor) -> None:
        all_scores = self._similarity.score_all(self._queries[rows], passages)
        new_scores, new_places = all_scores.topk(min(self._k, len(passages)), sorted=False)
        scores = torch.cat([self._scores[rows], new_scores], dim=1)
        ids = torch.cat([self._ids[rows], passage_ids[new_places]], dim=1)
        best_scores, best_places = scores.topk(self._k)
        self._scores[rows] = best_scores
        self._ids[rows] = ids.gather(1, best_places)

    def ids(self) -> np.ndarray:
        """Return a row of passages for each query, best first. Where there are too few, the rest is -1."""
        return self._ids.cpu().numpy()

    def scores(self) -> np.ndarray:
        return self._scores.cpu().numpy()


class ListedPassages:
    """Scores a given list of passages for each query. A pair is one entry of one query's list."""

    def __init__(self, queries: Tensor, lists: Sequence[Sequence[int]], similarity: Similarity) -> None:
        self._queries = queries
        self._similarity = similarity
        self._list_lengths = [len(passages) for passages in lists]
        passage_of_pair = np.concatenate(lists).astype(np.int64)
        self._query_of_pair = np.repeat(np.arange(len(lists)), self._list_lengths)
        self._pairs_by_passage = passage_of_pair.argsort()
        self._sorted_passages = passage_of_pair[self._pairs_by_passage]
        self._scores = np.full(len(passage_of_pair), np.nan, np.float32)

    def add(self, ids: np.ndarray, passages: Tensor) -> None:
        pairs, passage_rows = self._find_pairs(ids)
        step = max(1, MOST_BLOCK_VALUES // 4 // passages.shape[1])
        for start in range(0, len(pairs), step):
            some_pairs = pairs[start : start + step]
            query_vectors = _take_rows(self._queries, self._query_of_pair[some_pairs])
            passage_vectors = _take_rows(passages, passage_rows[start : start + step])
            self._scores[some_pairs] = self._similarity.score_pairs(query_vectors, passage_vectors).cpu().numpy()

    def _find_pairs(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs whose passage is among `ids`, and for each pair where in `ids` its passage is."""
        # In the sorted order, the pairs of one passage form a run.
        run_starts = self._sorted_passages.searchsorted(ids, "left")
        run_lengths = self._sorted_passages.searchsorted(ids, "right") - run_starts
        passage_rows = np.repeat(np.arange(len(ids)), run_lengths)
        pairs_before_run = run_lengths.cumsum() - run_lengths
        places_in_run = np.arange(len(passage_rows)) - pairs_before_run[passage_rows]
        return self._pairs_by_passage[run_starts[passage_rows] + places_in_run], passage_rows

    def scores(self) -> list[np.ndarray]:
        """Return the scores of each query's list."""
        ends = np.cumsum(self._list_lengths)
        return np.split(self._scores, ends[:-1])


def _take_rows(vectors: Tensor, rows: np.ndarray) -> Tensor:
    return vectors[torch.from_numpy(rows).to(vectors.device)]
