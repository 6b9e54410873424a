"""Tokenised batches: what travels with a column of texts, and how to take rows out of one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..utils.compat.torch_ops import count_in_place_changes

Features = dict[str, Any]  # what `preprocess` returns: mostly tensors, but an input module may add anything
_ORIGINAL = "original_on_host"
_FLAT_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "position_ids")


class Column(Features):
    """The features of one column of a batch. What the model must not see is kept in attributes."""

    rows: Tensor | None = None  # which rows of the batch have a text in this column; None for all
    text_ids: Tensor | None = None  # equal for equal texts, on every rank
    texts: list[Any] | None = None
    prompt: str | None = None
    is_query = False  # the first column, which takes a Router's query route
    cut_from: tuple[list[Any], list[int]] | None = None  # the global batch's texts, and this rank's places among them
    keeps_padding = False  # the model reads its padding, so a mini-batch must not trim it

    @classmethod
    def of_rows(cls, features: Features, rows: Sequence[int], batch_size: int) -> Column:
        """Make the column of a batch in which only these rows have a text."""
        column = cls(features)
        column.rows = torch.tensor(rows, device="cpu") if len(rows) < batch_size else None
        return column


def count_padded_rows(features: Mapping[str, object]) -> int | None:
    """Return the number of rows if every tensor is [rows, tokens] like the attention mask, and otherwise None."""
    mask = features.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or "input_ids" not in features:
        return None
    for value in features.values():
        if isinstance(value, Tensor):
            if value.shape != mask.shape:
                return None
        elif not isinstance(value, str | int | None):
            return None
    return len(mask)


def tensor_keys(features: Mapping[str, object]) -> list[str]:
    return [key for key, value in features.items() if isinstance(value, Tensor)]


def token_count(features: Mapping[str, object]) -> int:
    """Count the real tokens of a batch. Features of another modality have none."""
    mask = features.get("attention_mask")
    if isinstance(mask, Tensor):
        return int(mask.sum())
    tokens = features.get("input_ids")
    return tokens.numel() if isinstance(tokens, Tensor) else 0


def take_rows(features: Mapping[str, Any], rows: Sequence[int], tokens: slice = slice(None)) -> Features:
    """Select rows and token positions from features that `count_padded_rows` accepts."""
    device = features["attention_mask"].device
    if device.type != "cpu":
        originals = host_features(features)
        if originals:
            return to_device(take_rows(originals, rows, tokens), device)
    index = copy_to_device(torch.as_tensor(rows, dtype=torch.int64, device="cpu"), device)
    return {key: value[index, tokens] if isinstance(value, Tensor) else value for key, value in features.items()}


def real_span(mask: Tensor) -> slice:
    """Return the range of token positions at which some row of the mask has a real token."""
    used = mask.any(dim=0).nonzero()
    if len(used) == 0:
        return slice(0, 1)
    return slice(int(used[0]), int(used[-1]) + 1)


def is_flat(features: Mapping[str, object]) -> bool:
    """Whether the texts follow each other in one row, which only FlashAttention reads as separate texts."""
    return "cu_seq_lens_q" in features


def real_tokens(features: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Return which positions of a padded or flat batch hold real tokens, and how many tokens each text has."""
    if is_flat(features):
        real = torch.ones_like(features["input_ids"], dtype=torch.bool)
        return real, features["cu_seq_lens_q"].diff().long()
    real = features["attention_mask"].bool()
    return real, real.sum(dim=1)


def pad_to_side(features: Mapping[str, Any], pad_id: int | None, side: str) -> Features:
    """Lay out a padded or flat batch with one row a text, and the padding on the given side."""
    real, lengths = real_tokens(features)
    mask = torch.arange(int(lengths.max()), device=real.device) < lengths[:, None]
    if side == "left":
        mask = mask.flip(1)
    padded = {key: value for key, value in features.items() if key not in _FLAT_KEYS}
    for key, value in padded.items():
        if isinstance(value, Tensor) and value.shape == real.shape:
            filler = pad_id if key == "input_ids" and pad_id is not None else 0
            padded[key] = value.new_full(mask.shape, filler).masked_scatter(mask, value[real])
    padded["attention_mask"] = mask.long()
    return padded


def pin_features(features: Features, device: torch.device) -> Features:
    """Put the features, in place, in memory from which they can be copied to the device without waiting for it."""
    if device.type == "cuda":
        with torch.cuda.device(device):  # another thread's default device would get a context of its own
            for key, value in features.items():
                if isinstance(value, Tensor) and value.is_cpu and not value.is_sparse:
                    features[key] = value.pin_memory()
    return features


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. A copy to CUDA goes through pinned memory, and does not wait for queued work."""
    if device.type == "cuda" and tensor.is_cpu and not tensor.is_sparse:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_device(features: Features, device: torch.device) -> Features:
    """Move the features in place. Each moved tensor keeps its original for `on_host`."""
    for key, value in features.items():
        if isinstance(value, Tensor):
            moved = copy_to_device(value, device)
            features[key] = moved
            if value.is_cpu and not moved.is_cpu:
                _keep_original(moved, value)
    return features


def _keep_original(moved: Tensor, original: Tensor) -> None:
    setattr(moved, _ORIGINAL, (original, count_in_place_changes(moved)))


def _original(tensor: Tensor) -> Tensor | None:
    """Return the CPU tensor that `to_device` copied, unless the copy has been changed in place since."""
    if not hasattr(tensor, _ORIGINAL):
        return None
    original, changes = getattr(tensor, _ORIGINAL)
    return original if changes == count_in_place_changes(tensor) else None


def on_host(tensor: Tensor) -> Tensor:
    """Return a feature's values on the CPU, without waiting for the device if `to_device` brought it there."""
    original = _original(tensor)
    return tensor.cpu() if original is None else original


def host_features(features: Mapping[str, object]) -> Features | None:
    """Return the features as they were before `to_device`, or None if that did not bring them all."""
    originals = {key: _original(value) for key, value in features.items() if isinstance(value, Tensor)}
    if any(original is None for original in originals.values()):
        return None
    return {**features, **originals}


def put_rows(target: Tensor, index: Tensor, rows: Tensor) -> None:
    """Write `rows` to these places of `target`. `index_copy_` is quicker on a CPU, but MPS lacks it in torch 2.7."""
    if target.is_cpu:
        target.index_copy_(0, index, rows)
    else:
        target.index_put_((index,), rows)


def spread(parts: Sequence[Tensor], places: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Put each part's tokens at their flat places in a batch of zeros of [rows, tokens] `shape`."""
    return _Spread.apply(places, shape[0] * shape[1], *parts).unflatten(0, shape)


class _Spread(torch.autograd.Function):
    """Scatters parts into one tensor. Autograd's own `index_copy_` would copy the whole gradient for each part."""

    @staticmethod
    def forward(ctx: Any, places: Sequence[Tensor], size: int, *parts: Tensor) -> Tensor:
        ctx.places = places
        result = parts[0].new_zeros(size, *parts[0].shape[1:])
        for index, part in zip(places, parts):
            put_rows(result, index, part)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        part_gradients = [gradient.index_select(0, index) for index in ctx.places]
        return None, None, *part_gradients
