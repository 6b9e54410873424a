"""Recognising a text in another form: in other letter case or spacing, with a title, or as the same tokens."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import BoW, StaticEmbedding, WordEmbeddings
from torch import Tensor
from xxhash import xxh3_128_digest

from ...modeling.tokenizing.batch import tokenize
from ...utils.compat.upstream import padded_inputs
from ..batches import in_batches

_COMPARED_CHARACTERS = 20_000  # at the start of a text, whose form is looked at
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese: each character counts
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+|[{_UNSPACED}+#*/=<>$%&|^~@]")
_ACCENTS = re.compile("[\u0300-\u036f]")
# A text within a longer one is a copy if it has 3 words and half of the longer one's, or if it has 8 words.
_FEWEST_WORDS = 3
_FEWEST_WORDS_ANYWHERE = 8
_EDGE_CHARACTERS = 12  # that two texts share, at least, if they differ only where truncation cuts
_TEXTS_TOKENIZED_AT_ONCE = 256
_CHARACTERS_TOKENIZED_AT_ONCE = 1 << 17


class _JoinedText(str):
    """A text that is made of several `parts`, such as a title and a body."""

    parts: tuple[str, ...]


def remember_parts(text: str, parts: Iterable[object]) -> str:
    """Return the text, which remembers those of its parts that are not blank or all of it."""
    part_texts = [str(part) for part in parts if part is not None]
    proper_parts = tuple(part for part in part_texts if part.strip() and part != text)
    if not proper_parts:
        return text
    result = _JoinedText(text)
    result.parts = proper_parts
    return result


def parts_of(text: str) -> tuple[str, ...]:
    """Return the parts that a text was joined from, or none."""
    return text.parts if isinstance(text, _JoinedText) else ()


def without_prompt(text: str, prompt: str) -> str:
    """Remove a prompt that the text has already. `fit` gives such a text no second one."""
    if not prompt or not text.startswith(prompt):
        return text
    bare = text.removeprefix(prompt)
    return remember_parts(bare, parts_of(text)) if bare.strip() else text


def form_key(text: str) -> bytes:
    """Hash a text without regard to letter case, spacing and Unicode's equivalent spellings."""
    start = unicodedata.normalize("NFKC", text[:_COMPARED_CHARACTERS]).casefold()
    return xxh3_128_digest((" ".join(start.split()) + text[_COMPARED_CHARACTERS:]).encode())


def words_key(text: str) -> bytes:
    """Hash a text as `form_key` does, and without regard to accents and punctuation."""
    return xxh3_128_digest((Words.of(text).text + text[_COMPARED_CHARACTERS:]).encode())


class Words(NamedTuple):
    """The words at the start of a text, without case, accents and punctuation. A space is on each side of each."""

    text: str
    number: int

    @classmethod
    def of(cls, text: str) -> Words:
        """Find the words of a text."""
        unaccented = _ACCENTS.sub("", unicodedata.normalize("NFKD", text[:_COMPARED_CHARACTERS]).casefold())
        words = _WORD.findall(unaccented)
        if not words:
            words = unaccented.split()
        if len(text) > _COMPARED_CHARACTERS and len(words) > 1:
            words.pop()  # the cut may fall within a word
        return cls(f" {' '.join(words)} ", len(words))

    def repeats(self, positive: Words) -> bool:
        """Return whether this passage is the positive, or one holds the other and that is no mere phrase."""
        if self == positive:
            return True
        short, long = sorted([positive, self], key=lambda words: words.number)
        fewest = min(_FEWEST_WORDS_ANYWHERE, max(_FEWEST_WORDS, long.number / 2))
        return short.number >= fewest and short.text in long.text


class TokenKeys:
    """Hashes what a model reads of a text as a query or as a document. It cannot tell texts with one key apart."""

    def __init__(self, model: SentenceTransformer, role: str, prompt: str) -> None:
        self._model = model
        self._role = role
        self._prompt = prompt or None
        self._ignores_order = isinstance(model[0], StaticEmbedding | WordEmbeddings | BoW)

    def __call__(self, texts: Iterable[str]) -> list[bytes]:
        keys: list[bytes] = []
        for batch in in_batches(map(str, texts), _TEXTS_TOKENIZED_AT_ONCE, _CHARACTERS_TOKENIZED_AT_ONCE):
            with padded_inputs(self._model):
                features = tokenize(self._model, batch, self._prompt, task=self._role)
            rows = self._input_rows(features)
            if rows is None:  # a module of the user's own, whose input says nothing that we can read
                keys += map(form_key, batch)
            else:
                keys += (xxh3_128_digest(row.cpu().contiguous().numpy().data) for row in rows)
        return keys

    def _input_rows(self, features: Mapping[str, Tensor]) -> Sequence[Tensor] | Tensor | None:
        """Return each text's input without padding, or None if the features have an unknown layout."""
        if "input_ids" not in features:
            return features.get("sentence_embedding")
        tokens = features["input_ids"]
        rows: Sequence[Tensor]
        if "offsets" in features:
            rows = tokens.tensor_split(features["offsets"][1:].tolist())
        elif "attention_mask" in features:
            rows = [row[mask.bool()] for row, mask in zip(tokens, features["attention_mask"])]
        else:
            return None
        return [row.sort().values for row in rows] if self._ignores_order else rows


class CopyDetector:
    """Tells whether a passage repeats one of a query's positives."""

    def __init__(self, passage: Callable[[int], str], tokens: TokenKeys) -> None:
        """Take a function that returns the passage with a given number, and the keys of the model's documents."""
        self._words = lru_cache(1024)(lambda number: Words.of(passage(number)))
        self._tokens = lru_cache(4096)(lambda number: tokens([passage(number)]))

    def among(self, candidates: Iterable[int], positives: Sequence[int]) -> Iterator[bool]:
        """Yield for each candidate whether it is a copy. Only as many are looked at as are asked for."""
        known = [(number, self._words(number)) for number in positives]
        for candidate in candidates:
            words = self._words(candidate)
            yield any(
                words.repeats(theirs) or (_share_an_edge(words, theirs) and self._reads_alike(candidate, number))
                for number, theirs in known
            )

    def _reads_alike(self, first: int, second: int) -> bool:
        return self._tokens(first) == self._tokens(second)


def _share_an_edge(first: Words, second: Words) -> bool:
    have_same_start = first.text[:_EDGE_CHARACTERS] == second.text[:_EDGE_CHARACTERS]
    return have_same_start or first.text[-_EDGE_CHARACTERS:] == second.text[-_EDGE_CHARACTERS:]
