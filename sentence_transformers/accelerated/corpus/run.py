"""One run of the corpus job, by one task and on one of its ranks: scan, encode, commit."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..distributed.process_group import ProcessGroup
from ..encoding.call import Call
from ..encoding.engines.local import Engine
from ..encoding.quantization import needs_ranges
from ..utils.hashing import digest_items
from ..utils.logging import logger
from . import commit
from .documents import DocumentReader
from .index import Index
from .parts import WORK, PartWriter, final, tag_of
from .progress import alone, progress
from .scan import Scan, rejection, scan
from .shards import Shard, share_of
from .state import REJECTED, State, append, carry_out, latest, stage_strays, write_manifest
from .storage import Folder
from .tables import Fault, refuse
from .vectors import Converter, calibrated, encode_documents, missing_documents


@dataclass(frozen=True)
class Report:
    """What a run did, in documents. A task counts `encoded` and `reused` in its own shards.

    The other counts are those of the whole corpus, and are 0 until the job is complete.
    """

    encoded: int
    reused: int
    removed: int = 0
    truncated: int = 0
    rejected: int = 0
    documents: int = 0
    waiting: tuple[int, ...] = ()  # the tasks that have not ended, from 0
    prompt: str = ""

    @property
    def complete(self) -> bool:
        return not self.waiting

    def __str__(self) -> str:
        own = f"{self.encoded:,} encoded, {self.reused:,} reused"
        if self.waiting:
            first = self.waiting[0] or "0 (or the last, if they count from 1)"
            more = f" and {len(self.waiting) - 1} more" * (len(self.waiting) > 1)
            lacking = f"it lacks task {first}{more}, with this input and these options"
            return f"{own} in this task. The output is not complete: {lacking}."
        rest = f"{self.removed:,} removed, {self.truncated:,} truncated, {self.rejected:,} rejected"
        return f"{self.documents:,} documents; {own}, {rest}."


@dataclass
class Run:
    call: Call
    engine: Engine
    group: ProcessGroup
    shards: list[Shard]
    reader: DocumentReader
    output: Folder
    changes: Folder | None
    settings: State  # as this run wants them
    task: tuple[int, int]
    skip: bool
    overwrite: bool
    scratch: Path
    index: Index
    show: bool

    def run(self) -> Report:
        group, index = self.group, self.index
        group.broadcast_object(self._check_settings)
        mine = share_of(share_of(self.shards, *self.task), group.rank, group.size)
        self._scan(mine)
        state = alone(group, self._begin)
        index.load_stored(self.output)
        texts, encoded = index.find_missing(state.tag)
        reused = index.number("SELECT count(*) FROM documents") - encoded
        if len(set(group.all_gather_object((texts, encoded, reused)))) > 1:
            raise RuntimeError(f"The ranks see different files in {self.output.location}. They must share that folder.")
        done = group.broadcast_object(lambda: self._committed_already(state, encoded))
        if done is not None:
            encoded, reused = 0, encoded + reused
        else:
            with progress(group, self.show, "Encoding", texts, "text") as advance:
                # The parts of a finished job stay as they are until the new ones are ready.
                tidy = None if state.files else partial(stage_strays, self.output)
                writer = PartWriter(self.output, state.tag, bool(state.files), soon=True, after_write=tidy)
                convert = Converter(state.options["dtype"], state.record.calibration())
                documents = missing_documents(index, group.rank, mine, self.reader)
                encode_documents(self.call, self.engine, documents, convert, writer, advance)
        return Report(
            encoded, reused, prompt=self.call.options.prompt or "", **alone(group, lambda: self._end(state, done))
        )

    def _check_settings(self) -> tuple[State | None, bool, bool]:
        """Return the output's state, and whether its vectors and its columns are of other settings."""
        if (state := latest(self.output)) is None:
            return None, True, True
        vectors = state.vector_differences(self.settings, self.call.model)
        columns = state.column_differences(self.settings)
        if (vectors or columns) and not self.overwrite:
            raise ValueError(
                f"{self.output.location} was made from {state.model or 'a model'} with another "
                f"{'; '.join(vectors + columns)}. Name another output, or replace it with --overwrite (overwrite=True)."
            )
        return state, bool(vectors), bool(columns)

    def _scan(self, mine: list[Shard]) -> None:
        """Check this rank's shards, and load the keys of the whole task."""
        group, self._home = self.group, Folder(self.scratch)
        total = sum(group.all_gather_object(sum(shard.size for shard in mine)))
        unit = "row" if self.shards[0].is_dataset else "B"
        with progress(group, self.show, "Reading", total, unit, brief=True) as advance:
            found = scan(mine, self.reader, self.skip, self.scratch, advance)
            if group.size > 1:
                found, self._home = found.shared(self._home, self.output), self.output
        self._scans = group.all_gather_object(found)
        self._digest = digest_items(each.digest for each in self._scans)
        if group.size > 1 and not {name for each in self._scans for name in each.keys} <= {*self.output.names(WORK)}:
            raise RuntimeError(f"The ranks must share the folder {self.output.location}, or write to an object store.")
        self._load(self._home, self._scans, is_whole=self.task[1] == 1)

    def _load(self, folder: Folder, scans: list[Scan], is_whole: bool) -> None:
        self.index.load_documents(folder, scans)
        with (self.scratch / "repeats").open("wb") as file:
            for fault in self.index.drop_repeats(self.shards):
                file.write(rejection(fault)) if self.skip else refuse(fault)
        if is_whole and not self.index.number("SELECT count(*) FROM documents"):  # which would remove every vector
            faults = (Fault(**{"line": None} | json.loads(line)) for line in commit.rejected_lines(folder, scans))
            raise ValueError(f"The input holds no documents. {next(faults, '')}".strip())

    def _begin(self) -> State:
        """Bring the output to this run's settings. Of tasks that start together, the first decides the calibration."""
        while True:
            state, other_vectors, other_columns = self._check_settings()
            if state is not None:
                carry_out(self.output, state)
                if not other_vectors:
                    return replace(state, options=self.settings.options) if other_columns else state
            if needs_ranges(self.call.precision) and self.settings.record.ranges is None:
                ranges = calibrated(self.call, self.engine, self.shards, self.reader).tolist()
                settings = replace(self.settings, record=replace(self.settings.record, ranges=ranges))
            else:
                settings = self.settings
            if state is not None:
                settings = commit.cleared(self.output, self.index, state, settings)
            if append(self.output, settings):
                write_manifest(self.output, settings, complete=False)

    @property
    def _input(self) -> str:
        """Name the input and the options, as every task of one job sees them."""
        shards = [(shard.name, str(shard.size), shard.stamp, shard.format) for shard in self.shards]
        return digest_items([repr([self.task[1], self.skip, self.reader]), shards])

    def _is_this_job(self, state: State) -> bool:
        run = state.run
        return run is not None and run["input"] == self._input and run["tasks"][self.task[0]] == self._digest

    def _committed_already(self, state: State, missing: int) -> State | None:
        """Return the revision that has this task's documents, if there is one. Else call the output incomplete."""
        now = latest(self.output)
        if self.task[1] > 1 and now is not None and now.tag == state.tag and self._is_this_job(now):
            present = set(map(final, filter(tag_of, (*self.output.names(), *self.output.names(WORK)))))
            if (now.revision > state.revision or not missing) and now.files.keys() <= present:
                return now
        write_manifest(self.output, state, complete=False)
        return None

    def _end(self, state: State, done: State | None) -> dict[str, Any]:
        """Commit if every task has ended, and return the report's counts."""
        if done is None:
            try:
                done, waiting = self._commit(state)
            except (FileNotFoundError, RuntimeError):  # another task may have committed meanwhile
                if not ((done := latest(self.output)) and done.revision > state.revision and self._is_this_job(done)):
                    raise
            else:
                if done is None:
                    return {"waiting": waiting}
        carry_out(self.output, done)
        stage_strays(self.output)
        commit.publish(self.output, done, self.changes)
        if done.counts["rejected"]:
            logger.warning(
                f"{done.counts['rejected']:,} rows or shards were rejected: see {self.output.path(REJECTED)}."
            )
        return done.counts

    def _commit(self, state: State) -> tuple[State | None, tuple[int, ...]]:
        folder, scans, digests = self._home, self._scans, [self._digest]
        if self.task[1] > 1:
            notes = self._meet(state)
            if waiting := tuple(task for task, note in enumerate(notes) if note is None):
                self._check_revision(state)
                return None, waiting
            folder, digests = self.output, [note["digest"] for note in notes]
            self._load(folder, scans := [Scan(**each) for note in notes for each in note["scans"]], is_whole=True)
        following = commit.next_state(self.output, self.index, state, {"input": self._input, "tasks": digests})
        following = commit.with_rejected(self.output, following, self._rejected(folder, scans))
        self._check_revision(state)
        if not append(self.output, following):
            self._check_revision(state)
            raise RuntimeError(f"Cannot commit to {self.output.location}. Run the job again.")
        return following, ()

    def _rejected(self, folder: Folder, scans: list[Scan]) -> Iterator[bytes]:
        yield from commit.rejected_lines(folder, scans)
        with (self.scratch / "repeats").open("rb") as file:
            yield from file

    def _check_revision(self, state: State) -> None:
        if (now := latest(self.output)) is None or now.revision != state.revision:
            raise RuntimeError(f"Another job changed {self.output.location} meanwhile. Run this one again.")

    def _meet(self, state: State) -> list[Any]:
        """Leave a note that this task has ended, and return every task's. The last to leave one sees them all."""
        names = [f"{WORK}/task-{state.revision}-{self._input}-{task}.json" for task in range(self.task[1])]
        scans = self._scans if self._home is self.output else [self._scans[0].shared(self._home, self.output)]
        self.output.write_json(names[self.task[0]], {"digest": self._digest, "scans": list(map(asdict, scans))})
        present = set(self.output.names(WORK))
        is_last = present.issuperset(names)
        return [(self.output.read_json(name) if is_last else {}) if name in present else None for name in names]
