"""A wrapper that lets a module's or a tensor's hook look, and raises an error if it changes anything."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from torch import Tensor, nn

from .compat.torch_ops import count_in_place_changes


class ObservingHook:
    """Calls the hook, and raises `error` if the hook replaces a tensor, changes one in place or returns a new one."""

    def __init__(self, hook: Callable[..., object], error: Exception) -> None:
        self._hook = hook
        self._error = error

    def __call__(self, *arguments: object) -> object:
        tensors = list(_tensors_in(arguments))
        ids = [id(tensor) for tensor in tensors]
        versions = [count_in_place_changes(tensor) for tensor in tensors]
        result = self._hook(*arguments)
        replaces = [id(tensor) for tensor in _tensors_in(arguments)] != ids
        changes_in_place = [count_in_place_changes(tensor) for tensor in tensors] != versions
        returns_new = any(id(tensor) not in ids for tensor in _tensors_in(result))
        if replaces or changes_in_place or returns_new:
            raise self._error
        return result


def _tensors_in(value: object) -> Iterator[Tensor]:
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
