"""Carrying an exception from one of our processes to another."""

from __future__ import annotations

import pickle
import traceback


class RemoteError(RuntimeError):
    """The traceback of a failure in another process."""


def describe_error(error: BaseException) -> bytes:
    """Serialise an exception and its traceback in a form that any process can read."""
    try:
        pickled = pickle.dumps(error)
    except Exception:
        pickled = b""
    return pickle.dumps(("".join(traceback.format_exception(error)), f"{type(error).__name__}: {error}", pickled))


def restore_error(report: bytes) -> tuple[str, BaseException]:
    text, summary, pickled = pickle.loads(report)
    try:
        return text, pickle.loads(pickled)
    except Exception:
        return text, RuntimeError(summary)
