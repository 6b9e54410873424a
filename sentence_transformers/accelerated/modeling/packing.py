"""Sequence packing: running the real tokens of a padded batch as one long row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor

from ..utils.compat import attention_implementation
from ..utils.patching import evaluating
from .attention import PackedMask, spread
from .fake_quant import fake_quant_disabled
from .features import Features, padded_rows, to_device
from .probe import is_close, warn_once

# Every token attends to its whole text, or to all of it so far, and positions enter through `position_ids` alone.
_PACKABLE = {
    *("albert", "bert", "camembert", "distilbert", "electra", "eurobert", "roberta", "xlm-roberta"),
    *("gemma", "gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"),
}
_PROBE = ["This longer text makes the tokenizer pad the others by a good many positions.", "A text.", "One more text."]


class Packer:
    def __init__(self, model: SentenceTransformer, causal: bool) -> None:
        self._causal = causal
        embeddings = getattr(model.transformers_model, "embeddings", None)
        # RoBERTa's positions begin after its padding id, and skip that token also where a text contains it.
        number = getattr(embeddings, "create_position_ids_from_input_ids", None)
        self._positions = number and (lambda ids: number(ids, embeddings.padding_idx))  # type: ignore[union-attr]

    @classmethod
    def checked(cls, model: SentenceTransformer) -> Packer | None:
        """Return a packer if packing reproduces the model's plain output. The model's padding must be inert."""
        if not cls.suits(model):
            return None
        causal = any(getattr(module, "is_causal", False) is True for module in model.modules())
        packer = cls(model, causal)
        try:
            with torch.no_grad(), evaluating(model), fake_quant_disabled():
                features = to_device(dict(model.preprocess(_PROBE)), model.device)
                real = features["attention_mask"].bool()
                plain = model[0].forward(dict(features))["token_embeddings"][real]
                packed = packer.run(model[0].forward, features, [[1, 2, 0]])["token_embeddings"][real]
            if is_close(packed, plain):
                return packer
            problem = "it changes the output on probe texts"
        except Exception as error:
            problem = f"it fails on probe texts with {error!r}"
        warn_once(f"Packing is off for this {model[0].config.model_type} model, which is slower: {problem}.")
        return None

    @staticmethod
    def suits(model: SentenceTransformer) -> bool:
        """Whether the model's settings allow packing. A callback can change them after the probe."""
        config = model[0].config
        return (
            config.model_type in _PACKABLE
            and attention_implementation(config) == "sdpa"  # eager attention adds the mask to its scores
            and not getattr(config, "sliding_window", None)
            # torch's checkpoint wrapper would save the mask as a plain tensor.
            and not any("Checkpoint" in type(module).__name__ for module in model.modules())
        )

    @staticmethod
    def lengths(features: Features) -> list[int] | None:
        """Return the number of tokens in each row, or None if the batch cannot be packed."""
        if not padded_rows(features) or "position_ids" in features:
            return None
        lengths = features["attention_mask"].sum(dim=1).tolist()
        return lengths if min(lengths) > 0 else None

    def run(
        self, forward: Callable[..., Features], features: Features, micro_batches: list[list[int]], **kwargs: Any
    ) -> Any:
        """Run each micro-batch as one packed row. The outputs come back in the batch's shape, padded with zeros."""
        real = features["attention_mask"].bool()
        steps = torch.arange(real.shape[1], device=real.device)
        first = real.byte().argmax(dim=1, keepdim=True)
        tensors = {key: value for key, value in features.items() if isinstance(value, Tensor)}
        tensors["position_ids"] = self._positions(features["input_ids"]) if self._positions else steps - first
        places, outputs = [], []
        for rows in micro_batches:
            index = torch.tensor(rows, device=real.device)
            places.append((index[:, None] * len(steps) + steps)[real[index]])
            packed = {key: value.flatten()[places[-1]][None] for key, value in tensors.items()}
            packed["attention_mask"] = PackedMask.of(real[index].sum(dim=1).tolist(), self._causal, real.device)
            outputs.append(forward({**features, **packed}, **kwargs))

        def join(parts: Any) -> Tensor:
            return spread(torch.cat(list(parts), dim=1).squeeze(0), torch.cat(places), real.shape)

        features["token_embeddings"] = join(output["token_embeddings"] for output in outputs)
        if outputs[0].get("all_layer_embeddings") is not features.get("all_layer_embeddings"):
            features["all_layer_embeddings"] = tuple(map(join, zip(*(out["all_layer_embeddings"] for out in outputs))))
        return features
