"""BERT with Performer attention (FAVOR+), whose cost is linear in the length.

Saved models name this module and class: neither may move.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Transformer
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from .digests import item_id
from .modeling.autocast import at_least_fp32
from .modeling.variants import Variant
from .utils.checks import checked_count
from .utils.compat.hf_transformers import set_attention_implementation
from .utils.stored_format import StoredFormat

if TYPE_CHECKING:
    from transformers.models.bert.modeling_bert import BertSelfAttention

_NAME = "performer"


def random_features(count: int, width: int, seed: int) -> Tensor:
    """Draw `count` Gaussian rows, orthogonal within each block of `width`."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)

    blocks = math.ceil(count / width)
    rotations, triangles = torch.linalg.qr(draw(blocks, width, width))
    signs = triangles.diagonal(dim1=1, dim2=2).sign()  # without them, QR's rotations are biased
    directions = (rotations * signs[:, None]).mT.flatten(0, 1)[:count]
    lengths = draw(count, width).norm(dim=1, keepdim=True)
    return directions * lengths


def favor_attention(query: Tensor, key: Tensor, value: Tensor, features: Tensor, real: Tensor | None = None) -> Tensor:
    """Estimate softmax attention on [rows, heads, tokens, width]. `real` is [rows, tokens], and False for padding."""
    with torch.autocast(query.device.type, enabled=False):
        scale = query.shape[-1] ** -0.25
        query = at_least_fp32(query) * scale
        key = at_least_fp32(key) * scale
        projection = features.to(query.dtype).T
        key_logits = key @ projection - key.square().sum(dim=-1, keepdim=True) / 2
        if real is not None:
            key_logits = key_logits.masked_fill(~real.bool()[:, None, :, None], -1e30)

        # Each feature's largest key moves to the queries' side. Nothing overflows, and no sum can be 0.
        largest = key_logits.detach().amax(dim=2, keepdim=True)
        key_features = (key_logits - largest).exp()
        del key_logits  # as large as the features, and no longer needed
        query_features = (query @ projection + largest).softmax(dim=-1)
        numerator = query_features @ (key_features.transpose(2, 3) @ value.to(key_features.dtype))
        denominator = query_features @ key_features.sum(dim=2)[..., None]
        return (numerator / denominator).to(value.dtype)


def _attend(
    module: BertSelfAttention, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **_: object
) -> tuple[Tensor, None]:
    return favor_attention(query, key, value, module.random_features, mask).transpose(1, 2), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, lambda attention_mask=None, **_: attention_mask)  # stays [rows, tokens]


class PerformerTransformer(Variant):
    """A BERT-family Transformer whose attention is estimated from random features."""

    key = "performer_attention"
    stored_format = StoredFormat("performer attention", version=1)

    @staticmethod
    def alter(network: PreTrainedModel, settings: dict[str, int]) -> None:
        set_attention_implementation(network.config, _NAME)
        for layer in network.encoder.layer:
            attention = layer.attention.self
            size = (settings["features"], attention.attention_head_size)
            attention.register_buffer("random_features", attention.query.weight.new_empty(size))

    def begin_step(self, steps_done: int) -> None:
        """Redraw the random features when due. They are seeded by the step, so all ranks and resumed runs agree."""
        settings = getattr(self.model.config, self.key)
        interval = settings["redraw_steps"]
        is_due = steps_done == 0 or (interval > 0 and steps_done % interval == 0)
        if not is_due:
            return
        for number, layer in enumerate(self.model.encoder.layer):
            features = layer.attention.self.random_features
            count, width = features.shape
            seed = item_id(f"{settings['seed']} {steps_done} {number}")
            features.copy_(random_features(count, width, seed))


def use_performer_attention(
    model: SentenceTransformer, features: int = 64, redraw_steps: int = 100, seed: int = 0
) -> SentenceTransformer:
    """Give a BERT- or RoBERTa-family model Performer attention, in place, and return it. Train it afterwards.

    `fit` draws the `features` anew every `redraw_steps`, or never if that is 0. A saved model keeps the last ones.
    """
    first = model[0]
    if type(first) is not Transformer or first.config.model_type not in ("bert", "roberta", "xlm-roberta"):
        raise ValueError("Performer attention needs an unmodified BERT, RoBERTa or XLM-RoBERTa encoder.")
    if first.config.is_decoder:
        raise ValueError("Performer attention is not causal here, so it does not work in a decoder.")
    settings = {
        "features": checked_count("features", features),
        "seed": checked_count("seed", seed, least=0),
        "redraw_steps": checked_count("redraw_steps", redraw_steps, least=0),
    }
    PerformerTransformer.adopt(first, **settings)
    first.alter(first.model, settings)
    first.begin_step(0)
    return model
