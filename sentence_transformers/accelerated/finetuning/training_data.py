"""The pairs and the corpus that a run may train on: the user's, without the evaluation's queries."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from ..jobs.arrow_files import read_arrow_rows, write_arrow_rows
from ..readers.batches import in_batches
from ..readers.pairs.pair_reader import Pair, PairSource
from ..readers.pairs.passage_reader import PassageSource
from ..readers.pairs.text_forms import form_key, parts_of, remember_parts, without_prompt
from .leaks import ROWS_CHECKED_AT_ONCE, LeakFinder

_SCHEMA = pa.schema(
    {
        "query": pa.string(),
        "positive": pa.string(),
        "negatives": pa.list_(pa.string()),
        "untitled": pa.list_(pa.string()),  # the bodies of the positive and the negatives; null where there is no title
    }
)


@dataclass
class PairFilter:
    """Leaves out the pairs and the negatives that must not be trained on, and counts them."""

    leak_finder: LeakFinder
    is_held_out: bool  # whether the evaluation's queries come from the pairs themselves
    checks_negatives: bool  # for being their own pair's positive or query, which mining does otherwise

    kept_pairs: int = 0
    evaluation_pairs: int = 0  # whose query is exactly an evaluation query
    disguised_pairs: int = 0  # that have an evaluation query in another form or role
    evaluation_negatives: int = 0
    own_negatives: int = 0

    def filter(self, pairs: Iterable[Pair]) -> Iterator[Pair]:
        """Yield the pairs to train on, without prompts that are written into their texts. Raise if there is none."""
        for batch in in_batches(pairs, ROWS_CHECKED_AT_ONCE):
            yield from self._filter_batch(batch)
        if not self.kept_pairs:
            raise ValueError(
                f"No pair is left to train on. {self._describe_leaks()} "
                "Give other pairs, or a higher `max_seq_length` if the queries begin alike."
            )

    def notes(self) -> list[str]:
        """Say what `filter` has kept and left out."""
        lines = [f"Training on {self.kept_pairs:,} pairs. {self._describe_leaks()}"]
        if self.own_negatives:
            lines.append(f"Dropped {self.own_negatives:,} given negatives that are a positive or the query.")
        return lines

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
                negatives = [text for text in pair.negatives if text not in leaks]
                self.evaluation_negatives += len(pair.negatives) - len(negatives)
                self.kept_pairs += 1
                kept = self._without_prompts(pair._replace(negatives=negatives))
                yield self._without_own_negatives(kept) if self.checks_negatives else kept

    def _without_prompts(self, pair: Pair) -> Pair:
        prompts = self.leak_finder.prompts
        return Pair(
            without_prompt(pair.query, prompts["query"]),
            without_prompt(pair.positive, prompts["document"]),
            [without_prompt(text, prompts["document"]) for text in pair.negatives],
        )

    def _without_own_negatives(self, pair: Pair) -> Pair:
        """Remove the negatives that are the pair's query or positive in another form."""
        barred = {form_key(pair.query), *_form_keys(pair.positive)}
        negatives = [text for text in pair.negatives if barred.isdisjoint(_form_keys(text))]
        self.own_negatives += len(pair.negatives) - len(negatives)
        return pair._replace(negatives=negatives)

    def _describe_leaks(self) -> str:
        if self.is_held_out:
            text = (
                f"Held out {self.evaluation_pairs:,} pairs, and left out {self.disguised_pairs:,} more that have a "
                "held-out query in another form or as their positive."
            )
        else:
            text = f"Left out {self.evaluation_pairs + self.disguised_pairs:,} pairs that have a query of `evaluation`."
        if self.evaluation_negatives:
            text += f" Left out {self.evaluation_negatives:,} negatives that are such a query."
        return text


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
            yield Pair(row["query"], positive, negatives if with_negatives else [])


def _to_row(pair: Pair) -> tuple[str, str, list[str], list[str | None]]:
    bodies = []
    for passage in (pair.positive, *pair.negatives):
        parts = parts_of(passage)
        bodies.append(parts[0] if parts else None)
    return pair.query, pair.positive, pair.negatives, bodies


class TrainingCorpus(PassageSource):
    """A corpus without the evaluation's queries, and without prompts that are written into its texts."""

    def __init__(self, passages: PassageSource, leak_finder: LeakFinder) -> None:
        self._passages = passages
        self._leak_finder = leak_finder
        self.left_out = 0  # in the last reading

    def __iter__(self) -> Iterator[str]:
        self.left_out = 0
        prompt = self._leak_finder.prompts["document"]
        for batch in in_batches(self._passages, ROWS_CHECKED_AT_ONCE):
            leaks = self._leak_finder.find_queries(batch)
            for text in batch:
                if text in leaks:
                    self.left_out += 1
                else:
                    yield without_prompt(text, prompt)
