"""Finding the amount of padding above which packing is faster, on a device that has no variable-length attention."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F

from .attention import AttentionPattern, PackedLengths, attend_padded

_TOKENS = 8192  # on which a linear layer is timed
_CALLS_PER_TIMING = 5
_MATRICES_PER_LAYER = 12  # a layer's weights, counted in square matrices of the hidden size


@cache
@torch.inference_mode()
def least_padding_to_pack(device: torch.device, dtype: torch.dtype, width: int) -> float:
    """Return the padding tokens whose linear layers take as long as what packing adds to a layer's attention."""
    ones = partial(torch.ones, dtype=dtype, device=device)
    lengths = PackedLengths([64] * 15 + [48], device)
    heads = max(1, width // 64)
    packed = ones(1, sum(lengths), heads, 64).transpose(1, 2)
    padded = ones(len(lengths), heads, 64, 64)
    states = ones(_TOKENS, width)
    weight = ones(width, width)

    packed_seconds = _seconds(lambda: attend_padded((packed, packed, packed), lengths, AttentionPattern()), device)
    padded_seconds = _seconds(lambda: F.scaled_dot_product_attention(padded, padded, padded), device)
    linear_seconds = _seconds(lambda: F.linear(states, weight), device)
    seconds_per_token = _MATRICES_PER_LAYER * linear_seconds / _TOKENS
    return max(0.0, packed_seconds - padded_seconds) / seconds_per_token


def _seconds(work: Callable[[], torch.Tensor], device: torch.device) -> float:
    """Return how long a call of `work` takes, as the best of three timings."""
    timings = []
    for _ in range(3):
        _wait_for(device)
        began = time.perf_counter()
        for _ in range(_CALLS_PER_TIMING):
            work()
        _wait_for(device)
        timings.append((time.perf_counter() - began) / _CALLS_PER_TIMING)
    return min(timings)


def _wait_for(device: torch.device) -> None:
    # Without an argument, `synchronize` waits for the current GPU. MPS has one device, and takes no argument.
    synchronize = torch.get_device_module(device).synchronize
    if inspect.signature(synchronize).parameters:
        synchronize(device)
    else:
        synchronize()
