"""Recognising an evaluation pair that the data states again with words added or cut, in either direction."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from ..readers.pairs.forms import Words
from .retrieval import Task

_ROLE = re.compile(r"\s*[^\W\d]+:\s+(?=\S)")  # such as "query: ", which E5's users write into their texts


class RestatedPairs:
    """Finds pairs in which one text holds an evaluation query or is part of it, and the other likewise its answer."""

    def __init__(self, task: Task) -> None:
        relevant = {name for gains in task.gains for name in gains}
        passages = {name: _words(text) for name, text in task.passages() if name in relevant}
        self._answers = [[passages[name] for name in gains if name in passages] for gains in task.gains]
        self._queries = list(map(_words, task.queries))
        self._with_word = defaultdict[str, list[int]](list)
        for number, query in enumerate(self._queries):
            for word in set(query.split()):
                self._with_word[word].append(number)
        self._with_rarest_word = defaultdict[str, list[int]](list)
        for number, query in enumerate(self._queries):
            self._with_rarest_word[self._rarest(query.split())].append(number)

    def find(self, query: str, positive: str) -> set[int]:
        """Return the numbers of the evaluation queries whose answer this pair gives away."""
        first = _words(query)
        second = _words(positive)
        found = {number for number in self._queries_like(first) if self._is_answer(second, number)}
        for number in self._queries_like(second):
            # A passage may quote several of its queries. Their pairs are no reversals of one another.
            if self._is_answer(first, number) and not self._is_answer(second, number):
                found.add(number)
        return found

    def _rarest(self, words: list[str]) -> str:
        return min(words, key=lambda word: len(self._with_word.get(word, ())), default="")

    def _queries_like(self, text: str) -> Iterator[int]:
        words = text.split()
        for word in self._with_rarest_word.keys() & words:
            yield from (number for number in self._with_rarest_word[word] if self._queries[number] in text)
        yield from (number for number in self._with_word.get(self._rarest(words), ()) if text in self._queries[number])

    def _is_answer(self, text: str, number: int) -> bool:
        return any(text in answer or answer in text for answer in self._answers[number])


def _words(text: str) -> str:
    role = _ROLE.match(text)
    return Words.of(text[role.end() :] if role else text).text
