"""Finding each query's nearest passages, with one block of queries and one of passages in memory at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import Tensor

from ..corpus.state import latest
from ..readers.column_types import EMBEDDING, ID, vectors_of
from ..storage.folder import Folder
from .candidates import Candidates, Results
from .similarity import Similarity
from .texts import Texts

Block = tuple[np.ndarray, np.ndarray]  # ids and vectors
_PASSAGES, _SCORES = 16_384, 1 << 23  # at a time; a GPU takes 16 times the scores
_PRODUCTS = 1 << 42  # in a block of queries: about a minute of a CPU
_VALUES, _CANDIDATES = 1 << 24, 1 << 20  # the most in a block of vectors, and of a block of queries


class Vectors:
    """The output of a corpus job."""

    def __init__(self, folder: Path) -> None:
        state = latest(Folder(folder))
        assert state is not None and state.record.width
        self._files = [folder / name for name in sorted(state.files)]
        self.tag, self.width, self.count = state.tag, state.record.width, sum(state.files.values())

    def blocks(self, rows: int = _PASSAGES, wanted: np.ndarray | None = None) -> Iterator[Block]:
        rows = min(rows, max(1, _VALUES // self.width))
        held: list[Block] = []
        for path in self._files:
            with pq.ParquetFile(path) as file:
                for batch in file.iter_batches(min(rows, 2048), columns=[ID, EMBEDDING], use_threads=False):
                    batch = batch if wanted is None else batch.filter(np.isin(batch[ID].to_numpy(), wanted))
                    if len(batch):
                        held.append((batch[ID].to_numpy(), vectors_of(batch[EMBEDDING])))
                    if sum(len(ids) for ids, _ in held) >= rows:
                        yield _joined(held)
        if held:
            yield _joined(held)


def _joined(held: list[Block]) -> Block:
    ids, vectors = map(np.concatenate, zip(*held))
    held.clear()
    return ids, vectors


class Nearest:
    """Keeps each query's `k` best of the passages that it has been shown."""

    def __init__(self, queries: Tensor, k: int, similarity: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._queries, self._similarity = queries, similarity
        self._scores = queries.new_full((len(queries), k), -torch.inf)
        self._ids = torch.full_like(self._scores, -1, dtype=torch.int64)

    def add(self, ids: np.ndarray, passages: Tensor) -> None:
        k, numbers = self._ids.shape[1], torch.from_numpy(ids).to(passages.device)
        step = max(1, _SCORES * (1 if passages.is_cpu else 16) // len(ids))
        for rows in (slice(start, start + step) for start in range(0, len(self._queries), step)):
            scores, places = self._similarity(self._queries[rows], passages).topk(min(k, len(ids)), sorted=False)
            self._scores[rows], best = torch.cat([self._scores[rows], scores], dim=1).topk(k)
            self._ids[rows] = torch.cat([self._ids[rows], numbers[places]], dim=1).gather(1, best)

    def result(self) -> Block:
        """Return the ids, best first and -1 where there is none, and their scores."""
        return self._ids.cpu().numpy(), self._scores.cpu().numpy()


class _Chosen:
    """Scores a list of passages for each query, as the passages go by."""

    def __init__(self, queries: Tensor, lists: Sequence[Sequence[int]], similarity: Callable[..., Tensor]) -> None:
        self._queries, self._similarity, self._sizes = queries, similarity, list(map(len, lists))
        ids, self._rows = np.concatenate(lists).astype(np.int64), np.repeat(np.arange(len(lists)), self._sizes)
        self._order, self._sorted, self._scores = ids.argsort(), np.sort(ids), np.full(len(ids), np.nan, np.float32)

    def add(self, ids: np.ndarray, passages: Tensor) -> None:
        first = self._sorted.searchsorted(ids)
        uses = self._sorted.searchsorted(ids, "right") - first
        places = np.repeat(np.arange(len(ids)), uses)
        pairs = self._order[np.arange(len(places)) + (first - uses.cumsum() + uses)[places]]
        step = max(1, _VALUES // 4 // passages.shape[1])
        for some in (slice(start, start + step) for start in range(0, len(pairs), step)):
            sides = (self._queries, self._rows[pairs[some]]), (passages, places[some])
            vectors = (side[torch.from_numpy(rows).to(side.device)] for side, rows in sides)
            self._scores[pairs[some]] = self._similarity(*vectors).cpu().numpy()

    def result(self) -> list[np.ndarray]:
        return np.split(self._scores, np.cumsum(self._sizes)[:-1])


@dataclass(frozen=True)
class Search:
    """Finds and scores candidates. With a FAISS `index`, its finds get their exact scores."""

    similarity: Similarity
    queries: Vectors
    passages: Vectors
    depths: np.ndarray  # how many passages to find for each query, from query 1 on
    index: Any
    devices: Sequence[torch.device]

    def run(self, wanted: np.ndarray, texts: Texts, results: Results, advance: Callable[[int], object]) -> None:
        """Write the candidates of the `wanted` queries. Those that need far more are searched apart from the others."""
        doublings = np.log2(self._depths_of(wanted) / min(self.depths.min(), self.passages.count)).astype(int)
        each_device = len(self.devices)
        with ThreadPoolExecutor(each_device) as threads:
            for alike in (wanted[doublings == number] for number in np.unique(doublings)):
                blocks = self.queries.blocks(self._block_rows(alike), alike)
                while some := list(islice(blocks, each_device)):
                    known = [list(map(texts.scored_with, ids.tolist())) for ids, _ in some]
                    for done in (map if each_device == 1 else threads.map)(self._of_block, some, known, self.devices):
                        results.write(done)
                        advance(len(done))

    def _depths_of(self, queries: np.ndarray) -> np.ndarray:
        return np.minimum(self.depths[queries - 1], self.passages.count)

    def _block_rows(self, queries: np.ndarray) -> int:
        faster = 1 if self.devices[0].type == "cpu" and self.index is None else 4
        by_time = int(np.clip(_PRODUCTS // (self.passages.count * self.passages.width), 512, 8192)) * faster
        by_memory = _CANDIDATES // int(self._depths_of(queries).max())
        return max(1, min(by_time, by_memory, -(-len(queries) // len(self.devices))))

    def _of_block(self, block: Block, known: list[list[int]], device: torch.device) -> list[Candidates]:
        numbers, depths = block[0], self._depths_of(block[0])
        queries = self.similarity.prepared(torch.from_numpy(block[1]).to(device))
        if self.index is None:
            nearest = Nearest(queries, int(depths.max()), self.similarity.matrix)
            chosen = _Chosen(queries, known, self.similarity.pairwise)
            self._show_passages([nearest, chosen], device)
            best, best_scores = nearest.result()
            found = [ids[:depth] for ids, depth in zip(best, depths)]
            scores = [
                np.concatenate([own[:depth], more]) for own, depth, more in zip(best_scores, depths, chosen.result())
            ]
        else:
            best = self.index.search(block[1], int(depths.max()))[1]
            found = [ids[ids >= 0][:depth] for ids, depth in zip(best, depths)]
            chosen = _Chosen(queries, [[*ids, *more] for ids, more in zip(found, known)], self.similarity.pairwise)
            self._show_passages([chosen], device)
            scores = chosen.result()
        rows = zip(numbers.tolist(), found, known, scores)
        return [Candidates(query, len(ids), np.concatenate([ids, more]), values) for query, ids, more, values in rows]

    def _show_passages(self, collectors: Sequence[Nearest | _Chosen], device: torch.device) -> None:
        for ids, vectors in self.passages.blocks():
            passages = self.similarity.prepared(torch.from_numpy(vectors).to(device))
            for collector in collectors:
                collector.add(ids, passages)
