"""The speed-ups that a model gets for the length of a pass. Evaluators, savers and callbacks meet the plain model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import nn

from ..features import Features, is_flat, repadded
from ..hooks import has_user_hooks
from ..model_settings import describe
from ..overrides import override
from ..padding import Padding, padding_of
from ..speed.checkpointing import safe_checkpointing
from ..speed.kernels import large_tables, with_fast_kernels
from ..speed.packing import Packer
from ..speed.passes import PassCosts, without_padding
from ..upstream import is_compiled
from .backends.base import Backend


class Tuning:
    """It is made before sharding, while the model can still be tried out on one rank."""

    def __init__(
        self, model: SentenceTransformer, within: nn.Module, compile_options: dict[str, Any] | None = None
    ) -> None:
        self._model = model
        compiled = is_compiled(within)  # a loss may hold a compiled wrapper of the model
        self._compile_options = None if compiled else compile_options
        self._compiled: dict[SentenceTransformer, Any] = {}
        self._compiles = compiled or compile_options is not None
        self._probed_with: Any = None
        self.refresh()
        beside_flash = any(getattr(each, "can_flatten_inputs", False) for each in within.modules())
        self._may_get_flat_batches = beside_flash or within is model  # alone, it cannot see whose batches it gets

    def refresh(self) -> None:
        """Probe the model, and again if a callback has changed what the verdict depends on."""
        model = self._model
        side = getattr(getattr(model[0], "tokenizer", None), "padding_side", None)
        if (now := (side, list(map(type, model.modules())), describe(model.config))) != self._probed_with:
            self._probed_with, self._probed = now, padding_of(model)
            # The compiler does best with the model's own code, and with few shapes.
            self._by_hand = self._probed is Padding.INERT and not self._compiles
            self._packer = Packer.checked(model) if self._by_hand else None

    @property
    def padding(self) -> Padding:
        """The probe's verdict, unless a hook has been added since, as a callback may do."""
        return Padding.MATTERS if self._probed is Padding.INERT and has_user_hooks(self._model) else self._probed

    @contextmanager
    def applied(self, model: SentenceTransformer, backend: Backend, in_pieces: bool) -> Iterator[None]:
        """`model` is what the back end trains in place of the user's.

        A sparse gradient has a row for each token, which is too much for a batch that is embedded `in_pieces`.
        """
        device, tables = backend.weights.device, []
        with ExitStack() as stack:
            if not self._compiles:
                stack.enter_context(safe_checkpointing(model))
            if self._by_hand and not has_user_hooks(model):
                forward, costs = model[0].forward, PassCosts.on(device, model, training=True)
                if device.type == "cpu":
                    tables = large_tables(model[0]) if backend.reads_gradients_late and not in_pieces else []
                    forward = with_fast_kernels(forward, model, tables)
                packer = self._packer if Packer.suits(model) else None
                forward = without_padding(forward, costs.in_one_pass() if backend.lockstep else costs, packer)
                stack.enter_context(override(model[0], "forward", forward))
            elif self._compile_options is not None:
                inner = model if model.transformers_model is None else model.transformers_model
                if model not in self._compiled:
                    self._compiled[model] = torch.compile(inner.forward, **self._compile_options)
                stack.enter_context(override(inner, "forward", self._compiled[model]))
            if self._may_get_flat_batches and not getattr(model[0], "can_flatten_inputs", True):
                padding = partial(_padding_flat_batches, model[0].forward, model[0])
                stack.enter_context(override(model[0], "forward", padding))
            yield
        for table in tables:
            if table.is_leaf and table.grad is not None and table.grad.is_sparse:
                table.grad = table.grad.to_dense()


def _padding_flat_batches(forward: Callable[..., Features], module: Any, features: Features, **kwargs: Any) -> Any:
    """Pad a FlashAttention model's batch for a model that would read it as one text, such as a GIST loss's guide."""
    if is_flat(features):
        features = repadded(features, module.tokenizer.pad_token_id, module.tokenizer.padding_side)
    return forward(features, **kwargs)
