"""The speed-ups that a model gets for the length of a pass. Evaluators, savers and callbacks meet the plain model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import nn

from ..overrides import override
from ..padding import Padding, padding_of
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
        self.padding = padding_of(model)
        compiled = is_compiled(within)  # a loss may hold a compiled wrapper of the model
        self._compile_options = None if compiled else compile_options
        self._compiled: dict[SentenceTransformer, Any] = {}
        # The compiler does best with the model's own code, and with few shapes.
        self._by_hand = self.padding is Padding.INERT and compile_options is None and not compiled
        self._packer = Packer.checked(model) if self._by_hand else None

    @contextmanager
    def applied(self, model: SentenceTransformer, backend: Backend, in_pieces: bool) -> Iterator[None]:
        """`model` is what the back end trains in place of the user's.

        A sparse gradient has a row for each token, which is too much for a batch that is embedded `in_pieces`.
        """
        device, tables = backend.weights.device, []
        with ExitStack() as stack:
            if self._by_hand:
                forward, costs = model[0].forward, PassCosts.on(device, model, training=True)
                if device.type == "cpu":
                    tables = large_tables(model[0]) if backend.reads_gradients_late and not in_pieces else []
                    forward = with_fast_kernels(forward, model, tables)
                forward = without_padding(forward, costs.in_one_pass() if backend.lockstep else costs, self._packer)
                stack.enter_context(override(model[0], "forward", forward))
            elif self._compile_options is not None:
                inner = model if model.transformers_model is None else model.transformers_model
                if model not in self._compiled:
                    self._compiled[model] = torch.compile(inner.forward, **self._compile_options)
                stack.enter_context(override(inner, "forward", self._compiled[model]))
            yield
        for table in tables:
            if table.is_leaf and table.grad is not None and table.grad.is_sparse:
                table.grad = table.grad.to_dense()
