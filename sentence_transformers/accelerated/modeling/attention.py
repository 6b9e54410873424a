"""Attention within each text of a packed batch."""

from __future__ import annotations

from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .cpu.dropout import attention
from .features import spread

_SHORT = 40  # the most tokens of a text that counts as short
_NO_OPS = ("__getitem__", "to", "detach", "view_as", "contiguous")
_METADATA_QUERIES = ("__get__", "size", "dim", "is_floating_point", "is_complex", "__len__", "__hash__")


class Pattern(NamedTuple):
    """Which tokens of one text attend to each other."""

    causal: bool = False
    pairs: Tensor | None = None  # a mask or bias for the longest text, whose top left corner serves shorter ones
    from_length: int = 0  # shorter texts need no `pairs`

    @classmethod
    def of(cls, causal: bool, window: int | None, longest: int, device: torch.device) -> Pattern:
        """Follow transformers, where a causal window counts the token itself and a bidirectional one is a radius."""
        if window is None or longest <= (reach := window - causal) + 1:
            return cls(causal)
        everywhere = torch.ones(1, 1, longest, longest, dtype=torch.bool, device=device)
        return cls(causal, everywhere.triu_(-reach).tril_(0 if causal else reach), reach + 2)

    def options(self, length: int) -> dict[str, Any]:
        if self.pairs is None or length < self.from_length:
            return {"is_causal": self.causal}
        return {"attn_mask": self.pairs[..., :length, :length]}


class PackedMask(Tensor):
    """The attention mask of a packed batch, which takes over any attention call that it is passed to.

    The model is not changed, so other threads are safe. Any other use of the mask is an error, so no architecture
    can silently attend across texts. Activation checkpointing needs `safe_checkpointing`.
    """

    lengths: list[int]
    pattern: Pattern

    @classmethod
    def of(cls, lengths: list[int], causal: bool, device: torch.device, window: int | None = None) -> PackedMask:
        total = sum(lengths)
        mask = torch.ones((), dtype=torch.bool, device=device).expand(1, 1, total, total).as_subclass(cls)
        mask.lengths, mask.pattern = lengths, Pattern.of(causal, window, max(lengths), device)
        return mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if func is F.scaled_dot_product_attention and len(args) == 3:
            mask, _ = options.pop("attn_mask"), options.pop("is_causal", None)
            return packed_attention(args, mask.lengths, mask.pattern, **options)
        if name in _METADATA_QUERIES:
            return Tensor.__torch_function__(func, (), args, kwargs)
        if name in _NO_OPS:
            return args[0]
        raise TypeError(f"The model passes the attention mask of a packed batch to {name}.")


def packed_attention(inputs: tuple[Tensor, ...], lengths: list[int], pattern: Pattern, **options: Any) -> Tensor:
    """Attend within each text. The query, key, value and result are [1, heads, tokens, width]."""
    return (_on_cpu if inputs[0].is_cpu else _padded_again)(inputs, lengths, pattern, **options)


def _on_cpu(inputs: tuple[Tensor, ...], lengths: list[int], pattern: Pattern, **options: Any) -> Tensor:
    """Attend text by text. In training, pad the short texts, which come last: a call for each would cost more."""
    count = next((index for index in range(len(lengths), 0, -1) if lengths[index - 1] > _SHORT), 0)
    long, short = lengths[:count], lengths[count:]
    if len(set(short)) < 3 or not (options.get("dropout_p") or inputs[0].requires_grad):
        return _text_by_text(inputs, lengths, pattern, **options)
    if not long:
        return _padded_again(inputs, short, pattern, **options)
    first, last = zip(*(each.split([sum(long), sum(short)], dim=2) for each in inputs))
    outputs = _text_by_text(first, long, pattern, **options), _padded_again(last, short, pattern, **options)
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)


def _text_by_text(inputs: tuple[Tensor, ...], lengths: list[int], pattern: Pattern, **options: Any) -> Tensor:
    """Attend once for each run of texts of equal length."""
    runs = [(len(list(run)), length) for length, run in groupby(lengths)]
    chunks = (each.transpose(1, 2).squeeze(0).split([count * length for count, length in runs]) for each in inputs)
    outputs = []
    for run, *chunk in zip(runs, *chunks):
        query, key, value = (each.unflatten(0, run).transpose(1, 2) for each in chunk)
        outputs.append(attention(query, key, value, **pattern.options(run[1]), **options).transpose(1, 2).flatten(0, 1))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None].transpose(1, 2)


def _padded_again(inputs: tuple[Tensor, ...], lengths: list[int], pattern: Pattern, **options: Any) -> Tensor:
    """Pad the texts again and attend in one call, which on a GPU saves more than the padding costs."""
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    places = real.flatten().nonzero()[:, 0].to(inputs[0].device, non_blocking=True)
    padded = [spread([each.transpose(1, 2).squeeze(0)], [places], real.shape).transpose(1, 2) for each in inputs]
    options |= pattern.options(max(lengths))
    if not pattern.causal:  # else no real token reaches the padding, which comes after it
        keys, pairs = real[:, None, None].to(places.device, non_blocking=True), options.get("attn_mask")
        if pairs is None:
            options["attn_mask"] = keys
        elif pairs.is_floating_point():
            options["attn_mask"] = pairs.masked_fill(~keys, -torch.inf)
        else:  # a padding token must attend to something, or some kernels give NaN
            options["attn_mask"] = pairs & (keys | ~keys.mT)
    output = attention(*padded, **options).transpose(1, 2).flatten(0, 1)
    return output.index_select(0, places)[None].transpose(1, 2)
