"""Letting a loss see the whole global batch on every rank, while each rank embeds only some of its rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...distributed.process_group import ProcessGroup
from ...distributed.sharding import balanced_shares
from ...losses.traits import BATCH_NORMS, models_in, own_modules
from ...modeling.features import Features, on_host, padded_rows, sent, take
from ...modeling.stock_path import loss_reason
from ...utils.patching import override

_OUTPUTS = ("sentence_embedding", "scores")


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
            divided = _DividedForward(model.forward, group, lists_outputs=loss_reason(loss) is not None)
            stack.enter_context(override(model, "forward", divided))
            for norm in model.modules():
                if isinstance(norm, BATCH_NORMS):
                    stack.enter_context(override(norm, "forward", partial(divided.batch_norm, norm, norm.forward)))
                    divided.has_batch_norm = True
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
    def __init__(self, forward: Callable[..., Features], group: ProcessGroup, lists_outputs: bool) -> None:
        self._forward, self._group = forward, group
        # Upstream's losses ask whether an output is there only to cut it, which is not worth gathering it for.
        self._output_class = _ListedOutput if lists_outputs else _GatheredOutput
        # AdaptiveLayerLoss passes the same features again, and expects to find the earlier outputs in them.
        self._local_features: dict[int, tuple[Features, Features]] = {}
        self.has_batch_norm = False
        self._divides = False  # the last forward pass, which activation checkpointing may repeat in part

    def __call__(self, features: Features, **kwargs: Any) -> Features:
        # The model ignores what an earlier pass has left in its input.
        inputs = {key: value for key, value in features.items() if key not in _OUTPUTS}
        rows = padded_rows(inputs)
        self._divides = rows is not None and not (self.has_batch_norm and rows < self._group.size)
        if not self._divides:  # rows cannot be told apart, or are too few, so every rank embeds them all
            return self._forward(features, **kwargs)
        by_rank = balanced_shares(on_host(features["attention_mask"]).sum(dim=1).tolist(), self._group.size)
        mine = by_rank[self._group.rank]
        # A rank without a row runs the first one and drops it: all ranks then go through the same code.
        local = take(inputs, mine or [0])
        if "all_layer_embeddings" in (earlier := self._local_features.get(id(features), (features, {}))[1]):
            local["all_layer_embeddings"] = earlier["all_layer_embeddings"]
        output = self._forward(local, **kwargs)
        if "all_layer_embeddings" in local:
            self._local_features[id(features)] = (features, local)
        restore = torch.tensor([row for rows in by_rank for row in rows]).argsort()

        def gather(rows: Tensor) -> Tensor:
            return self._group.gather_rows(rows[: len(mine)])[sent(restore, rows.device)]

        return self._output_class(features, output, gather)

    def batch_norm(self, norm: Any, forward: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        """Normalise this rank's values by the statistics of all ranks' values."""
        if not self._divides or not (norm.training or norm.running_mean is None):
            return forward(values)
        counts = [count for (count,) in self._group.sync(len(values))]
        start = sum(counts[: self._group.rank])
        return forward(self._group.gather_rows(values))[start : start + len(values)]


class _GatheredOutput(Features):
    """A model's output for the whole batch. Each entry is gathered when the loss first asks for it."""

    def __init__(self, features: Features, local: Features, gather: Callable[[Tensor], Tensor]) -> None:
        name = "sentence_embedding" if "sentence_embedding" in local else "scores"
        features[name] = gather(local[name])  # as the model writes into its input, where a loss may look for it
        super().__init__(features)
        self._local, self._gather = local, gather

    def __missing__(self, key: str) -> Any:
        value = self._local[key]
        self[key] = self._gather(value) if isinstance(value, Tensor) else tuple(map(self._gather, value))
        return self[key]


class _ListedOutput(_GatheredOutput):
    """Also tells a user's loss of the entries that have not been gathered yet."""

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._local

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401
