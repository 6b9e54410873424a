"""The state of a run, as `.work/run.json` holds it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from ...utils.stored_format import Content, StoredFormat
from ..budget import Shares
from ..selection.decision import Choice
from ..training.scale import ScoreScale


def _add_embedding_learning_rate(content: Content) -> Content:
    """Format 1 trained all weights at one rate, and its runs go on so."""
    settings = content["settings"]
    return {**content, "settings": {**settings, "embedding_learning_rate": settings["learning_rate"]}}


def _add_later_settings(content: Content) -> Content:
    """Up to format 3, a run kept its last weights, and had no time limit, no Matryoshka sizes and no adapter."""
    added: Content = {"select": "last", "max_minutes": None, "matryoshka": [], "lora": None}
    return {**content, "settings": {**content["settings"], **added}}


def _keep_earlier_recipe(content: Content) -> Content:
    """Up to format 4, the optimizer's settings did not follow the run's length, and validation had no limit."""
    return {**content, "has_earlier_recipe": True}


_MIGRATIONS = {1: _add_embedding_learning_rate, 3: _add_later_settings, 4: _keep_earlier_recipe}
# What formats 1 and 2 lack can be found only with the run's model and data. `resume.py` does that.
RUN_FORMAT = StoredFormat("training run", 5, _MIGRATIONS)
FIRST_WITH_RECORDS = 3  # the format that first described its model in full
FIRST_WITH_SELECTION = 4


@dataclass
class EarlierStart:
    """What a run keeps of its beginning in format 1, 2 or 3."""

    version: int
    trained: bool  # to the end, and its model is in the output
    gave_away: list[int]  # the numbers of the evaluation queries that are in its training rows


@dataclass
class RunState:
    """What a run was given, and how far it has come. The names of the fields are the keys in the file."""

    settings: dict[str, Any]  # the recipe's fields, the maximum length, and digests of the data
    prompts: dict[str, str]  # by role
    model: dict[str, Content]  # its record for each role
    similarity: str | None  # a reranker has none
    teacher: Content | None  # its record
    files: list[str] = field(default_factory=list)  # that the run has written into the output
    earlier: EarlierStart | None = None
    retriever: Content | None = None  # its record, if the model is a reranker
    metric: str = "nDCG@10"
    shares: Shares = field(default_factory=Shares)
    epochs_in_time: float | None = None  # how many were estimated to fit into `max_minutes`
    skips_mining: bool = False  # since the pairs are too few to gain by it
    has_earlier_recipe: bool = False  # the run began in format 4 or before
    before: list[float] | None = None  # each test query's score
    before_by_size: dict[str, list[float]] = field(default_factory=dict)  # the same for shortened vectors
    scoring_seconds: float = 0.0
    scale: ScoreScale | None = None
    mining: Content | None = None  # its counts, once the rows are written
    last_step: int | None = None  # once training has ended
    choice: Choice | None = None
    after: list[float] | None = None  # once the run is finished
    after_by_size: dict[str, list[float]] = field(default_factory=dict)

    def to_json(self) -> Content:
        return asdict(self)

    @classmethod
    def from_json(cls, content: Content) -> RunState:
        values = {each.name: content[each.name] for each in fields(cls) if each.name in content}
        for name, kind in (("earlier", EarlierStart), ("scale", ScoreScale), ("choice", Choice)):
            if values.get(name) is not None:
                values[name] = kind(**values[name])
        values["shares"] = Shares(*values.get("shares", ()))
        return cls(**values)
