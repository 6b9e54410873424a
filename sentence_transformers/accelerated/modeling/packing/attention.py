"""Attention within each text of a packed batch."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..cpu.dropout import attention
from ..features import sent, spread
from .varlen import MOST_TEXTS, Texts, Use, kernel_for

_SHORT = 40  # the most tokens of a text that counts as short
_NO_OPS = ("__getitem__", "to", "detach", "view_as", "contiguous")
_METADATA_QUERIES = ("__get__", "size", "dim", "is_floating_point", "is_complex", "__len__", "__hash__")


class Lengths(list[int]):
    """The lengths of a packed batch's texts, and what all layers need of them on the device."""

    def __init__(self, lengths: Iterable[int], device: torch.device) -> None:
        super().__init__(lengths)
        self.device, self.longest = device, max(self)

    @cached_property
    def offsets(self) -> Tensor:
        return sent(torch.tensor([0, *accumulate(self)], dtype=torch.int32, device="cpu"), self.device)

    @cached_property
    def padding(self) -> tuple[Tensor, Tensor]:
        """Which places of the padded batch hold a token, as a mask and as flat indices."""
        real = torch.arange(self.longest, device="cpu") < torch.tensor(self, device="cpu")[:, None]
        return sent(real, self.device), sent(real.flatten().nonzero()[:, 0], self.device)

    @cached_property
    def halves(self) -> tuple[Lengths, Lengths] | None:
        """The texts before and after the cut that saves most padding, as between passages and queries, if much."""
        lengths, counts = np.array(self), np.arange(1, len(self))
        before, after = np.maximum.accumulate(lengths)[:-1], np.maximum.accumulate(lengths[::-1])[::-1][1:]
        pairs = counts * before**2 + counts[::-1] * after**2
        if not len(pairs) or pairs.min() > 0.7 * len(self) * self.longest**2:
            return None
        cut = int(pairs.argmin()) + 1
        return Lengths(self[:cut], self.device), Lengths(self[cut:], self.device)


class Pattern(NamedTuple):
    """Which tokens of one text attend to each other."""

    causal: bool = False
    pairs: Tensor | None = None  # a mask or bias for the longest text, whose top left corner serves shorter ones
    from_length: int = 0  # shorter texts need no `pairs`
    reach: int | None = None  # how far a sliding window lets a token see

    @classmethod
    def of(cls, causal: bool, window: int | None, longest: int, device: torch.device) -> Pattern:
        """Follow transformers, where a causal window counts the token itself and a bidirectional one is a radius."""
        if window is None:
            return cls(causal)
        if longest <= (reach := window - causal) + 1:
            return cls(causal, reach=reach)
        everywhere = torch.ones(1, 1, longest, longest, dtype=torch.bool, device=device)
        return cls(causal, everywhere.triu_(-reach).tril_(0 if causal else reach), reach + 2, reach)

    def options(self, length: int) -> dict[str, Any]:
        if self.pairs is None or length < self.from_length:
            return {"is_causal": self.causal}
        return {"attn_mask": self.pairs[..., :length, :length]}


class PackedMask(Tensor):
    """The attention mask of a packed batch, which takes over any attention call that it is passed to.

    The model is not changed, so other threads are safe. Any other use of the mask is an error, so no architecture
    can silently attend across texts. Activation checkpointing needs `safe_checkpointing`.
    """

    lengths: Lengths
    pattern: Pattern

    @classmethod
    def of(cls, lengths: list[int], causal: bool, device: torch.device, window: int | None = None) -> PackedMask:
        total = sum(lengths)
        mask = torch.ones((), dtype=torch.bool, device=device).expand(1, 1, total, total).as_subclass(cls)
        mask.lengths = lengths if isinstance(lengths, Lengths) else Lengths(lengths, device)
        mask.pattern = Pattern.of(causal, window, mask.lengths.longest, device)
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


def packed_attention(inputs: tuple[Tensor, ...], lengths: Lengths, pattern: Pattern, **options: Any) -> Tensor:
    """Attend within each text. The query, key, value and result are [1, heads, tokens, width]."""
    if inputs[0].is_cpu:
        return _on_cpu(inputs, lengths, pattern, **options)
    if (
        output := _by_kernel(inputs, lengths, pattern, options.get("dropout_p", 0.0), options.get("scale"))
    ) is not None:
        return output
    if lengths.halves is None:
        return padded_again(inputs, lengths, pattern, **options)
    parts = zip(*(each.split(list(map(sum, lengths.halves)), dim=2) for each in inputs))
    return _joined([padded_again(part, own, pattern, **options) for part, own in zip(parts, lengths.halves)])


