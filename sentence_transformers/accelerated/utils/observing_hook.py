"""A wrapper that lets a module's or a tensor's hook look, and raises an error if it changes anything."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from .compat import changes_of


class ObservingHook:
    def __init__(self, hook: Callable[..., Any], error: Exception) -> None:
        self._hook = hook
        self._error = error

    def __call__(self, *arguments: Any) -> Any:
        tensors = list(_tensors_in(arguments))
        versions = list(map(changes_of, tensors))
        result = self._hook(*arguments)
        is_unchanged = list(map(id, _tensors_in(arguments))) == list(map(id, tensors))
        returns_new = not set(map(id, _tensors_in(result))) <= set(map(id, tensors))
        if returns_new or not is_unchanged or list(map(changes_of, tensors)) != versions:
            raise self._error
        return result


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, nn.Module):
        value = list(value.parameters(recurse=False))
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, Tensor):
        yield value
    if isinstance(value, nn.Parameter) and value.grad is not None:
        yield value.grad
    if isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
