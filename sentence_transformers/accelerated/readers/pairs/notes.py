"""The words in which `mine` and `train` say what they use of their input."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

_MOST_LISTED = 24


def listed(names: Iterable[str]) -> str:
    shown = list(map(repr, names))
    if len(shown) <= _MOST_LISTED:
        return ", ".join(shown)
    return f"{', '.join(shown[:_MOST_LISTED])} and {len(shown) - _MOST_LISTED:,} more"


def describe_dropped(counts: Counter[str]) -> str:
    dropped = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return f"Dropped {dropped}." if dropped else "None was dropped."
