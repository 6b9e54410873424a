"""BERT with Performer attention (FAVOR+), whose cost is linear in the length.

Saved models name this module and class: neither may move.
"""

from __future__ import annotations

from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Transformer
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from .digests import item_id
from .modeling.autocast import at_least_fp32
from .modeling.variants import Variant
from .utils.checks import checked_count
from .utils.compat import set_attention_implementation
from .utils.stored_format import StoredFormat

_NAME = "performer"


def random_features(count: int, width: int, seed: int) -> Tensor:
    """Draw `count` Gaussian rows, orthogonal within each block of `width`."""
    generator = torch.Generator().manual_seed(seed)
    options: dict[str, Any] = {"generator": generator, "device": "cpu", "dtype": torch.float32}
    rotations, triangles = torch.linalg.qr(torch.randn(-(-count // width), width, width, **options))
    directions = rotations * triangles.diagonal(dim1=1, dim2=2).sign()[:, None]  # without the signs, QR is biased
    return directions.mT.flatten(0, 1)[:count] * torch.randn(count, width, **options).norm(dim=1, keepdim=True)


def favor_attention(query: Tensor, key: Tensor, value: Tensor, features: Tensor, real: Tensor | None = None) -> Tensor:
    """Estimate softmax attention on [rows, heads, tokens, width]. `real` is [rows, tokens], and False for padding."""
    with torch.autocast(query.device.type, enabled=False):
        query, key = (at_least_fp32(each) * query.shape[-1] ** -0.25 for each in (query, key))
        features = features.to(query.dtype).T
        keys = key @ features - key.square().sum(dim=-1, keepdim=True) / 2
        if real is not None:
            keys = keys.masked_fill(~real.bool()[:, None, :, None], -1e30)
        # Each feature's largest key moves to the queries' side. Nothing overflows, and no sum can be 0.
        largest = keys.detach().amax(dim=2, keepdim=True)
        keys, queries = (keys - largest).exp(), (query @ features + largest).softmax(dim=-1)
        weighted = queries @ (keys.transpose(2, 3) @ value.to(keys.dtype))
        return (weighted / (queries @ keys.sum(dim=2)[..., None])).to(value.dtype)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **_: Any) -> Any:
    return favor_attention(query, key, value, module.random_features, mask).transpose(1, 2), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, lambda attention_mask=None, **_: attention_mask)  # stays [rows, tokens]


class PerformerTransformer(Variant):
    """A BERT-family Transformer whose attention is estimated from random features."""

    key = "performer_attention"
    stored_format = StoredFormat("performer attention", version=1)

    @staticmethod
    def alter(network: Any, settings: dict[str, Any]) -> None:
        set_attention_implementation(network.config, _NAME)
        for layer in network.encoder.layer:
            attention = layer.attention.self
            size = (settings["features"], attention.attention_head_size)
            attention.register_buffer("random_features", attention.query.weight.new_empty(size))

    def begin_step(self, steps_done: int) -> None:
        """Redraw the random features when due. They are seeded by the step, so all ranks and resumed runs agree."""
        settings = getattr(self.model.config, self.key)
        if steps_done == 0 or (settings["redraw_steps"] and steps_done % settings["redraw_steps"] == 0):
            for number, layer in enumerate(self.model.encoder.layer):
                features = layer.attention.self.random_features
                seed = item_id(f"{settings['seed']} {steps_done} {number}")
                features.copy_(random_features(len(features), features.shape[1], seed))


def use_performer_attention(
    model: SentenceTransformer, features: int = 64, redraw_steps: int = 100, seed: int = 0
) -> SentenceTransformer:
    """Give a BERT- or RoBERTa-family model Performer attention, in place, and return it. Train it afterwards.

    `fit` draws the `features` anew every `redraw_steps`, or never if that is 0. A saved model keeps the last ones.
    """
    first = model[0]
    if type(first) is not Transformer or first.config.model_type not in ("bert", "roberta", "xlm-roberta"):
        raise ValueError("Performer attention needs a plain BERT, RoBERTa or XLM-RoBERTa encoder.")
    if first.config.is_decoder:
        raise ValueError("Performer attention is not causal here, so it does not work in a decoder.")
    settings = {"features": checked_count("features", features), "seed": checked_count("seed", seed, least=0)}
    settings["redraw_steps"] = checked_count("redraw_steps", redraw_steps, least=0)
    PerformerTransformer.adopt(first, **settings)
    first.alter(first.model, settings)
    first.begin_step(0)
    return model
