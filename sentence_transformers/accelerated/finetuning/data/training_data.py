"""The pairs and the corpus that a run may train on: the user's, without the evaluation's queries."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import pyarrow as pa

from ...jobs.arrow_files import read_arrow_rows, write_arrow_rows
from ...readers.batches import in_batches
from ...readers.pairs.pair_reader import Pair, PairSource
from ...readers.pairs.passage_reader import PassageSource
from ...readers.pairs.text_forms import form_key, parts_of, remember_parts, without_prompt
from .holding_out import is_in_share
from .leaks import ROWS_CHECKED_AT_ONCE, LeakFinder

GIVEN_POSITIVES = "given negatives that are a positive or the query"  # a reason for dropping, in the report
_SCHEMA = pa.schema(
    {
        "query": pa.string(),
        "positive": pa.string(),
        "negatives": pa.list_(pa.string()),
        "untitled": pa.list_(pa.string()),  # the bodies of the positive and the negatives; null where there is no title
        "scores": pa.list_(pa.float32()),
    }
)


@dataclass
class PairFilter:
    """Leaves out the pairs and the negatives that must not be trained on, and counts them."""

    leak_finder: LeakFinder
    checks_negatives: bool  # for being their own pair's positive or query, which mining does otherwise

    kept_pairs: int = 0
    evaluation_pairs: int = 0  # whose query is exactly an evaluation query
    disguised_pairs: int = 0  # that have an evaluation query in another form or role
    evaluation_negatives: int = 0
    own_negatives: int = 0

    def filter(self, pairs: Iterable[Pair]) -> Iterator[Pair]:
        """Yield the pairs to train on, without prompts that are written into their texts."""
        for batch in in_batches(pairs, ROWS_CHECKED_AT_ONCE):
            yield from self._filter_batch(batch)

    def _filter_batch(self, batch: list[Pair]) -> Iterator[Pair]:
        finder = self.leak_finder
        texts = []
        for pair in batch:
            texts += [pair.query, pair.positive, *pair.negatives]
        leaks = finder.find_queries(texts)
        for pair in batch:
            if pair.query in finder.queries:
                self.evaluation_pairs += 1
            elif pair.query in leaks or pair.positive in leaks or finder.restated_pairs.find(pair.query, pair.positive):
                self.disguised_pairs += 1
            else:
                kept = _keep_negatives(pair, [text not in leaks for text in pair.negatives])
                self.evaluation_negatives += len(pair.negatives) - len(kept.negatives)
                self.kept_pairs += 1
                kept = without_prompts(kept, finder.prompts)
                yield self._without_own_negatives(kept) if self.checks_negatives else kept

    def _without_own_negatives(self, pair: Pair) -> Pair:
        """Remove the negatives that are the pair's query or positive in another form."""
        barred = {form_key(pair.query), *_form_keys(pair.positive)}
        kept = _keep_negatives(pair, [barred.isdisjoint(_form_keys(text)) for text in pair.negatives])
        self.own_negatives += len(pair.negatives) - len(kept.negatives)
        return kept


def tidy_pairs(pairs: Iterable[Pair]) -> tuple[list[Pair], Counter[str]]:
    """Drop from a few pairs what mining would: repeats, and negatives that answer the query in another row.

    Return the pairs that stay, and the counts of what was dropped.
    """
    dropped = Counter[str]()
    negatives_by_pair: dict[tuple[str, str], list[str]] = {}
    answers = defaultdict[bytes, set[bytes]](set)
    for pair in pairs:
        if (pair.query, pair.positive) in negatives_by_pair:
            dropped["repeated pairs"] += 1
        negatives_by_pair.setdefault((pair.query, pair.positive), []).extend(pair.negatives)
        answers[form_key(pair.query)].update(_form_keys(pair.positive))

    kept = []
    for (query, positive), negatives in negatives_by_pair.items():
        distinct = dict.fromkeys(negatives)
        barred = answers[form_key(query)]
        true_negatives = [text for text in distinct if barred.isdisjoint(_form_keys(text))]
        dropped[GIVEN_POSITIVES] += len(distinct) - len(true_negatives)
        kept.append(Pair(query, positive, true_negatives))
    return kept, +dropped


def without_prompts(pair: Pair, prompts: Mapping[str, str]) -> Pair:
    return pair._replace(
        query=without_prompt(pair.query, prompts["query"]),
        positive=without_prompt(pair.positive, prompts["document"]),
        negatives=[without_prompt(text, prompts["document"]) for text in pair.negatives],
    )


def _keep_negatives(pair: Pair, is_kept: list[bool]) -> Pair:
    negatives = list(compress(pair.negatives, is_kept))
    return pair._replace(negatives=negatives, scores=tuple(compress(pair.scores, [True, *is_kept])))


def _form_keys(passage: str) -> list[bytes]:
    return [form_key(text) for text in (passage, *parts_of(passage))]


class TrainingPairs(PairSource):
    """The pairs that are trained on, in an Arrow file."""

    columns = ("query", "positive")

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, pairs: Iterable[Pair]) -> None:
        write_arrow_rows(self.path, (_to_row(pair) for pair in pairs), _SCHEMA)

    def read(self, with_negatives: bool) -> Iterator[Pair]:
        for row in read_arrow_rows(self.path):
            passages = [row["positive"], *row["negatives"]]
            positive, *negatives = [remember_parts(text, [body]) for text, body in zip(passages, row["untitled"])]
            pair = Pair(row["query"], positive, negatives, tuple(row["scores"]))
            yield pair if with_negatives else _keep_negatives(pair, [False] * len(negatives))


def _to_row(pair: Pair) -> tuple[object, ...]:
    bodies = []
    for passage in (pair.positive, *pair.negatives):
        parts = parts_of(passage)
        bodies.append(parts[0] if parts else None)
    return pair.query, pair.positive, pair.negatives, bodies, pair.scores


class TrainingCorpus(PassageSource):
    """A share of a corpus, without held-out queries, and without prompts that are written into its texts."""

    def __init__(self, passages: PassageSource, leak_finders: list[LeakFinder], share: float) -> None:
        self._passages = passages
        self._leak_finders = leak_finders
        self._share = share
        self.left_out = 0  # in the last reading, for being a held-out query

    def __iter__(self) -> Iterator[str]:
        self.left_out = 0
        prompt = self._leak_finders[0].prompts["document"]
        drawn = (text for text in self._passages if is_in_share(text, self._share))
        for batch in in_batches(drawn, ROWS_CHECKED_AT_ONCE):
            leaks = {text for finder in self._leak_finders for text in finder.find_queries(batch)}
            for text in batch:
                if text in leaks:
                    self.left_out += 1
                else:
                    yield without_prompt(text, prompt)
