"""Checking arguments and optional dependencies."""

from __future__ import annotations

import math
from collections.abc import Sized
from importlib.util import find_spec
from numbers import Integral, Real

import torch
from torch import nn

# The last two are cuBLAS's and hipBLAS's, and MPS's for one tensor that is too large.
_OUT_OF_MEMORY = ("out of memory", "allocate memory", "bad_alloc", "status_alloc_failed", "invalid buffer size")


def install_hint(extra: str) -> str:
    """Return the sentence that tells the user how to install one of this package's extras."""
    return f'In the project\'s folder, run: pip install ".[{extra}]"'


def require(extra: str, *modules: str) -> None:
    """Raise an `ImportError` that names the extra to install if one of the modules is missing."""
    for module in modules:
        if find_spec(module) is None:
            raise ImportError(f"{module} is not installed. {install_hint(extra)}")


def checked_number(name: str, value: object, may_be_zero: bool = False) -> float:
    """Return the argument `name` as a float if it is finite and positive, or zero where that is allowed."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if 0 < number < math.inf or (number == 0 and may_be_zero):
            return number
    bound = "that is not negative" if may_be_zero else "above 0"
    raise ValueError(f"{name} must be a finite number {bound}, got {value!r}.")


def checked_real(name: str, value: object) -> float | None:
    """Return the argument `name` if it is None, and as a float if it is a finite number of either sign."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number or None, got {value!r}.")
    return float(value)


def checked_count(name: str, value: object, least: int = 1) -> int:
    """Return the argument `name` as an int if it is an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
    return int(value)


def checked_stock_number(name: str, value: object) -> float:
    """Check one of stock's numeric options. As in stock, a bool is a number, and None means 0 or "off"."""
    if value is None:
        return 0
    if isinstance(value, bool):
        value = int(value)
    return checked_number(name, value, may_be_zero=True)


def checked_stock_count(name: str, value: object) -> int:
    """Check one of stock's numeric options that counts something, and round it up."""
    return math.ceil(checked_stock_number(name, value))


def checked_stock_interval(name: str, value: object) -> int:
    """Check one of stock's numbers of steps between two events, where a negative number also means "off"."""
    if isinstance(value, Real) and value < 0:
        return 0
    return checked_stock_count(name, value)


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


def length_of(collection: object) -> int | None:
    """Return the length of a collection or loader, or None if it has none."""
    if not isinstance(collection, Sized):
        return None
    try:
        return len(collection)
    except (TypeError, NotImplementedError):  # as from a DataLoader over a stream
        return None


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise an out-of-memory error, by its message too, since ONNX Runtime has error classes of its own."""
    by_message = any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)
    return by_message or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
