"""Variable-length attention kernels for GPUs, each compared with a reference on the CPU before its first use."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...utils.checks import is_out_of_memory
from ...utils.compat.torch_ops import efficient_attention, flash_attention
from ...utils.logging import logger
from ..probe import warn_once

MOST_TEXTS = 65_535  # CUDA's limit for the dimension of the grid that counts them
_REACH = 3  # of the sliding window in the check
_DROPOUT = 0.25  # in the check


class PackedTexts(NamedTuple):
    """Where the texts of a packed batch begin, and which of a text's tokens attend to each other."""

    offsets: Tensor  # int32, with the end of the last text
    longest: int
    causal: bool
    reach: int | None  # how far a sliding window lets a token see


# The arguments are the query, key and value as [tokens, heads, width], the texts, the dropout rate and the scale.
Kernel = Callable[[Tensor, Tensor, Tensor, PackedTexts, float, float | None], Tensor]


class AttentionSpec(NamedTuple):
    """The kind of attention that a kernel is chosen and checked for."""

    device: torch.device
    dtype: torch.dtype
    width: int  # of a head
    group: int  # the query heads for each key head
    causal: bool
    slides: bool  # has a sliding window
    drops: bool  # has dropout
    learns: bool  # needs gradients
    compiles: bool = False  # runs under `torch.compile`


class _WrongDropoutError(Exception):
    """A kernel's dropout has the wrong rate, or the same mask for several texts."""


def _window(texts: PackedTexts) -> tuple[int, int]:
    """Return how far a token sees to its left and to its right, with -1 for no limit."""
    reach = -1 if texts.reach is None else texts.reach
    return reach, 0 if texts.causal else reach


def _flash(query: Tensor, key: Tensor, value: Tensor, texts: PackedTexts, p: float, scale: float | None) -> Tensor:
    """Call the kernel behind `varlen_attn` directly. It then takes dropout, and costs the host less."""
    return flash_attention(query, key, value, texts.offsets, texts.longest, p, texts.causal, scale, _window(texts))


def _varlen_attn(
    query: Tensor, key: Tensor, value: Tensor, texts: PackedTexts, p: float, scale: float | None
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"enable_gqa": True} if query.shape[1] != key.shape[1] else {}
    sizes = (texts.offsets, texts.offsets, texts.longest, texts.longest)  # of the queries and of the keys
    output = varlen_attn(query, key, value, *sizes, scale=scale, window_size=_window(texts), **options)
    assert isinstance(output, Tensor)
    return output


def _memory_efficient(
    query: Tensor, key: Tensor, value: Tensor, texts: PackedTexts, p: float, scale: float | None
) -> Tensor:
    return efficient_attention(query, key, value, texts.offsets, texts.longest, texts.causal, scale)


def _candidates(spec: AttentionSpec, flash_enabled: bool, efficient_enabled: bool) -> list[Kernel]:
    """Return the kernels that should be able to compute this attention, the fastest first."""
    if spec.width % 8 != 0:
        return []
    kernels: list[Kernel] = []
    is_half = spec.dtype in (torch.float16, torch.bfloat16)
    suits_flash = flash_enabled and is_half and spec.width <= 256
    if suits_flash and _is_supported(spec, torch.backends.cuda.can_use_flash_attention):
        kernels.append(_flash)
        if not spec.drops:
            kernels.append(_varlen_attn)

    # The compiler cannot trace this kernel's backward pass: torch's meta function for it lacks an argument.
    suits_efficient = efficient_enabled and (is_half or spec.dtype == torch.float32) and not spec.compiles
    is_basic = not spec.slides and not spec.drops and spec.group <= 1
    if suits_efficient and is_basic and _is_supported(spec, torch.backends.cuda.can_use_efficient_attention):
        kernels.append(_memory_efficient)
    return kernels


def _is_supported(spec: AttentionSpec, can_use: Callable[[torch.backends.cuda.SDPAParams], bool]) -> bool:
    """Ask torch, which knows what its build and each NVIDIA or AMD GPU can run. A T4 or V100 has no FlashAttention."""
    if spec.device.type != "cuda":
        return True
    with torch.inference_mode(False), torch.enable_grad():
        sample = torch.empty(1, 2, 8, spec.width, dtype=spec.dtype, device=spec.device, requires_grad=spec.learns)
        dropout = _DROPOUT if spec.drops else 0.0
        return can_use(torch.backends.cuda.SDPAParams(sample, sample, sample, None, dropout, spec.causal, False))


def kernel_for(spec: AttentionSpec) -> Kernel | None:
    """Return the first kernel that gives the reference's output and gradients on this device, if any.

    A back end that the user has turned off, as with `sdpa_kernel`, is passed over.
    """
    return checked_kernel(
        spec, torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled()
    )


