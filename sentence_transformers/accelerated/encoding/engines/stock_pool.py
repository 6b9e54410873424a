"""Stock's pool, whose workers take the caller's torch settings with each chunk."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any
from weakref import proxy

from sentence_transformers.base.model import BaseModel

from ...utils.compat import stock_start_pool
from ...utils.torch_settings import TorchSettings

_thread_settings = ExitStack()  # in a worker, those of the latest chunk


@wraps(stock_start_pool)
def start_stock_pool(self: BaseModel, *args: Any, **kwargs: Any) -> Any:
    pool = stock_start_pool(self, *args, **kwargs)
    queue = pool["input"]
    queue.put = partial(_put, type(queue).put, proxy(queue))
    return pool


def _put(put: Callable[..., None], queue: Any, obj: Any, *args: Any, **kwargs: Any) -> None:
    put(queue, _Message(obj, TorchSettings.current()), *args, **kwargs)


@dataclass(frozen=True)
class _Message:
    """Arrives as its content alone, and applies the settings on arrival. So any worker function follows them."""

    content: Any
    settings: TorchSettings

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.content, self.settings, os.getpid())


def _arrive(content: Any, settings: TorchSettings, sender: int) -> Any:
    if os.getpid() != sender:  # which may empty its own queue
        _thread_settings.close()
        settings.apply_to_process()
        _thread_settings.enter_context(settings.in_thread())
    return content
