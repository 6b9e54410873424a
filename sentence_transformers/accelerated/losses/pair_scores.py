"""The loss of `CrossEncoder.fit`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sentence_transformers import CrossEncoder
from torch import Tensor, nn

from ..modeling.autocast import at_least_fp32
from ..modeling.features import Features


class PairScoreLoss(nn.Module):
    """Compares a cross-encoder's scores for one column of pairs with the labels."""

    def __init__(self, model: CrossEncoder, loss_fct: Any, activation_fn: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self.model, self.activation_fn = model, nn.Identity() if activation_fn is None else activation_fn
        default = nn.BCEWithLogitsLoss if model.num_labels == 1 else nn.CrossEntropyLoss
        self.loss_fct = default() if loss_fct is None else loss_fct

    def forward(self, features: Sequence[Features], labels: Tensor | None) -> Tensor:
        if labels is None:
            raise ValueError("CrossEncoder.fit needs a label for each pair.")
        scores = at_least_fp32(self.model(features[0])["scores"])
        if scores.numel() == len(scores):
            scores, labels = scores.view(-1), labels.to(scores.dtype).view(-1)
        elif labels.shape == scores.shape:  # a target for each score
            labels = labels.to(scores.dtype)
        else:
            labels = labels.long().squeeze(1) if labels.shape[1:] == (1,) else labels.long()
        return self.loss_fct(self.activation_fn(scores), labels)

    def get_config_dict(self) -> dict[str, Any]:
        parts = {"loss_fct": self.loss_fct, "activation_fct": self.activation_fn}
        return {name: getattr(part, "__name__", type(part).__name__) for name, part in parts.items()}
