"""Blending trained weights with the starting model's, as LM-Cocktail does."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class WeightBlender:
    """Keeps a model's weights on the host, from before training and from after it."""

    def __init__(self, model: nn.Module, has_new_adapter: bool) -> None:
        self._has_new_adapter = has_new_adapter
        self._model = model
        self._start = self._copy_weights()
        self._trained = self._start

    def _list_weights(self) -> dict[str, Tensor]:
        """List what training changes. A new adapter's update is B times A, with B at first 0, so only B is blended."""
        weights: dict[str, Tensor] = {}
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
            stays = is_frozen or (self._has_new_adapter and ".lora_A." in name)
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and not stays:
                weights[name] = tensor
        return weights

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in self._list_weights().items()}

    def note_trained(self) -> None:
        self._trained = self._copy_weights()

    @torch.no_grad()
    def apply(self, share: float) -> None:
        """Give the model this share of the trained weights. With 0 and 1 it gets exactly the weights that it had."""
        for name, tensor in self._list_weights().items():
            start = self._start[name].to(tensor.dtype)
            tensor.copy_(start if share == 0 else torch.lerp(start, self._trained[name], share))
