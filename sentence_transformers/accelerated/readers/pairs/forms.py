"""Recognising a text in another form: in other letter case or spacing, with a title, or as the same tokens."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import BoW, StaticEmbedding, WordEmbeddings
from torch import Tensor
from xxhash import xxh3_128_digest

from ...modeling.tokenizing.batch import tokenize
from ...utils.compat import padded_inputs
from ..batches import in_batches

_COMPARED = 20_000  # characters at the start of a text, whose form is looked at
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese: each character counts
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+|[{_UNSPACED}+#*/=<>$%&|^~@]")
_ACCENTS = re.compile("[\u0300-\u036f]")
_FEWEST_WORDS, _FEWEST_WORDS_ANYWHERE = 3, 8
_EDGE = 12  # characters that two texts share, at least, if they differ only where truncation cuts
_TOKENIZED_AT_ONCE = 256, 1 << 17  # texts and characters


class Joined(str):
    """A text that is made of several `parts`, such as a title and a body."""

    parts: tuple[str, ...]


def joined(text: str, parts: Iterable[Any]) -> str:
    """Return the text, which remembers those of its parts that are not blank or all of it."""
    own = tuple(str(part) for part in parts if part is not None and str(part).strip() and str(part) != text)
    if not own:
        return text
    result = Joined(text)
    result.parts = own
    return result


def parts_of(text: str) -> tuple[str, ...]:
    return text.parts if isinstance(text, Joined) else ()


def without_prompt(text: str, prompt: str) -> str:
    """Remove a prompt that the text has already. `fit` gives such a text no second one."""
    bare = text.removeprefix(prompt) if prompt and text.startswith(prompt) else ""
    return joined(bare, parts_of(text)) if bare.strip() else text


def form_key(text: str) -> bytes:
    """Hash a text without regard to letter case, spacing and Unicode's equivalent spellings."""
    start = unicodedata.normalize("NFKC", text[:_COMPARED]).casefold()
    return xxh3_128_digest((" ".join(start.split()) + text[_COMPARED:]).encode())


def words_key(text: str) -> bytes:
    """Hash a text as `form_key` does, and without regard to accents and punctuation."""
    return xxh3_128_digest((Words.of(text).text + text[_COMPARED:]).encode())


class Words(NamedTuple):
    """The words at the start of a text, without case, accents and punctuation. A space is on each side of each."""

    text: str
    number: int

    @classmethod
    def of(cls, text: str) -> Words:
        plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text[:_COMPARED]).casefold())
        words = _WORD.findall(plain) or plain.split()
        if len(text) > _COMPARED:
            words = words[:-1] or words  # the cut may fall within a word
        return cls(f" {' '.join(words)} ", len(words))

    def repeats(self, positive: Words) -> bool:
        """Whether this passage is the positive, or one holds the other and that is no mere phrase."""
        if self == positive:
            return True
        short, long = (self, positive) if self.number < positive.number else (positive, self)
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
        for batch in in_batches(map(str, texts), *_TOKENIZED_AT_ONCE):
            with padded_inputs(self._model):
                features = tokenize(self._model, batch, self._prompt, task=self._role)
            rows = self._rows(features)
            if rows is None:  # a module of the user's own, whose input says nothing that we can read
                keys += map(form_key, batch)
            else:
                keys += (xxh3_128_digest(row.cpu().contiguous().numpy().data) for row in rows)
        return keys

    def _rows(self, features: dict[str, Any]) -> Sequence[Tensor] | None:
        if "input_ids" not in features:
            return features.get("sentence_embedding")
        tokens = features["input_ids"]
        if "offsets" in features:
            rows = tokens.tensor_split(features["offsets"][1:].tolist())
        elif "attention_mask" in features:
            rows = [row[mask.bool()] for row, mask in zip(tokens, features["attention_mask"])]
        else:
            return None
        return [row.sort().values for row in rows] if self._ignores_order else rows


class Copies:
    """Tells whether a passage repeats one of a query's positives."""

    def __init__(self, passage: Callable[[int], str], tokens: TokenKeys) -> None:
        """`passage` returns the text that has a number."""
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
    return first.text[:_EDGE] == second.text[:_EDGE] or first.text[-_EDGE:] == second.text[-_EDGE:]
