"""Checking arguments and optional dependencies."""

from __future__ import annotations

import math
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any

import torch
from torch import nn

# The last two are cuBLAS's and hipBLAS's, and MPS's for one tensor that is too large.
_OUT_OF_MEMORY = ("out of memory", "allocate memory", "bad_alloc", "status_alloc_failed", "invalid buffer size")


def install_hint(extra: str) -> str:
    return f'In the project\'s folder, run: pip install ".[{extra}]"'


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise ImportError(f"{module} is not installed. {install_hint(extra)}")


def checked_number(name: str, value: Any, may_be_zero: bool = False) -> float:
    real = isinstance(value, Real) and not isinstance(value, bool)
    if not real or not 0 <= value < math.inf or (value == 0 and not may_be_zero):
        bound = "that is not negative" if may_be_zero else "above 0"
        raise ValueError(f"{name} must be a finite number {bound}, got {value!r}.")
    return float(value)


def checked_real(name: str, value: Any) -> float | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value)):
        raise ValueError(f"{name} must be a finite number or None, got {value!r}.")
    return None if value is None else float(value)


def checked_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
    return int(value)


def amount(name: str, value: Any) -> float:
    """Check one of stock's numeric options. As in stock, a bool is a number, and None means 0 or "off"."""
    return 0 if value is None else checked_number(name, int(value) if isinstance(value, bool) else value, True)


def count(name: str, value: Any) -> int:
    """Check an `amount`, and round it up."""
    return math.ceil(amount(name, value))


def interval(name: str, value: Any) -> int:
    """Check a `count` of steps, for which stock also reads a negative number as "off"."""
    return 0 if isinstance(value, Real) and value < 0 else count(name, value)


def check_is_model(function: str, model: object) -> None:
    """Refuse what is no sequence of sentence-transformers modules, such as a name or a bare transformers network."""
    if not isinstance(model, nn.Sequential):
        raise TypeError(
            f"{function} takes a SentenceTransformer, not a {type(model).__name__}. "
            "Load the model with SentenceTransformer(name_or_path)."
        )


def class_path(value: object) -> str:
    """Return the full name of a value's class. Adapter libraries call their layers `Linear` too."""
    return f"{type(value).__module__}.{type(value).__name__}"


def length_of(collection: Any) -> int | None:
    """Return the length of a collection or loader, or None if it has none."""
    try:
        return len(collection)
    except (TypeError, NotImplementedError):
        return None


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise an out-of-memory error, by its message too, since ONNX Runtime has error classes of its own."""
    by_message = any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)
    return by_message or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