def attention_dtype(values: Tensor) -> torch.dtype:
    """Return the type in which attention on these values is computed."""
    kind = values.device.type
    casts = torch.is_autocast_enabled(kind) and values.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if casts else values.dtype


def _by_kernel(
    inputs: tuple[Tensor, ...], lengths: Lengths, pattern: Pattern, p: float, scale: float | None
) -> Tensor | None:
    if (pattern.pairs is not None and pattern.reach is None) or lengths.longest < 2 or len(lengths) > MOST_TEXTS:
        return None  # no kernel takes a bias
    (_, heads, _, width), dtype = inputs[0].shape, attention_dtype(inputs[0])
    reach = None if pattern.pairs is None else pattern.reach
    # A pass with dropout may be replayed with gradients, and must then get the same kernel and so the same mask.
    learns = p > 0 or (torch.is_grad_enabled() and any(each.requires_grad for each in inputs))
    use = Use(
        lengths.device, dtype, width, heads // inputs[1].shape[1], pattern.causal, reach is not None, p > 0, learns
    )
    if (kernel := kernel_for(use)) is None:
        return None
    query, key, value = (each.squeeze(0).transpose(0, 1).to(dtype) for each in inputs)
    texts = Texts(lengths.offsets, lengths.longest, pattern.causal, reach)
    return kernel(query, key, value, texts, p, scale).transpose(0, 1)[None]


def _joined(outputs: Iterable[Tensor]) -> Tensor:
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)


def _on_cpu(inputs: tuple[Tensor, ...], lengths: list[int], pattern: Pattern, **options: Any) -> Tensor:
    """Attend text by text. In training, pad the short texts, which come last: a call for each would cost more."""
    count = next((index for index in range(len(lengths), 0, -1) if lengths[index - 1] > _SHORT), 0)
    long, short = lengths[:count], lengths[count:]
    if len(set(short)) < 3 or not (options.get("dropout_p") or inputs[0].requires_grad):
        return _text_by_text(inputs, lengths, pattern, **options)
    short = Lengths(short, inputs[0].device)
    if not long:
        return padded_again(inputs, short, pattern, **options)
    first, last = zip(*(each.split([sum(long), sum(short)], dim=2) for each in inputs))
    return _joined([_text_by_text(first, long, pattern, **options), padded_again(last, short, pattern, **options)])


def _text_by_text(inputs: tuple[Tensor, ...], lengths: list[int], pattern: Pattern, **options: Any) -> Tensor:
    """Attend once for each run of texts of equal length."""
    runs = [(len(list(run)), length) for length, run in groupby(lengths)]
    chunks = (each.transpose(1, 2).squeeze(0).split([count * length for count, length in runs]) for each in inputs)
    outputs = []
    for run, *chunk in zip(runs, *chunks):
        query, key, value = (each.unflatten(0, run).transpose(1, 2) for each in chunk)
        outputs.append(attention(query, key, value, **pattern.options(run[1]), **options).transpose(1, 2).flatten(0, 1))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None].transpose(1, 2)


def padded_again(inputs: tuple[Tensor, ...], lengths: Lengths, pattern: Pattern, **options: Any) -> Tensor:
    """Pad the texts again and attend in one call."""
    real, places = lengths.padding
    padded = [spread([each.transpose(1, 2).squeeze(0)], [places], real.shape).transpose(1, 2) for each in inputs]
    options |= pattern.options(lengths.longest)
    if not pattern.causal:  # else no real token reaches the padding, which comes after it
        keys, pairs = real[:, None, None], options.get("attn_mask")
        if pairs is None:
            options["attn_mask"] = keys
        elif pairs.is_floating_point():
            options["attn_mask"] = pairs.masked_fill(~keys, -torch.inf)
        else:  # a padding token must attend to something, or some kernels give NaN
            options["attn_mask"] = pairs & (keys | ~keys.mT)
    output = attention(*padded, **options).transpose(1, 2).flatten(0, 1)
    return output.index_select(0, places)[None].transpose(1, 2)
