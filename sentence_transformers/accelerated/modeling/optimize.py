"""`optimize`: the one place that decides which speed-ups a model gets, and installs them.

A forward pass is wrapped in this order, from the inside out:

1. Layers: activation checkpoints that can pass on a packed mask (`checkpointing`).
2. The network: `torch.compile`, if that is asked for, in place of 1, 3 and 4. If it packs, it is the backbone that is
   compiled (`compiling`). A model that the user has compiled gets none of 1 to 5.
3. The backbone: the fused encoder, for BERT-like models on CPUs and for MPNet (`fused_encoder`).
4. The part of the network beneath its head: faster CPU kernels (`cpu.kernels`).
5. Around those: packing, or micro-batches of like length (`unpadded`).
6. The `Transformer` module: padding for a flat FlashAttention batch that was tokenised for another model.
7. The whole model: autocast.

Training may then divide each batch among the ranks (`training.global_batch`). Last, the loss adds its own: Matryoshka's
cache, gradient caching beneath that cache (`losses.grad_cache`), and distillation's reuse of vectors. A loss
may also put its columns into one batch (`columns`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from sentence_transformers.base.model import BaseModel
from torch import Tensor, nn

from ..utils.checks import is_out_of_memory
from ..utils.compat import attention_implementation, class_forward, copy_replacing, is_compiled
from ..utils.model_settings import describe
from ..utils.patching import override
from ..utils.switches import speedups_enabled
from .autocast import AutocastForward, run_cast
from .branches import Branch, branches_of
from .cpu.kernels import large_tables, with_fast_kernels
from .cpu.matmul import ROW_MULTIPLE, prefers_onednn
from .features import Features, is_flat, repadded
from .hooks import has_user_hooks
from .packing.attention import attention_dtype
from .packing.break_even import least_padding_to_pack
from .packing.checkpointing import safe_checkpointing
from .packing.columns import merging_columns
from .packing.compiling import reading_offsets, with_plain_masks
from .packing.fused_encoder import FusedEncoder
from .packing.microbatch import MicroBatchCosts
from .packing.packer import Packer
from .packing.unpadded import UnpaddedForward, pooling_maxima
from .probe import Padding, padding_of
from .variants import is_standard_transformer

Forward = Callable[..., Features]


class _Verdict(NamedTuple):
    conditions: list[Any]  # under which the verdict holds
    padding: Padding
    packs: list[bool] | None  # for each branch


class _Use(NamedTuple):
    """What the speed-ups are installed for."""

    training: bool
    divide: bool
    pooled_only: bool
    max_tokens: int | None = None
    streams: int = 1
    sparse: Sequence[Tensor] = ()
    measures: bool = False  # timing may decide whether to pack, since the rounding need not repeat


_UNPROBED = _Verdict([], Padding.MATTERS, None)
_verdicts: WeakKeyDictionary[BaseModel, _Verdict] = WeakKeyDictionary()


def optimize(
    model: BaseModel,
    within: nn.Module | None = None,
    compile_options: dict[str, Any] | None = None,
    device: torch.device | None = None,
) -> ModelOptimizations:
    """Return the model's speed-ups, probing the model unless a cached verdict holds. The model is not changed.

    Args:
        model: The model to speed up. It must hold its whole weights, so call this before sharding.
        within: The losses that hold the model. They may hold a compiled wrapper of it, or other models.
        compile_options: Arguments for `torch.compile`, to compile the model for training.
        device: Where the model will run, if it is not there yet.
    """
    return ModelOptimizations(model, model if within is None else within, compile_options, device)


class ModelOptimizations:
    """A model's speed-ups, for training or for inference."""

    def __init__(
        self, model: BaseModel, within: nn.Module, compile_options: dict[str, Any] | None, device: torch.device | None
    ) -> None:
        self._model, self._destination = model, device
        compiled = is_compiled(within)
        self._compile_options = None if compiled else compile_options
        self.compiles = compiled or compile_options is not None
        self.keeps_padding = False  # set where a user's code may read the outputs at padded positions
        self._compiled: dict[nn.Module, Forward] = {}
        beside_flash = any(vars(each).get("can_flatten_inputs", False) for each in within.modules())
        self._may_get_flat_batches = beside_flash or within is model  # without the losses, the source is unknown
        self._verdict = _verdicts.get(model, _UNPROBED)
        self.refresh()

    def refresh(self) -> None:
        """Probe the model again if something that the verdict depends on has changed."""
        model, enabled = self._model, speedups_enabled()
        self._device = self._destination or model.device  # noted now, as a sharded back end moves the weights away
        conditions = [enabled, self.compiles, self._compile_options is None, *_conditions(model)]
        if conditions == self._verdict.conditions:
            return
        try:
            padding = padding_of(model, run=enabled)
            may_pack = padding is Padding.INERT and (not self.compiles or self._compile_options is not None)
            packs = Packer.checked(model, self.compiles) if may_pack else None
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._verdict = _UNPROBED  # not cached, since memory may be free next time
        else:
            self._verdict = _verdicts[model] = _Verdict(conditions, padding, packs)

    @property
    def padding(self) -> Padding:
        """The probe's verdict, unless the user has added a hook since."""
        probed = self._verdict.padding
        return Padding.MATTERS if probed is Padding.INERT and has_user_hooks(self._model) else probed

    @property
    def packs(self) -> bool:
        return self._verdict.packs is not None

    def _skips_padding(self, model: BaseModel) -> bool:
        plain = self.keeps_padding or (self.compiles and not self._compiles_packed(model))
        return self._verdict.padding is Padding.INERT and not plain and not has_user_hooks(model)

    def _compiles_packed(self, model: BaseModel) -> bool:
        if self._compile_options is None or self._verdict.packs != [True]:
            return False
        return not Packer.obstacle(branch := branches_of(model)[0]) and branch.per_token is branch.backbone

    def _compiled_forward(self, network: nn.Module) -> Forward:
        if network not in self._compiled:
            self._compiled[network] = torch.compile(network.forward, **self._compile_options or {})
        return self._compiled[network]

    def _fast_forwards(self, model: BaseModel, use: _Use) -> dict[nn.Module, Any]:
        """Return the `forward` of each module that steps 3 to 5 replace."""
        forwards: dict[nn.Module, Any] = {}
        branches = branches_of(model)
        for branch, packs in zip(branches, self._verdict.packs or [False] * len(branches)):
            if is_standard_transformer(branch.first) and not getattr(branch.first, "can_flatten_inputs", False):
                # Routes may share a network, and then pool it differently.
                shared = sum(branch.backbone in set(other.first.modules()) for other in branches) if branches[1:] else 1
                own_use = use._replace(pooled_only=use.pooled_only and shared == 1)
                forwards |= self._branch_forwards(branch, packs and not Packer.obstacle(branch), own_use)
        return forwards

    def _branch_forwards(self, branch: Branch, packs: bool, use: _Use) -> dict[nn.Module, Any]:
        backbone, part, on_cpu = branch.backbone, branch.per_token, self._device.type == "cpu"
        forwards: dict[nn.Module, Any] = {}
        if self.compiles:
            forwards[backbone] = with_plain_masks(self._compiled_forward(backbone), backbone)
        elif packs and (on_cpu or backbone.config.model_type == "mpnet") and FusedEncoder.suits(backbone):
            forwards[backbone] = FusedEncoder(backbone, on_cpu and use.pooled_only and branch.reads_first_token_only)
        forward = forwards.get(part) or part.forward
        if forwards and part is not backbone:
            forward = copy_replacing(part, {backbone: forwards.pop(backbone)}).forward
        if on_cpu and not self.compiles and (use.training or prefers_onednn()):
            forward = with_fast_kernels(forward, branch.network, use.sparse)
        costs = MicroBatchCosts.on(self._device, backbone.config.hidden_size, use.training, use.streams)
        packer = Packer(backbone) if packs else None
        if use.measures and not on_cpu and packer is not None and not packer.has_kernel():
            dtype = attention_dtype(next(backbone.parameters()))
            costs = replace(costs, packing=least_padding_to_pack(self._device, dtype, backbone.config.hidden_size))
        pooling = branch.max_pooling if packs and use.pooled_only else None
        if pooling is not None:
            forwards[pooling] = partial(pooling_maxima, pooling.forward)
        forwards[part] = UnpaddedForward(
            forward,
            costs.within(use.max_tokens) if use.divide else costs.undivided(),
            packer,
            branch.pooler,
            text_maxima=pooling is not None,
            multiple=ROW_MULTIPLE if on_cpu and not use.training and prefers_onednn() else 1,
        )
        return forwards

    @contextmanager
    def for_training(
        self,
        model: BaseModel,
        *,
        divide: bool,
        sparse_gradients: bool,
        autocast: Callable[[], Any] | None,
        pooled_only: bool = False,
    ) -> Iterator[None]:
        """Install the speed-ups for one forward and backward pass. Evaluators and savers see the plain model.

        Args:
            model: The probed model, or the copy that a sharded back end trains in its place.
            divide: Whether a batch may be run in several micro-batches.
            sparse_gradients: Whether large word tables may have sparse gradients until the block ends.
            autocast: Makes the context in which the model runs. Gradient caching then replays it too.
            pooled_only: The loss reads sentence embeddings or scores, and no token's output.
        """
        tables: list[Tensor] = []
        with ExitStack() as stack:
            skips_padding = self._skips_padding(model)
            if not self.compiles:
                stack.enter_context(safe_checkpointing(model))
            elif self._compile_options is not None and not skips_padding:
                network = model if model.transformers_model is None else model.transformers_model
                stack.enter_context(override(network, "forward", self._compiled_forward(network)))
            if skips_padding:
                tables = large_tables(model[0]) if sparse_gradients and not self.compiles else []
                use = _Use(True, divide, pooled_only, sparse=tables)
                for module, forward in self._fast_forwards(model, use).items():
                    stack.enter_context(override(module, "forward", forward))
                if self.compiles:
                    stack.enter_context(reading_offsets(branches_of(model)[0].backbone))
                if divide and pooled_only and self._verdict.packs == [True]:
                    stack.enter_context(merging_columns(model))
            # These two also undo what a loss assigns to them.
            forward = model[0].forward
            if self._may_get_flat_batches and not getattr(model[0], "can_flatten_inputs", True):
                forward = partial(_padding_flat_batches, forward, model[0])
            stack.enter_context(override(model[0], "forward", forward))
            forward = model.forward if autocast is None else partial(run_cast, autocast, model.forward)
            stack.enter_context(override(model, "forward", forward))
            yield
        for table in tables:
            if table.is_leaf and table.grad is not None and table.grad.is_sparse:
                table.grad = table.grad.to_dense()

    def for_inference(
        self,
        *,
        divide: bool,
        pooled_only: bool = False,
        max_tokens: int | None = None,
        streams: int = 1,
        measures: bool = False,
    ) -> Any:
        """Return a shallow copy that has the speed-ups, so that other threads can go on using the model.

        The copy follows the model's weights, but neither its mode nor a later change to its modules or hooks.
        """
        model = self._model
        if self.compiles or not self._skips_padding(model):
            return model
        measures = measures and not torch.are_deterministic_algorithms_enabled()
        use = _Use(False, divide, pooled_only, max_tokens, streams, measures=measures)
        fast = copy_replacing(model, self._fast_forwards(model, use))
        if isinstance(model.forward, AutocastForward) and fast is not model:
            fast.forward = replace(model.forward, model=fast)
        return fast


def _conditions(model: BaseModel) -> list[Any]:
    """Return the settings that a probe's verdict depends on."""
    layers = [(type(each), class_forward(each), vars(each).get("is_causal")) for each in model.modules()]
    weights = {(type(each), each.dtype) for each in model.parameters()}
    conditions = [model.device, weights, layers, has_user_hooks(model)]
    for branch in branches_of(model):
        first = branch.first
        config = getattr(getattr(first, "model", None), "config", None)
        conditions += [
            getattr(getattr(first, "tokenizer", None), "padding_side", None),
            attention_implementation(config),
        ]
        names = ("can_flatten_inputs", "processing_kwargs", "max_seq_length", "modality_config", "query_expansion")
        conditions.append(describe([config, *(getattr(first, name, None) for name in names)]))
    return conditions


def _padding_flat_batches(forward: Forward, module: Any, features: Features, **kwargs: Any) -> Features:
    """Pad a FlashAttention model's batch for a model that would read it as one text, such as a GIST loss's guide."""
    if is_flat(features):
        features = repadded(features, module.tokenizer.pad_token_id, module.tokenizer.padding_side)
    return forward(features, **kwargs)
