"""Structured pruning: removing layers, attention heads, feed-forward units and hidden dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .importance import Importance
from .pruned import set_heads


def best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(descending=True, stable=True)[:count].sort().values


def keep_layers(network: Any, layers: Sequence[int]) -> None:
    network.encoder.layer = nn.ModuleList(network.encoder.layer[index] for index in layers)
    network.config.num_hidden_layers = len(layers)
    for index, layer in enumerate(network.encoder.layer):
        layer.attention.self.layer_idx = index


def keep_units(network: Any, count: int, importance: Importance) -> None:
    network.config.intermediate_size = count
    for layer in network.encoder.layer:
        kept = best(importance.scores[layer.output.dense], count)
        _keep_between([layer.intermediate.dense], layer.output.dense, kept, importance)


def keep_heads(network: Any, count: int, importance: Importance) -> None:
    for layer in network.encoder.layer:
        attention, reader = layer.attention.self, layer.attention.output.dense
        size = attention.attention_head_size
        kept = (best(importance.scores[reader], count)[:, None] * size + torch.arange(size)).flatten()
        _keep_between([attention.query, attention.key, attention.value], reader, kept, importance)
        set_heads(attention, count, size)


def keep_dimensions(network: Any, count: int, importance: Importance) -> Tensor:
    """Prune all but the `count` most important hidden dimensions, and return the indexes of those kept."""
    kept, network.config.hidden_size = best(importance.hidden, count), count
    poolers = [network.pooler.dense] if network.pooler is not None else []
    readers, writers = list(poolers), list(poolers)
    for layer in network.encoder.layer:
        attention = layer.attention.self
        readers += [attention.query, attention.key, attention.value, layer.intermediate.dense]
        writers += [layer.attention.output.dense, layer.output.dense]
    for reader in readers:
        _keep_inputs(reader, kept)
    for writer in writers:
        _keep_outputs(writer, kept)
    for module in network.modules():
        if isinstance(module, nn.Embedding):
            module.weight, module.embedding_dim = _part(module.weight, 1, kept), count
        elif isinstance(module, nn.LayerNorm):
            module.weight, module.bias = _part(module.weight, 0, kept), _part(module.bias, 0, kept)
            module.normalized_shape = (count,)
    return kept


def _keep_between(writers: list[nn.Linear], reader: nn.Linear, kept: Tensor, importance: Importance) -> None:
    """Prune the units between `writers` and `reader`, and fold the pruned units' means into the reader's bias."""
    dropped = importance.means[reader].index_fill(0, kept, 0).to(reader.weight)
    reader.bias.data += reader.weight.data @ dropped
    _keep_inputs(reader, kept)
    for writer in writers:
        _keep_outputs(writer, kept)


def _keep_inputs(layer: nn.Linear, kept: Tensor) -> None:
    layer.weight, layer.in_features = _part(layer.weight, 1, kept), len(kept)


def _keep_outputs(layer: nn.Linear, kept: Tensor) -> None:
    layer.weight, layer.bias, layer.out_features = _part(layer.weight, 0, kept), _part(layer.bias, 0, kept), len(kept)


def _part(parameter: Tensor, dim: int, kept: Tensor) -> nn.Parameter:
    return nn.Parameter(parameter.detach().index_select(dim, kept.to(parameter.device)), parameter.requires_grad)
