"""The loss of `CrossEncoder.fit`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sentence_transformers import CrossEncoder
from torch import Tensor, nn

from ..modeling.autocast import at_least_fp32
from ..modeling.features import Features


class PairScoreLoss(nn.Module):
    """Compares a cross-encoder's scores for one column of pairs with the labels."""

    def __init__(
        self,
        model: CrossEncoder,
        loss_fct: Callable[[Tensor, Tensor], Tensor] | None,
        activation_fn: Callable[[Tensor], Tensor] | None,
    ) -> None:
        super().__init__()
        self.model = model
        self.activation_fn = nn.Identity() if activation_fn is None else activation_fn
        if loss_fct is None:
            loss_fct = nn.BCEWithLogitsLoss() if model.num_labels == 1 else nn.CrossEntropyLoss()
        self.loss_fct = loss_fct

    def forward(self, features: Sequence[Features], labels: Tensor | None) -> Tensor:
        if labels is None:
            raise ValueError("CrossEncoder.fit needs a label for each pair.")
        scores = at_least_fp32(self.model(features[0])["scores"])
        if scores.numel() == len(scores):  # one score a pair
            scores = scores.view(-1)
            labels = labels.to(scores.dtype).view(-1)
        elif labels.shape == scores.shape:  # a target for each score
            labels = labels.to(scores.dtype)
        else:  # a class number for each pair
            labels = labels.long()
            if labels.shape[1:] == (1,):
                labels = labels.squeeze(1)
        return self.loss_fct(self.activation_fn(scores), labels)

    def get_config_dict(self) -> dict[str, str]:
        parts = {"loss_fct": self.loss_fct, "activation_fct": self.activation_fn}
        return {name: getattr(part, "__name__", type(part).__name__) for name, part in parts.items()}
