"""The environment variables that control the speed-ups. Each call reads them anew."""

from __future__ import annotations

import os

SPEEDUPS = "SENTENCE_TRANSFORMERS_ACCELERATED_SPEEDUPS"
MAX_BATCH_TOKENS = "SENTENCE_TRANSFORMERS_ACCELERATED_MAX_BATCH_TOKENS"


def speedups_enabled() -> bool:
    """Whether the user has left the automatic speed-ups on."""
    return os.environ.get(SPEEDUPS, "").strip().lower() not in ("0", "false", "no", "off")


def default_max_batch_tokens() -> int | None:
    """Return the user's token budget for calls that name none."""
    value = os.environ.get(MAX_BATCH_TOKENS, "").strip()
    if not value:
        return None
    if not (value.isdecimal() and int(value) > 0):
        raise ValueError(f"{MAX_BATCH_TOKENS} must be a positive integer, got {value!r}.")
    return int(value)
