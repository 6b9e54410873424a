"""Keeping freed memory for the next forward pass. glibc hands it back at once, and each new page costs a fault."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from ...utils.switches import speedups_enabled

# The numbers of `mallopt`'s parameters, from glibc's malloc.h.
_TRIM_THRESHOLD = -1
_TOP_PAD = -2
_MMAP_THRESHOLD = -3
_MB = 1 << 20
_MOST_KEPT = 2047 * _MB


def _ours_to_tune() -> bool:
    """Whether the allocator is glibc's, and the user has neither tuned it nor turned the speed-ups off."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    return platform.libc_ver()[0] == "glibc" and not tuned and speedups_enabled()


@contextmanager
def keeping_freed_memory(huge_pages: bool = False) -> Iterator[None]:
    """Make glibc keep freed memory during the block, then set the thresholds at which glibc arrives by itself."""
    if not _ours_to_tune():
        yield
        return
    libc = ctypes.CDLL(None)
    _set_thresholds(libc, mmap_threshold=1024 * _MB, trim_threshold=_MOST_KEPT, top_pad=64 * _MB)
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        _ask_for_huge_pages(libc)
    try:
        yield
    finally:
        _set_thresholds(libc, mmap_threshold=32 * _MB, trim_threshold=64 * _MB, top_pad=_MB // 8)
        libc.malloc_trim(0)


def _set_thresholds(libc: ctypes.CDLL, mmap_threshold: int, trim_threshold: int, top_pad: int) -> None:
    libc.mallopt(_MMAP_THRESHOLD, mmap_threshold)
    libc.mallopt(_TRIM_THRESHOLD, trim_threshold)
    libc.mallopt(_TOP_PAD, top_pad)


def release_gaps() -> None:
    """Hand back the free pages between live blocks. Those at the heap's end stay, and are reused."""
    if _ours_to_tune():
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(_MOST_KEPT))


def _ask_for_huge_pages(libc: ctypes.CDLL) -> None:
    """Ask for huge pages at the addresses of the next allocations. The pages cost nothing until they are used.

    A training step's activations span more small pages than the processor can keep track of.
    """
    libc.malloc.restype = ctypes.c_void_p
    size = 60 * _MB
    blocks = [libc.malloc(ctypes.c_size_t(size)) for _ in range(30)]
    for block in blocks:
        if not block:  # the allocation failed
            continue
        start = block - block % mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(block + size - start), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
