"""Fast content hashes. They notice changes and accidents; they are no defence against forgery."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor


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
        data = _bytes_of(item)
        digest.update(len(data).to_bytes(8, "little"))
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
        if not plain.is_meta:
            digest.update(plain.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def digest_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
