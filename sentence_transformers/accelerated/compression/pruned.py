"""BERT with heads that do not add up to its hidden size. Saved models name this module and class: neither may move."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..modeling.variants import Variant


class PrunedTransformer(Variant):
    key = "pruned_attention"

    @staticmethod
    def alter(network: Any, settings: dict[str, Any]) -> None:
        hidden, width = network.config.hidden_size, settings["heads"] * settings["head_size"]
        for layer in network.encoder.layer:
            attention = layer.attention.self
            attention.query, attention.key, attention.value = (nn.Linear(hidden, width) for _ in range(3))
            layer.attention.output.dense = nn.Linear(width, hidden)
            set_heads(attention, settings["heads"], settings["head_size"])


def set_heads(attention: Any, heads: int, head_size: int) -> None:
    attention.num_attention_heads, attention.attention_head_size = heads, head_size
    attention.all_head_size, attention.scaling = heads * head_size, head_size**-0.5
