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
_FILE_BLOCK = 1 << 22  # bytes
_FRAME_HEADER = np.dtype([("size", "<u8"), ("kind", "S1")])  # what `_frame` puts before the UTF-8 of a text


def item_id(item: object) -> int:
    """Hash an item to a non-negative int64 that is the same for equal texts in every process."""
    return xxhash.xxh3_64_intdigest(_serialize(item)) >> 1


def digest_bytes(data: bytes | bytearray | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_items(items: Iterable[object]) -> str:
    """Hash texts, nested lists and dicts, and whatever else can be pickled, in their order."""
    digest = xxhash.xxh3_128()
    for item in items:
        digest.update(_frame(item))
    return digest.hexdigest()


def digest_batches(batches: Iterable[Sequence[Any]]) -> str:
    """Return the `digest_items` of all the batches' items. This is quicker for many short texts."""
    digest = xxhash.xxh3_128()
    for batch in batches:
        holds_only_texts = set(map(type, batch)) == {str}
        if holds_only_texts and sum(map(len, batch)) <= _JOINED_AT_ONCE:
            digest.update(_frame_texts(batch))
        else:
            for item in batch:
                digest.update(_frame(item))
    return digest.hexdigest()


def digest_tensors(tensors: Iterable[Tensor]) -> str:
    """Return the XXH3-128 of the tensors' types, shapes and values, as a hex string."""
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        values = tensor.dequantize() if tensor.is_quantized else tensor.detach()
        if hasattr(values, "__tensor_flatten__"):  # a wrapper without memory of its own, as torchao's weights are
            inner_names = values.__tensor_flatten__()[0]
            inner_tensors = [getattr(values, name) for name in inner_names]
            digest.update(digest_tensors(inner_tensors).encode())
            continue
        if values.layout is not torch.strided:
            values = values.to_dense()
        if not values.is_meta:
            as_bytes = values.cpu().contiguous().view(-1).view(torch.uint8)
            digest.update(as_bytes.numpy().data)
    return digest.hexdigest()


def digest_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(_FILE_BLOCK):
            digest.update(block)
    return digest.hexdigest()


def _serialize(item: object) -> bytes:
    if isinstance(item, str):
        return b"s" + item.encode("utf-8", "surrogatepass")
    if isinstance(item, list | tuple):  # by content: a pickle also shows which parts are the same object
        return b"l" + digest_items(item).encode()
    if isinstance(item, dict):
        return b"d" + digest_items(item.items()).encode()
    return pickle.dumps(item, protocol=4)


def _frame(item: object) -> bytes:
    """Return the item's bytes after their length, so that "ab" and "c" hash otherwise than "a" and "bc"."""
    data = _serialize(item)
    return len(data).to_bytes(8, "little") + data


def _frame_texts(texts: Sequence[str]) -> bytes:
    """Return the joined `_frame`s of the texts, without a Python call for each."""
    try:
        encoded = list(map(str.encode, texts))
    except UnicodeEncodeError:  # a lone surrogate
        return b"".join(map(_frame, texts))
    headers = np.empty(len(encoded), _FRAME_HEADER)
    headers["size"] = np.fromiter(map(len, encoded), np.uint64, len(encoded)) + 1  # the kind counts too
    headers["kind"] = b"s"
    parts = [b""] * (2 * len(encoded))
    parts[0::2] = headers.view(f"V{_FRAME_HEADER.itemsize}").tolist()
    parts[1::2] = encoded
    return b"".join(parts)
