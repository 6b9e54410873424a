"""Private names of other libraries that only training uses. The tests of each feature fail when one moves."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch
from torch import nn


def collective_entry_points() -> list[tuple[ModuleType, str]]:
    """Return the functions, by module and name, of which each of torch's collectives calls one before it sends."""
    from torch.distributed import _functional_collectives, distributed_c10d

    functional = "_resolve_group" if hasattr(_functional_collectives, "_resolve_group") else "_resolve_group_name"
    return [(distributed_c10d, "_rank_not_in_group"), (_functional_collectives, functional)]


def without_subclass_dispatch() -> AbstractContextManager[Any]:
    """Return a context in which tensor subclasses compute as plain tensors."""
    return torch._C.DisableTorchFunctionSubclass()


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Return the dicts that hold the hooks of a module and of its own parameters, by the hooks' ids."""
    tables: list[Any] = [
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    ]
    for parameter in module.parameters(recurse=False):
        tables += hook_tables_of(parameter)
    return tables


def hook_tables_of(parameter: nn.Parameter) -> list[dict[int, Any]]:
    """Return the dicts that hold a parameter's hooks: first those on its gradient, then those after accumulation."""
    tables: list[Any] = [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]
    return [table for table in tables if table is not None]


def hub_revision(config: Any) -> str | None:
    """Return the commit from which transformers loaded a model of the Hub."""
    return getattr(config, "_commit_hash", None)


def selection_start(dataset: Any) -> int:
    """Return about where a `Dataset`'s row numbers begin in the memory of those that it was cut from, in rows.

    `shuffle().shard(...)` slices the shuffled row numbers without copying them.
    """
    chunk = next(chunk for chunk in dataset._indices.column(0).chunks if len(chunk))
    whole = values = chunk.buffers()[1]
    while whole.parent is not None:
        whole = whole.parent
    return (values.address - whole.address) // chunk.type.byte_width + chunk.offset
