"""The arguments of the stock methods that this package wraps."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from typing import Any

BUDGET_HELP = "max_batch_tokens: The most tokens in one forward pass. A longer text runs alone."


class _Default(int):
    """Stock's default batch size, told apart from the same number that a user has passed."""


DEFAULT_BATCH_SIZE: int = _Default(32)


def is_default(batch_size: int) -> bool:
    return isinstance(batch_size, _Default)


def with_default_batch_size(stock: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return (
        kwargs if "batch_size" in named_arguments(stock, args, kwargs) else {**kwargs, "batch_size": DEFAULT_BATCH_SIZE}
    )


def marking_the_default(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a stock method that hands its `batch_size` on to `encode`."""

    @wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return stock(self, *args, **with_default_batch_size(stock, args, kwargs))

    return method


@cache
def _positional(stock: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(stock).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][1:]


def named_arguments(stock: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip(_positional(stock), args)), **kwargs}


def inputs_and_options(stock: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    given = named_arguments(stock, args, kwargs)
    if len(given) < len(args) + len(kwargs) or len(given.keys() & {"inputs", "sentences"}) != 1:
        raise TypeError(f"{stock.__name__}() needs its inputs, and each argument only once.")
    return given.pop("inputs" if "inputs" in given else "sentences"), given


def with_added_help(stock: Callable[..., Any], *lines: str) -> str:
    added = "".join(f"\n    {line}" for line in lines)
    return f"{inspect.getdoc(stock)}\n\nKeyword arguments added by sentence-transformers-accelerated:{added}"
