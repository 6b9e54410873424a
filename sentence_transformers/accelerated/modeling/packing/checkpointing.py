"""Activation checkpointing that is right for packed batches, and for dropout on every device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from ...utils.compat.hf_transformers import CHECKPOINT_FUNCTION
from ...utils.compat.torch_ops import checkpoint_replays_rng
from ...utils.patching import override
from .attention import PackedMask

T = TypeVar("T")


def replaying_dropout(function: Callable[..., T], device: torch.device) -> Callable[..., T]:
    """Make each later call of `function` repeat the first call's random draws, where torch's checkpoint does not.

    torch restores a device's generator only if the device's module has `_initialized`, and `torch.mps` lacks that.
    """
    if device.type == "cpu":
        return function
    module = torch.get_device_module(device)
    if checkpoint_replays_rng(module):
        return function
    first_state = None

    def replayed(*args: object, **kwargs: object) -> T:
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
            checkpoint = vars(layer).get(CHECKPOINT_FUNCTION)
            if checkpoint:
                stack.enter_context(override(layer, CHECKPOINT_FUNCTION, partial(_run_checkpoint, checkpoint)))
        yield


def _run_checkpoint(checkpoint: Callable[..., T], function: Callable[..., T], *args: object, **kwargs: object) -> T:
    """Pass a packed mask around the checkpoint, which would save it as an ordinary tensor that masks nothing."""
    masks = {place: value for place, value in enumerate(args) if isinstance(value, PackedMask)}

    def with_masks(*saved: object, **options: object) -> T:
        restored = [masks.get(place, value) for place, value in enumerate(saved)]
        return function(*restored, **options)

    without_masks = [None if place in masks else value for place, value in enumerate(args)]
    tensors = [value for value in without_masks if isinstance(value, Tensor)]
    device = tensors[0].device if tensors else torch.device("cpu")
    return checkpoint(replaying_dropout(with_masks, device), *without_masks, **kwargs)
