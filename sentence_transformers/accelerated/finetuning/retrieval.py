"""nDCG@10 on a BEIR folder or on held-out queries. The passages are read and embedded as a stream."""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..digests import digest_items, item_id
from ..jobs.arrow_files import tables_of, writing_arrow
from ..jobs.loading import default_prompt
from ..mining.search import Nearest
from ..mining.similarity import Similarity
from ..readers.documents import joined_text
from ..readers.options import DEFAULT_OPTIONS, ReadOptions
from ..readers.pairs.cells import is_number
from ..readers.pairs.forms import without_prompt, words_key
from ..readers.pairs.inputs import Pair
from ..readers.pairs.reading import input_shards
from ..readers.tables import Batch, Fault, TableReader, as_list, refuse

_CUT = 10
_PASSAGES = pa.schema({"id": pa.string(), "text": pa.string()})
_FEWEST_QUERIES, _MOST_HELD_OUT, _MOST_OTHER_PASSAGES = 20, 1000, 10_000


@dataclass(frozen=True)
class Task:
    queries: list[str]
    gains: list[dict[str, float]]  # of each query's relevant passages, by id
    passages: Callable[[], Iterable[tuple[str, str]]]  # ids and texts
    has_ids: bool = True  # else the ids are made up, and texts with the same words are one passage
    query_ids: list[str] | None = None

    def digest(self) -> str:
        gains = repr([sorted(each.items()) for each in self.gains])
        return digest_items([self.queries, gains, digest_items(self.passages())])

    def ids_digest(self) -> str:
        return digest_items(self.query_ids or ())

    def without(self, numbers: Sequence[int]) -> Task:
        """Return the task without the queries that have these numbers."""
        kept = sorted({*range(len(self.queries))} - {*numbers})
        queries, gains = [self.queries[each] for each in kept], [self.gains[each] for each in kept]
        ids = self.query_ids and [self.query_ids[each] for each in kept]
        return replace(self, queries=queries, gains=gains, query_ids=ids)

    def stored_in(self, path: Path) -> Task:
        """Write the passages to a file, and return a task that reads them there."""
        with writing_arrow(path, _PASSAGES) as stream:
            for table in tables_of(self.passages(), _PASSAGES):
                stream.write(table)
        return replace(self, passages=partial(_stored_passages, path))

    def scores(self, model: Any, pool: Any, prompts: Mapping[str, str] | None = None, **options: Any) -> list[float]:
        """Return each query's nDCG@10, by the model's own similarity.

        As in BEIR, a passage with the query's own id does not compete, unless it is judged relevant.
        """
        if not self.has_ids:
            return self._by_words().scores(model, pool, prompts, **options)
        similarity = Similarity(model)

        def encode(texts: Iterable[str], role: str) -> Iterator[tuple[int, torch.Tensor]]:
            prompt = default_prompt(model, role) if prompts is None else prompts[role]
            bare = (without_prompt(text, prompt) for text in texts)
            for first, vectors in model.encode_chunks(bare, pool, encode_as=role, prompt=prompt, **options):
                if not np.isfinite(vectors).all():
                    raise ValueError(
                        "The model's vectors are not finite. If training diverged, lower --learning-rate "
                        "and --embedding-learning-rate."
                    )
                yield first, similarity.prepared(torch.from_numpy(np.array(vectors)))

        ids = self._ids_by_row()
        nearest = Nearest(
            torch.cat([vectors for _, vectors in encode(self.queries, "query")]), _CUT + 1, similarity.matrix
        )
        for first, vectors in encode((text for _, text in self.passages()), "document"):
            nearest.add(np.arange(first, first + len(vectors)), vectors)
        found = []
        for own_id, gains, rows in zip(self.query_ids or repeat(""), self.gains, nearest.result()[0].tolist()):
            names = [name for name in map(ids.get, rows) if name != own_id or name in gains]
            ranked = [0.0 if name is None else gains.get(name, 0.0) for name in names]
            found.append(_discounted(ranked) / _discounted(sorted(gains.values(), reverse=True)))
        return found

    def _ids_by_row(self) -> dict[int, str]:
        """Find the passages that are relevant or have a query's id."""
        relevant = {name for each in self.gains for name in each}
        wanted = relevant.union(self.query_ids or ())
        ids = {row: name for row, (name, _) in enumerate(self.passages()) if name in wanted}
        if relevant.isdisjoint(ids.values()):
            raise ValueError("No passage that the qrels call relevant is in the corpus. Check their ids.")
        repeated = [name for name, count in Counter(ids.values()).items() if count > 1]
        if repeated:
            raise ValueError(f"The corpus has the id {repeated[0]!r:.80} more than once.")
        return ids

    def _by_words(self) -> Task:
        """Return the task with ids that the spellings of one text share, whether it is a query or a passage."""
        new_ids = {name: words_key(text).hex() for name, text in self.passages()}
        kept = set({new_id: name for name, new_id in reversed(new_ids.items())}.values())

        def passages() -> Iterator[tuple[str, str]]:
            return ((new_ids[name], text) for name, text in self.passages() if name in kept)

        gains = [{new_ids[name]: gain for name, gain in each.items()} for each in self.gains]
        return Task(self.queries, gains, passages, query_ids=[words_key(query).hex() for query in self.queries])


