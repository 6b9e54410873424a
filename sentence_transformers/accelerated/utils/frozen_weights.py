"""Frozen bf16 or fp16 weights in a model whose trained weights are fp32.

torch's layers refuse operands of two types. Such a frozen weight therefore keeps its type and its memory, and is
converted to fp32 for each operation that uses it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .compat.torch_ops import without_subclass_dispatch
from .patching import override

HALF_TYPES = (torch.float16, torch.bfloat16)
_LOOKUPS = {"embedding", "embedding_bag"}
_AUTOCAST_OPERATIONS = {"linear", "addmm", "matmul", "mm", "bmm", "einsum", "conv1d", "conv2d", "conv3d"}
_OTHER_OPERATIONS = {"layer_norm", "rms_norm", "group_norm", "batch_norm", "mul", "add", "multi_head_attention_forward"}


class FrozenHalfParameter(nn.Parameter):
    """A half-precision parameter that computes in fp32."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        with without_subclass_dispatch():
            if name in _LOOKUPS:  # only the rows that were looked up are converted
                return _widen_to_fp32(func(*args, **kwargs))
            if name in _OTHER_OPERATIONS or (name in _AUTOCAST_OPERATIONS and not _is_autocast(args)):
                args = [_widen_to_fp32(value) for value in args]
                kwargs = {key: _widen_to_fp32(value) for key, value in kwargs.items()}
            return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type, tuple[Tensor, bool]]:
        return FrozenHalfParameter, (self.data, self.requires_grad)


def _widen_to_fp32(value: object) -> object:
    if isinstance(value, Tensor) and value.dtype in HALF_TYPES:
        return value.float()
    return value


def _is_autocast(args: Sequence[object]) -> bool:
    return any(isinstance(value, Tensor) and torch.is_autocast_enabled(value.device.type) for value in args)


@contextmanager
def saving_as_fp32(model: nn.Module) -> Iterator[None]:
    """Have a network with such frozen weights record fp32 as its type, so that loading rounds no trained weight.

    transformers records the type of the network's first parameter, and loads all weights in that type.
    """
    with ExitStack() as stack:
        for network in model.modules():
            if isinstance(network, PreTrainedModel) and _has_frozen_half_weights(network):
                stack.enter_context(override(network, "parameters", partial(_fp32_first, network.parameters)))
        yield


def _has_frozen_half_weights(network: nn.Module) -> bool:
    return any(type(parameter) is FrozenHalfParameter for parameter in network.parameters())


def _fp32_first(parameters: Callable[..., Iterator[Tensor]], *args: Any, **kwargs: Any) -> Iterator[Tensor]:
    yield torch.zeros(0, dtype=torch.float32)
    yield from parameters(*args, **kwargs)
