"""Dropout with masks from a faster generator. On CPUs, drawing torch's masks takes a fifth of a step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def with_fast_dropout(forward: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
    # Activation checkpointing repeats layers outside `forward`, where they would draw other masks.
    if any(getattr(m, "gradient_checkpointing", False) or "Checkpoint" in type(m).__name__ for m in model.modules()):
        return forward

    def fast_forward(*args: Any, **kwargs: Any) -> Any:
        with _FastDropout():
            return forward(*args, **kwargs)

    return fast_forward


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Each mask is seeded from torch's generator, so whatever replays that generator replays the masks."""
    if not training or not 0 < p < 1 or inplace or input.dtype != torch.float32:
        return F.dropout(input, p, training, inplace)
    draws = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw((input.numel() + 1) // 2)
    keep = draws.view(np.uint32)[: input.numel()] >= np.uint32(p * 2**32)
    return input * torch.from_numpy(np.multiply(keep, np.float32(1 / (1 - p)), dtype=np.float32)).view(input.shape)


def _attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    mask, scale = options.get("attn_mask"), options.get("scale")
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    if mask is not None:
        scores += mask if mask.is_floating_point() else torch.where(mask, 0.0, torch.finfo(scores.dtype).min)
    return dropout(scores.softmax(dim=-1), options["dropout_p"]) @ value


class _FastDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout:
            return dropout(*args, **kwargs)
        if func is F.scaled_dot_product_attention and len(args) == 3 and kwargs.get("dropout_p"):
            plain = not (kwargs.get("is_causal") or kwargs.get("enable_gqa") or torch.is_autocast_enabled("cpu"))
            if plain and args[0].dtype == torch.float32:
                return _attention(*args, **kwargs)
        return func(*args, **kwargs)
