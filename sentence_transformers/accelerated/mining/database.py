"""Opening SQLite files, which hold what must not stay in memory."""

from __future__ import annotations

import sqlite3
from pathlib import Path
from urllib.parse import quote

_FAST_WRITING = "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -32768;"


def open_database(path: Path, uri_options: str) -> sqlite3.Connection:
    """Open a file with SQLite's URI parameters, such as "immutable=1"."""
    # `Path.as_uri` makes a Windows share's server the URI's host, which SQLite refuses.
    name = path.absolute().as_posix()
    if not name.startswith("/"):
        name = f"/{name}"
    quoted_name = quote(name, safe="/:", errors="surrogateescape")
    return sqlite3.connect(f"file://{quoted_name}?{uri_options}", uri=True)


def create_database(path: Path, tables: str) -> sqlite3.Connection:
    """Make a file anew with the tables of an SQL script. The file has no journal, so a crash leaves it unusable."""
    path.unlink(missing_ok=True)
    database = open_database(path, "nolock=1")
    database.executescript(f"{_FAST_WRITING} {tables}")
    return database
