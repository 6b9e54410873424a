"""Dividing a padded batch into the micro-batches that cost least."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor

from .features import Features, padded_rows, real_span, take
from .packing import Packer

_UNLIMITED = 1 << 40


def length_groups(lengths: Sequence[int], overhead: float, max_tokens: int, max_rows: int) -> list[list[int]]:
    """Group rows so as to minimise the padded tokens plus an `overhead` of tokens for each group.

    A group holds at most `max_rows` rows and, unless it is a single row, `max_tokens` padded tokens.
    """
    order = np.argsort(lengths, kind="stable")
    widths = np.maximum(np.asarray(lengths)[order], 1).tolist()
    # cost[end] is that of the best grouping of the `end` shortest rows, whose last group begins at start[end].
    cost = np.zeros(len(order) + 1)
    start = [0] * (len(order) + 1)
    for end, width in enumerate(widths, 1):
        first = max(0, end - max(1, min(max_rows, max_tokens // width)))
        options = cost[first:end] + np.arange(end - first, 0, -1) * width
        best = int(options.argmin())
        cost[end], start[end] = options[best] + overhead, first + best
    groups = []
    end = len(order)
    while end:
        groups.append(order[start[end] : end].tolist())
        end = start[end]
    return groups


def token_groups(lengths: Sequence[int], max_tokens: int, max_rows: int) -> list[list[int]]:
    """Group rows, longest first, into about equal token counts. Only a group's last row may exceed `max_tokens`."""
    target = sum(lengths) / max(1, math.ceil(sum(lengths) / max_tokens))
    groups: list[list[int]] = []
    tokens = 0
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if not groups or tokens >= target > 0 or len(groups[-1]) == max_rows:
            groups.append([])
            tokens = 0
        groups[-1].append(row)
        tokens += lengths[row]
    return groups


@dataclass(frozen=True)
class MicroBatchCosts:
    """The cost in tokens of one more micro-batch and of packing, and the most tokens that a micro-batch should hold."""

    overhead: float
    max_tokens: int
    packing: float = 0

    @classmethod
    def on(cls, device: torch.device, model: SentenceTransformer, training: bool) -> MicroBatchCosts:
        if device.type == "cpu":
            return cls.on_cpu(model, training)
        # A GPU needs as long for a small batch as for a full one. Packing adds a dozen small kernels to each layer,
        # taken to cost as much as 10 GFLOP; a token costs a layer 24 times its width squared.
        return cls(_UNLIMITED, _UNLIMITED, 1e10 / (24 * model[0].get_embedding_dimension() ** 2))

    @classmethod
    def on_cpu(cls, model: SentenceTransformer, training: bool) -> MicroBatchCosts:
        """Estimate the costs on a CPU.

        Reading the weights and writing their gradients costs each micro-batch a fixed number of tokens. Each layer's
        Python code counts for more the narrower the model. Small micro-batches keep their activations in the cache.
        """
        threads = torch.get_num_threads()
        width = model[0].get_embedding_dimension()
        overhead = (48 if training else 12) + 1.5e6 * threads / width**2
        return cls(overhead, int(max((2048 if training else 1024) * threads, 16 * overhead)))

    def undivided(self) -> MicroBatchCosts:
        return MicroBatchCosts(math.inf, _UNLIMITED, self.packing)

    def split(self, features: Mapping[str, Any], max_rows: int, packed: bool = False) -> list[tuple[list[int], slice]]:
        """Return the rows and token positions of each micro-batch."""
        mask = features["attention_mask"]
        lengths = mask.sum(dim=1).tolist()
        if packed:
            groups = token_groups(lengths, self.max_tokens, max_rows)
        else:
            groups = length_groups(lengths, self.overhead, self.max_tokens, max_rows)
        return [(rows, real_span(mask[rows])) for rows in groups]


def without_padding(
    forward: Callable[..., Features], costs: MicroBatchCosts, packer: Packer | None
) -> Callable[..., Features]:
    """Wrap a Transformer module's `forward` to pack its rows, or else to run rows of like length together.

    The outputs come back in the batch's own shape, so later modules and losses cannot tell.
    """

    def unpadded_forward(features: Features, **kwargs: Any) -> Features:
        if packer is not None and (lengths := packer.lengths(features)):
            micro_batches = token_groups(lengths, costs.max_tokens, len(lengths))
            if len(micro_batches) > 1 or features["attention_mask"].numel() - sum(lengths) > costs.packing:
                return packer.run(forward, features, micro_batches, **kwargs)
        elif costs.overhead < _UNLIMITED and (rows := padded_rows(features)):
            groups = costs.split(features, rows)
            if len(groups) > 1:
                return _run_micro_batches(forward, features, groups, **kwargs)
        return forward(features, **kwargs)

    return unpadded_forward


def _run_micro_batches(
    forward: Callable[..., Features], features: Features, micro_batches: list[tuple[list[int], slice]], **kwargs: Any
) -> Features:
    outputs = [forward(take(features, *part), **kwargs) for part in micro_batches]
    width = features["attention_mask"].shape[1]
    restore = torch.tensor([row for group, _ in micro_batches for row in group]).argsort()

    def join(parts: list[Tensor]) -> Tensor:
        margins = [(0, 0, span.start, width - span.stop) for _, span in micro_batches]
        return torch.cat(list(map(torch.nn.functional.pad, parts, margins)))[restore]

    features["token_embeddings"] = join([output["token_embeddings"] for output in outputs])
    if "all_layer_embeddings" in outputs[0]:
        layers = zip(*(output["all_layer_embeddings"] for output in outputs))
        features["all_layer_embeddings"] = tuple(join(list(layer)) for layer in layers)
    return features
