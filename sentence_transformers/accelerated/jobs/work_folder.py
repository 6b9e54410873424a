"""A job's output, with the work folder in which the job keeps its state and its lock."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from ..storage.folder import Folder
from ..utils.io import file_lock, require_writable
from ..utils.stored_format import Content, StoredFormat

_LOCK = "lock"


class WorkFolder(ABC):
    """Decides whether an output belongs to a job, and keeps a second job out of it.

    A job deletes and replaces only files that it wrote, so it refuses an output that holds foreign files. Each job's
    subclass says which names are foreign.
    """

    format: ClassVar[StoredFormat]

    def __init__(self, output: Folder) -> None:
        self.output = output

    @abstractmethod
    def has_state(self) -> bool:
        """Whether a run of this job has recorded its state here."""

    @abstractmethod
    def foreign_names(self, names: list[str], has_state: bool) -> list[str]:
        """Return those of the output folder's entries that the job must not share the folder with."""

    def check_is_ours(self) -> None:
        """Refuse an output that is a file, that holds foreign files, or that a later release has written."""
        if self.output.system.isfile(self.output.root):
            raise FileExistsError(f"The output {self.output.location} is a file. Name a folder.")
        # A job writes its state before any other file. So the names are listed first, in case one starts meanwhile.
        names = self.output.names()
        foreign = self.foreign_names(names, self.has_state())
        if foreign:
            raise FileExistsError(
                f"The output {self.output.location} holds other files, such as {foreign[-1]}, which is not from this "
                "command. Name a new output."
            )


class LocalWorkFolder(WorkFolder):
    """An output on a local or mounted disk, which one job at a time uses. Its state is one JSON file in `work`."""

    state_file: ClassVar[str]
    written_before_state: ClassVar[tuple[str, ...]] = ()  # names in `work`
    activity: ClassVar[str]  # such as "mining", for messages

    def __init__(self, output: Path, work: Path) -> None:
        super().__init__(Folder(output))
        self.work = work

    def has_state(self) -> bool:
        return self.read_state() is not None

    def read_state(self) -> Content | None:
        """Return the stored state, or None if no run has begun. Refuse a work folder of another program."""
        state = Folder(self.work).read_json(self.state_file) if self.work.is_dir() else None
        if state is None and self._is_unused():
            return None
        if state is None or not self.format.is_format_of(state):
            raise FileExistsError(f"{self.work} is not from this command. Name a new output.")
        return self.format.migrate(state, state["version"], self.work)

    def _is_unused(self) -> bool:
        expected = {_LOCK, *self.written_before_state}
        names = {path.name for path in self.work.glob("[!.]*")}
        return not self.work.is_file() and names <= expected

    def write_state(self, state: Content) -> None:
        Folder(self.work).write_json(self.state_file, self.format.header() | state)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the work folder and lock it. Raise if another job holds the lock."""
        require_writable(self.work, "`output`")
        busy = RuntimeError(f"Another job is {self.activity} into {self.output.location}. Wait for it to end.")
        with file_lock(self.work / _LOCK, busy, required=False):
            yield
