"""Passing on to the other ranks what an evaluator or a callback changes on the main process, or else refusing it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import nn

from ...digests import digest_tensors
from ...modeling.hooks import defining_module
from ...utils.compat.torch_modules import hook_tables
from ...utils.observing_hook import ObservingHook
from ..backends.base import Backend
from .model_sync import SettingKey, copy_settings_from_main, digest_settings, remove_settings
from .weights import Weights

_LIBRARIES = ("transformers.", "sentence_transformers.", "peft.", "accelerate.", "deepspeed.", "torch.distributed.")


class _Hook(NamedTuple):
    """A user's hook, and the place where torch keeps it."""

    table: dict[int, Callable[..., object]]
    key: int
    function: Callable[..., object]


_Hooks = dict[tuple[int, int], _Hook]  # by the id of the table, and the key in it


class _Snapshot(NamedTuple):
    """What an evaluator or a callback may change in the model and the losses, apart from hooks."""

    tensors: str  # a hash
    settings: dict[SettingKey, str]
    requiring_gradients: list[str]
    parameters: list[tuple[str, int]]
    methods: list[tuple[str, int]]  # that the user has replaced on a module


def _take_snapshot(weights: Weights) -> _Snapshot:
    root = weights.root
    return _Snapshot(
        tensors=digest_tensors([*root.parameters(), *weights.buffers().values()]),
        settings=digest_settings(root),
        requiring_gradients=weights.names_requiring_gradients(),
        parameters=[(name, id(parameter)) for name, parameter in root.named_parameters()],
        methods=_find_replaced_methods(root),
    )


@contextmanager
def syncing_changes(backend: Backend) -> Iterator[None]:
    """Copy what the main process changes in this block to every rank, and to the back end's copy of the model."""
    weights = backend.weights
    group = backend.group
    if group.size == 1 and not backend.trains_a_copy:
        yield
        return
    before = group.broadcast_object(lambda: _take_snapshot(weights))
    hooks = _find_users_hooks(weights.root)
    yield
    group.broadcast_object(lambda: _check_hooks(hooks, _find_users_hooks(weights.root), backend.trains_a_copy))
    after = group.broadcast_object(lambda: _take_snapshot(weights))
    if after != before:
        _pass_on_changes(before, after, backend)


def _pass_on_changes(before: _Snapshot, after: _Snapshot, backend: Backend) -> None:
    if after.parameters != before.parameters:
        raise _cannot_pass_on("added, removed or replaced parameters")
    if after.methods != before.methods:
        raise _cannot_pass_on("replaced a module's method")
    changed = [key for key, digest in after.settings.items() if before.settings.get(key) != digest]
    if any(key[-1].endswith("_checkpointing") for key in changed):
        raise _cannot_pass_on("turned gradient checkpointing on or off")
    removed = [key for key in before.settings if key not in after.settings and key[:-1] not in changed]

    weights = backend.weights
    weights.require_gradients(after.requiring_gradients)
    copy_settings_from_main(weights.root, changed, backend.group)
    remove_settings(weights.root, removed)
    remove_settings(backend.working_copy(weights.root), removed)
    weights_changed = after.tensors != before.tensors
    if weights_changed:
        weights.copy_from_main(backend.group)
    backend.follow_the_model(changed, weights_changed)


def _find_users_hooks(root: nn.Module) -> _Hooks:
    hooks = {}
    for module in root.modules():
        for table in hook_tables(module):
            for key, function in table.items():
                if _is_users(function):
                    hooks[id(table), key] = _Hook(table, key, function)
    return hooks


def _find_replaced_methods(root: nn.Module) -> list[tuple[str, int]]:
    methods = []
    for path, module in root.named_modules():
        for name, value in vars(module).items():
            is_replaced = callable(value) and hasattr(type(module), name)
            function = getattr(value, "__func__", value)
            if is_replaced and _is_users(value) and function is not getattr(type(module), name):
                methods.append((f"{path}.{name}", id(function)))
    return methods


def _is_users(function: object) -> bool:
    return not defining_module(function).startswith(_LIBRARIES)


def _check_hooks(before: _Hooks, after: _Hooks, trains_a_copy: bool) -> None:
    """Let a new hook stay on the main process for as long as it only observes."""
    if before.keys() - after.keys():
        raise _cannot_pass_on("removed a hook")
    for place in after.keys() - before.keys():
        if trains_a_copy:
            raise _cannot_pass_on("added a hook")
        hook = after[place]
        error = _cannot_pass_on("added a hook that changes the model's values")
        hook.table[hook.key] = ObservingHook(hook.function, error)


def _cannot_pass_on(change: str) -> ValueError:
    return ValueError(
        f"The evaluator or the callback {change} on the main process. That cannot be passed on to other ranks or to a "
        "sharded copy, which would then train another model. Make the change on every rank, before training."
    )
