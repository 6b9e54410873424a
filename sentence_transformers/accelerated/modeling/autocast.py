"""Mixed precision: running `forward` under autocast in a way that survives pickling, and casting back to fp32."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import MethodType
from typing import TypeVar

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn

from ..utils.frozen_weights import FrozenHalfParameter
from ..utils.model_settings import is_pool
from .features import Features

M = TypeVar("M", bound=nn.Module)
MakeAutocast = Callable[[], AbstractContextManager[object]]


def run_under_autocast(
    autocast: MakeAutocast, forward: Callable[..., Features], features: Features, **kwargs: object
) -> Features:
    """Run `forward` under autocast and convert its outputs to fp32, so that scores and losses are computed in fp32."""
    with autocast():
        output = forward(features, **kwargs)
    output.update(convert_to_fp32(dict(output)))
    return output


@dataclass(frozen=True, eq=False)
class AutocastForward:
    """Runs `model.forward` under autocast. A pool's workers get it with the model; a deep copy does not."""

    model: nn.Module
    autocast: MakeAutocast
    replaced: Callable[..., Features] | None  # the instance's own `forward`, if it had one

    def _unmodified_forward(self) -> Callable[..., Features]:
        return self.replaced or MethodType(type(self.model).forward, self.model)

    def __call__(self, features: Features, **kwargs: object) -> Features:
        return run_under_autocast(self.autocast, self._unmodified_forward(), features, **kwargs)

    def __deepcopy__(self, memo: dict[int, object]) -> Callable[..., Features]:
        return copy.deepcopy(self._unmodified_forward(), memo)


def at_least_fp32(values: Tensor) -> Tensor:
    """Convert half precision to fp32, and leave wider types as they are."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def copy_in_fp32(model: M) -> M:
    """Return a deep copy whose weights are ordinary fp32 parameters. A pool that the model holds is not copied."""
    # `deepcopy` takes what its memo holds for an object's id as that object's copy.
    memo = {id(value): None for value in vars(model).values() if is_pool(value)}
    copied = copy.deepcopy(model, memo)
    with torch.inference_mode(False):
        copied.float()
    for weight in copied.parameters():
        if type(weight) is FrozenHalfParameter:
            weight.__class__ = nn.Parameter  # type: ignore[assignment]
    return copied
