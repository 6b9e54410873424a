"""Measuring from how much padding on it pays to pack a batch whose attention must be padded again."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F

from .attention import Lengths, Pattern, padded_again

_TOKENS, _ROUNDS = 8192, 5


@cache
@torch.inference_mode()
def least_padding_to_pack(device: torch.device, dtype: torch.dtype, width: int) -> float:
    """Return the padding tokens whose linear layers take as long as what packing adds to a layer's attention."""
    lengths = Lengths([64] * 15 + [48], device)
    packed = torch.ones(1, sum(lengths), max(1, width // 64), 64, dtype=dtype, device=device).transpose(1, 2)
    padded = torch.ones(len(lengths), packed.shape[1], 64, 64, dtype=dtype, device=device)
    states, weight = (torch.ones(rows, width, dtype=dtype, device=device) for rows in (_TOKENS, width))
    added = _seconds(partial(padded_again, (packed,) * 3, lengths, Pattern()), device)
    added -= _seconds(partial(F.scaled_dot_product_attention, padded, padded, padded), device)
    per_token = 12 * _seconds(partial(F.linear, states, weight), device) / _TOKENS  # a layer has 12 such matrices
    return max(0.0, added) / per_token


def _seconds(work: Callable[[], torch.Tensor], device: torch.device) -> float:
    def once() -> float:
        _wait_for(device)
        began = time.perf_counter()
        for _ in range(_ROUNDS):
            work()
        _wait_for(device)
        return (time.perf_counter() - began) / _ROUNDS

    return min(once() for _ in range(3))


def _wait_for(device: torch.device) -> None:
    """Without an argument, `synchronize` waits for the current GPU. MPS has one device, and takes no argument."""
    synchronize = torch.get_device_module(device).synchronize
    if inspect.signature(synchronize).parameters:
        synchronize(device)
    else:
        synchronize()
