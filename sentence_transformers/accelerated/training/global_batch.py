"""Letting a loss see the whole global batch on every rank, while each rank embeds only some of its rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.process_group import ProcessGroup
from ..distributed.sharding import balanced_shares
from ..losses.traits import models_in, own_modules
from ..modeling.features import Features, on_host, padded_rows, sent, take
from ..utils.patching import override


@contextmanager
def dividing_forward_passes(loss: nn.Module, group: ProcessGroup, same_mini_batches: bool) -> Iterator[None]:
    """Divide each forward pass of the loss's models among the ranks, and gather the outputs.

    With `same_mini_batches`, the ranks divide each of one process's mini-batches, and so keep its padding.
    """
    with ExitStack() as stack:
        for module in dict.fromkeys(own_modules(loss)):
            if vars(module).get("gather_across_devices"):  # every rank has all rows already
                stack.enter_context(override(module, "gather_across_devices", False))
            for name in ("mini_batch_size", "mini_batch_num_tokens"):  # these bound one process's memory
                if vars(module).get(name) and not same_mini_batches:
                    stack.enter_context(override(module, name, getattr(module, name) * group.size))
        for model in models_in(loss):
            stack.enter_context(override(model, "forward", _DividedForward(model.forward, group)))
        yield


@contextmanager
def gathering_embeddings(loss: Any, group: ProcessGroup, order: Tensor) -> Iterator[None]:
    """Give the loss all ranks' embeddings, in one exchange, in place of those of this rank's rows."""
    compute = loss.compute_loss_from_embeddings

    def gathered(embeddings: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        rows = group.gather_rows(torch.cat(embeddings, dim=1))[order]
        return compute(list(rows.split([each.shape[1] for each in embeddings], dim=1)), *args, **kwargs)

    with override(loss, "compute_loss_from_embeddings", gathered), override(loss, "gather_across_devices", False):
        yield


class _DividedForward:
    def __init__(self, forward: Callable[..., Features], group: ProcessGroup) -> None:
        self._forward, self._group = forward, group
        # AdaptiveLayerLoss passes the same features again, and expects to find the earlier outputs in them.
        self._local_features: dict[int, tuple[Features, Features]] = {}

    def __call__(self, features: Features, **kwargs: Any) -> Features:
        if padded_rows(features) is None:  # rows cannot be told apart, so every rank embeds them all
            return self._forward(features, **kwargs)
        by_rank = balanced_shares(on_host(features["attention_mask"]).sum(dim=1).tolist(), self._group.size)
        mine = by_rank[self._group.rank]
        # A rank without a row runs the first one and drops it: all ranks then go through the same code.
        local = take(features, mine or [0])
        if "all_layer_embeddings" in (earlier := self._local_features.get(id(features), (features, {}))[1]):
            local["all_layer_embeddings"] = earlier["all_layer_embeddings"]
        output = self._forward(local, **kwargs)
        if "all_layer_embeddings" in local:
            self._local_features[id(features)] = (features, local)
        restore = torch.tensor([row for rows in by_rank for row in rows]).argsort()

        def gather(rows: Tensor) -> Tensor:
            return self._group.gather_rows(rows[: len(mine)])[sent(restore, rows.device)]

        return _GatheredOutput(features, output, gather)


class _GatheredOutput(Features):
    """A model's output for the whole batch. Each entry is gathered when the loss first asks for it."""

    def __init__(self, features: Features, local: Features, gather: Callable[[Tensor], Tensor]) -> None:
        name = "sentence_embedding" if "sentence_embedding" in local else "scores"
        super().__init__({**features, name: gather(local[name])})
        self._local, self._gather = local, gather

    def __missing__(self, key: str) -> Any:
        value = self._local[key]
        self[key] = self._gather(value) if isinstance(value, Tensor) else tuple(map(self._gather, value))
        return self[key]
