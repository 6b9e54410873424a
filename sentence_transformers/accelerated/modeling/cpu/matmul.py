"""Matmul on the faster of torch's two CPU libraries.

MKL, torch's default, uses no AVX-512 on AMD's processors, where oneDNN does. The choice follows from the processor
and not from a timing, because the two round differently and a resumed run must repeat every bit.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ...utils.compat.torch_ops import onednn_linear
from ...utils.switches import speedups_enabled

_FEWEST_MULTIPLICATIONS = 1 << 23  # oneDNN prepares a kernel for each new shape
ROW_MULTIPLE = 32  # it also keeps each, in about 0.25 MB, so inference gives it few shapes


@cache
def prefers_onednn() -> bool:
    """Whether this is an AMD processor with AVX-512, on which torch has both libraries."""
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    is_amd = "AMD" in str(capabilities.get("cpu_name"))
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_amd and has_avx512 and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def _wants_bf16_products() -> bool:
    """Whether the user lets fp32 products run in bf16. torch's own functions then know best what to do."""
    setting = getattr(torch.backends.mkldnn, "matmul", None)
    if setting is None:  # before torch 2.9
        return torch.get_float32_matmul_precision() == "medium"
    return setting.fp32_precision == "bf16"


def _suits_onednn(left: Tensor, right: Tensor, columns: int) -> bool:
    return (
        prefers_onednn()
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and not _wants_bf16_products()
        and all(type(each) in (Tensor, nn.Parameter) and each.is_cpu for each in (left, right))
        and left.dtype == right.dtype == torch.float32
        and left.numel() * columns >= _FEWEST_MULTIPLICATIONS
        and speedups_enabled()
    )


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right` for matrices, without a gradient."""
    if _suits_onednn(left, right, right.shape[1]):
        return onednn_linear(left, right.T, None)
    return left @ right


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` and its gradient, on oneDNN where that is faster."""
    if weight.ndim == 2 and _suits_onednn(input, weight, len(weight)):
        rows = input.reshape(-1, input.shape[-1])
        return _Linear.apply(rows, weight, bias).view(*input.shape[:-1], -1)
    return F.linear(input, weight, bias)


def fused_linear(layer: nn.Module, input: Tensor, gelu: bool = False, residual: Tensor | None = None) -> Tensor:
    """Apply a linear layer, and then either GELU or a residual connection.

    In inference on an unmodified `nn.Linear`, the second step allocates no new tensor.
    """
    promotes = residual is not None and residual.dtype != input.dtype
    if (
        type(layer) is not nn.Linear
        or promotes
        or torch.is_grad_enabled()
        or torch.is_autocast_enabled(input.device.type)
    ):
        output = layer(input)
        if gelu:
            return F.gelu(output)
        return output if residual is None else output + residual
    if _suits_onednn(input, layer.weight, layer.out_features):
        return onednn_linear(input, layer.weight, layer.bias, gelu, residual)
    output = F.linear(input, layer.weight, layer.bias)
    if gelu:
        return torch.ops.aten.gelu_(output)
    return output if residual is None else output.add_(residual)


class _Linear(torch.autograd.Function):
    """A linear layer on oneDNN, whose kernel has no gradient of its own."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        trains_weight = ctx.needs_input_grad[1]
        ctx.save_for_backward(rows if trains_weight else None, weight)
        return onednn_linear(rows, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        needs_rows, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            matmul(gradient, weight) if needs_rows else None,
            matmul(gradient.T, rows) if needs_weight else None,
            gradient.sum(dim=0) if needs_bias else None,
        )
