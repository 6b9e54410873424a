"""One progress bar for work that the ranks do on their own, however long it takes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm.auto import tqdm

from ..distributed.process_group import ProcessGroup

_BEAT, _BRIEF = 0.2, 2  # seconds
_WORKING, _DONE, _FAILED = range(3)


class _AnotherRankFailed(BaseException):
    pass


@contextmanager
def progress(
    group: ProcessGroup, show: bool, title: str, total: int, unit: str, brief: bool = False
) -> Iterator[Callable[[int], object]]:
    """Yield a function that counts work done. It raises once another rank has failed. The block ends on all together.

    The bar of a `brief` stage appears only if the stage lasts, and makes way for the next one.
    """
    options: dict[str, Any] = {"delay": _BRIEF, "leave": False} if brief or not total else {}
    options |= {"unit": unit, "unit_scale": unit == "B", "smoothing": 0.02, "disable": not (show and group.is_main)}
    with tqdm(desc=title, total=total, **options) as bar, _counted(group, bar) as advance:
        yield advance


@contextmanager
def _counted(group: ProcessGroup, bar: tqdm) -> Iterator[Callable[[int], object]]:
    """A thread exchanges the counts, so that no rank waits for another while it has work, and none times out after."""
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


def alone(group: ProcessGroup, work: Callable[[], Any]) -> Any:
    """Run `work` on the main process for as long as it takes, and return its result on all."""
    if group.size == 1:
        return work()
    with progress(group, False, "", 0, ""):
        result = work() if group.is_main else None
    return group.broadcast_object(lambda: result)
