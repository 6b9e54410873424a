"""Activation checkpointing that is right for packed batches, and for dropout on every device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...utils.compat import CHECKPOINT_FUNCTION, checkpoint_replays_rng
from ...utils.patching import override
from .attention import PackedMask


def replaying_dropout(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Make each later call of `function` repeat the first call's random draws, where torch's checkpoint does not.

    torch restores a device's generator only if the device's module has `_initialized`, and `torch.mps` lacks that.
    """
    if device.type == "cpu" or checkpoint_replays_rng(module := torch.get_device_module(device)):
        return function
    first_state = None

    def replayed(*args: Any, **kwargs: Any) -> Any:
        nonlocal first_state
        state = module.get_rng_state(device)
        if first_state is None:
            first_state = state
            return function(*args, **kwargs)
        module.set_rng_state(first_state, device)
        try:
            return function(*args, **kwargs)
        finally:
            module.set_rng_state(state, device)

    return replayed


@contextmanager
def safe_checkpointing(model: nn.Module) -> Iterator[None]:
    """Adapt the checkpoints of transformers' layers for the length of a block."""
    with ExitStack() as stack:
        for layer in model.modules():
            if checkpoint := vars(layer).get(CHECKPOINT_FUNCTION):
                stack.enter_context(override(layer, CHECKPOINT_FUNCTION, partial(_checkpointed, checkpoint)))
        yield


def _checkpointed(checkpoint: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Pass a packed mask around the checkpoint, which would save it as a plain tensor that masks nothing."""
    masks = {place: value for place, value in enumerate(args) if isinstance(value, PackedMask)}

    def with_masks(*saved: Any, **options: Any) -> Any:
        return function(*(masks.get(place, value) for place, value in enumerate(saved)), **options)

    others = [None if place in masks else value for place, value in enumerate(args)]
    device = next((value.device for value in others if isinstance(value, Tensor)), torch.device("cpu"))
    return checkpoint(replaying_dropout(with_masks, device), *others, **kwargs)
