"""A folder on a disk or in an object store, whose files appear whole or not at all."""

from __future__ import annotations

import io
import json
import os
import posixpath
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ..utils.checks import require
from ..utils.io import flush

Location = str | os.PathLike[str]


def token() -> str:
    """Return a name that no other writer has, whatever the script's random seed."""
    return os.urandom(6).hex()


def file_system(location: Location, options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """Return the fsspec file system of a path or URL, and the path within it."""
    if "://" not in (url := os.fspath(location)):
        return LocalFileSystem(), os.path.abspath(os.path.expanduser(url))
    if url.startswith(("s3://", "s3a://")):
        require("s3", "s3fs")
    system, path = fsspec.core.url_to_fs(url, **options or {})
    system.invalidate_cache()
    return system, path.rstrip("/")


class UnreachableError(RuntimeError):
    """A file could not be fetched, which says nothing about its content."""


class _Fetched(io.RawIOBase):
    """Tells the storage's errors apart from those of damaged content, which decoders raise as `OSError` too."""

    def __init__(self, system: Any, path: str) -> None:
        self._path = path
        self._file = self._tried(system.open, path, "rb")

    def _tried(self, call: Any, *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except Exception as error:
            raise UnreachableError(f"Cannot read {self._path} ({type(error).__name__}: {error}).") from error

    def readinto(self, buffer: Any) -> int:
        return self._tried(self._file.readinto, buffer)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()


def reading(system: Any, path: str) -> IO[bytes]:
    return io.BufferedReader(_Fetched(system, path), 1 << 16)


class Folder:
    def __init__(self, location: Location, options: Mapping[str, Any] | None = None) -> None:
        self.location = os.fspath(location)
        self.system, self.root = file_system(location, options)
        self._is_local = isinstance(self.system, LocalFileSystem)

    def path(self, name: str) -> str:
        return posixpath.join(self.root, name).rstrip("/")

    def names(self, within: str = "") -> list[str]:
        """List what is directly in a subfolder, by names that begin with the subfolder's."""
        self.system.invalidate_cache()
        try:
            paths = {path.rstrip("/") for path in self.system.ls(self.path(within), detail=False)}
        except FileNotFoundError:
            return []
        return sorted(posixpath.join(within, posixpath.basename(path)) for path in paths - {self.path(within)})

    def open(self, name: str) -> IO[bytes]:
        return reading(self.system, self.path(name))

    def read_json(self, name: str) -> Any:
        """Return a file's content, or None if there is no such file."""
        try:
            return json.loads(self.system.cat_file(self.path(name)))
        except FileNotFoundError:
            return None
        except ValueError:
            raise ValueError(f"{self.path(name)} is damaged: it is not JSON.") from None

    def write_json(self, name: str, content: Any, exclusive: bool = False) -> None:
        with self.writing(name, exclusive) as file:
            file.write(json.dumps(content, indent=1).encode() + b"\n")

    @contextmanager
    def writing(self, name: str, exclusive: bool = False) -> Iterator[IO[bytes]]:
        """Yield a file that gets its name once it is whole. If `exclusive`, a taken name is a `FileExistsError`."""
        target = self.path(name)
        draft = posixpath.join(posixpath.dirname(target), f".{token()}.tmp")
        if not self._is_local:
            with tempfile.NamedTemporaryFile() as file:
                yield file
                file.flush()
                self._upload(file.name, target, draft, exclusive)
            return
        os.makedirs(os.path.dirname(target), exist_ok=True)
        try:
            with open(draft, "wb") as local:
                yield local
            flush(Path(draft))
            (_link if exclusive else os.replace)(draft, target)
            flush(Path(target).parent)
        finally:
            Path(draft).unlink(missing_ok=True)

    def _upload(self, local: str, target: str, draft: str, exclusive: bool) -> None:
        if exclusive:
            try:
                self.system.pipe_file(target, Path(local).read_bytes(), mode="create")
            except OSError:  # stores differ in how they refuse a conditional write
                self.system.invalidate_cache()
                if self.system.exists(target):
                    raise FileExistsError(target) from None
                raise
        elif self.system.async_impl:  # an object store, where an upload is atomic
            self.system.put_file(local, target)
        else:
            self.system.makedirs(posixpath.dirname(target), exist_ok=True)
            self.system.put_file(local, draft)
            self.system.mv(draft, target)

    def move(self, name: str, to: str) -> None:
        """Rename a file, unless another process has done so."""
        with suppress(FileNotFoundError):
            if self._is_local:
                os.replace(self.path(name), self.path(to))
                flush(Path(self.path(to)).parent)
            else:
                self.system.cp_file(self.path(name), self.path(to))
                self.remove(name)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.system.rm_file(self.path(name))


def _link(draft: str, target: str) -> None:
    try:
        os.link(draft, target)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:  # a file system without hard links
        if os.path.exists(target):
            raise FileExistsError(target) from None
        os.replace(draft, target)
