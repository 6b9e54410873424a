"""Passing on to the other ranks what an evaluator or a callback changes on the main process, or else refusing it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from ...digests import digest_tensors
from ...modeling.hooks import origin
from ...utils.observing_hook import ObservingHook
from ...utils.trainer_compat import hook_tables
from ..backends.base import Backend
from .model_sync import Key, copy_settings_from_main, remove_settings, setting_digests
from .weights import Weights

_LIBRARIES = ("transformers.", "sentence_transformers.", "peft.", "accelerate.", "deepspeed.", "torch.distributed.")
_Hooks = dict[tuple[int, int], tuple[dict[int, Any], Any]]  # by the ids of its table and its own: a table and a hook


class _Snapshot(NamedTuple):
    tensors: str
    settings: dict[Key, str]
    requiring_gradients: list[str]
    parameters: list[tuple[str, int]]
    methods: list[tuple[str, int]]  # that the user has replaced on a module

    @classmethod
    def of(cls, weights: Weights) -> _Snapshot:
        root = weights.root
        return cls(
            tensors=digest_tensors([*root.parameters(), *weights.buffers().values()]),
            settings=setting_digests(root),
            requiring_gradients=weights.requiring_gradients(),
            parameters=[(name, id(parameter)) for name, parameter in root.named_parameters()],
            methods=_replaced_methods(root),
        )


@contextmanager
def syncing_changes(backend: Backend) -> Iterator[None]:
    """Copy what the main process changes in this block to every rank, and to the back end's copy of the model."""
    weights, group = backend.weights, backend.group
    trains_a_copy = backend.working(weights.root) is not weights.root
    if group.size == 1 and not trains_a_copy:
        yield
        return
    before = group.broadcast_object(lambda: _Snapshot.of(weights))
    hooks = _users_hooks(weights.root)
    yield
    group.broadcast_object(lambda: _check_hooks(hooks, _users_hooks(weights.root), trains_a_copy))
    after = group.broadcast_object(lambda: _Snapshot.of(weights))
    if after == before:
        return
    if after.parameters != before.parameters:
        raise _cannot_pass_on("added, removed or replaced parameters")
    if after.methods != before.methods:
        raise _cannot_pass_on("replaced a module's method")
    changed = [key for key, digest in after.settings.items() if before.settings.get(key) != digest]
    if any(key[-1].endswith("_checkpointing") for key in changed):
        raise _cannot_pass_on("turned gradient checkpointing on or off")
    removed = [key for key in before.settings if key not in after.settings and key[:-1] not in changed]
    weights.require_gradients(after.requiring_gradients)
    copy_settings_from_main(weights.root, changed, group)
    remove_settings(weights.root, removed)
    remove_settings(backend.working(weights.root), removed)
    if after.tensors != before.tensors:
        weights.copy_from_main(group)
    backend.follow_the_model(changed, weights_changed=after.tensors != before.tensors)


def _users_hooks(root: nn.Module) -> _Hooks:
    tables = [table for module in root.modules() for table in hook_tables(module)]
    hooks = {(id(table), key): (table, hook) for table in tables for key, hook in table.items()}
    return {place: (table, hook) for place, (table, hook) in hooks.items() if _is_users(hook)}


def _replaced_methods(root: nn.Module) -> list[tuple[str, int]]:
    methods = []
    for path, module in root.named_modules():
        for name, value in vars(module).items():
            is_replaced = callable(value) and hasattr(type(module), name)
            function = getattr(value, "__func__", value)
            if is_replaced and _is_users(value) and function is not getattr(type(module), name):
                methods.append((f"{path}.{name}", id(function)))
    return methods


def _is_users(function: Any) -> bool:
    return not origin(function).startswith(_LIBRARIES)


def _check_hooks(before: _Hooks, after: _Hooks, trains_a_copy: bool) -> None:
    """Let a new hook stay on the main process for as long as it only observes."""
    if before.keys() - after.keys():
        raise _cannot_pass_on("removed a hook")
    for place in after.keys() - before.keys():
        if trains_a_copy:
            raise _cannot_pass_on("added a hook")
        table, hook = after[place]
        table[place[1]] = ObservingHook(hook, _cannot_pass_on("added a hook that changes the model's values"))


def _cannot_pass_on(change: str) -> ValueError:
    return ValueError(
        f"The evaluator or the callback {change} on the main process. That cannot be passed on to other ranks or to a "
        "sharded copy, which would then train another model. Make the change on every rank, before training."
    )
