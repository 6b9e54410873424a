"""Dropout, and attention with dropout, on a faster generator than torch has for CPUs.

Each mask is seeded from torch's generator, so whatever replays that generator replays the masks.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

_BLOCK = 1 << 15  # values whose draws stay in the cache


def _dropped(values: Tensor, p: float, factor: float) -> tuple[Tensor, Tensor]:
    """Return the values after dropout, times `factor`, and the mask of those that were kept."""
    flat, result = values.detach().contiguous().view(-1).numpy(), values.new_empty(values.shape)
    keep, out, threshold = np.empty(len(flat), bool), result.view(-1).numpy(), np.uint32(p * 2**32)
    generator = np.random.SFC64(int(torch.randint(1 << 62, ())))
    with np.errstate(invalid="ignore"):
        for start in range(0, len(flat), _BLOCK):
            block, count = slice(start, start + _BLOCK), min(_BLOCK, len(flat) - start)
            np.greater_equal(generator.random_raw((count + 1) // 2).view(np.uint32)[:count], threshold, out=keep[block])
            np.multiply(flat[block], keep[block], out=out[block])
    return result if factor == 1 else result.mul_(factor), torch.from_numpy(keep.view(np.uint8)).view(values.shape)


def _is_plain(values: Tensor, p: float) -> bool:
    return 0 < p < 1 and values.is_cpu and values.dtype == torch.float32


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and not inplace and _is_plain(input, p):
        return _Dropout.apply(input, p)
    return F.dropout(input, p, training, inplace)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, p: float) -> Tensor:
        ctx.factor = 1 / (1 - p)
        result, keep = _dropped(values, p, ctx.factor)
        ctx.save_for_backward(keep)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0].float().mul_(ctx.factor).mul_(gradient), None


def attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Compute `F.scaled_dot_product_attention`, with the faster dropout where that applies."""
    p, mask, scale = options.get("dropout_p", 0), options.get("attn_mask"), options.get("scale")
    special = options.get("is_causal") or options.get("enable_gqa")
    if special or not _is_plain(query, p) or torch.is_autocast_enabled("cpu"):
        return F.scaled_dot_product_attention(query, key, value, **options)
    return _Attention.apply(query, key, value, mask, query.shape[-1] ** -0.5 if scale is None else scale, p)


class _Attention(torch.autograd.Function):
    """Attention with dropout that saves five bytes for each pair of tokens, where torch's saves twelve."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, p: float
    ) -> Any:
        scores = (query * scale) @ key.mT
        if mask is not None:
            lowest = scores.new_tensor(torch.finfo(scores.dtype).min)
            scores += mask if mask.is_floating_point() else torch.where(mask, 0.0, lowest)
        weights = scores.softmax(dim=-1)
        kept, keep = _dropped(weights, p, 1)
        ctx.scale, ctx.factor, ctx.mask_shape = scale, 1 / (1 - p), None if mask is None else mask.shape
        ctx.save_for_backward(query, key, value, weights, keep)
        return (kept @ value).mul_(ctx.factor)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, weights, keep = ctx.saved_tensors
        gradient, kept = gradient * ctx.factor, keep.float().mul_(weights)
        scores = (gradient @ value.mT).mul_(kept)
        scores.addcmul_(weights, scores.sum(dim=-1, keepdim=True), value=-1)
        to_query, to_key = (scores @ key).mul_(ctx.scale), (scores.mT @ query).mul_(ctx.scale)
        to_mask = scores.sum_to_size(ctx.mask_shape) if ctx.needs_input_grad[3] else None
        return to_query, to_key, kept.mT @ gradient, to_mask, None, None
