"""The engines whose workers are a launcher's ranks: for a call that all make, and for an evaluator's calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

from sentence_transformers import SentenceTransformer

from ...digests import digest_items
from ...distributed import launcher
from ...distributed.process_group import SINGLE_PROCESS, ProcessGroup, world_group
from ...distributed.rendezvous import Rendezvous, idle_seconds, patience
from ...modeling.probe import Padding
from ...utils.fingerprint import model_digest
from ...utils.logging import logger
from ..batching import Window
from ..encoder import Encoder
from .local import Finished, InProcess, Job, Results, encode_together

T = TypeVar("T")


class OnRanks:
    """The engine that divides each window among the ranks, for as long as all of them bring the same window.

    From the first window on which the ranks differ, each rank encodes its own texts alone.
    """

    def __init__(self, model: SentenceTransformer, encoder: Encoder, quantization: str | None) -> None:
        self._model, self._encoder, self._quantization = model, encoder, quantization

    def run(self, windows: Iterable[Window], job: Job) -> Results:
        call = [model_digest(self._model), job.options.description(), str(self._quantization), job.settings.precision()]
        group: ProcessGroup | None = None
        for window in windows:
            finished: Finished = {}
            if group is not SINGLE_PROCESS:
                rendezvous = Rendezvous(digest_items([*call, window.digest]))
                try:
                    rendezvous.wait(idle_seconds(window.last) if group is None else patience())
                    # Begin alone. Ranks that arrive before the window is done divide what is left of it.
                    for chunk in job.chunks(window, launcher.world_size(), self._encoder.padding, self._encoder.on_gpu):
                        if rendezvous.is_over():
                            break
                        finished[tuple(chunk)] = self._encoder.encode(window.at(chunk), job.options)
                except BaseException:
                    arrived = SINGLE_PROCESS if rendezvous.leave() else _all_ranks()
                    with arrived.guard():  # the ranks that arrived must hear of the error
                        raise
                if obstacle := rendezvous.leave():
                    logger.warning(f"Rank {launcher.rank()} encodes its texts alone: {obstacle}.")
                group = SINGLE_PROCESS if obstacle else _all_ranks()
            with group.guard():
                vectors = encode_together(self._encoder, window, job, group, finished)
            yield window, vectors


def _all_ranks() -> ProcessGroup:
    launcher.join_process_group()
    return world_group()


class _StockEncoder(Encoder):
    """An encoder that always takes stock's path through the model, and so needs no probe."""

    def __init__(self, model: SentenceTransformer) -> None:
        self._model = model
        self.padding = Padding.MATTERS


class Service:
    """The engine with which the main process hands windows to the waiting ranks.

    An evaluator may change the main process's model. While the ranks' models differ, the main process encodes alone.
    """

    def __init__(self, model: SentenceTransformer, group: ProcessGroup) -> None:
        self.model, self._group, self._encoder = model, group, Encoder(model)
        self._digests = set(group.all_gather_object(model_digest(model)))
        self.failure: BaseException | None = None

    def run(self, windows: Iterable[Window], job: Job) -> Results:
        unchanged = cache(lambda: self._digests == {model_digest(self.model)})
        for window in windows:
            if self.failure is not None:
                raise self.failure
            if len(window.texts) <= job.options.batch_size or not unchanged():  # one batch is not worth the hashing
                yield from InProcess(_StockEncoder(self.model)).run([window], job)
                continue
            try:
                with self._group.guard():
                    self._group.broadcast_object(lambda: (window, job.options, job.chunk_size, job.settings))  # noqa: B023
                    vectors = encode_together(self._encoder, window, job, self._group)
            except BaseException as error:
                # The other ranks have left, even if the caller catches this.
                self.failure = error if self._group.size > 1 else None
                raise
            yield window, vectors

    def wait_for_work(self) -> None:
        while (request := self._group.broadcast_object(lambda: None)) is not None:
            window, options, chunk_size, settings = request
            with settings.in_process():  # the evaluator may have changed them, on the main process alone
                encode_together(self._encoder, window, Job(options, chunk_size), self._group)
            self._group.sync()


current_service: ContextVar[Service | None] = ContextVar("current_service", default=None)


def with_shared_encoding(model: SentenceTransformer, group: ProcessGroup, work: Callable[[], T]) -> T:
    """Run `work` on the main process, with its `model.encode` calls divided among the ranks. All get its result."""
    service = Service(model, group)
    if not group.is_main:
        service.wait_for_work()
        return group.broadcast_object(work)
    token = current_service.set(service)
    try:
        result = work()
    finally:
        current_service.reset(token)
        if service.failure is not None:
            raise service.failure
    group.broadcast_object(lambda: None)
    return group.broadcast_object(lambda: result)
