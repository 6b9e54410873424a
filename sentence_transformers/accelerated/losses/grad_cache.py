"""Gradient caching (GradCache): embedding in mini-batches, and recomputing each when its gradient is due."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from accelerate.utils import extract_model_from_parallel
from sentence_transformers import SentenceTransformer
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..modeling.cpu.allocator import release_gaps
from ..modeling.features import Features, host_features, to_device
from ..modeling.packing.checkpointing import replaying_dropout
from ..utils.compat import ForwardDecorator, row_count, row_range
from ..utils.patching import override

_MINI_BATCHES_BETWEEN_RELEASES = 8


def embed_with_grad_cache(model: SentenceTransformer, column: Features, size: int) -> Tensor:
    """Embed a column so that the backward pass needs the activations of only `size` rows at a time."""
    if "offsets" in column:  # static embeddings have no activations to speak of
        return model(column)["sentence_embedding"]
    # Mini-batches run beneath DDP and MatryoshkaLoss, neither of which expects a forward pass during `backward`.
    plain = extract_model_from_parallel(model, keep_torch_compile=False)
    owner, name = (plain.forward, "fn") if isinstance(plain.forward, ForwardDecorator) else (plain, "forward")
    with override(owner, name, partial(_forward_in_mini_batches, getattr(owner, name), size)):
        return model(column)["sentence_embedding"]


def _forward_in_mini_batches(forward: Callable[[Features], Features], size: int, column: Features) -> Features:
    """Run each mini-batch under torch's activation checkpoint, which replays dropout and autocast.

    Unlike a cache that calls `backward` for each mini-batch, checkpoints leave one graph and one backward pass. So
    DDP and the sharded back ends see each weight's gradient once.
    """
    # A checkpoint saves the random state of its tensor arguments' devices.
    on_device = next(value for value in column.values() if isinstance(value, Tensor))
    on_host = None if getattr(column, "keeps_padding", False) else host_features(column)  # cutting it needs no wait

    def embed(start: int, _: Tensor) -> Tensor:
        # Each mini-batch leaves small graph nodes all over the heap, and later activations do not fit in the gaps.
        if on_device.is_cpu and start and start % (_MINI_BATCHES_BETWEEN_RELEASES * size) == 0:
            release_gaps()
        rows = row_range(column if on_host is None else on_host, start, start + size)
        return forward(to_device(rows, on_device.device))["sentence_embedding"].clone()  # a view holds all tokens

    def checkpointed(start: int) -> Tensor:
        if not torch.is_grad_enabled():
            return embed(start, on_device)
        return checkpoint(replaying_dropout(embed, on_device.device), start, on_device, use_reentrant=False)

    return {
        "sentence_embedding": torch.cat([checkpointed(start) for start in range(0, row_count(on_host or column), size)])
    }
