"""`CorpusFolder`: deciding whether the corpus job may write to a folder."""

from __future__ import annotations

from ..jobs.work_folder import WorkFolder
from ..storage.folder import DamagedFileError
from .parts import WORK, is_part
from .revisions import CORPUS_FORMAT, MANIFEST, REJECTED, list_revisions, read_latest_state


class CorpusFolder(WorkFolder):
    """The output of the corpus job. It needs no lock, since the log of revisions settles which job commits."""

    format = CORPUS_FORMAT

    def has_state(self) -> bool:
        if list_revisions(self.output):
            return True
        try:
            return read_latest_state(self.output) is not None
        except DamagedFileError:
            return False

    def foreign_names(self, names: list[str], has_state: bool) -> list[str]:
        visible = [name for name in names if not name.startswith(("_", ".")) and not is_part(name)]
        if has_state:
            # A user's notes and scripts may stay, but other Parquet files would be read as vectors.
            return [name for name in visible if name.endswith(".parquet")]
        if any(is_part(name) for name in names):
            return visible
        return visible + [name for name in names if name in (MANIFEST, REJECTED)]

    def claim(self, overwrite: bool) -> None:
        """Refuse a folder that is not the job's. Refuse vectors of an unknown model too, unless they are replaced."""
        self.output.check_writable()
        self.check_is_ours()
        has_parts = any(is_part(name) for name in self.output.names())
        if not has_parts or self.has_state():
            return
        if not overwrite:
            raise FileExistsError(
                f"{self.output.location} has lost both {MANIFEST} and {WORK}/, so the model of its vectors is not "
                "known. Restore either, or encode everything again with --overwrite (overwrite=True)."
            )
        self.output.remove(MANIFEST)