@cache
def checked_kernel(spec: AttentionSpec, flash_enabled: bool, efficient_enabled: bool) -> Kernel | None:
    """Check the candidates once, and warn of each that runs but is wrong."""
    problems = []
    chosen = None
    for kernel in _candidates(spec, flash_enabled, efficient_enabled):
        try:
            with _apart_from_the_model(spec.device):
                error = _largest_error(kernel, spec)
        except _WrongDropoutError:
            problems.append(f"{_name_of(kernel)}'s dropout does not draw independently at the given rate")
            continue
        except Exception as failure:
            if is_out_of_memory(failure):
                raise
            logger.debug(f"{spec.device} has no {_name_of(kernel)} kernel for {spec.dtype}: {failure}")
            continue
        if error <= max(2e-3, 6 * torch.finfo(spec.dtype).eps):
            chosen = kernel
            break
        problems.append(f"{_name_of(kernel)} is off by {error:.1%}")
    if problems:
        way = "padded attention" if chosen is None else _name_of(chosen)
        warn_once(f"Packed batches in {spec.dtype} on {spec.device.type} use {way}: {'; '.join(problems)}.")
    return chosen


def _name_of(kernel: Kernel) -> str:
    return kernel.__name__.removeprefix("_")


@contextmanager
def _apart_from_the_model(device: torch.device) -> Iterator[None]:
    """Leave no trace in the forward pass that is under way: neither random draws nor saved tensors."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autocast("cpu", enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        torch.random.fork_rng([device], device_type=device.type),
    ):
        yield


def _largest_error(kernel: Kernel, spec: AttentionSpec) -> float:
    """Return the largest relative error of the output and the gradients, against fp32 on the CPU."""
    errors = _relative_errors(kernel, spec, lengths=[150, 3, 1, 70], p=0.0)
    if spec.drops:
        errors += _relative_errors(kernel, spec, lengths=[min(32, spec.width)] * 8, p=_DROPOUT)
    return float(torch.tensor(errors, dtype=torch.float64, device="cpu").nan_to_num(torch.inf).max())


def _relative_errors(kernel: Kernel, spec: AttentionSpec, lengths: list[int], p: float) -> list[float]:
    """Run the kernel and the reference on random texts of these lengths, and compare the output and each gradient."""
    generator = torch.Generator().manual_seed(0)

    def draw(heads: int) -> Tensor:
        return torch.randn(sum(lengths), heads, spec.width, generator=generator, device="cpu").to(spec.dtype)

    key_heads = 2
    query_heads = key_heads * spec.group
    inputs = [draw(query_heads), draw(key_heads), draw(key_heads)]
    output_gradient = draw(query_heads)
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=spec.device)
    texts = PackedTexts(offsets, max(lengths), spec.causal, _REACH if spec.slides else None)
    scale = 0.7 * spec.width**-0.5  # not the default, which a kernel that ignores it would use

    kernel_inputs = [each.to(spec.device).requires_grad_(spec.learns) for each in inputs]
    dropout_factors = _read_dropout_factors(kernel, kernel_inputs, texts, p) if p else None
    query, key, value = kernel_inputs
    found = [kernel(query, key, value, texts, p, scale)]
    reference_inputs = [each.detach().float().requires_grad_() for each in inputs]
    expected = [_reference_attention(reference_inputs, lengths, texts, scale, dropout_factors)]
    if spec.learns:
        found += torch.autograd.grad(found[0], kernel_inputs, output_gradient.to(spec.device))
        expected += torch.autograd.grad(expected[0], reference_inputs, output_gradient.float())
    return [_relative_error(one.detach().cpu(), other.detach()) for one, other in zip(found, expected)]


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def _read_dropout_factors(kernel: Kernel, inputs: list[Tensor], texts: PackedTexts, p: float) -> Tensor:
    """Return the factors [tokens, heads, place in the text] that the kernel's next call will put on its weights.

    All texts have one length. With each token's place in its text as its value, the kernel outputs its weights.
    """
    query, key, value = inputs
    length = texts.longest
    places = torch.arange(len(value), device="cpu") % length
    one_hot_places = F.one_hot(places, value.shape[2])[:, None].expand(value.shape)

    def nonzero_weights(rate: float) -> Tensor:
        with torch.random.fork_rng([query.device], device_type=query.device.type), torch.no_grad():
            weights = kernel(query * 0, key, one_hot_places.to(value).contiguous(), texts, rate, None)
            return weights.cpu()[..., :length] != 0

    kept = nonzero_weights(p)
    visible = nonzero_weights(0.0)
    kept_share = float(kept[visible].float().mean())
    first_text, *other_texts = kept.split(length)
    if abs(kept_share - (1 - p)) > 0.1 or any(first_text.equal(other) for other in other_texts):
        raise _WrongDropoutError
    return kept / (1 - p)


def _reference_attention(
    inputs: list[Tensor], lengths: list[int], texts: PackedTexts, scale: float, dropout_factors: Tensor | None
) -> Tensor:
    """Compute attention by its formula, text by text."""
    group = inputs[0].shape[1] // inputs[1].shape[1]
    outputs = []
    start = 0
    for length in lengths:
        tokens = slice(start, start + length)
        query, key, value = (each[tokens].transpose(0, 1) for each in inputs)
        reach = length if texts.reach is None else texts.reach
        all_pairs = torch.ones(length, length, dtype=torch.bool, device="cpu")
        mask = all_pairs.triu(-reach).tril(0 if texts.causal else reach)
        scores = scale * query @ key.repeat_interleave(group, 0).mT
        weights = scores.masked_fill(~mask, -torch.inf).softmax(dim=-1)
        if dropout_factors is not None:
            weights = weights * dropout_factors[tokens].transpose(0, 1)
        outputs.append((weights @ value.repeat_interleave(group, 0)).transpose(0, 1))
        start += length
    return torch.cat(outputs)
