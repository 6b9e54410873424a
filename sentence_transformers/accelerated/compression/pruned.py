"""BERT with heads that do not add up to its hidden size. Saved models name this module and class: neither may move."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn
from transformers import PreTrainedModel

from ..modeling.variants import Variant
from ..utils.stored_format import StoredFormat

if TYPE_CHECKING:
    from transformers.models.bert.modeling_bert import BertSelfAttention


class PrunedTransformer(Variant):
    """A BERT-family Transformer whose attention layers have the stored number and size of heads."""

    key = "pruned_attention"
    stored_format = StoredFormat("pruned attention", version=1)

    @staticmethod
    def alter(network: PreTrainedModel, settings: dict[str, int]) -> None:
        hidden_size = network.config.hidden_size
        width = settings["heads"] * settings["head_size"]
        for layer in network.encoder.layer:
            attention = layer.attention.self
            attention.query = nn.Linear(hidden_size, width)
            attention.key = nn.Linear(hidden_size, width)
            attention.value = nn.Linear(hidden_size, width)
            layer.attention.output.dense = nn.Linear(width, hidden_size)
            set_heads(attention, settings["heads"], settings["head_size"])


def set_heads(attention: BertSelfAttention, heads: int, head_size: int) -> None:
    """Tell an attention module how many heads its projections now hold, and of which size."""
    attention.num_attention_heads = heads
    attention.attention_head_size = head_size
    attention.all_head_size = heads * head_size
    attention.scaling = head_size**-0.5
