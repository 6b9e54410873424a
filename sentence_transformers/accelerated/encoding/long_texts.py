"""Cutting off the part of a very long text that truncation would drop, before the tokenizer spends memory on it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sentence_transformers import SentenceTransformer

from ..variants import is_plain_transformer

_LONG = 8192  # characters
_SPARE_TOKENS = 64


def shortened(model: SentenceTransformer, texts: list[Any], extra: Mapping[str, Any]) -> list[Any]:
    first = model[0]
    if not any(isinstance(text, str) and len(text) > 2 * _LONG for text in texts) or not is_plain_transformer(first):
        return texts
    if first.tokenizer is None or first.processing_kwargs or extra.keys() - {"task"}:  # these can change truncation
        return texts
    limit = max(getattr(first, name, None) or 0 for name in ("max_seq_length", "query_length", "document_length"))
    return [_shorten(text, first.tokenizer, limit) if limit and isinstance(text, str) else text for text in texts]


def _shorten(text: str, tokenizer: Any, limit: int) -> str:
    """A cut changes only the tokens near it. A piece is enough if one twice as long begins with the same tokens."""
    from_end = tokenizer.truncation_side == "left"
    wanted, size = limit + _SPARE_TOKENS, _LONG
    earlier: list[int] = []
    while size < len(text):
        piece = text[-size:] if from_end else text[:size]
        tokens = tokenizer(piece, add_special_tokens=False, truncation=True, max_length=wanted)["input_ids"]
        if len(tokens) == wanted and tokens == earlier:
            return piece
        earlier, size = tokens, size * 2
    return text
