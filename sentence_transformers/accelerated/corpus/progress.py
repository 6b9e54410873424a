"""One progress bar for work that the ranks do on their own, however long it takes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tqdm.auto import tqdm

from ..distributed.process_group import ProcessGroup

_BEAT = 0.2  # seconds
_WORKING, _DONE, _FAILED = range(3)


class _AnotherRankFailed(BaseException):
    pass


@contextmanager
def progress(group: ProcessGroup, bar: tqdm, title: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that counts work done. It raises once another rank has failed. The block ends on all together.

    A thread exchanges the counts, so that no rank waits for another while it has work, and none times out after.
    """
    bar.unit, bar.unit_scale = unit, unit == "B"
    bar.set_description(title, refresh=False)
    bar.reset(total)
    if group.size == 1:
        yield bar.update
        return
    count, status, ended = 0, _WORKING, threading.Event()

    def advance(step: int) -> None:
        nonlocal count
        count += step
        if ended.is_set():
            raise _AnotherRankFailed

    def exchange() -> None:
        with suppress(RuntimeError):  # a rank has died, which the next exchange reports
            while not ended.wait(_BEAT):
                counts, states = zip(*group.sync(count, status))
                bar.update(sum(counts) - bar.n)
                if _FAILED in states or _WORKING not in states:
                    break
        ended.set()

    thread = threading.Thread(target=exchange, daemon=True, name="progress")
    thread.start()
    try:
        with suppress(_AnotherRankFailed):
            yield advance
        status = _DONE
    except BaseException:
        status = _FAILED
        raise
    finally:
        thread.join()
    group.sync()  # raises the other rank's error
