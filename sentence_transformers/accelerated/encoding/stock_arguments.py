"""The arguments of the stock methods that this package wraps."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from typing import Any, TypeVar

from sentence_transformers.base.model import BaseModel

T = TypeVar("T")


class _DefaultBatchSize(int):
    """Stock's default batch size, told apart from the same number that a user has passed."""


DEFAULT_BATCH_SIZE: int = _DefaultBatchSize(32)


def is_default_batch_size(batch_size: int) -> bool:
    return isinstance(batch_size, _DefaultBatchSize)


def with_default_batch_size(
    method: Callable[..., object], args: Sequence[object], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Return the keyword arguments, with `DEFAULT_BATCH_SIZE` if the call names no batch size."""
    if "batch_size" in named_arguments(method, args, kwargs):
        return kwargs
    return {**kwargs, "batch_size": DEFAULT_BATCH_SIZE}


def mark_default_batch_size(method: Callable[..., T]) -> Callable[..., T]:
    """Wrap a stock method that hands its `batch_size` on to `encode`, so that `encode` recognises the default."""

    @wraps(method)
    def wrapper(self: BaseModel, *args: object, **kwargs: object) -> T:
        return method(self, *args, **with_default_batch_size(method, args, kwargs))

    return wrapper


@cache
def _positional_names(method: Callable[..., object]) -> list[str]:
    _self, *parameters = inspect.signature(method).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def named_arguments(
    method: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """Return a call's positional and keyword arguments, all by name."""
    positional = dict(zip(_positional_names(method), args))
    return {**positional, **kwargs}


def split_inputs_and_options(
    method: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Any, dict[str, Any]]:
    """Return a call's inputs, and its other arguments by name."""
    given = named_arguments(method, args, kwargs)
    input_names = [name for name in ("inputs", "sentences") if name in given]
    if len(given) < len(args) + len(kwargs) or len(input_names) != 1:
        raise TypeError(f"{method.__name__}() needs its inputs, and each argument only once.")
    inputs = given.pop(input_names[0])
    return inputs, given


def extend_docstring(method: Callable[..., object], *added_arguments: str) -> str:
    """Return a stock method's docstring, followed by a line for each argument that this package adds."""
    lines = "".join(f"\n    {line}" for line in added_arguments)
    return f"{inspect.getdoc(method)}\n\nKeyword arguments added by sentence-transformers-accelerated:{lines}"
