"""Letting code that runs on the main process alone, such as an evaluator, encode on all ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

from sentence_transformers import SentenceTransformer

from ..collectives import Team
from ..fingerprint import model_digest
from ..padding import Padding
from .encoder import Encoder
from .engines import InProcess, Job, Results, encode_together
from .inputs import Window

T = TypeVar("T")


class _StockEncoder(Encoder):
    """Stock's way through the model, which needs no probe."""

    def __init__(self, model: SentenceTransformer) -> None:
        self._model = model
        self.padding = Padding.MATTERS


class Service:
    """The engine with which the main process hands windows to the waiting ranks.

    The evaluator may change the model, which only the main process sees. While it differs, that process encodes alone.
    """

    def __init__(self, model: SentenceTransformer, team: Team) -> None:
        self.model, self._team, self._encoder = model, team, Encoder(model)
        self._digests = set(team.all_gather(model_digest(model)))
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
                with self._team.guard():
                    self._team.from_main(lambda: (window, job.options, job.chunk_size))  # noqa: B023
                    vectors = encode_together(self._encoder, window, job, self._team)
            except BaseException as error:
                # The other ranks have left, even if the caller catches this.
                self.failure = error if self._team.size > 1 else None
                raise
            yield window, vectors

    def wait_for_work(self) -> None:
        while (request := self._team.from_main(lambda: None)) is not None:
            window, options, chunk_size = request
            encode_together(self._encoder, window, Job(options, chunk_size), self._team)
            self._team.sync()


current_service: ContextVar[Service | None] = ContextVar("current_service", default=None)


def with_shared_encoding(model: SentenceTransformer, team: Team, work: Callable[[], T]) -> T:
    """Run `work` on the main process, with its `model.encode` calls shared out. Every rank gets its result."""
    service = Service(model, team)
    if not team.is_main:
        service.wait_for_work()
        return team.from_main(work)
    token = current_service.set(service)
    try:
        result = work()
    finally:
        current_service.reset(token)
        if service.failure is not None:
            raise service.failure
    team.from_main(lambda: None)
    return team.from_main(lambda: result)
