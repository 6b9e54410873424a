"""Running batches side by side, on half of the caller's threads each.

Threads that share one small matmul wait for each other, and all but one wait for Python.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch

from ...utils.compat import is_thread_observed

T = TypeVar("T")


class Streams:
    count = 2

    def __init__(self, threads: int) -> None:
        self._executor = ThreadPoolExecutor(self.count, "encoding-stream", _limit_threads, (threads // self.count,))

    def map(self, function: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
        """Yield the function's results in order, computed in inference mode and with the caller's context variables."""
        context, run = copy_context(), torch.inference_mode()(function)
        return self._executor.map(lambda item: context.copy().run(run, item), items)

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


@contextmanager
def open_streams(device: torch.device) -> Iterator[Streams | None]:
    """Yield streams for one call, or None where they would not help or would miss the calling thread's settings."""
    threads = torch.get_num_threads()
    thread_settings = torch.is_autocast_enabled("cpu") or torch.overrides.has_torch_function((torch.empty(0),))
    thread_settings = thread_settings or is_thread_observed()
    shutting_down = not threading.main_thread().is_alive()  # executors then refuse work
    if device.type != "cpu" or threads % Streams.count or thread_settings or shutting_down or not _thread_setters():
        yield None
        return
    streams = Streams(threads)
    try:
        yield streams
    finally:
        streams.close()


@cache
def _thread_setters() -> list[Any]:
    """Return the functions that set one thread's thread count. `torch.set_num_threads` also sets the process's."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        return [library.omp_set_num_threads, library.MKL_Set_Num_Threads_Local]
    except (OSError, AttributeError):  # a build for another system, or with another BLAS
        return []


def _limit_threads(count: int) -> None:
    torch.get_num_threads()  # torch sets up each thread on its first use, which would undo ours
    for setter in _thread_setters():
        setter(count)
