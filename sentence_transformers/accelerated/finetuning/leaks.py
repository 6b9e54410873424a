"""Keeping the evaluation's queries out of training.

A pair can be learnt only through its query. So no text that is an evaluation query is trained on, in any role and any
form, and neither is a pair that restates both the query and its answer. An answer alone is never spared: sparing it as
a negative would itself give it away.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow as pa
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Router

from ..digests import item_id
from ..jobs.arrow_files import tables_of, writing_arrow
from ..modeling.tokenizing.batch import has_own_lengths
from ..readers.batches import in_batches
from ..readers.pairs.forms import TokenKeys, form_key, joined, parts_of, without_prompt, words_key
from ..readers.pairs.inputs import Pair, PairSource
from ..readers.pairs.passages import PassageSource
from .restated import RestatedPairs
from .retrieval import Task

_AT_ONCE, _REMEMBERED = 1024, 1 << 18  # texts
_TEXTS = pa.list_(pa.string())
_SCHEMA = pa.schema({"query": pa.string(), "positive": pa.string(), "negatives": _TEXTS, "untitled": _TEXTS})


class EvaluationQueries:
    """Finds texts that have the words of an evaluation query, or that the model reads as the same tokens."""

    def __init__(self, task: Task, model: SentenceTransformer, prompts: Mapping[str, str]) -> None:
        roles_differ = len({*prompts.values()}) > 1 or has_own_lengths(model) or isinstance(model[0], Router)
        self._token_keys = [TokenKeys(model, role, prompts[role]) for role in (prompts if roles_differ else ["query"])]
        self.prompts = prompts
        self.texts = set(task.queries)
        self._restated = RestatedPairs(task)
        self._numbers = defaultdict[bytes, set[int]](set)
        for number, keys in enumerate(self._keys(task.queries)):
            for key in keys:
                self._numbers[key].add(number)
        self._harmless: set[int] = set()  # passages recur from row to row

    def _keys(self, texts: Sequence[str]) -> Iterator[tuple[bytes, ...]]:
        for prompt in sorted(self.prompts.values(), key=len, reverse=True):
            texts = [without_prompt(text, prompt) for text in texts]
        return zip(map(words_key, texts), *(keys(texts) for keys in self._token_keys))

    def find(self, texts: Iterable[str]) -> dict[str, set[int]]:
        """Return those of the texts that are evaluation queries, with the numbers of these queries."""
        if len(self._harmless) > _REMEMBERED:
            self._harmless.clear()
        forms = dict.fromkeys((text, form) for text in texts for form in (text, *parts_of(text)[-1:]))
        unknown = [(text, form) for text, form in forms if item_id(form) not in self._harmless]
        found = defaultdict[str, set[int]](set)
        for (text, form), keys in zip(unknown, self._keys([form for _, form in unknown])):
            numbers = {number for key in keys for number in self._numbers.get(key, ())}
            if numbers:
                found[text] |= numbers
            else:
                self._harmless.add(item_id(form))
        return dict(found)

    def given_away_by(self, pairs: Iterable[Pair]) -> set[int]:
        """Return the numbers of the queries that are in one of the pairs."""
        numbers: set[int] = set()
        for batch in in_batches(pairs, _AT_ONCE):
            numbers.update(*self.find(text for pair in batch for text in (pair.query, pair.positive)).values())
            numbers.update(*(self._restated.find(pair.query, pair.positive) for pair in batch))
        return numbers

    def clean(self, pairs: Iterable[Pair], counts: Counter[str]) -> Iterator[Pair]:
        """Yield the pairs that may be trained on, without prompts that are written into their texts.

        `counts` gets the pairs that are "kept", that have a query as it is "asked" or "disguised", and the "negatives"
        that are left out.
        """
        for batch in in_batches(pairs, _AT_ONCE):
            found = self.find(text for pair in batch for text in (pair.query, pair.positive, *pair.negatives))
            for pair in batch:
                if pair.query in found or pair.positive in found or self._restated.find(pair.query, pair.positive):
                    counts["asked" if pair.query in self.texts else "disguised"] += 1
                    continue
                negatives = [text for text in pair.negatives if text not in found]
                counts["negatives"] += len(pair.negatives) - len(negatives)
                counts["kept"] += 1
                passages = [without_prompt(text, self.prompts["document"]) for text in (pair.positive, *negatives)]
                yield Pair(without_prompt(pair.query, self.prompts["query"]), passages[0], passages[1:])


class CleanPassages(PassageSource):
    """A corpus without the evaluation's queries."""

    def __init__(self, passages: PassageSource, queries: EvaluationQueries) -> None:
        self._passages, self._queries = passages, queries
        self.left_out = 0

    def __iter__(self) -> Iterator[str]:
        self.left_out = 0
        for batch in in_batches(self._passages, _AT_ONCE):
            found = self._queries.find(batch)
            kept = [text for text in batch if text not in found]
            self.left_out += len(batch) - len(kept)
            yield from (without_prompt(text, self._queries.prompts["document"]) for text in kept)


def without_own_positive(pair: Pair, counts: Counter[str]) -> Pair:
    """Remove the negatives that are the pair's query or positive in another form, as mining does."""
    barred = {form_key(text) for text in (pair.query, pair.positive, *parts_of(pair.positive))}
    kept = [text for text in pair.negatives if barred.isdisjoint(map(form_key, (text, *parts_of(text))))]
    counts["positive negatives"] += len(pair.negatives) - len(kept)
    return pair._replace(negatives=kept)


class TrainingPairs(PairSource):
    """The pairs that are trained on, in an Arrow file."""

    columns = ("query", "positive")

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, pairs: Iterable[Pair]) -> None:
        records = ((*pair, list(map(_untitled, (pair.positive, *pair.negatives)))) for pair in pairs)
        with writing_arrow(self.path, _SCHEMA) as stream:
            for table in tables_of(records, _SCHEMA):
                stream.write(table)

    def read(self, with_negatives: bool) -> Iterator[Pair]:
        with self.path.open("rb") as file:
            for batch in pa.ipc.open_stream(file):
                for query, positive, negatives, bodies in zip(*batch.to_pydict().values()):
                    texts = [joined(text, [body]) for text, body in zip((positive, *negatives), bodies)]
                    yield Pair(query, texts[0], texts[1:] if with_negatives else [])


def _untitled(text: str) -> str | None:
    return next(iter(parts_of(text)), None)
