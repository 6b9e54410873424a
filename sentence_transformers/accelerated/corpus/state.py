"""What an output folder holds: a log of its revisions, and the manifest.

A revision is one file in the log, which is created only if it is absent, so that of two jobs one wins without a lock.
Only a revision moves or deletes vectors. Whoever finds one carries it out, and doing that twice is harmless.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer

from ..encoding.store.record import Record
from .parts import WORK, staged, tag_of
from .storage import Folder, Location

FORMAT = "sentence-transformers-accelerated corpus"
VERSION = 1
MANIFEST, REJECTED = "_manifest.json", "_rejected.jsonl"
_REVISION = re.compile(rf"{WORK}/revision-(\d+)\.json")


@dataclass(frozen=True)
class State:
    revision: int
    model: str | None  # its name or path, for people
    options: dict[str, Any]  # those that `record` lacks
    record: Record  # the fingerprint of the model, its options, and the int8 ranges
    tag: str  # in the names of the parts whose vectors these settings made
    files: dict[str, int] = field(default_factory=dict)  # the rows of each part
    counts: dict[str, int] = field(default_factory=dict)
    run: dict[str, Any] | None = None  # what the tasks read; None before their first commit
    changes: str | None = None  # the file of changed and removed ids
    rejected: str | None = None
    obsolete: list[str] = field(default_factory=list)

    def vector_differences(self, wanted: State, model: SentenceTransformer) -> list[str]:
        """List the settings in `wanted` that give other vectors."""
        found = [each for each in self.record.differences(wanted.record, model) if not each.startswith("precision")]
        return found + self._option_differences(wanted, ["dtype"])

    def column_differences(self, wanted: State) -> list[str]:
        return self._option_differences(wanted, ["id_column", "text_columns", "keep_columns"])

    def _option_differences(self, wanted: State, names: list[str]) -> list[str]:
        return [
            f"{name} (was {self.options[name]!r}, now {wanted.options[name]!r})"
            for name in names
            if str(self.options[name]).casefold() != str(wanted.options[name]).casefold()
        ]


def _parsed(content: Any, where: str) -> State:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise FileExistsError(f"{where} belongs to something else. Choose another output folder.")
    if content["version"] > VERSION:
        raise ValueError(
            f"{where} has format {content['version']}, and this release reads up to {VERSION}. "
            "Upgrade sentence-transformers-accelerated."
        )
    known = {name: content[name] for name in State.__dataclass_fields__ if name in content}
    known["record"] = Record(**content["record"])
    return State(**known)


def is_revision(name: str) -> bool:
    return bool(_REVISION.fullmatch(name))


def latest(folder: Folder) -> State | None:
    """Return the last revision. A folder that was copied without its log has the manifest's."""
    name = max(filter(is_revision, folder.names(WORK)), default=MANIFEST)
    content = folder.read_json(name)
    return None if content is None else _parsed(content, folder.path(name))


def check_is_ours(folder: Folder) -> None:
    if folder.system.isfile(folder.root):
        raise FileExistsError(f"The output {folder.location} is a file. Name a folder.")
    foreign = [name for name in folder.names() if not name.startswith(("_", ".")) and tag_of(name) is None]
    if foreign and (latest(folder) is None or any(name.endswith(".parquet") for name in foreign)):
        raise FileExistsError(
            f"The output {folder.location} holds other files, such as {foreign[-1]}. Name a new folder."
        )


def append(folder: Folder, state: State) -> bool:
    """Add a revision to the log, and return whether it is this job that did."""
    name = f"{WORK}/revision-{state.revision:08d}.json"
    content = {"format": FORMAT, "version": VERSION, **asdict(state)}
    try:
        folder.write_json(name, content, exclusive=True)
    except (FileExistsError, FileNotFoundError):  # the winner may have cleared away this job's draft
        return False
    return True


def carry_out(folder: Folder, state: State) -> None:
    """Move a revision's new parts into place, and then delete what it has made obsolete."""
    present = {*folder.names(), *folder.names(WORK)}
    for name in state.files:
        if staged(name) in present:
            folder.move(staged(name), name)
    for name in state.obsolete:
        if name in present:
            folder.remove(name)


def stage_strays(folder: Folder) -> None:
    """Hide the parts that a job has put in place while another one committed. Their vectors stay for a later run."""
    names, state = folder.names(), latest(folder)  # in this order, so that no part is of a later revision
    if state is not None and state.files:
        for name in {*names} - {*state.files, *state.obsolete}:
            if tag_of(name) == state.tag:
                folder.move(name, staged(name))


def write_manifest(folder: Folder, state: State, complete: bool) -> None:
    """Write the manifest. Its `reported` is the last revision whose job ended, and so told of its changes."""
    reported = state.revision if complete else reported_revision(folder)
    content = {"format": FORMAT, "version": VERSION, "complete": complete, "reported": reported}
    folder.write_json(MANIFEST, content | asdict(replace(state, obsolete=[])))


def reported_revision(folder: Folder) -> int:
    return (folder.read_json(MANIFEST) or {}).get("reported", 0)


def load_ranges(output: Location, storage_options: Mapping[str, Any] | None = None) -> np.ndarray:
    """Load the calibration of an int8 or uint8 corpus. Pass it as `ranges=` to quantise queries alike."""
    if (state := latest(Folder(output, storage_options))) is None:
        raise FileNotFoundError(f"{output} is not the output of encode_corpus.")
    if (ranges := state.record.calibration()) is None:
        raise ValueError(f"{output} has dtype {state.options['dtype']}, and so no ranges.")
    return ranges
