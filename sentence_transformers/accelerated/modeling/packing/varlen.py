"""Variable-length attention kernels for GPUs, each compared with plain attention before its first use."""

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
from ...utils.compat import efficient_attention, flash_attention
from ...utils.logging import logger

MOST_TEXTS = 65_535  # CUDA's limit for the dimension of the grid that counts them
_REACH, _DROPOUT = 3, 0.25  # in the check


class Texts(NamedTuple):
    """Where the texts of a packed batch begin, and which of a text's tokens attend to each other."""

    offsets: Tensor  # int32, with the end of the last text
    longest: int
    causal: bool
    reach: int | None  # how far a sliding window lets a token see


Kernel = Callable[[Tensor, Tensor, Tensor, Texts, float, "float | None"], Tensor]  # on [tokens, heads, width]


class Use(NamedTuple):
    """What a kernel is checked for."""

    device: torch.device
    dtype: torch.dtype
    width: int  # of a head
    group: int  # the query heads for each key head
    causal: bool
    slides: bool
    drops: bool
    learns: bool
    compiles: bool = False


class _WrongDropoutError(Exception):
    pass


def _window(texts: Texts) -> tuple[int, int]:
    reach = -1 if texts.reach is None else texts.reach
    return reach, 0 if texts.causal else reach


def _flash(query: Tensor, key: Tensor, value: Tensor, texts: Texts, p: float, scale: float | None) -> Tensor:
    """The kernel behind `varlen_attn`. Called directly, it takes dropout and costs the host less."""
    return flash_attention(query, key, value, texts.offsets, texts.longest, p, texts.causal, scale, _window(texts))


def _varlen_attn(query: Tensor, key: Tensor, value: Tensor, texts: Texts, p: float, scale: float | None) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"enable_gqa": True} if query.shape[1] != key.shape[1] else {}
    sizes = texts.offsets, texts.offsets, texts.longest, texts.longest
    output: Any = varlen_attn(query, key, value, *sizes, scale=scale, window_size=_window(texts), **options)
    return output


def _memory_efficient(query: Tensor, key: Tensor, value: Tensor, texts: Texts, p: float, scale: float | None) -> Tensor:
    return efficient_attention(query, key, value, texts.offsets, texts.longest, texts.causal, scale)


def _candidates(use: Use, flash: bool, efficient: bool) -> list[Kernel]:
    half = use.dtype in (torch.float16, torch.bfloat16)
    flash = flash and half and use.width <= 256 and _is_supported(use, torch.backends.cuda.can_use_flash_attention)
    # The compiler cannot trace this kernel's backward pass: torch's meta function for it lacks an argument.
    efficient = efficient and (half or use.dtype == torch.float32) and not use.compiles
    efficient = efficient and _is_supported(use, torch.backends.cuda.can_use_efficient_attention)
    suits: dict[Kernel, bool] = {
        _flash: flash,
        _varlen_attn: flash and not use.drops,
        _memory_efficient: efficient and not (use.slides or use.drops or use.group > 1),
    }
    return [kernel for kernel in suits if suits[kernel] and use.width % 8 == 0]


def _is_supported(use: Use, can_use: Callable[[Any], bool]) -> bool:
    """Ask torch, which knows what its build and each NVIDIA or AMD GPU can run. A T4 or V100 has no FlashAttention."""
    if use.device.type != "cuda":
        return True
    with torch.inference_mode(False), torch.enable_grad():
        sample = torch.empty(1, 2, 8, use.width, dtype=use.dtype, device=use.device, requires_grad=use.learns)
        dropout = _DROPOUT if use.drops else 0.0
        return can_use(torch.backends.cuda.SDPAParams(sample, sample, sample, None, dropout, use.causal, False))


def kernel_for(use: Use) -> Kernel | None:
    """Return the first kernel that gives plain attention's output and gradients on this device, if any.

    A back end that the user has turned off, as with `sdpa_kernel`, is passed over.
    """
    return checked_kernel(use, torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled())


