"""Structured pruning: removing layers, attention heads, feed-forward units and hidden dimensions."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .importance import Importance
from .pruned import set_heads


def top_indices(scores: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` highest scores, in rising order."""
    return scores.argsort(descending=True, stable=True)[:count].sort().values


def keep_layers(network: PreTrainedModel, layers: Sequence[int]) -> None:
    """Prune all but the layers with these indices."""
    network.encoder.layer = nn.ModuleList(network.encoder.layer[index] for index in layers)
    network.config.num_hidden_layers = len(layers)
    for index, layer in enumerate(network.encoder.layer):
        layer.attention.self.layer_idx = index


def keep_units(network: PreTrainedModel, count: int, importance: Importance) -> None:
    """Prune all but the `count` most important feed-forward units of each layer."""
    network.config.intermediate_size = count
    for layer in network.encoder.layer:
        kept = top_indices(importance.scores[layer.output.dense], count)
        _keep_between([layer.intermediate.dense], layer.output.dense, kept, importance)


def keep_heads(network: PreTrainedModel, count: int, importance: Importance) -> None:
    """Prune all but the `count` most important attention heads of each layer."""
    for layer in network.encoder.layer:
        attention = layer.attention.self
        reader = layer.attention.output.dense
        size = attention.attention_head_size
        kept_heads = top_indices(importance.scores[reader], count)
        kept = (kept_heads[:, None] * size + torch.arange(size)).flatten()
        _keep_between([attention.query, attention.key, attention.value], reader, kept, importance)
        set_heads(attention, count, size)


def keep_dimensions(network: PreTrainedModel, count: int, importance: Importance) -> Tensor:
    """Prune all but the `count` most important hidden dimensions, and return the indexes of those kept."""
    kept = top_indices(importance.hidden, count)
    network.config.hidden_size = count
    readers = []  # the linear layers whose input is a hidden state
    writers = []  # those whose output is one
    if network.pooler is not None:
        readers.append(network.pooler.dense)
        writers.append(network.pooler.dense)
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
            module.weight = _select(module.weight, 1, kept)
            module.embedding_dim = count
        elif isinstance(module, nn.LayerNorm):
            module.weight = _select(module.weight, 0, kept)
            module.bias = _select(module.bias, 0, kept)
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
    layer.weight = _select(layer.weight, 1, kept)
    layer.in_features = len(kept)


def _keep_outputs(layer: nn.Linear, kept: Tensor) -> None:
    layer.weight = _select(layer.weight, 0, kept)
    layer.bias = _select(layer.bias, 0, kept)
    layer.out_features = len(kept)


def _select(parameter: Tensor, dim: int, kept: Tensor) -> nn.Parameter:
    return nn.Parameter(parameter.detach().index_select(dim, kept.to(parameter.device)), parameter.requires_grad)
