"""Whether a model's output depends on padding, and how to run a batch without it where it does not."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch import Tensor

from .features import Features, padded_rows, take, to_device
from .overrides import evaluating
from .planning import length_groups

# Architectures in which tokens meet through masked attention alone, at every length. A probe cannot show that:
# BigBird, for one, changes its attention only in long batches.
_MASKED_ATTENTION = {
    *("albert", "bert", "camembert", "deberta-v2", "distilbert", "electra", "eurobert", "modernbert", "mpnet"),
    *("roberta", "xlm-roberta", "t5", "mt5"),
    *("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"),
}
_MASK_AWARE = (
    *(modules.Pooling, modules.WeightedLayerPooling),
    *(modules.Dense, modules.Dropout, modules.LayerNorm, modules.Normalize),
)
_PROBE = ["A short text.", "This longer text makes the tokenizer pad the short one by a good many of its positions."]


class Padding(enum.Enum):
    ABSENT = enum.auto()  # the inputs are not padded rows: static embeddings, or FlashAttention's flat batches
    INERT = enum.auto()  # a row's output is the same however it is padded
    MATTERS = enum.auto()  # it is not, or not known to be


def padding_of(model: SentenceTransformer) -> Padding:
    try:
        with torch.no_grad(), evaluating(model):
            features = to_device(dict(model.preprocess(_PROBE)), model.device)
            if padded_rows(features) is None:
                return Padding.ABSENT
            return Padding.INERT if _is_known(model) and _passes_probe(model, features) else Padding.MATTERS
    except Exception:  # a model that takes no plain text; real errors show on the real inputs
        return Padding.MATTERS


def _is_known(model: SentenceTransformer) -> bool:
    first, *rest = model
    if type(first) is not modules.Transformer or first.module_output_name != "token_embeddings":
        return False
    rope = str(getattr(first.config, "rope_parameters", ""))  # these two kinds depend on the batch's width
    return (
        type(model).forward is SentenceTransformer.forward
        and all(type(module) in _MASK_AWARE for module in rest)
        and first.config.model_type in _MASKED_ATTENTION
        and not any(kind in rope for kind in ("dynamic", "longrope"))
    )


def _passes_probe(model: SentenceTransformer, features: Features) -> bool:
    """Catches what the architecture's name does not tell, such as absolute positions under left padding."""
    real = features["attention_mask"][0].bool()
    padded = model[0](dict(features))["token_embeddings"][0, real]
    bare = model[0](take(features, [0], _span(real[None])))["token_embeddings"][0]
    tolerance = max(1e-5, 2 * torch.finfo(bare.dtype).eps)
    return not real.all() and bool((padded - bare).float().norm() <= tolerance * bare.float().norm())


def _span(mask: Tensor) -> slice:
    """The token positions at which some row of the mask has a real token."""
    used = mask.any(dim=0).nonzero()
    return slice(int(used[0]), int(used[-1]) + 1) if len(used) else slice(0, 1)


@dataclass(frozen=True)
class PassCosts:
    """What one more pass through the model costs, in tokens, and how many tokens a pass should hold at most."""

    overhead: float
    max_tokens: int

    @classmethod
    def on_cpu(cls, model: SentenceTransformer, training: bool) -> PassCosts:
        """A pass reads every weight, in training also writes every gradient, and runs Python code for each layer.

        The first two cost as much as a fixed number of tokens; the last counts for more the narrower the model.
        Small passes keep their activations in the cache.
        """
        threads = torch.get_num_threads()
        width = model[0].get_embedding_dimension()
        overhead = (48 if training else 12) + 1.5e6 * threads / width**2
        return cls(overhead, int(max(1024 * threads, 16 * overhead)))

    def split(self, features: Mapping[str, Any], max_rows: int) -> list[tuple[list[int], slice]]:
        """The rows and token positions of each pass."""
        mask = features["attention_mask"]
        groups = length_groups(mask.sum(dim=1).tolist(), self.overhead, self.max_tokens, max_rows)
        return [(rows, _span(mask[rows])) for rows in groups]


def without_padding(forward: Callable[..., Features], costs: PassCosts) -> Callable[..., Features]:
    """Wrap a Transformer module's `forward` to run rows of like length together.

    The outputs come back in the batch's own shape, so later modules and losses cannot tell.
    """

    def grouped_forward(features: Features, **kwargs: Any) -> Features:
        rows = padded_rows(features)
        passes = costs.split(features, rows) if rows else []
        if len(passes) <= 1:
            return forward(features, **kwargs)
        outputs = [forward(take(features, *part), **kwargs) for part in passes]
        width = features["attention_mask"].shape[1]
        restore = torch.tensor([row for group, _ in passes for row in group]).argsort()

        def join(parts: list[Tensor]) -> Tensor:
            margins = [(0, 0, span.start, width - span.stop) for _, span in passes]
            return torch.cat(list(map(torch.nn.functional.pad, parts, margins)))[restore]

        features["token_embeddings"] = join([output["token_embeddings"] for output in outputs])
        if "all_layer_embeddings" in outputs[0]:
            layers = zip(*(output["all_layer_embeddings"] for output in outputs))
            features["all_layer_embeddings"] = tuple(join(list(layer)) for layer in layers)
        return features

    return grouped_forward
