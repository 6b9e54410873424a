"""nDCG@10 on a BEIR folder or on held-out queries. The passages are read and embedded as a stream."""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from ..corpus.documents import joined_text
from ..corpus.tables import Fault, as_list, refuse
from ..mining.inputs import Pair, Reading
from ..mining.search import Nearest, similarity_of
from ..utils.hashing import digest_items, item_id

_CUT = 10
_FEWEST_QUERIES, _MOST_HELD_OUT, _MOST_OTHER_PASSAGES = 20, 1000, 10_000


@dataclass(frozen=True)
class Task:
    queries: list[str]
    gains: list[dict[str, float]]  # of each query's relevant passages, by id
    passages: Callable[[], Iterable[tuple[str, str]]]  # ids and texts
    has_ids: bool = True  # else a passage is its own id, and one that is the query itself does not compete

    def digest(self) -> str:
        gains = repr([sorted(each.items()) for each in self.gains])
        return digest_items([self.queries, gains, digest_items(self.passages())])

    def scores(self, model: Any, pool: Any, **options: Any) -> list[float]:
        """Return each query's nDCG@10."""

        def encode(texts: Iterable[str], encode_as: str) -> Iterator[tuple[int, np.ndarray]]:
            for first, vectors in model.encode_chunks(
                texts, pool, encode_as=encode_as, normalize_embeddings=True, **options
            ):
                if not np.isfinite(vectors).all():
                    raise ValueError(
                        "The model's vectors are not finite. If training diverged, lower --learning-rate "
                        "and --embedding-learning-rate."
                    )
                yield first, vectors

        queries = np.concatenate([vectors for _, vectors in encode(self.queries, encode_as="query")])
        nearest = Nearest(torch.from_numpy(queries), _CUT + 1, similarity_of(model))
        relevant, ids = {name for each in self.gains for name in each} | {*self.queries}, dict[int, str]()

        def texts() -> Iterator[str]:
            for row, (name, text) in enumerate(self.passages()):
                if name in relevant:
                    ids[row] = name
                yield text

        for first, vectors in encode(texts(), encode_as="document"):
            nearest.add(np.arange(first, first + len(vectors)), torch.from_numpy(np.array(vectors)))
        if not {*ids.values()} & {name for each in self.gains for name in each}:
            raise ValueError("No passage that the qrels call relevant is in the corpus. Check their ids.")
        if repeated := [name for name, count in Counter(ids.values()).items() if count > 1]:
            raise ValueError(f"The corpus has the id {repeated[0]!r:.80} more than once.")
        found = []
        for query, gains, rows in zip(self.queries, self.gains, nearest.result()[0].tolist()):
            names = [name for name in map(ids.get, rows) if self.has_ids or name != query or name in gains]
            ranked = [0.0 if name is None else gains.get(name, 0.0) for name in names]
            found.append(_discounted(ranked) / _discounted(sorted(gains.values(), reverse=True)))
        return found


def _discounted(gains: Sequence[float]) -> float:
    return sum(gain / math.log2(rank + 2) for rank, gain in enumerate(gains[:_CUT]))


def standard_error(differences: Sequence[float]) -> float:
    mean = fmean(differences)
    return math.sqrt(fmean((each - mean) ** 2 for each in differences) / max(1, len(differences) - 1))


def held_out(pairs: Callable[[], Iterable[Pair]]) -> Task:
    """Choose a tenth of the queries by their hashes, to be searched for among their own and other passages."""
    hashes = np.unique(np.fromiter((item_id(pair.query) for pair in pairs()), np.int64))
    if len(hashes) < _FEWEST_QUERIES:
        raise ValueError(
            f"{len(hashes)} queries are too few to hold some out. Give {_FEWEST_QUERIES} or more, or --eval."
        )
    last = hashes[min(len(hashes) // 10, _MOST_HELD_OUT) - 1]
    gains, others = defaultdict[str, dict[str, float]](dict), set[str]()
    for pair in pairs():
        if item_id(pair.query) <= last:
            gains[pair.query][pair.positive] = 1.0
        others.update([pair.positive, *pair.negatives])
        if len(others) > 2 * _MOST_OTHER_PASSAGES:
            others = set(heapq.nsmallest(_MOST_OTHER_PASSAGES, others, item_id))
    texts = sorted({*heapq.nsmallest(_MOST_OTHER_PASSAGES, others, item_id)}.union(*gains.values()))
    return Task(list(gains), list(gains.values()), partial(_own_ids, texts), has_ids=False)


def _own_ids(texts: list[str]) -> Iterator[tuple[str, str]]:
    return zip(texts, texts)


def beir(folder: Path) -> Task:
    """Read `corpus.jsonl`, `queries.jsonl`, and the qrels of the test or else the dev split."""
    corpus, queries = (_file(folder, f"{name}.jsonl") for name in ("corpus", "queries"))
    gains = defaultdict[str, dict[str, float]](dict)
    qrels = _file(folder, "qrels.tsv", "qrels/test.tsv", "qrels/dev.tsv")
    for query, passage, gain in _rows(qrels, ["query-id", "corpus-id", "score"], (), _judgement):
        if gain > 0:
            gains[query][passage] = gain
    texts = dict(_rows(queries, ["_id", "text"], (), _document))
    if unknown := sorted(gains.keys() - texts.keys()):
        raise ValueError(f"{qrels} names the query {unknown[0]!r}, which is not in {queries.name}.")
    if not gains:
        raise ValueError(f"{qrels} calls no passage relevant.")
    passages = partial(_rows, corpus, ["_id", "text"], ["title"], _document)
    return Task([texts[query] for query in gains], list(gains.values()), passages)


def _file(folder: Path, *names: str) -> Path:
    for path in (folder / f"{name}{suffix}" for name in names for suffix in ("", ".gz")):
        if path.is_file():
            return path
    raise FileNotFoundError(f"{folder} is no BEIR folder: it has no {' or '.join(names)}.")


def _judgement(query: str, passage: str, score: str) -> tuple[str, str, float]:
    return query.strip(), passage.strip(), float(score)


def _document(name: Any, text: Any, title: Any = None) -> tuple[str, str]:
    return joined_text([name], ["_id"]), joined_text([title, text], ["title", "text"])


def _rows(path: Path, columns: list[str], optional: Sequence[str], parse: Callable[..., Any]) -> Iterator[Any]:
    (shard,) = Reading().shards(path, columns)
    for batch in Reading().table(columns, optional).batches(shard, refuse):
        for row, line, *values in zip(batch.rows, batch.lines, *map(as_list, batch.columns)):
            try:
                parsed = parse(*values)
            except ValueError as error:
                raise ValueError(str(Fault(shard.name, row, line, str(error)))) from None
            yield parsed
