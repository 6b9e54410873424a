"""Recognising the evaluation's queries in the training data.

A pair can be learnt only through its query. So no text that is an evaluation query is trained on, in any role and any
form, and neither is a pair that restates both the query and its answer. An answer alone is never spared: sparing it as
a negative would itself give it away.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from sentence_transformers import CrossEncoder
from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.modules import Router

from ...digests import item_id
from ...modeling.tokenizing.batch import has_own_lengths
from ...readers.batches import in_batches
from ...readers.pairs.pair_reader import Pair
from ...readers.pairs.text_forms import TokenKeys, Words, parts_of, without_prompt, words_key
from ...retrieval.retrieval_set import RetrievalSet

ROWS_CHECKED_AT_ONCE = 1024
_MOST_REMEMBERED_TEXTS = 1 << 18
_ROLE_PREFIX = re.compile(r"\s*[^\W\d]+:\s+(?=\S)")  # such as "query: ", which E5's users write into their texts


class LeakFinder:
    """Finds texts that have the words of an evaluation query, or that the model reads as the same tokens."""

    def __init__(self, retrieval_set: RetrievalSet, model: BaseModel, prompts: Mapping[str, str]) -> None:
        self.prompts = prompts
        self.queries = set(retrieval_set.queries)
        self.restated_pairs = RestatedPairFinder(retrieval_set)
        self._token_keys = [TokenKeys(model, role, prompts[role]) for role in _list_roles(model, prompts)]
        self._queries_by_key = defaultdict[bytes, set[int]](set)
        for number, keys in enumerate(self._compute_keys(retrieval_set.queries)):
            for key in keys:
                self._queries_by_key[key].add(number)
        self._harmless: set[int] = set()  # hashes of texts; passages recur from row to row

    def find_queries(self, texts: Iterable[str]) -> dict[str, set[int]]:
        """Return those of the texts that are evaluation queries, with the numbers of these queries."""
        unchecked = self._list_unchecked_forms(texts)
        all_keys = self._compute_keys([form for _, form in unchecked])
        found = defaultdict[str, set[int]](set)
        for (text, form), keys in zip(unchecked, all_keys):
            known_keys = [key for key in keys if key in self._queries_by_key]
            for key in known_keys:
                found[text].update(self._queries_by_key[key])
            if not known_keys:
                self._harmless.add(item_id(form))
        return dict(found)

    def find_given_away(self, pairs: Iterable[Pair]) -> set[int]:
        """Return the numbers of the evaluation queries that training on these pairs gives away."""
        given_away: set[int] = set()
        for batch in in_batches(pairs, ROWS_CHECKED_AT_ONCE):
            texts = []
            for pair in batch:
                texts += [pair.query, pair.positive]
                given_away.update(self.restated_pairs.find(pair.query, pair.positive))
            for numbers in self.find_queries(texts).values():
                given_away.update(numbers)
        return given_away

    def _list_unchecked_forms(self, texts: Iterable[str]) -> list[tuple[str, str]]:
        """Pair each text with itself, and with its body if it has a title. Leave out what is known to be harmless."""
        if len(self._harmless) > _MOST_REMEMBERED_TEXTS:
            self._harmless.clear()
        forms = []
        for text in texts:
            forms.append((text, text))
            parts = parts_of(text)
            if parts:
                forms.append((text, parts[-1]))
        return [(text, form) for text, form in dict.fromkeys(forms) if item_id(form) not in self._harmless]

    def _compute_keys(self, texts: Sequence[str]) -> list[list[bytes]]:
        """Return for each text a hash of its words, and one of its tokens in each role."""
        for prompt in sorted(self.prompts.values(), key=len, reverse=True):
            texts = [without_prompt(text, prompt) for text in texts]
        all_keys = [[words_key(text)] for text in texts]
        for token_keys in self._token_keys:
            for keys, token_key in zip(all_keys, token_keys(texts)):
                keys.append(token_key)
        return all_keys


def _list_roles(model: BaseModel, prompts: Mapping[str, str]) -> list[str]:
    """Return the roles in which the model reads a text differently. A reranker reads no text by itself."""
    if isinstance(model, CrossEncoder):
        return []
    has_two_prompts = prompts["query"] != prompts["document"]
    reads_roles_apart = has_two_prompts or has_own_lengths(model) or isinstance(model[0], Router)
    return ["query", "document"] if reads_roles_apart else ["query"]


class RestatedPairFinder:
    """Finds pairs in which one text holds an evaluation query or is part of it, and the other likewise its answer."""

    def __init__(self, retrieval_set: RetrievalSet) -> None:
        self._queries = [_normalize(query) for query in retrieval_set.queries]
        self._answers = _read_answers(retrieval_set)
        self._queries_by_word = defaultdict[str, list[int]](list)
        for number, query in enumerate(self._queries):
            for word in set(query.split()):
                self._queries_by_word[word].append(number)
        self._queries_by_rarest_word = defaultdict[str, list[int]](list)
        for number, query in enumerate(self._queries):
            self._queries_by_rarest_word[self._rarest_word(query.split())].append(number)

    def find(self, query: str, positive: str) -> set[int]:
        """Return the numbers of the evaluation queries whose answer this pair gives away, in either direction."""
        query = _normalize(query)
        positive = _normalize(positive)
        found = set()
        for number in self._overlapping_queries(query):
            if self._overlaps_answer(positive, number):
                found.add(number)
        for number in self._overlapping_queries(positive):
            # A passage may quote several of its queries. Their pairs are no reversals of one another.
            if self._overlaps_answer(query, number) and not self._overlaps_answer(positive, number):
                found.add(number)
        return found

    def _rarest_word(self, words: list[str]) -> str:
        return min(words, key=lambda word: len(self._queries_by_word.get(word, ())), default="")

    def _overlapping_queries(self, text: str) -> Iterator[int]:
        """Yield the queries that the text holds, and then those that hold the text.

        A text that holds another has that one's rarest word, so only few queries need to be tried.
        """
        words = text.split()
        for word in self._queries_by_rarest_word.keys() & words:
            for number in self._queries_by_rarest_word[word]:
                if self._queries[number] in text:
                    yield number
        for number in self._queries_by_word.get(self._rarest_word(words), ()):
            if text in self._queries[number]:
                yield number

    def _overlaps_answer(self, text: str, query_number: int) -> bool:
        return any(text in answer or answer in text for answer in self._answers[query_number])


def _read_answers(retrieval_set: RetrievalSet) -> list[list[str]]:
    """Return the words of each query's relevant passages."""
    relevant = {passage_id for gains in retrieval_set.gains for passage_id in gains}
    words_by_id = {}
    for passage_id, text in retrieval_set.read_passages():
        if passage_id in relevant:
            words_by_id[passage_id] = _normalize(text)
    answers = []
    for gains in retrieval_set.gains:
        answers.append([words_by_id[passage_id] for passage_id in gains if passage_id in words_by_id])
    return answers


def _normalize(text: str) -> str:
    """Return a text's words, without a role's prefix, letter case, accents and punctuation."""
    prefix = _ROLE_PREFIX.match(text)
    if prefix is not None:
        text = text[prefix.end() :]
    return Words.of(text).text
