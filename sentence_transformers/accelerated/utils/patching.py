"""Temporary changes to other libraries' objects, which are undone exactly."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_ABSENT = object()


@contextmanager
def override(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for the length of a block.

    An inherited attribute is restored by deleting ours. Assigning the old value instead would leave a copy on
    `owner` that hides later changes to its class.
    """
    before = getattr(owner, "__dict__", {}).get(name, _ABSENT)
    class_attribute = getattr(type(owner), name, None)
    if before is _ABSENT and hasattr(class_attribute, "__set__"):  # a property or a slot
        before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode for the length of a block, then restore each submodule's own mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
