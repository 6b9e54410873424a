"""Attention within each text of a packed batch."""

from __future__ import annotations

from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .cpu.dropout import attention

_SHORT = 40  # the most tokens of a text that counts as short
_NO_OPS = ("__getitem__", "to", "detach", "view_as", "contiguous")
_METADATA_QUERIES = ("__get__", "size", "dim", "is_floating_point", "is_complex", "__len__", "__hash__")


class PackedMask(Tensor):
    """The attention mask of a packed batch, which takes over any attention call that it is passed to.

    The model is not changed, so other threads are safe. Any other use of the mask is an error, so no architecture
    can silently attend across texts. Activation checkpointing needs `safe_checkpointing`.
    """

    lengths: list[int]
    causal: bool

    @classmethod
    def of(cls, lengths: list[int], causal: bool, device: torch.device) -> PackedMask:
        total = sum(lengths)
        mask = torch.ones((), dtype=torch.bool, device=device).expand(1, 1, total, total).as_subclass(cls)
        mask.lengths, mask.causal = lengths, causal
        return mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if func is F.scaled_dot_product_attention and len(args) == 3:
            mask = options.pop("attn_mask")
            attend = _on_cpu if args[0].is_cpu else _padded_again
            return attend(args, mask.lengths, **{**options, "is_causal": mask.causal})
        if name in _METADATA_QUERIES:
            return Tensor.__torch_function__(func, (), args, kwargs)
        if name in _NO_OPS:
            return args[0]
        raise TypeError(f"The model passes the attention mask of a packed batch to {name}.")


def _on_cpu(inputs: tuple[Tensor, ...], lengths: list[int], **options: Any) -> Tensor:
    """Attend text by text. In training, pad the short texts, which come last: a call for each would cost more."""
    count = next((index for index in range(len(lengths), 0, -1) if lengths[index - 1] > _SHORT), 0)
    long, short = lengths[:count], lengths[count:]
    if len(set(short)) < 3 or not (options.get("dropout_p") or inputs[0].requires_grad):
        return _text_by_text(inputs, lengths, **options)
    if not long:
        return _padded_again(inputs, short, **options)
    first, last = zip(*(each.split([sum(long), sum(short)], dim=2) for each in inputs))
    outputs = _text_by_text(first, long, **options), _padded_again(last, short, **options)
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)


def _text_by_text(inputs: tuple[Tensor, ...], lengths: list[int], **options: Any) -> Tensor:
    """Attend once for each run of texts of equal length. Inputs and result are [1, heads, tokens, width]."""
    runs = [(len(list(run)), length) for length, run in groupby(lengths)]
    chunks = (each.transpose(1, 2).squeeze(0).split([count * length for count, length in runs]) for each in inputs)
    outputs = [
        attention(*(each.unflatten(0, run).transpose(1, 2) for each in chunk), **options).transpose(1, 2).flatten(0, 1)
        for run, *chunk in zip(runs, *chunks)
    ]
    return torch.cat(outputs)[None].transpose(1, 2)


def _padded_again(inputs: tuple[Tensor, ...], lengths: list[int], **options: Any) -> Tensor:
    """Pad the texts again and attend in one call, which on a GPU saves more than the padding costs."""
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    places = real.flatten().nonzero()[:, 0].to(inputs[0].device, non_blocking=True)
    padded = [spread(each.transpose(1, 2).squeeze(0), places, real.shape).transpose(1, 2) for each in inputs]
    mask = None if options["is_causal"] else real[:, None, None].to(places.device, non_blocking=True)
    output = attention(*padded, attn_mask=mask, **options).transpose(1, 2).flatten(0, 1)
    return output.index_select(0, places)[None].transpose(1, 2)


def spread(tokens: Tensor, places: Tensor, shape: torch.Size) -> Tensor:
    return tokens.new_zeros(shape.numel(), *tokens.shape[1:]).index_copy_(0, places, tokens).unflatten(0, shape)
