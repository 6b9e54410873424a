"""The state of a run, as `.work/run.json` holds it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from ..utils.stored_format import Content, StoredFormat


def _add_embedding_learning_rate(content: Content) -> Content:
    """Format 1 trained all weights at one rate, and its runs go on so."""
    settings = content["settings"]
    return {**content, "settings": {**settings, "embedding_learning_rate": settings["learning_rate"]}}


# What formats 1 and 2 lack can be found only with the run's model and data. `resume.py` does that.
RUN_FORMAT = StoredFormat("training run", 3, {1: _add_embedding_learning_rate})


@dataclass
class EarlierStart:
    """What a run keeps of its beginning in format 1 or 2."""

    version: int
    trained: bool  # to the end
    gave_away: list[int]  # the numbers of the evaluation queries that are in its training rows


@dataclass
class RunState:
    """What a run was given, and how far it has come. The names of the fields are the keys in the file."""

    settings: dict[str, Any]  # the recipe's fields, the maximum length, and digests of the data
    prompts: dict[str, str]  # by role
    model: dict[str, Content]  # its record for each role
    similarity: str
    teacher: Content | None  # its record
    files: list[str] = field(default_factory=list)  # that the run has written into the output
    earlier: EarlierStart | None = None
    before: list[float] | None = None  # each evaluation query's score
    after: list[float] | None = None

    def to_json(self) -> Content:
        content = asdict(self)
        for name in ("earlier", "before", "after"):
            if content[name] is None:
                del content[name]
        return content

    @classmethod
    def from_json(cls, content: Content) -> RunState:
        return cls(
            settings=content["settings"],
            prompts=content["prompts"],
            model=content["model"],
            similarity=content["similarity"],
            teacher=content["teacher"],
            files=content["files"],
            earlier=EarlierStart(**content["earlier"]) if "earlier" in content else None,
            before=content.get("before"),
            after=content.get("after"),
        )
