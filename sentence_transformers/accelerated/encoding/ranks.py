"""The engine whose workers are a launcher's ranks."""

from __future__ import annotations

from collections.abc import Iterable

from sentence_transformers import SentenceTransformer

from .. import launcher
from ..collectives import ALONE, Team, world
from ..digests import digest_items
from ..identity import model_digest
from ..log import logger
from .encoder import Encoder
from .engines import Job, Results, encode_together
from .inputs import Window
from .meeting import launch_store, meet


class OnRanks:
    """The ranks share a window if all of them bring the same one. From the first that they do not, each goes alone."""

    def __init__(self, model: SentenceTransformer, encoder: Encoder, rounding: str | None) -> None:
        self._model, self._encoder, self._rounding = model, encoder, rounding

    def run(self, windows: Iterable[Window], job: Job) -> Results:
        call = [model_digest(self._model), repr(job.options), str(self._rounding)]
        team: Team | None = None
        for window in windows:
            if team is not ALONE:
                team = _gather_team(digest_items([*call, window.digest]))
            with team.guard():
                vectors = encode_together(self._encoder, window, job, team)
            yield window, vectors


def _gather_team(key: str) -> Team:
    store = launch_store()
    obstacle = "the other ranks cannot be reached" if store is None else meet(store, launcher.world_size(), key)
    if obstacle is not None:
        logger.warning(f"Rank {launcher.rank()} encodes its texts alone: {obstacle}.")
        return ALONE
    launcher.join_process_group()
    return world()
