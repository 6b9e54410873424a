"""The name, the version and the migrations of a format that users store."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Content = dict[str, Any]


@dataclass(frozen=True)
class StoredFormat:
    """A kind of file or folder that every later release must open.

    `migrations[n]` converts content of version n to version n + 1. A version without an entry needs no conversion.
    """

    kind: str
    version: int
    migrations: Mapping[int, Callable[[Content], Content]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"sentence-transformers-accelerated {self.kind}"

    def header(self) -> Content:
        """Return the entries that mark stored content as this format, in its current version."""
        return {"format": self.name, "version": self.version}

    def is_format_of(self, content: object) -> bool:
        """Whether the content has this format's header, in any version."""
        return isinstance(content, dict) and content.get("format") == self.name

    def check_version(self, version: int, where: str | os.PathLike[str]) -> None:
        """Refuse what a later release has written."""
        if version > self.version:
            raise ValueError(
                f"{os.fspath(where)} has format {version}, and this release reads up to {self.version}. "
                "Upgrade sentence-transformers-accelerated."
            )

    def migrate(self, content: Content, version: int, where: str | os.PathLike[str]) -> Content:
        """Convert content that was stored in `version` to the current version."""
        self.check_version(version, where)
        for step in sorted(self.migrations):
            if step >= version:
                content = self.migrations[step](content)
        return content
