"""Putting faster CPU kernels in place of torch's, for one thread and one forward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...utils.compat import has_gradient_hooks
from ..packing.attention import PackedMask
from .dropout import attention, dropout
from .matmul import linear


def repeats_layers(model: nn.Module) -> bool:
    return any(getattr(m, "gradient_checkpointing", False) or "Checkpoint" in type(m).__name__ for m in model.modules())


def with_fast_kernels(forward: Callable[..., Any], model: nn.Module, sparse: Any = ()) -> Callable[..., Any]:
    """Wrap `forward` to use the faster kernels. Tables in `sparse` get sparse gradients, for the caller to densify."""
    if repeats_layers(model):  # layers are recomputed outside `forward`, where dropout would draw other masks
        return forward
    tables = set(map(id, sparse))

    def fast_forward(*args: Any, **kwargs: Any) -> Any:
        with _Kernels(tables):
            return forward(*args, **kwargs)

    return fast_forward


def large_tables(model: nn.Module) -> list[Tensor]:
    """Return the embedding tables for which a dense gradient, mostly zeros, would be costly in each micro-batch."""
    plain = (module for module in model.modules() if isinstance(module, nn.Embedding) and not module.sparse)
    large = (table.weight for table in plain if table.num_embeddings > 4096 and not table.scale_grad_by_freq)
    return [weight for weight in large if not has_gradient_hooks(weight)]


class _Kernels(TorchFunctionMode):
    def __init__(self, tables: set[int]) -> None:
        super().__init__()
        self._tables = tables

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            return linear(*args, **kwargs)
        if func is F.dropout:
            return dropout(*args, **kwargs)
        if func is F.scaled_dot_product_attention and len(args) == 3 and PackedMask not in types:
            return attention(*args, **kwargs)
        if func is F.embedding and len(args) == 2 and id(args[1]) in self._tables:
            return func(*args, **{**kwargs, "sparse": True})
        return func(*args, **kwargs)
