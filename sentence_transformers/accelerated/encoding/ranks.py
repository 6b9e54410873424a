"""The engine whose workers are a launcher's ranks."""

from __future__ import annotations

from collections.abc import Iterable

from sentence_transformers import SentenceTransformer

from .. import launcher
from ..collectives import ALONE, Team, world
from ..digests import digest_items
from ..fingerprint import model_digest
from ..log import logger
from .encoder import Encoder
from .engines import Finished, Job, Results, encode_together
from .inputs import Window
from .meeting import Meeting, idle_seconds, patience


class OnRanks:
    """The ranks share a window if all of them bring the same one. From the first that they do not, each goes alone."""

    def __init__(self, model: SentenceTransformer, encoder: Encoder, rounding: str | None) -> None:
        self._model, self._encoder, self._rounding = model, encoder, rounding

    def run(self, windows: Iterable[Window], job: Job) -> Results:
        call = [model_digest(self._model), repr(job.options), str(self._rounding)]
        team: Team | None = None
        for window in windows:
            finished: Finished = {}
            if team is not ALONE:
                meeting = Meeting(digest_items([*call, window.digest]))
                try:
                    meeting.wait(idle_seconds(window.last) if team is None else patience())
                    chunks = job.chunks(window, launcher.world_size(), self._encoder.padding)
                    self._work_until_all_arrive(meeting, window, chunks, job, finished)
                except BaseException:
                    with (ALONE if meeting.leave() else _all_ranks()).guard():  # those who came must hear of it
                        raise
                if obstacle := meeting.leave():
                    logger.warning(f"Rank {launcher.rank()} encodes its texts alone: {obstacle}.")
                team = ALONE if obstacle else _all_ranks()
            with team.guard():
                vectors = encode_together(self._encoder, window, job, team, finished)
            yield window, vectors

    def _work_until_all_arrive(
        self, meeting: Meeting, window: Window, chunks: list[list[int]], job: Job, finished: Finished
    ) -> None:
        """Begin alone. Ranks that arrive before the window is done share what is left of it."""
        for chunk in chunks:
            if meeting.is_over():
                return
            finished[tuple(chunk)] = self._encoder.encode([window.texts[position] for position in chunk], job.options)


def _all_ranks() -> Team:
    launcher.join_process_group()
    return world()