@cache
def checked_kernel(use: Use, flash: bool, efficient: bool) -> Kernel | None:
    problems, chosen = [], None
    for kernel in _candidates(use, flash, efficient):
        try:
            with _apart_from_the_model(use.device):
                error = _error(kernel, use)
        except _WrongDropoutError:
            problems.append(f"{kernel.__name__[1:]}'s dropout does not draw independently at the given rate")
            continue
        except Exception as failure:
            if is_out_of_memory(failure):
                raise
            logger.debug(f"{use.device} has no {kernel.__name__[1:]} kernel for {use.dtype}: {failure}")
            continue
        if error <= max(2e-3, 6 * torch.finfo(use.dtype).eps):
            chosen = kernel
            break
        problems.append(f"{kernel.__name__[1:]} is off by {error:.1%}")
    if problems:
        way = "padded attention" if chosen is None else chosen.__name__[1:]
        _warn_once(f"Packed batches in {use.dtype} on {use.device.type} use {way}: {'; '.join(problems)}.")
    return chosen


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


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


def _error(kernel: Kernel, use: Use) -> float:
    """Return the largest relative error of the output and the gradients, against fp32 on the CPU."""
    errors = _errors(kernel, use, [150, 3, 1, 70], 0.0)
    if use.drops:
        errors += _errors(kernel, use, [min(32, use.width)] * 8, _DROPOUT)
    return float(torch.tensor(errors, dtype=torch.float64, device="cpu").nan_to_num(torch.inf).max())


def _errors(kernel: Kernel, use: Use, lengths: list[int], p: float) -> list[float]:
    draws, count, heads = torch.Generator().manual_seed(0), sum(lengths), 2 * use.group
    drawn = (torch.randn(count, each, use.width, generator=draws, device="cpu") for each in (heads, 2, 2, heads))
    *inputs, gradient = (each.to(use.dtype) for each in drawn)
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=use.device)
    texts, scale = Texts(offsets, max(lengths), use.causal, _REACH if use.slides else None), 0.7 * use.width**-0.5
    theirs = [each.to(use.device).requires_grad_(use.learns) for each in inputs]
    kept = _kept_by_dropout(kernel, theirs, texts, p) if p else None
    found = [kernel(theirs[0], theirs[1], theirs[2], texts, p, scale)]
    ours = [each.detach().float().requires_grad_() for each in inputs]
    expected = [_plain(ours, lengths, texts, scale, kept)]
    if use.learns:
        found += torch.autograd.grad(found[0], theirs, gradient.to(use.device))
        expected += torch.autograd.grad(expected[0], ours, gradient.float())
    return [
        float((one.detach().cpu() - other).norm().detach() / other.norm().detach())
        for one, other in zip(found, expected)
    ]


def _kept_by_dropout(kernel: Kernel, inputs: list[Tensor], texts: Texts, p: float) -> Tensor:
    """Return the factors [tokens, heads, place in the text] that the kernel's next call will put on its weights."""
    (query, key, value), size, device = inputs, texts.longest, inputs[0].device
    places = F.one_hot(torch.arange(len(value), device="cpu") % size, value.shape[2])[:, None].expand(value.shape)

    def weights(p: float) -> Tensor:
        with torch.random.fork_rng([device], device_type=device.type), torch.no_grad():
            return kernel(query * 0, key, places.to(value).contiguous(), texts, p, None).cpu()[..., :size] != 0

    kept, visible = weights(p), weights(0.0)
    first, *others = kept.split(size)
    if abs(float(kept[visible].float().mean()) - (1 - p)) > 0.1 or any(first.equal(other) for other in others):
        raise _WrongDropoutError
    return kept / (1 - p)


def _plain(inputs: list[Tensor], lengths: list[int], texts: Texts, scale: float, kept: Tensor | None) -> Tensor:
    outputs, group = [], inputs[0].shape[1] // inputs[1].shape[1]
    for start, length in zip(accumulate([0, *lengths]), lengths):
        query, key, value = (each[start : start + length].transpose(0, 1) for each in inputs)
        reach = length if texts.reach is None else texts.reach
        sees = (
            torch.ones(length, length, dtype=torch.bool, device="cpu").triu(-reach).tril(0 if texts.causal else reach)
        )
        weights = (scale * query @ key.repeat_interleave(group, 0).mT).masked_fill(~sees, -torch.inf).softmax(dim=-1)
        weights = weights if kept is None else weights * kept[start : start + length].transpose(0, 1)
        outputs.append((weights @ value.repeat_interleave(group, 0)).transpose(0, 1))
    return torch.cat(outputs)
