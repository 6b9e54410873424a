"""Fast content hashes. They notice changes and accidents; they are no defence against forgery."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

_JOINED_AT_ONCE = 1 << 23  # characters


def _bytes_of(item: Any) -> bytes:
    if isinstance(item, str):
        return b"s" + item.encode("utf-8", "surrogatepass")
    if isinstance(item, list | tuple):  # by content: a pickle also shows which parts are the same object
        return b"l" + digest_items(item).encode()
    if isinstance(item, dict):
        return b"d" + digest_items(item.items()).encode()
    return pickle.dumps(item, protocol=4)


def digest_items(items: Iterable[Any]) -> str:
    digest = xxhash.xxh3_128()
    for item in items:
        digest.update(_framed(item))
    return digest.hexdigest()


def _framed(item: Any) -> bytes:
    return len(data := _bytes_of(item)).to_bytes(8, "little") + data


def _all_framed(items: Sequence[Any]) -> bytes:
    """Return the bytes that `digest_items` hashes, without a Python call for each of many texts."""
    try:
        texts = list(map(str.encode, items))
    except UnicodeEncodeError:
        return b"".join(map(_framed, items))
    heads = np.empty(len(texts), [("size", "<u8"), ("kind", "S1")])
    heads["size"], heads["kind"] = np.fromiter(map(len, texts), np.uint64, len(texts)) + 1, b"s"
    parts = texts * 2
    parts[::2], parts[1::2] = heads.view("V9").tolist(), texts
    return b"".join(parts)


def digest_batches(batches: Iterable[Sequence[Any]]) -> str:
    """Return the `digest_items` of all the batches' items."""
    digest = xxhash.xxh3_128()
    for batch in batches:
        one_by_one = set(map(type, batch)) != {str} or sum(map(len, batch)) > _JOINED_AT_ONCE
        for data in map(_framed, batch) if one_by_one else [_all_framed(batch)]:
            digest.update(data)
    return digest.hexdigest()


def item_id(item: Any) -> int:
    """Hash an item to a non-negative int64 that is the same for equal texts in every process."""
    return xxhash.xxh3_64_intdigest(_bytes_of(item)) >> 1


def digest_bytes(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_tensors(tensors: Iterable[Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        plain = tensor.dequantize() if tensor.is_quantized else tensor.detach()
        if hasattr(plain, "__tensor_flatten__"):  # a wrapper without memory of its own, as torchao's weights are
            digest.update(digest_tensors(getattr(plain, name) for name in plain.__tensor_flatten__()[0]).encode())
            continue
        plain = plain if plain.layout is torch.strided else plain.to_dense()
        if not plain.is_meta:
            digest.update(plain.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def digest_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
