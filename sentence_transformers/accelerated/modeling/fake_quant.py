"""Fake quantization (QAT): the int8 scheme, and layers that simulate it in torch with a gradient.

Each token is scaled on its own, so a text's vector does not depend on the others in its batch. Weights have one scale
for each output, and seven bits: without VNNI, x86 sums pairs of products in 16 bits, which eight would overflow.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .autocast import at_least_fp32

INPUT_STEPS = 127  # the largest integer of a quantized activation
WEIGHT_STEPS = 63  # the largest integer of a quantized weight
TINY = 1e-20  # the least scale, for rows of zeros
_disabled = ContextVar("fake_quant_disabled", default=False)


@contextmanager
def fake_quant_disabled() -> Iterator[None]:
    """Turn fake quantization off, for the exporter, which quantizes by itself, and for probes that compare outputs."""
    token = _disabled.set(True)
    try:
        yield
    finally:
        _disabled.reset(token)


def row_scales(values: Tensor, steps: int) -> Tensor:
    """Return each row's scale, in fp32 at least, so that quantizing never happens in too coarse a precision."""
    largest = values.detach().abs().amax(dim=-1, keepdim=True)
    return (at_least_fp32(largest) * (1 / steps)).clamp(min=TINY)


def quantize_to_steps(values: Tensor, scales: Tensor, steps: int) -> Tensor:
    """Round the values to integers from `-steps` to `steps`, in units of their scales."""
    return (values / scales).round().clamp(-steps, steps)


def simulate_quantization(values: Tensor, scales: Tensor, lowest: int, highest: int) -> Tensor:
    """Quantize and dequantize. Gradients pass straight through, and reach the scales as in learned step size (LSQ)."""
    exact = (values / scales).clamp(lowest - 0.499, highest + 0.499)
    rounded = exact + (exact.round() - exact).detach()
    return (rounded * scales).to(values.dtype)


class Int8Linear(nn.Linear):
    """A fake-quantized linear layer. Its `_scale` parameters are logarithms of factors on the absmax scales."""

    weight_scale: nn.Parameter
    input_scale: nn.Parameter

    def forward(self, input: Tensor) -> Tensor:
        if _disabled.get():
            return super().forward(input)
        weight_scales, factor = scales_of(self)
        input = simulate_quantization(input, row_scales(input, INPUT_STEPS) * factor, -INPUT_STEPS - 1, INPUT_STEPS)
        weight = self.weight.to(torch.promote_types(self.weight.dtype, input.dtype))  # a frozen one may be narrower
        return F.linear(input, simulate_quantization(weight, weight_scales, -WEIGHT_STEPS, WEIGHT_STEPS), self.bias)


class Int8Embedding(nn.Embedding):
    """A fake-quantized embedding table, with one scale for each row."""

    def forward(self, input: Tensor) -> Tensor:
        rows = super().forward(input)
        if _disabled.get():
            return rows
        return simulate_quantization(rows, row_scales(rows, INPUT_STEPS), -INPUT_STEPS, INPUT_STEPS)


def scales_of(layer: nn.Linear) -> tuple[Tensor, Tensor]:
    """Return the scales of the weight's rows, and the factor on the input's scales."""
    scales = row_scales(layer.weight, WEIGHT_STEPS)
    if isinstance(layer, Int8Linear):
        return scales * layer.weight_scale.exp()[:, None], layer.input_scale.exp()
    return scales, scales.new_ones(())


def simulates_int8(model: nn.Module) -> bool:
    """Whether the model has fake-quantized layers."""
    return any(isinstance(module, Int8Linear) for module in model.modules())
