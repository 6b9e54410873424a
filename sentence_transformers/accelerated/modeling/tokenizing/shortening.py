"""Shortening a very long text before it is tokenised, without changing the tokens that truncation keeps.

A tokenizer needs over 100 bytes for each character, also for those that it then drops. Everything here rests on one
premise, which is checked at each cut: an edit changes only the tokens near it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

LONG = 1 << 14  # characters; a shorter text is never worth the checks
_SPARE_TOKENS = 64
_CHARACTERS_A_TOKEN = 8  # more than ordinary text has
_SPARSE = 32  # characters a token, from which on a text may have stretches that give no tokens
_CONTEXT = 256  # characters on each side of an edit, whose tokens the edit may change
_SMALLEST_BLOCK = 512  # characters that `_drop_tokenless_blocks` tries to remove at once
_LARGEST_BLOCK = 1 << 15
_COUNTED_AT_ONCE = 1 << 16  # characters
_OVERLAP = 1024  # characters that two blocks share when tokens are counted
_CUTS_IN_A_RUN = 24
_VARIED = 8  # different tokens, which a run lacks

Tokenize = Callable[[str], list[int]]


@dataclass(frozen=True)
class Shortener:
    """Shortens texts for one tokenizer. Positions count from the side of the text that truncation keeps."""

    tokens: Tokenize  # all tokens of a text, with whatever the model puts around it
    keeps_end: bool

    def shorten(self, text: str, limit: int) -> str:
        """Return a text whose `limit` kept tokens are those of `text`, and that has more tokens if `text` has."""
        if not _is_worth_cutting(text, limit):
            return text
        wanted = self._wanted_tokens(limit)
        size = _CHARACTERS_A_TOKEN * wanted
        searched = 0  # characters in which no tokenless block is left
        while 3 * size < len(text):
            excerpt = self._span(text, 0, size)
            tokens = self.tokens(excerpt)
            if len(tokens) >= wanted:
                if self._is_safe_cut(text, size, tokens, wanted):
                    return excerpt
                if size > _COUNTED_AT_ONCE and 16 * size > len(text):  # further tries would cost more than they save
                    break
            elif size >= _SPARSE * wanted:
                text = self._drop_tokenless_blocks(text, searched, 2 * size)
                searched = 2 * size
            size *= 2
        return text

    def first_reads(self, text: str, limit: int) -> list[str]:
        """Return the spans that `shorten` tokenises first. Of ordinary text it reads no others."""
        if not _is_worth_cutting(text, limit):
            return []
        size = _CHARACTERS_A_TOKEN * self._wanted_tokens(limit)
        return [self._span(text, 0, cut) for cut in (size, _second_cut(size))]

    def _wanted_tokens(self, limit: int) -> int:
        return limit + _SPARE_TOKENS + len(self.tokens(""))

    def _span(self, text: str, start: int, stop: int) -> str:
        """Return `text[start:stop]`, with positions that count from the kept side."""
        if self.keeps_end:
            return text[max(0, len(text) - stop) : max(0, len(text) - start)]
        return text[start:stop]

    def _join(self, *parts: str) -> str:
        return "".join(reversed(parts) if self.keeps_end else parts)

    def _is_safe_cut(self, text: str, size: int, tokens: list[int], wanted: int) -> bool:
        """Whether the kept tokens stay the same wherever else the text is cut.

        In a run such as "aaaa", the tokens can depend on the run's whole length, so many cuts are tried there.
        """
        cuts = [_second_cut(size)]
        around = self._span(text, max(0, size - 2 * _CONTEXT), size)
        if around.count(around[:32]) > 1 or around.count(around[-32:]) > 1:
            cuts += [size + number * (number + 1) // 2 for number in range(1, _CUTS_IN_A_RUN)]
        kept = slice(-wanted, None) if self.keeps_end else slice(wanted)
        return all(self.tokens(self._span(text, 0, cut))[kept] == tokens[kept] for cut in cuts)

    def _drop_tokenless_blocks(self, text: str, start: int, stop: int) -> str:
        """Remove the blocks that give no tokens, as in white space or an endless word, until `stop` characters stay."""
        tokens = lru_cache(4)(self.tokens)  # a run repeats its blocks
        position = max(start, _CONTEXT)
        kept = self._span(text, 0, position)
        size = _SMALLEST_BLOCK
        while len(kept) < stop and position + _SMALLEST_BLOCK + _CONTEXT <= len(text):
            size = min(size, len(text) - position - _CONTEXT)
            before = self._span(kept, len(kept) - _CONTEXT, len(kept))
            block = self._span(text, position, position + size)
            after = self._span(text, position + size, position + size + _CONTEXT)
            # The letters show whether the block separates two words.
            with_block = tokens(self._join("a", before, block, after, "a"))
            without_block = tokens(self._join("a", before, after, "a"))
            if with_block == without_block:
                position += size
                size = min(2 * size, _LARGEST_BLOCK)
            elif size > _SMALLEST_BLOCK:
                size = max(size // 2, _SMALLEST_BLOCK)
            else:
                kept = self._join(kept, block)
                position += size
        return self._join(kept, self._span(text, position, len(text)))


def _is_worth_cutting(text: str, limit: int) -> bool:
    return len(text) > 4 * _CHARACTERS_A_TOKEN * (limit + _SPARE_TOKENS)


def _second_cut(size: int) -> int:
    """Return a position at a distance from `size` that no group of two to six digits divides."""
    return size + size // 60 * 60 + 1


def after_prompt(shortener: Shortener, prompt: str) -> Shortener:
    """Return a shortener for texts that follow this prompt."""
    return Shortener(lambda text: shortener.tokens(prompt + text), shortener.keeps_end)


def shorten_pair(shortener: Shortener, pair: Sequence[str], prompt: str, limit: int) -> list[str]:
    """Shorten both texts so that the longer stays the longer: truncation gives the longer text the odd token."""
    shorteners = [after_prompt(shortener, prompt), shortener]
    excerpts = [each.shorten(text, limit) for each, text in zip(shorteners, pair)]
    counts = [len(each.tokens(excerpt)) for each, excerpt in zip(shorteners, excerpts)]
    if min(counts) < limit or excerpts == list(pair):  # a text with so few tokens has kept them all
        return excerpts
    if not prompt and pair[0] == pair[1]:
        return excerpts
    longer = _index_of_longer(shortener.tokens, prompt + pair[0], pair[1])
    if longer is None:
        return list(pair)
    shorter = 1 - longer
    excerpts[longer] = shorteners[longer].shorten(pair[longer], limit=counts[shorter])
    return excerpts


def _index_of_longer(tokens: Tokenize, first_text: str, second_text: str) -> int | None:
    """Return which of two texts has more tokens, or None if that is too close to call.

    A tie counts for the second text, as in the tokenizer's own truncation.
    """
    first = _TokenCounter(tokens, first_text)
    second = _TokenCounter(tokens, second_text)
    while True:
        margin = first.doubt + second.doubt
        ahead, behind = (first, second) if first.total > second.total else (second, first)
        if not behind.is_complete:
            behind.read_block()
        elif ahead.total > behind.total + margin:
            return 0 if ahead is first else 1
        elif not ahead.is_complete:
            ahead.read_block()
        else:
            return None if margin else 1


class _TokenCounter:
    """Counts a text's tokens block by block. `total` may be off by as much as `doubt`."""

    def __init__(self, tokens: Tokenize, text: str) -> None:
        self.total = 0
        self.doubt = 0
        self._tokens = tokens
        self._text = text
        self._read = 0
        self._last_block: list[int] = []

    @property
    def is_complete(self) -> bool:
        return self._read >= len(self._text)

    def read_block(self) -> None:
        """Tokenise the next block with an overlap. What the cuts change is in the overlap's tokens too, and cancels."""
        start = max(0, self._read - _OVERLAP)
        overlap = self._tokens(self._text[start : self._read])
        ending = overlap[len(overlap) // 2 :]
        is_in_step = len(set(ending)) >= _VARIED and self._last_block[-len(ending) :] == ending
        if self._read and not is_in_step:
            self.doubt += 2
        self._read += _COUNTED_AT_ONCE
        self._last_block = self._tokens(self._text[start : self._read])
        self.total += len(self._last_block) - len(overlap)