def _stored_passages(path: Path) -> Iterator[tuple[str, str]]:
    with path.open("rb") as file:
        for batch in pa.ipc.open_stream(file):
            yield from zip(*batch.to_pydict().values())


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
    gains, others = defaultdict[str, dict[str, float]](dict), set[int]()
    for pair in pairs():
        if item_id(pair.query) <= last:
            gains[pair.query][str(item_id(pair.positive))] = 1.0
        others.update(map(item_id, [pair.positive, *pair.negatives]))
        if len(others) > 2 * _MOST_OTHER_PASSAGES:
            others = set(heapq.nsmallest(_MOST_OTHER_PASSAGES, others))
    ids = {*map(str, heapq.nsmallest(_MOST_OTHER_PASSAGES, others))}.union(*gains.values())
    return Task(list(gains), list(gains.values()), partial(_passages_among, pairs, ids), has_ids=False)


def _passages_among(pairs: Callable[[], Iterable[Pair]], ids: set[str]) -> Iterator[tuple[str, str]]:
    missing = set(ids)
    for text in (text for pair in pairs() for text in (pair.positive, *pair.negatives)):
        name = str(item_id(text))
        if name in missing:
            missing.remove(name)
            yield name, str(text)


def beir(folder: Path) -> Task:
    """Read `corpus.jsonl`, `queries.jsonl`, and the qrels of the test or else the dev split."""
    corpus, queries = (_file(folder, f"{name}.jsonl") for name in ("corpus", "queries"))
    gains = defaultdict[str, dict[str, float]](dict)
    qrels = _file(folder, "qrels.tsv", "qrels/test.tsv", "qrels/dev.tsv")
    for query, passage, gain in _judgements(qrels):
        if gain > 0:
            gains[query][passage] = gain
    texts = dict(_rows(queries, ["_id", "text"], (), _document))
    if unknown := sorted(gains.keys() - texts.keys()):
        raise ValueError(f"{qrels} names the query {unknown[0]!r}, which is not in {queries.name}.")
    if not gains:
        raise ValueError(f"{qrels} calls no passage relevant.")
    passages = partial(_rows, corpus, ["_id", "text"], ["title"], _document)
    return Task([texts[query] for query in gains], list(gains.values()), passages, query_ids=list(gains))


def _file(folder: Path, *names: str) -> Path:
    for path in (folder / f"{name}{suffix}" for name in names for suffix in ("", ".gz")):
        if path.is_file():
            return path
    raise FileNotFoundError(f"{folder} is no BEIR folder: it has no {' or '.join(names)}.")


def _judgements(path: Path) -> Iterator[tuple[str, str, float]]:
    """Read qrels with BEIR's header, or without one: BEIR's three columns, or TREC's four."""
    numbered = ReadOptions(header=False)
    (shard,) = input_shards(path, ())
    numbers = TableReader((), options=numbered).column_names(shard)
    if len(numbers) in (3, 4):
        columns = [numbers[0], *numbers[-2:]]
        with closing(TableReader(columns, options=numbered).parts(shard)) as parts:
            first = next(parts)
        if isinstance(first, Batch) and is_number(first.columns[-1][0]):
            return _rows(path, columns, (), _judgement, numbered)
    return _rows(path, ["query-id", "corpus-id", "score"], (), _judgement)


def _judgement(query: str, passage: str, score: str) -> tuple[str, str, float]:
    return query.strip(), passage.strip(), float(score)


def _document(name: Any, text: Any, title: Any = None) -> tuple[str, str]:
    return joined_text([name], ["_id"]), joined_text([title, text], ["title", "text"])


def _rows(
    path: Path,
    columns: list[str],
    optional: Sequence[str],
    parse: Callable[..., Any],
    options: ReadOptions = DEFAULT_OPTIONS,
) -> Iterator[Any]:
    (shard,) = input_shards(path, columns)
    for batch in TableReader(columns, optional=optional, options=options).batches(shard, refuse):
        for row, line, *values in zip(batch.rows, batch.lines, *map(as_list, batch.columns)):
            try:
                parsed = parse(*values)
            except ValueError as error:
                raise ValueError(str(Fault(shard.name, row, line, str(error)))) from None
            yield parsed
