"""`optimize`: the one place that decides which speed-ups a model gets, and installs them.

A forward pass is wrapped in this order, from the inside out:

1. Layers: activation checkpoints that can pass on a packed mask (`checkpointing`).
2. The network: `torch.compile`, if that is asked for. Compiling takes the place of 1, 3 and 4.
3. The `Transformer` module: faster CPU kernels (`cpu.kernels`).
4. Around those: packing, or micro-batches of like length (`microbatch`).
5. Around that: padding for a flat FlashAttention batch that was tokenised for another model.
6. The whole model: autocast.

Training may then divide each batch among the ranks (`training.global_batch`). Last, the loss adds its own: Matryoshka's
cache, gradient caching beneath that cache (`losses.grad_cache`), and distillation's reuse of vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from ..utils.compat import attention_implementation, is_compiled, shallow_copy
from ..utils.model_settings import describe
from ..utils.patching import override
from .autocast import AutocastForward, run_cast
from .checkpointing import safe_checkpointing
from .cpu.kernels import large_tables, with_fast_kernels
from .cpu.matmul import prefers_onednn
from .features import Features, is_flat, repadded
from .microbatch import MicroBatchCosts, without_padding
from .packing import Packer
from .probe import Padding, has_user_hooks, padding_of

Forward = Callable[..., Features]


class _Verdict(NamedTuple):
    conditions: list[Any]  # under which the verdict holds
    padding: Padding
    packer: Packer | None


_passed: WeakKeyDictionary[SentenceTransformer, _Verdict] = WeakKeyDictionary()


def optimize(
    model: SentenceTransformer, within: nn.Module | None = None, compile_options: dict[str, Any] | None = None
) -> ModelOptimizations:
    """Return the model's speed-ups, probing the model unless a cached verdict holds. The model is not changed.

    Args:
        model: The model to speed up. It must hold its whole weights, so call this before sharding.
        within: The losses that hold the model. They may hold a compiled wrapper of it, or other models.
        compile_options: Arguments for `torch.compile`, to compile the model for training.
    """
    return ModelOptimizations(model, model if within is None else within, compile_options)


class ModelOptimizations:
    """A model's speed-ups, for training or for inference."""

    def __init__(self, model: SentenceTransformer, within: nn.Module, compile_options: dict[str, Any] | None) -> None:
        self._model = model
        compiled = is_compiled(within)
        self._compile_options = None if compiled else compile_options
        self._compiles = compiled or compile_options is not None  # the compiler does best with the model's own code
        self._compiled: dict[SentenceTransformer, Forward] = {}
        beside_flash = any(getattr(each, "can_flatten_inputs", False) for each in within.modules())
        self._may_get_flat_batches = beside_flash or within is model  # without the losses, the source is unknown
        self._verdict: _Verdict = _passed.get(model) or _Verdict([], Padding.MATTERS, None)
        self.refresh()

    def refresh(self) -> None:
        """Probe the model again if something that the verdict depends on has changed."""
        model = self._model
        self._device = model.device  # noted now, because a sharded back end may move the user's weights away
        conditions = [self._compiles, *_conditions(model)]
        if conditions != self._verdict.conditions:
            padding = padding_of(model)
            packer = Packer.checked(model) if padding is Padding.INERT and not self._compiles else None
            self._verdict = _Verdict(conditions, padding, packer)
            if packer is not None or (padding is Padding.INERT and (self._compiles or not Packer.suits(model))):
                _passed[model] = self._verdict  # a failure is not cached: it may be a transient lack of memory

    @property
    def padding(self) -> Padding:
        """The probe's verdict, unless the user has added a hook since."""
        probed = self._verdict.padding
        return Padding.MATTERS if probed is Padding.INERT and has_user_hooks(self._model) else probed

    @property
    def packs(self) -> bool:
        return self._verdict.packer is not None

    def _skips_padding(self, model: SentenceTransformer) -> bool:
        return self._verdict.padding is Padding.INERT and not self._compiles and not has_user_hooks(model)

    def _fast_forward(self, model: SentenceTransformer, training: bool, divide: bool, sparse: Sequence[Tensor]) -> Any:
        """Wrap the `Transformer` module's `forward` in steps 3 and 4."""
        forward, device = model[0].forward, self._device
        if device.type == "cpu" and (training or prefers_onednn()):
            forward = with_fast_kernels(forward, model, sparse)
        costs = MicroBatchCosts.on(device, model, training)
        packer = self._verdict.packer if Packer.suits(model) else None
        return without_padding(forward, costs if divide else costs.undivided(), packer)

    @contextmanager
    def for_training(
        self, model: SentenceTransformer, *, divide: bool, sparse_gradients: bool, autocast: Callable[[], Any] | None
    ) -> Iterator[None]:
        """Install the speed-ups for one forward and backward pass. Evaluators and savers see the plain model.

        Args:
            model: The probed model, or the copy that a sharded back end trains in its place.
            divide: Whether a batch may be run in several micro-batches.
            sparse_gradients: Whether large word tables may have sparse gradients until the block ends.
            autocast: Makes the context in which the model runs. Gradient caching then replays it too.
        """
        tables: list[Tensor] = []
        with ExitStack() as stack:
            if not self._compiles:
                stack.enter_context(safe_checkpointing(model))
            elif self._compile_options is not None:
                network = model if model.transformers_model is None else model.transformers_model
                if model not in self._compiled:
                    self._compiled[model] = torch.compile(network.forward, **self._compile_options)
                stack.enter_context(override(network, "forward", self._compiled[model]))
            if self._skips_padding(model):
                tables = large_tables(model[0]) if sparse_gradients else []
                stack.enter_context(override(model[0], "forward", self._fast_forward(model, True, divide, tables)))
            if self._may_get_flat_batches and not getattr(model[0], "can_flatten_inputs", True):
                padding = partial(_padding_flat_batches, model[0].forward, model[0])
                stack.enter_context(override(model[0], "forward", padding))
            forward = model.forward if autocast is None else partial(run_cast, autocast, model.forward)
            stack.enter_context(override(model, "forward", forward))  # also undoes what a loss assigns to it
            yield
        for table in tables:
            if table.is_leaf and table.grad is not None and table.grad.is_sparse:
                table.grad = table.grad.to_dense()

    def for_inference(self, *, divide: bool) -> SentenceTransformer:
        """Return a shallow copy that has the speed-ups, so that other threads can go on using the model."""
        model = self._model
        if not self._skips_padding(model):
            return model
        fast = shallow_copy(model)
        if isinstance(model.forward, AutocastForward):
            fast.forward = replace(model.forward, model=fast)

        def forward(features: Features, **kwargs: Any) -> Features:
            chosen = self._fast_forward(model, False, divide, ()) if self._skips_padding(model) else model[0].forward
            return chosen(features, **kwargs)

        fast[0] = shallow_copy(model[0])
        fast[0].forward = forward
        return fast


def _conditions(model: SentenceTransformer) -> list[Any]:
    """Return the settings that a probe's verdict depends on."""
    first, config = model[0], model.config
    inputs = (
        getattr(getattr(first, "tokenizer", None), "padding_side", None),
        getattr(first, "can_flatten_inputs", None),
    )
    layers = list(map(type, model.modules())), describe(config), attention_implementation(config)
    return [model.device, model.dtype, inputs, describe(getattr(first, "processing_kwargs", None)), layers]


def _padding_flat_batches(forward: Forward, module: Any, features: Features, **kwargs: Any) -> Features:
    """Pad a FlashAttention model's batch for a model that would read it as one text, such as a GIST loss's guide."""
    if is_flat(features):
        features = repadded(features, module.tokenizer.pad_token_id, module.tokenizer.padding_side)
    return forward(features, **kwargs)
