"""The words in which `mine` and `train` say what they use of their input."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

_MOST_LISTED = 24


def list_names(names: Iterable[str]) -> str:
    """Quote names for a message, and cut a long list short."""
    shown = [repr(name) for name in names]
    if len(shown) <= _MOST_LISTED:
        return ", ".join(shown)
    return f"{', '.join(shown[:_MOST_LISTED])} and {len(shown) - _MOST_LISTED:,} more"


def describe_dropped(counts: Counter[str]) -> str:
    """Say in a sentence how many of each kind were dropped."""
    dropped = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return f"Dropped {dropped}." if dropped else "None was dropped."
