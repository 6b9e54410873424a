"""One run of the corpus job, by one task and on one of its ranks: scan, encode, commit."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ..digests import digest_items
from ..distributed.process_group import ProcessGroup
from ..encoding.call import Call
from ..encoding.engines.local import Engine
from ..encoding.quantization import needs_ranges
from ..jobs.loading import describe_model
from ..jobs.progress import alone, progress
from ..readers.documents import DocumentReader
from ..readers.shards import Shard, share_of
from ..readers.tables import Fault, refuse
from ..storage.folder import Folder
from ..utils.logging import logger
from . import commit, history
from .calibration import Sample, calibrated, ranges_fit
from .index import Index
from .parts import WORK, DamagedPartError, PartWriter, check_part, final, tag_of
from .report import Report
from .scan import Scan, rejection, scan
from .state import REJECTED, State, append, carry_out, latest, reported_revision, stage_strays, write_manifest
from .vectors import Converter, encode_documents, missing_documents

_A_HANDFUL = 10  # documents, whose removal needs no confirmation
_FEWEST_TO_CHECK_RANGES = 16  # new documents
_LONG_RUN = 10_000  # texts, from which on a run says what it has read before it encodes
_TRIES = 5


@dataclass(frozen=True)
class RunOptions:
    task: tuple[int, int]
    skip: bool
    overwrite: bool
    allow_removal: bool
    changes: Folder | None
    changes_since: int | None
    show: bool
    prompt_is_inherited: bool  # from the output, and an overwrite would take another


@dataclass
class Run:
    call: Call
    engine: Engine
    group: ProcessGroup
    shards: list[Shard]
    reader: DocumentReader
    output: Folder
    settings: State  # as this run wants them
    options: RunOptions
    scratch: Path
    index: Index

    def run(self) -> Report:
        group, index = self.group, self.index
        self._found = group.broadcast_object(self._check_output)
        self._mine = share_of(share_of(self.shards, *self.options.task), group.rank, group.size)
        self._scan()
        state = alone(group, self._begin)
        index.load_stored(self.output)
        self._first_parts = set(index.parts)
        self._check_parts(state)
        state = alone(group, partial(self._prepare, state))
        documents = index.number("SELECT count(*) FROM documents")
        encoded, outcome = 0, None
        while outcome is None:  # a part in a store is checked only when the commit reads it
            count, done = self._encode_missing(state)
            encoded += count
            outcome = alone(group, partial(self._end, state, done))
        return replace(self._report(), encoded=encoded, reused=documents - encoded, **outcome)

    @property
    def _is_whole(self) -> bool:
        return self.options.task[1] == 1

    def _report(self) -> Report:
        return Report(
            encoded=0,
            reused=0,
            model=describe_model(self.call.model),
            prompt=self.call.options.prompt or "",
            columns=tuple(dict.fromkeys(words for each in self._scans for words in each.columns)),
            left_out=tuple(dict.fromkeys(name for each in self._scans for name in each.left_out)),
        )

    def _check_output(self) -> State | None:
        """Return the output's state. Refuse other settings, and changes that cannot be listed, before any work."""
        state = self._check_settings()[0]
        if self.options.changes is not None:
            history.steps_since(self.output, state or self.settings, self._since())
        return state

    def _since(self) -> int:
        given = self.options.changes_since
        return reported_revision(self.output) if given is None else given

    def _check_settings(self) -> tuple[State | None, bool, bool]:
        """Return the output's state, and whether its vectors and its columns are of other settings."""
        if (state := latest(self.output)) is None:
            return None, True, True
        vectors = state.vector_differences(self.settings, self.call.model)
        columns = state.column_differences(self.settings)
        if (vectors or columns) and not self.options.overwrite:
            raise ValueError(
                f"{self.output.location} was made from {state.model or 'a model'} with another "
                f"{'; '.join(vectors + columns)}. Name another output, or replace it with --overwrite (overwrite=True)."
                f"{self._prompt_advice()}"
            )
        return state, bool(vectors), bool(columns)

    def _prompt_advice(self) -> str:
        if not self.options.prompt_is_inherited:
            return ""
        return f" To keep the output's prompt then, add --prompt {self.call.options.prompt or ''!r}."

    def _scan(self) -> None:
        """Check this rank's shards, and load the keys of the whole task."""
        group, self._home = self.group, Folder(self.scratch)
        total = sum(group.all_gather_object(sum(shard.size for shard in self._mine)))
        unit = "row" if self.shards[0].is_dataset else "B"
        sample = Sample() if needs_ranges(self.call.precision) and self.settings.record.ranges is None else None
        with progress(group, self.options.show, "Reading", total, unit, brief=True) as advance:
            found = scan(self._mine, self.reader, self.options.skip, self.scratch, advance, sample)
            if group.size > 1:
                found, self._home = found.shared(self._home, self.output), self.output
        self._sample = None if sample is None else Sample.merged(group.all_gather_object(Sample.merged([sample])))
        self._scans = group.all_gather_object(found)
        self._digest = digest_items(each.digest for each in self._scans)
        if group.size > 1 and not {name for each in self._scans for name in each.keys} <= {*self.output.names(WORK)}:
            raise RuntimeError(f"The ranks must share the folder {self.output.location}, or write to an object store.")
        self._load(self._home, self._scans, self._is_whole)

    def _load(self, folder: Folder, scans: list[Scan], is_whole: bool) -> None:
        self.index.load_documents(folder, scans)
        with (self.scratch / "repeats").open("wb") as file:
            for fault in self.index.drop_repeats(self.shards, any(each.may_repeat for each in scans)):
                file.write(rejection(fault)) if self.options.skip else refuse(fault)
        if is_whole and not self.index.number("SELECT count(*) FROM documents"):  # which would remove every vector
            faults = (Fault(**{"line": None} | json.loads(line)) for line in commit.rejected_lines(folder, scans))
            raise ValueError(f"The input holds no documents. {next(faults, '')}".strip())

    @cached_property
    def _corpus_sample(self) -> Sample:
        return self._sample if self._sample and self._is_whole else Sample.of_shards(self.shards, self.reader)

    def _begin(self, stale_tag: str | None = None) -> State:
        """Bring the output to this run's settings. Of tasks that start together, the first decides the calibration."""
        for _ in range(_TRIES):
            state, other_vectors, other_columns = self._check_settings()
            if state is not None:
                carry_out(self.output, state)
                if not other_vectors and state.tag != stale_tag:
                    return replace(state, options=self.settings.options) if other_columns else state
            settings = self.settings
            if self._sample is not None:
                ranges = calibrated(self.call, self.engine, self._corpus_sample).tolist()
                settings = replace(settings, record=replace(settings.record, ranges=ranges))
            if state is not None:
                settings = commit.cleared(self.output, self.index, state, settings)
            if append(self.output, settings):
                write_manifest(self.output, settings, complete=False)
        raise OSError(f"Cannot write to {self.output.location}: what is written there does not appear.")

    def _check_parts(self, state: State) -> None:
        """Compare the local parts that have this task's texts with their checksums, a share on each rank."""
        if not self.output.is_local:
            return
        names = self.index.parts_in_use(state.tag, by_any=self._is_whole)
        with progress(self.group, self.options.show, "Checking", len(names), "part", brief=True) as advance:
            for name in names[self.group.rank :: self.group.size]:
                check_part(self.output, name)
                advance(1)

    def _prepare(self, state: State) -> State:
        """Refuse an update that would do harm, before anything is encoded. Return the state to encode for."""
        self.index.load_stored(self.output)
        if self._is_whole:
            self._check_update(state, self._scans)
        ranges = state.record.calibration()
        if ranges is None or self._sample is None or state.tag == self.settings.tag:
            return state
        if self.index.find_missing(state.tag)[1] < _FEWEST_TO_CHECK_RANGES:
            return state
        fits = partial(ranges_fit, self.call, self.engine, ranges=ranges)
        if fits(self._sample) or (not self._is_whole and fits(self._corpus_sample)):
            return state
        if not self.options.overwrite:
            raise ValueError(
                f"The {self.call.precision} ranges of {self.output.location} come from other documents, and would clip "
                "the vectors of these. Calibrate and encode the whole corpus again with --overwrite (overwrite=True)."
                f"{self._prompt_advice()}"
            )
        return self._begin(stale_tag=state.tag)

    def _check_update(self, state: State, scans: list[Scan]) -> None:
        """Refuse to remove much of the output unasked, or to write a list of changes that may lack an id."""
        knows_all_ids = history.load_committed(self.output, self.index, state)
        if not knows_all_ids and self.options.changes is not None and self._since() > history.EMPTY_REVISION:
            raise history.LostHistoryError(self.output, self._since(), "the ids of a lost part are not known")
        removed, total = history.count_removed(self.index, state)
        total = max(total, sum(state.files.values()))
        shortfall = total - self.index.number("SELECT count(*) FROM documents")
        has_other_ids = self._found is not None and self._found.id_column != state.id_column
        removed = shortfall if has_other_ids else max(removed, shortfall)
        if removed > _A_HANDFUL and 5 * removed > total and not self.options.allow_removal:
            cause = "lacks or rejects" if any(each.rejected for each in scans) else "lacks"
            raise ValueError(
                f"This run would remove {removed:,} of the {total:,} documents in {self.output.location}, since its "
                f"input {cause} them. An update needs the whole corpus as its input. If they are meant to go, pass "
                "--allow-removal (allow_removal=True)."
            )

    def _encode_missing(self, state: State) -> tuple[int, State | None]:
        """Return how many documents were encoded, and the revision that has this task's documents already, if any."""
        group, index, show = self.group, self.index, self.options.show
        index.load_stored(self.output)
        texts, count = index.find_missing(state.tag)
        if len(set(group.all_gather_object((texts, count)))) > 1:
            raise RuntimeError(f"The ranks see different files in {self.output.location}. They must share that folder.")
        done = group.broadcast_object(lambda: self._committed_already(state, count))
        if done is not None:
            return 0, done
        if show and group.is_main and texts >= _LONG_RUN:
            print(self._report().details(), file=sys.stderr)
        with progress(group, show, "Encoding", texts, "text") as advance:
            # The parts of a finished job stay as they are until the new ones are ready.
            tidy = None if state.files else partial(stage_strays, self.output)
            writer = PartWriter(self.output, state.tag, bool(state.files), soon=True, after_write=tidy)
            convert = Converter(state.options["dtype"], state.record.calibration(), self._sample is not None)
            documents = missing_documents(index, group.rank, self._mine, self.reader)
            encode_documents(self.call, self.engine, documents, convert, writer, advance)
        return count, None

    @cached_property
    def _input(self) -> str:
        """Name the input and the options, as every task of one job sees them."""
        shards = [f"{shard.name} {shard.size} {shard.stamp} {shard.format}" for shard in self.shards]
        return digest_items([repr([self.options.task[1], self.options.skip, self.reader]), shards])

    def _is_this_job(self, state: State) -> bool:
        run = state.run
        return run is not None and run["input"] == self._input and run["tasks"][self.options.task[0]] == self._digest

    def _committed_already(self, state: State, missing: int) -> State | None:
        """Return the revision that has this task's documents, if there is one. Else call the output incomplete."""
        now = latest(self.output)
        if not self._is_whole and now is not None and now.tag == state.tag and self._is_this_job(now):
            present = set(map(final, filter(tag_of, (*self.output.names(), *self.output.names(WORK)))))
            if (now.revision > state.revision or not missing) and now.files.keys() <= present:
                return now
        write_manifest(self.output, state, complete=False)
        return None

    def _end(self, state: State, done: State | None) -> dict[str, Any] | None:
        """Commit if every task has ended, and return the report's fields, or None if more must be encoded first."""
        if done is None:
            try:
                done, waiting = self._commit(state)
            except (FileNotFoundError, RuntimeError, ValueError) as error:  # another task may have committed meanwhile
                if isinstance(error, DamagedPartError) and self._is_whole and error.name in self._first_parts:
                    return None
                if not ((done := latest(self.output)) and done.revision > state.revision and self._is_this_job(done)):
                    raise
            else:
                if done is None:
                    return {"waiting": waiting}
        carry_out(self.output, done)
        stage_strays(self.output)
        listed = commit.publish(self.output, self.index, done, self.options.changes, self.options.changes_since)
        if done.counts["rejected"]:
            logger.warning(
                f"{done.counts['rejected']:,} rows or shards were rejected: see {self.output.path(REJECTED)}."
            )
        return {**done.counts, "dropped": done.dropped, "revision": done.revision, "changes": listed}

    def _commit(self, state: State) -> tuple[State | None, tuple[int, ...]]:
        folder, scans, digests = self._home, self._scans, [self._digest]
        if not self._is_whole:
            notes = self._meet(state)
            if waiting := tuple(task for task, note in enumerate(notes) if note is None):
                self._check_revision(state)
                return None, waiting
            folder, digests = self.output, [note["digest"] for note in notes]
            scans = [Scan(**each) for note in notes for each in note["scans"]]
            self._load(folder, scans, is_whole=True)
            self.index.load_stored(self.output)
            self._check_revision(state)
            self._check_update(state, scans)
        following = commit.next_state(self.output, self.index, state, {"input": self._input, "tasks": digests})
        blank = sum(each.blank for each in scans)
        following = commit.with_rejected(self.output, following, self._rejected(folder, scans), blank)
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
        number, count = self.options.task
        names = [f"{WORK}/task-{state.revision}-{self._input}-{task}.json" for task in range(count)]
        scans = self._scans if self._home is self.output else [self._scans[0].shared(self._home, self.output)]
        self.output.write_json(names[number], {"digest": self._digest, "scans": list(map(asdict, scans))})
        present = set(self.output.names(WORK))
        is_last = present.issuperset(names)
        return [(self.output.read_json(name) if is_last else {}) if name in present else None for name in names]
