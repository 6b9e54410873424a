"""`torch.compile` on packed batches, with one graph for all numbers and lengths of texts.

The compiler would specialise on a `PackedMask`'s list of lengths. Here the mask is a plain tensor of the texts'
offsets, whose shape holds the rest, and an attention function that is registered with transformers reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ...utils.compat import mark_dynamic, set_attention_implementation
from .attention import PackedMask, attention_dtype
from .varlen import Kernel, Texts, Use, kernel_for

_NAME = "sdpa_on_packed_batches"
_kernels: dict[tuple[Any, ...], Kernel | None] = {}  # by `_key`. A check cannot run while the compiler traces.


def _key(use: Use) -> tuple[Any, ...]:
    return (use.device.type, use.dtype, use.width, use.group, use.causal, use.slides, use.drops)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    if attention_mask is None or attention_mask.dtype != torch.int32:
        return _sdpa(module, query, key, value, attention_mask, **options)
    causal, window, longest, _ = attention_mask.shape
    texts = Texts(attention_mask[0, 0, 0].contiguous(), longest, causal > 1, window - 2 if window > 1 else None)
    p, scale, dtype = options.get("dropout", 0.0), options.get("scaling"), attention_dtype(query)
    query, key, value = (each[0].transpose(0, 1).to(dtype) for each in (query, key, value))
    group = query.shape[1] // key.shape[1]
    kernel = _kernels.get((query.device.type, dtype, query.shape[2], group, texts.causal, window > 1, p > 0))
    return (kernel or _padded_again)(query, key, value, texts, p, scale)[None], None


def _padded_again(query: Tensor, key: Tensor, value: Tensor, texts: Texts, p: float, scale: float | None) -> Tensor:
    """Attend in one padded call, whose indices are worked out on the device."""
    offsets, steps = texts.offsets.long(), torch.arange(texts.longest, device=query.device)
    tokens = offsets[:-1, None] + steps
    real, distance = tokens < offsets[1:, None], steps[:, None] - steps
    sees = real[:, None, None, :] & (distance >= 0 if texts.causal else distance == distance)
    if texts.reach is not None:
        sees = (sees & (distance.abs() <= texts.reach)) | (distance == 0)  # a padding token must attend to something
    group, tokens = query.shape[1] // key.shape[1], tokens * real
    key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    places = torch.arange(query.shape[0], device=query.device)
    query, key, value = (each[tokens].transpose(1, 2) for each in (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, sees, p, scale=scale).transpose(1, 2)
    rows = torch.bucketize(places, offsets, right=True) - 1
    return output[rows, places - offsets[rows]]


_sdpa = AttentionInterface()["sdpa"]
AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])


@contextmanager
def reading_offsets(backbone: Any) -> Iterator[None]:
    """Have the backbone take masks of offsets for the length of a block, which must include the backward pass."""
    configs = {id(each.config): each.config for each in backbone.modules() if hasattr(each, "config")}.values()
    try:
        for config in configs:
            set_attention_implementation(config, _NAME)
        yield
    finally:
        for config in configs:
            set_attention_implementation(config, "sdpa")  # packing needs it


def with_plain_masks(forward: Callable[..., Any], backbone: Any) -> Callable[..., Any]:
    """Wrap a backbone's compiled `forward`, so that it gets offsets in place of each `PackedMask`."""

    def run(*args: Any, **inputs: Any) -> Any:
        given: Any = inputs.get("attention_mask")
        if not isinstance(given, PackedMask | dict):
            return forward(*args, **inputs)
        for value in inputs.values():
            if isinstance(value, Tensor) and value is not given:
                mark_dynamic(value, 1)
        if isinstance(given, dict):
            masks: Any = {name: _as_offsets(mask, backbone) for name, mask in given.items()}
        else:
            masks = _as_offsets(given, backbone)
        return forward(*args, **inputs | {"attention_mask": masks})

    return run


def _as_offsets(mask: PackedMask, backbone: Any) -> Tensor:
    """Return [1 + causal, 1 or 2 + the window's reach, the longest text, 1 + texts] copies of the offsets."""
    pattern, offsets = mask.pattern, mask.lengths.offsets
    _check_kernels(backbone, offsets.device, pattern.causal, pattern.reach is not None)
    sizes = 1 + pattern.causal, 1 if pattern.reach is None else 2 + pattern.reach, max(2, *mask.lengths)
    plain = offsets.expand(*sizes, -1).detach()
    mark_dynamic(plain, 2)
    mark_dynamic(plain, 3)
    return plain


def _check_kernels(backbone: Any, device: torch.device, causal: bool, slides: bool) -> None:
    config = backbone.config
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    group = heads // (getattr(config, "num_key_value_heads", None) or heads)
    dtype = attention_dtype(next(backbone.parameters()))
    for drops in (False, True) if dtype in (torch.float16, torch.bfloat16) and device.type != "cpu" else ():
        use = Use(device, dtype, width, group, causal, slides, drops, learns=True, compiles=True)
        _kernels[_key(use)] = kernel_for(use)
