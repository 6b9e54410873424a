"""Opening SQLite files, which hold what must not stay in memory."""

from __future__ import annotations

import sqlite3
from pathlib import Path
from urllib.parse import quote


def connect(path: Path, options: str) -> sqlite3.Connection:
    # `Path.as_uri` makes a Windows share's server the URI's host, which SQLite refuses.
    name = path.absolute().as_posix()
    name = name if name.startswith("/") else f"/{name}"
    return sqlite3.connect(f"file://{quote(name, safe='/:', errors='surrogateescape')}?{options}", uri=True)


def create(path: Path, tables: str) -> sqlite3.Connection:
    """Make a file anew. It has no journal, so a crash leaves it unusable."""
    path.unlink(missing_ok=True)
    database = connect(path, "nolock=1")
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -32768; {tables}")
    return database
