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
from ..utils.compat.upstream import ForwardDecorator, row_count, slice_rows
from ..utils.patching import override

_MINI_BATCHES_BETWEEN_RELEASES = 8


def embed_with_grad_cache(model: SentenceTransformer, column: Features, size: int) -> Tensor:
    """Embed a column so that the backward pass needs the activations of only `size` rows at a time."""
    if "offsets" in column:  # static embeddings have no activations to speak of
        return model(column)["sentence_embedding"]
    # Mini-batches run beneath DDP and MatryoshkaLoss, neither of which expects a forward pass during `backward`.
    unwrapped = extract_model_from_parallel(model, keep_torch_compile=False)
    if isinstance(unwrapped.forward, ForwardDecorator):
        in_mini_batches = override(
            unwrapped.forward, "fn", partial(_forward_in_mini_batches, unwrapped.forward.fn, size)
        )
    else:
        in_mini_batches = override(unwrapped, "forward", partial(_forward_in_mini_batches, unwrapped.forward, size))
    with in_mini_batches:
        return model(column)["sentence_embedding"]


def _forward_in_mini_batches(forward: Callable[[Features], Features], size: int, column: Features) -> Features:
    """Run each mini-batch under torch's activation checkpoint, which replays dropout and autocast.

    Unlike a cache that calls `backward` for each mini-batch, checkpoints leave one graph and one backward pass. So
    DDP and the sharded back ends see each weight's gradient once.
    """
    # A checkpoint saves the random state of its tensor arguments' devices, so `embed` takes a tensor that it ignores.
    device_tensor = next(value for value in column.values() if isinstance(value, Tensor))
    device = device_tensor.device
    features = column
    if not getattr(column, "keeps_padding", False):
        features = host_features(column) or column  # cutting the host's copy needs no wait for the device

    def embed(start: int, _: Tensor) -> Tensor:
        # Each mini-batch leaves small graph nodes all over the heap, and later activations do not fit in the gaps.
        if device_tensor.is_cpu and start > 0 and start % (_MINI_BATCHES_BETWEEN_RELEASES * size) == 0:
            release_gaps()
        mini_batch = to_device(slice_rows(features, start, start + size), device)
        return forward(mini_batch)["sentence_embedding"].clone()  # a view holds all tokens

    vectors = []
    for start in range(0, row_count(features), size):
        if torch.is_grad_enabled():
            vectors.append(checkpoint(replaying_dropout(embed, device), start, device_tensor, use_reentrant=False))
        else:
            vectors.append(embed(start, device_tensor))
    return {"sentence_embedding": torch.cat(vectors)}
