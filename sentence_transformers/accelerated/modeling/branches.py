"""The ways through a model: one, or one for each route of a `Router`. And where in each the padding can be skipped."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from sentence_transformers.base.model import BaseModel
from sentence_transformers.sentence_transformer.modules import Pooling, Router
from sentence_transformers.sparse_encoder.modules import SpladePooling
from torch import Tensor, nn
from transformers import PreTrainedModel

from .architectures import FIRST_TOKEN_HEADS
from .features import Features, to_device
from .variants import is_standard_transformer


@dataclass(frozen=True)
class Branch:
    """An input module, and every module that may follow it."""

    model: BaseModel
    first: Any
    rest: list[Any]

    def features(self, texts: list[str]) -> Features:
        source = self.model if self.first is self.model[0] else self.first
        return to_device(dict(source.preprocess(texts)), self.model.device)

    @property
    def network(self) -> PreTrainedModel:
        """The transformers model with its head, beneath any PEFT wrapper."""
        return next(module for module in self.first.model.modules() if isinstance(module, PreTrainedModel))

    @property
    def backbone(self) -> Any:
        return self.network.base_model

    @property
    def per_token(self) -> Any:
        """The largest part of the network that has one output for each token, and so can skip the padding."""
        return self.network if self.first.transformer_task == "fill-mask" else self.backbone

    @property
    def pooler(self) -> Callable[[Tensor], Tensor] | None:
        """The function from the last hidden state to `pooler_output`, which some classification heads read."""
        backbone = self.backbone
        if self.first.transformer_task != "sequence-classification" or getattr(backbone, "pooler", None) is None:
            return None
        if backbone.config.model_type == "albert":
            return lambda states: backbone.pooler_activation(backbone.pooler(states[:, 0]))
        return backbone.pooler

    @property
    def reads_first_token_only(self) -> bool:
        """Whether the sentence embedding or score depends on the last layer's first token alone."""
        if self.first.transformer_task == "sequence-classification":
            return self.backbone.config.model_type in FIRST_TOKEN_HEADS
        poolings = [module for module in self.rest if isinstance(module, Pooling | SpladePooling)]
        by_cls = (isinstance(each, Pooling) and each.pooling_mode == "cls" and each.include_prompt for each in poolings)
        return bool(poolings) and all(by_cls)

    @property
    def max_pooling(self) -> SpladePooling | None:
        """SPLADE's pooling, if it needs no more than each text's largest logit for each word."""
        pooling = next(iter(self.rest), None)
        is_max = isinstance(pooling, SpladePooling) and pooling.pooling_strategy == "max"
        return pooling if is_max and self.first.transformer_task == "fill-mask" else None


def branches_of(model: BaseModel) -> list[Branch]:
    first, *rest = model
    routes = first.sub_modules.values() if _is_router(first) else [[first]]
    return [Branch(model, route[0], [*list(route)[1:], *_flattened(rest)]) for route in routes]


def hidden_size(model: BaseModel) -> int:
    """Return the width of the model's widest Transformer module."""
    configs = (each.backbone.config for each in branches_of(model) if is_standard_transformer(each.first))
    return max((getattr(config, "hidden_size", 1) for config in configs), default=1)


def _is_router(module: nn.Module) -> bool:
    return type(module) is Router


def _flattened(modules: Any) -> Iterator[nn.Module]:
    for module in modules:
        if _is_router(module):
            for route in module.sub_modules.values():
                yield from _flattened(route)
        else:
            yield module
