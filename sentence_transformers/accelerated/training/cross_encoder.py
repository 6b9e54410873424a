"""Letting stock's `CrossEncoder.fit` run under a launcher, where it otherwise fails in DDP."""

from __future__ import annotations

from functools import wraps
from typing import Any

from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer.datasets import NoDuplicatesDataLoader
from torch.nn.parallel import DistributedDataParallel

from ..distributed import launcher
from ..distributed.process_group import world_group
from ..utils.compat import stock_cross_encoder_fit
from ..utils.patching import override


class _Batches(list[Any]):
    """A loader's batches, with the attributes that stock reads from a loader."""

    def __init__(self, loader: Any, batches: list[Any]) -> None:
        super().__init__(batches)
        names = ("batch_size", "batch_sampler", "dataset")
        vars(self).update({name: getattr(loader, name) for name in names if hasattr(loader, name)})


@wraps(stock_cross_encoder_fit)
def fit(self: CrossEncoder, train_dataloader: Any, *args: Any, **kwargs: Any) -> None:
    if launcher.world_size() == 1:
        return stock_cross_encoder_fit(self, train_dataloader, *args, **kwargs)
    launcher.join_process_group()
    if not isinstance(train_dataloader, NoDuplicatesDataLoader):  # stock knows that one by its class
        # The Trainer deals out rows by their places, so every rank needs them in the same order.
        train_dataloader.collate_fn = list
        with (group := world_group()).guard():
            train_dataloader = _Batches(train_dataloader, group.broadcast_object(lambda: list(train_dataloader)))
    # DDP finds no tensors in the BatchEncoding that the model returns, and takes every weight for unused.
    plain_outputs = self.register_forward_hook(lambda module, inputs, output: dict(output))
    # With a `loss_fct`, stock asks DDP's wrapper for the model's `num_labels`.
    with plain_outputs, override(DistributedDataParallel, "num_labels", self.num_labels):
        return stock_cross_encoder_fit(self, train_dataloader, *args, **kwargs)
