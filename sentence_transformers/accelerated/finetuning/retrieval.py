"""The queries and passages on which a model is scored, and its nDCG@10 on them. The passages are read as a stream."""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from accelerate import Accelerator
from sentence_transformers import SentenceTransformer
from torch import Tensor

from ..digests import digest_items, item_id
from ..jobs.arrow_files import read_arrow_rows, write_arrow_rows
from ..mining.scoring import NearestPassages
from ..mining.similarity import Similarity
from ..readers.pairs.pair_reader import Pair
from ..readers.pairs.text_forms import without_prompt, words_key

_CUTOFF = 10
_FEWEST_QUERIES = 20
_MOST_HELD_OUT = 1000
_MOST_OTHER_PASSAGES = 10_000
_PASSAGE_SCHEMA = pa.schema({"id": pa.string(), "text": pa.string()})


@dataclass(frozen=True)
class RetrievalSet:
    """Queries, the passages among which they are searched for, and which of those are relevant."""

    queries: list[str]
    gains: list[dict[str, float]]  # of each query's relevant passages, by id
    read_passages: Callable[[], Iterable[tuple[str, str]]]  # yields ids and texts
    has_ids: bool = True  # else the ids are made up, and texts with the same words are one passage
    query_ids: list[str] | None = None

    def digest(self) -> str:
        sorted_gains = [sorted(gains.items()) for gains in self.gains]
        return digest_items([self.queries, repr(sorted_gains), digest_items(self.read_passages())])

    def digest_query_ids(self) -> str:
        return digest_items(self.query_ids or ())

    def without_queries(self, numbers: Iterable[int]) -> RetrievalSet:
        """Return the set without the queries that have these numbers."""
        kept = sorted(set(range(len(self.queries))) - set(numbers))
        return replace(
            self,
            queries=[self.queries[number] for number in kept],
            gains=[self.gains[number] for number in kept],
            query_ids=None if self.query_ids is None else [self.query_ids[number] for number in kept],
        )

    def store_passages(self, path: Path) -> RetrievalSet:
        """Write the passages to a file, and return a set that reads them there."""
        write_arrow_rows(path, self.read_passages(), _PASSAGE_SCHEMA)
        return replace(self, read_passages=partial(_read_stored_passages, path))

    def with_ids_from_words(self) -> RetrievalSet:
        """Return the set with ids that the spellings of one text share, whether it is a query or a passage."""
        new_ids = {old_id: words_key(text).hex() for old_id, text in self.read_passages()}
        first_spellings: dict[str, str] = {}
        for old_id, new_id in new_ids.items():
            first_spellings.setdefault(new_id, old_id)
        kept_ids = {old_id: new_id for new_id, old_id in first_spellings.items()}

        new_gains = []
        for gains in self.gains:
            new_gains.append({new_ids[old_id]: gain for old_id, gain in gains.items()})
        query_ids = [words_key(query).hex() for query in self.queries]
        return RetrievalSet(self.queries, new_gains, partial(self._read_renamed, kept_ids), query_ids=query_ids)

    def _read_renamed(self, new_ids: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        for old_id, text in self.read_passages():
            if old_id in new_ids:
                yield new_ids[old_id], text


def _read_stored_passages(path: Path) -> Iterator[tuple[str, str]]:
    for row in read_arrow_rows(path):
        yield row["id"], row["text"]


def hold_out_queries(read_pairs: Callable[[], Iterable[Pair]]) -> RetrievalSet:
    """Choose a tenth of the queries by their hashes, to be searched for among their own and other passages."""
    hashes = np.unique(np.fromiter((item_id(pair.query) for pair in read_pairs()), np.int64))
    if len(hashes) < _FEWEST_QUERIES:
        raise ValueError(
            f"{len(hashes)} queries are too few to hold some out. "
            f"Give {_FEWEST_QUERIES} or more, or name a BEIR folder with `evaluation`."
        )
    held_out_count = min(len(hashes) // 10, _MOST_HELD_OUT)
    last_held_out = hashes[held_out_count - 1]

    gains_by_query = defaultdict[str, dict[str, float]](dict)
    passage_hashes: set[int] = set()
    for pair in read_pairs():
        if item_id(pair.query) <= last_held_out:
            gains_by_query[pair.query][str(item_id(pair.positive))] = 1.0
        passage_hashes.update(item_id(text) for text in (pair.positive, *pair.negatives))
        if len(passage_hashes) > 2 * _MOST_OTHER_PASSAGES:
            passage_hashes = set(heapq.nsmallest(_MOST_OTHER_PASSAGES, passage_hashes))

    passage_ids = {str(number) for number in heapq.nsmallest(_MOST_OTHER_PASSAGES, passage_hashes)}
    for gains in gains_by_query.values():
        passage_ids.update(gains)
    read_passages = partial(_read_passages_of_pairs, read_pairs, passage_ids)
    return RetrievalSet(list(gains_by_query), list(gains_by_query.values()), read_passages, has_ids=False)


def _read_passages_of_pairs(read_pairs: Callable[[], Iterable[Pair]], ids: set[str]) -> Iterator[tuple[str, str]]:
    unseen = set(ids)
    for pair in read_pairs():
        for text in (pair.positive, *pair.negatives):
            passage_id = str(item_id(text))
            if passage_id in unseen:
                unseen.remove(passage_id)
                yield passage_id, str(text)


@dataclass(frozen=True)
class RetrievalScorer:
    """Scores a model by its own similarity, with a pool of its workers or with the ranks of an accelerator."""

    model: SentenceTransformer
    prompts: Mapping[str, str]  # by role
    pool: dict[str, Any]
    accelerator: Accelerator | None = None

    def score_queries(self, retrieval_set: RetrievalSet) -> list[float]:
        """Return each query's nDCG@10.

        As in BEIR, a passage with the query's own id does not compete, unless it is judged relevant.
        """
        if not retrieval_set.has_ids:
            retrieval_set = retrieval_set.with_ids_from_words()
        ids_by_row = _find_judged_passages(retrieval_set)
        scores = []
        for number, ranked_rows in enumerate(self._rank_passages(retrieval_set)):
            gains = retrieval_set.gains[number]
            own_id = retrieval_set.query_ids[number] if retrieval_set.query_ids else None
            ranked_ids = [ids_by_row.get(row) for row in ranked_rows]
            scores.append(_ndcg(ranked_ids, gains, own_id))
        return scores

    def _rank_passages(self, retrieval_set: RetrievalSet) -> list[list[int]]:
        """Return the rows of each query's best passages. One more than are scored makes up for the query's own."""
        queries = torch.cat([vectors for _, vectors in self._encode(retrieval_set.queries, "query")])
        nearest = NearestPassages(queries, _CUTOFF + 1, Similarity(self.model))
        passages = (text for _, text in retrieval_set.read_passages())
        for first_row, vectors in self._encode(passages, "document"):
            nearest.add(np.arange(first_row, first_row + len(vectors)), vectors)
        return nearest.ids().tolist()

    def _encode(self, texts: Iterable[str], role: str) -> Iterator[tuple[int, Tensor]]:
        """Yield the first row and the vectors of one chunk after another."""
        similarity = Similarity(self.model)
        prompt = self.prompts[role]
        bare_texts = (without_prompt(text, prompt) for text in texts)
        chunks = self.model.encode_chunks(
            bare_texts, self.pool, encode_as=role, prompt=prompt, accelerator=self.accelerator, show_progress_bar=False
        )
        for first_row, vectors in chunks:
            if not np.isfinite(vectors).all():
                raise ValueError(
                    "The model's vectors are not finite. If training diverged, lower `learning_rate` and "
                    "`embedding_learning_rate`."
                )
            yield first_row, similarity.prepare(torch.from_numpy(np.array(vectors)))


def _find_judged_passages(retrieval_set: RetrievalSet) -> dict[int, str]:
    """Return the ids of the passages that are relevant or have a query's id, by their rows in the corpus."""
    relevant = {passage_id for gains in retrieval_set.gains for passage_id in gains}
    wanted = relevant.union(retrieval_set.query_ids or ())
    ids_by_row = {}
    for row, (passage_id, _) in enumerate(retrieval_set.read_passages()):
        if passage_id in wanted:
            ids_by_row[row] = passage_id
    if relevant.isdisjoint(ids_by_row.values()):
        raise ValueError("No passage that the qrels call relevant is in the corpus of `evaluation`. Check their ids.")
    for passage_id, count in Counter(ids_by_row.values()).items():
        if count > 1:
            raise ValueError(
                f"The corpus of `evaluation` has the id {passage_id!r:.80} more than once. Give each passage its own."
            )
    return ids_by_row


def _ndcg(ranked_ids: Sequence[str | None], gains: Mapping[str, float], own_id: str | None) -> float:
    """Return the nDCG@10 of one ranking, in which None stands for a passage that no query judges."""
    ranked_gains = []
    for passage_id in ranked_ids:
        if passage_id is None:
            ranked_gains.append(0.0)
        elif passage_id in gains or passage_id != own_id:
            ranked_gains.append(gains.get(passage_id, 0.0))
    return _dcg(ranked_gains) / _dcg(sorted(gains.values(), reverse=True))


def _dcg(gains: Sequence[float]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains[:_CUTOFF], start=1))
