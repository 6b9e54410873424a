"""Matrix products."""

from __future__ import annotations

from torch import Tensor


def product(left: Tensor, right: Tensor) -> Tensor:
    return left @ right
