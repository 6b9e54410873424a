"""What a run of the corpus job did, and how it understood its input."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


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
    revision: int | None = None  # of the complete output, for a later `changes_since`
    model: str = ""  # its kind
    prompt: str = ""
    columns: tuple[str, ...] = ()  # how the shards were read, once for each way
    left_out: tuple[str, ...] = ()  # the input's other columns
    dropped: Mapping[str, int] = field(default_factory=dict, hash=False)  # rejected and blank rows, by the reason
    changes: str | None = None  # what the file of changes holds

    @property
    def complete(self) -> bool:
        return not self.waiting

    def __str__(self) -> str:
        own = f"{self.encoded:,} encoded, {self.reused:,} reused"
        if self.waiting:
            first = self.waiting[0] or "0 (or the last, if they count from 1)"
            more = f" and {len(self.waiting) - 1} more" if len(self.waiting) > 1 else ""
            lacking = f"it lacks task {first}{more}, with this input and these options"
            return f"{own} in this task. The output is not complete: {lacking}."
        rest = f"{self.removed:,} removed, {self.truncated:,} truncated, {self.rejected:,} rejected"
        return f"{self.documents:,} documents; {own}, {rest}."

    def details(self) -> str:
        """Say in a few lines which model, prompt and columns the run used, and what it left out."""
        lines = {
            "Model": self.model,
            "Prompt": repr(self.prompt) if self.prompt else "none",
            "Columns": "; ".join(self.columns),
            "Left out": f"{', '.join(map(repr, self.left_out)):.1000}" or "no column",
            "Dropped": ", ".join(f"{count:,} ({reason})" for reason, count in self.dropped.items()),
            "Revision": self.revision,
            "Changes": self.changes,
        }
        if self.revision is not None:
            lines["Dropped"] = lines["Dropped"] or "no row"
        return "\n".join(f"  {title}: {value}" for title, value in lines.items() if value)
