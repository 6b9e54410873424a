"""Finding each query's nearest passages, with one block of queries and one of passages in memory at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import Tensor

from ..corpus.columns import EMBEDDING, ID, vectors_of
from ..corpus.state import latest
from ..corpus.storage import Folder
from .candidates import Candidates, Results
from .texts import Links, Texts

Block = tuple[np.ndarray, np.ndarray]  # ids and vectors
_PASSAGES, _SCORES = 16_384, 1 << 23  # at a time; a GPU takes 16 times the scores
_PRODUCTS = 1 << 42  # in a block of queries: about a minute of a CPU


class Vectors:
    """The output of a corpus job."""

    def __init__(self, folder: Path) -> None:
        state = latest(Folder(folder))
        assert state is not None and state.record.width
        self._files = [folder / name for name in sorted(state.files)]
        self.tag, self.width, self.count = state.tag, state.record.width, sum(state.files.values())

    def blocks(self, rows: int = _PASSAGES, wanted: np.ndarray | None = None) -> Iterator[Block]:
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
        for some in (slice(start, start + _PASSAGES) for start in range(0, len(pairs), _PASSAGES)):
            sides = (self._queries, self._rows[pairs[some]]), (passages, places[some])
            vectors = (side[torch.from_numpy(rows).to(side.device)] for side, rows in sides)
            self._scores[pairs[some]] = self._similarity(*vectors).cpu().numpy()

    def result(self) -> list[np.ndarray]:
        return np.split(self._scores, np.cumsum(self._sizes)[:-1])


def similarity_of(model: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the model's similarity for unit vectors."""
    is_product = model.similarity_fn_name in ("cosine", "dot")
    return (lambda queries, passages: queries @ passages.T) if is_product else model.similarity


def search(
    model: Any,
    queries: Vectors,
    passages: Vectors,
    wanted: np.ndarray,
    k: int,
    index: Any,
    devices: Sequence[torch.device],
    texts: Texts,
    results: Results,
    advance: Callable[[int], object],
) -> None:
    """Write the candidates of the `wanted` queries. With a FAISS `index`, its finds get their exact scores."""

    def of_block(block: Block, links: list[Links], device: torch.device) -> list[Candidates]:
        vectors, known = torch.from_numpy(block[1]).to(device), [each.positives + each.given for each in links]
        nearest = Nearest(vectors, k, similarity_of(model)) if index is None else None
        found = [] if index is None else [ids[ids >= 0].tolist() for ids in index.search(block[1], k)[1]]
        chosen = _Chosen(vectors, [a + b for a, b in zip(found, known)] or known, model.similarity_pairwise)
        for ids, some in passages.blocks():
            on_device = torch.from_numpy(some).to(device)
            for each in (chosen,) if nearest is None else (nearest, chosen):
                each.add(ids, on_device)
        scores = chosen.result()
        if nearest is not None:
            best, best_scores = nearest.result()
            found, scores = best.tolist(), list(map(np.concatenate, zip(best_scores, scores)))
        rows = zip(block[0].tolist(), found, known, scores)
        return [Candidates(query, len(ids), np.array(ids + more), values) for query, ids, more, values in rows]

    k, faster = min(k, passages.count), 1 if devices[0].type == "cpu" and index is None else 4
    rows = int(np.clip(_PRODUCTS // (passages.count * passages.width), 512, 8192)) * faster
    blocks = queries.blocks(max(1, min(rows, -(-len(wanted) // len(devices)))), wanted)
    with ThreadPoolExecutor(len(devices)) as threads:
        while len(wanted) and (some := list(islice(blocks, len(devices)))):
            links = [list(map(texts.links, ids.tolist())) for ids, _ in some]
            for done in (map if len(devices) == 1 else threads.map)(of_block, some, links, devices):
                results.write(done)
                advance(len(done))
