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

from ...utils.compat import onednn_linear
from ...utils.switches import speedups_enabled

_FEWEST_MULTIPLICATIONS = 1 << 23  # oneDNN prepares a kernel for each new shape
ROW_MULTIPLE = 32  # it also keeps each, in about 0.25 MB, so inference gives it few shapes


@cache
def prefers_onednn() -> bool:
    cpu: Any = getattr(torch.cpu, "get_capabilities", dict)()
    on_amd = "AMD" in str(cpu.get("cpu_name")) and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return on_amd and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def _wants_bf16_products() -> bool:
    """Whether the user lets fp32 products run in bf16. torch's own functions then know best what to do."""
    if (setting := getattr(torch.backends.mkldnn, "matmul", None)) is None:  # before torch 2.9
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
    return onednn_linear(left, right.T, None) if _suits_onednn(left, right, right.shape[1]) else left @ right


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim == 2 and _suits_onednn(input, weight, len(weight)):
        return _Linear.apply(input.reshape(-1, input.shape[-1]), weight, bias).view(*input.shape[:-1], -1)
    return F.linear(input, weight, bias)


def fused_linear(layer: Any, input: Tensor, gelu: bool = False, residual: Tensor | None = None) -> Tensor:
    """Apply a linear layer, and then GELU or a residual. For inference on a plain layer, with no new tensor for it."""
    promotes = residual is not None and residual.dtype != input.dtype
    if (
        type(layer) is not nn.Linear
        or promotes
        or torch.is_grad_enabled()
        or torch.is_autocast_enabled(input.device.type)
    ):
        output = layer(input)
        return F.gelu(output) if gelu else output if residual is None else output + residual
    if _suits_onednn(input, layer.weight, layer.out_features):
        return onednn_linear(input, layer.weight, layer.bias, gelu, residual)
    output = F.linear(input, layer.weight, layer.bias)
    return torch.ops.aten.gelu_(output) if gelu else output if residual is None else output.add_(residual)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return onednn_linear(rows, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            matmul(gradient, weight) if wanted[0] else None,
            matmul(gradient.T, rows) if wanted[1] else None,
            gradient.sum(dim=0) if wanted[2] else None,
        )
