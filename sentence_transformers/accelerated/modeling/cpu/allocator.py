"""Keeping freed memory for the next forward pass. glibc hands it back at once, and each new page costs a fault."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from ...utils.switches import speedups_enabled

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_MB = 1 << 20
_MOST_KEPT = 2047 * _MB


def _ours_to_tune() -> bool:
    """Whether the allocator is glibc's, and the user has neither tuned it nor turned the speed-ups off."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    return platform.libc_ver()[0] == "glibc" and not tuned and speedups_enabled()


@contextmanager
def memory_kept(huge_pages: bool = False) -> Iterator[None]:
    """Make glibc keep freed memory during the block, then set the thresholds at which glibc arrives by itself."""
    if not _ours_to_tune():
        yield
        return
    libc = ctypes.CDLL(None)
    for setting, size in ((_MMAP_THRESHOLD, 1024 * _MB), (_TRIM_THRESHOLD, _MOST_KEPT), (_TOP_PAD, 64 * _MB)):
        libc.mallopt(setting, size)
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        _ask_for_huge_pages(libc)
    try:
        yield
    finally:
        for setting, size in ((_MMAP_THRESHOLD, 32 * _MB), (_TRIM_THRESHOLD, 64 * _MB), (_TOP_PAD, _MB // 8)):
            libc.mallopt(setting, size)
        libc.malloc_trim(0)


def release_gaps() -> None:
    """Hand back the free pages between live blocks. Those at the heap's end stay, and are reused."""
    if _ours_to_tune():
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(_MOST_KEPT))


def _ask_for_huge_pages(libc: ctypes.CDLL) -> None:
    """Ask for huge pages at the addresses of the next allocations. The pages cost nothing until they are used.

    A training step's activations span more small pages than the processor can keep track of.
    """
    libc.malloc.restype, size = ctypes.c_void_p, 60 * _MB
    blocks = [block for _ in range(30) if (block := libc.malloc(ctypes.c_size_t(size)))]
    for block in blocks:
        start = block - block % mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(block + size - start), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
