"""What an output folder holds: a log of its revisions, and the manifest.

A revision is one file in the log, which is created only if it is absent, so that of two jobs one wins without a lock.
Only a revision moves or deletes vectors. Whoever finds one carries it out, and doing that twice is harmless.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer

from ..encoding.npy.record import Record
from ..storage.folder import DamagedFileError, Folder, Location, is_draft
from .parts import DAMAGE_NOTE, WORK, staged, tag_of

FORMAT = "sentence-transformers-accelerated corpus"
VERSION = 2  # format 1 had no history of changes, and no checksum in the names of its parts
MANIFEST, REJECTED = "_manifest.json", "_rejected.jsonl"
_REPORTED = f"{WORK}/reported.json"
_REVISION = re.compile(rf"{WORK}/revision-(\d+)\.json")
_PASSING = re.compile(rf"{WORK}/([0-9a-f]{{12}}\.(keys|rejected|ids)|task-\d+-[0-9a-f]{{32}}-\d+\.json)")
_CHANGES = re.compile(rf"{WORK}/(\d{{8}}-)?[0-9a-f]{{12}}\.changes")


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
    changes: str | None = None  # the file of the rows that this revision has changed, if any
    rejected: str | None = None
    obsolete: list[str] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)  # the rejected and blank rows, by the reason
    versions: str | None = None  # the file of all ids
    integer_ids: bool = False
    changes_all: bool = False  # whether every row differs from the revision before, as with another model
    previous: int = 0  # the last revision before this one that changed any row
    oldest: int | None = None  # the first revision from which on the changes are known; None in format 1
    since: int = 0  # the last revision whose job had ended when this one was committed

    @property
    def id_column(self) -> str | None:
        return self.options["id_column"] and self.options["id_column"].casefold()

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


def _read(folder: Folder, name: str) -> State | None:
    content, where = folder.read_json(name), folder.path(name)
    if content is None:
        return None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise DamagedFileError(f"{where} is damaged, or belongs to something else.")
    if isinstance(content.get("version"), int) and content["version"] > VERSION:
        raise ValueError(
            f"{where} has format {content['version']}, and this release reads up to {VERSION}. "
            "Upgrade sentence-transformers-accelerated."
        )
    try:
        known = {name: content[name] for name in State.__dataclass_fields__ if name in content}
        known["record"] = Record(**content["record"])
        return State(**known)
    except (KeyError, TypeError):
        raise DamagedFileError(f"{where} is damaged: some of its entries are missing.") from None


def _revision_name(revision: int) -> str:
    return f"{WORK}/revision-{revision:08d}.json"


def read_revision(folder: Folder, revision: int) -> State | None:
    try:
        return _read(folder, _revision_name(revision))
    except DamagedFileError:
        return None


def is_passing(name: str) -> bool:
    """Whether a file is the job's own, and of no use after the next commit."""
    return bool(is_draft(name.removeprefix(f"{WORK}/")) or _PASSING.fullmatch(name) or DAMAGE_NOTE.fullmatch(name))


def is_ours(name: str) -> bool:
    """Whether a file has one of the names that the job may delete."""
    return bool(is_passing(name) or tag_of(name) or _CHANGES.fullmatch(name))


def latest(folder: Folder) -> State | None:
    """Return the last revision. The manifest is a copy of it, for a log that is damaged or was not copied along."""
    numbers = [int(match[1]) for match in map(_REVISION.fullmatch, folder.names(WORK)) if match]
    if not numbers:
        return _read(folder, MANIFEST)
    copy = None
    with suppress(DamagedFileError):
        copy = _read(folder, MANIFEST)
    if copy is not None and copy.revision >= max(numbers):
        return read_revision(folder, copy.revision) or copy
    try:
        return _read(folder, _revision_name(max(numbers)))
    except DamagedFileError as error:
        raise DamagedFileError(f"{error} Delete it, and run the job again. The vectors are kept.") from None


def check_is_ours(folder: Folder, overwrite: bool) -> None:
    """Refuse a folder that holds others' files, or unless they are to be replaced, vectors of an unknown model."""
    if folder.system.isfile(folder.root):
        raise FileExistsError(f"The output {folder.location} is a file. Name a folder.")
    names = folder.names()  # before the log, which a task that starts beside this one writes first
    has_log = any(map(_REVISION.fullmatch, folder.names(WORK)))
    has_parts = any(map(tag_of, names))
    try:
        is_known = has_log or latest(folder) is not None
    except DamagedFileError:
        is_known = False
    foreign = [name for name in names if not name.startswith(("_", ".")) and tag_of(name) is None]
    if is_known:
        foreign = [name for name in foreign if name.endswith(".parquet")]
    elif not has_parts:
        foreign += [name for name in names if name in (MANIFEST, REJECTED)]
    if foreign:
        raise FileExistsError(
            f"The output {folder.location} holds other files, such as {foreign[-1]}. Name a new folder."
        )
    if has_parts and not is_known:
        if not overwrite:
            raise FileExistsError(
                f"{folder.location} has lost both {MANIFEST} and {WORK}/, so the model of its vectors is not known. "
                "Restore either, or encode everything again with --overwrite (overwrite=True)."
            )
        folder.remove(MANIFEST)


def append(folder: Folder, state: State) -> bool:
    """Add a revision to the log, and return whether it is this job that did."""
    content = {"format": FORMAT, "version": VERSION, **asdict(state)}
    try:
        folder.write_json(_revision_name(state.revision), content, exclusive=True)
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
        if name in present and is_ours(name):  # format 1 listed other files too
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
    if complete:
        folder.write_json(_REPORTED, {"reported": reported})
    content = {"format": FORMAT, "version": VERSION, "complete": complete, "reported": reported}
    folder.write_json(MANIFEST, content | asdict(replace(state, obsolete=[])))


def reported_revision(folder: Folder) -> int:
    """Return the last revision whose job ended. Two files say so, since either may be lost."""
    for name in (_REPORTED, MANIFEST):
        with suppress(DamagedFileError):
            content = folder.read_json(name)
            if isinstance(content, dict) and isinstance(content.get("reported"), int):
                return content["reported"]
    state = latest(folder)
    if state is None:
        return 0
    return state.revision - 1 if state.oldest is None else state.since  # to list a change twice is the lesser harm


def load_ranges(output: Location, storage_options: Mapping[str, Any] | None = None) -> np.ndarray:
    """Load the calibration of an int8 or uint8 corpus. Pass it as `ranges=` to quantise queries alike."""
    if (state := latest(Folder(output, storage_options))) is None:
        raise FileNotFoundError(f"{output} is not the output of encode_corpus.")
    if (ranges := state.record.calibration()) is None:
        raise ValueError(f"{output} has dtype {state.options['dtype']}, and so no ranges.")
    return ranges
