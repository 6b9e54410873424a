"""A folder on a disk or in an object store, whose files appear whole or not at all."""

from __future__ import annotations

import io
import json
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ..utils.checks import require
from ..utils.io import flush, when_unused

Location = str | os.PathLike[str]
WEB = ("http://", "https://")
_PATIENCE = 40  # seconds, for a store's first answer
_REMOTE_BUFFER, _LOCAL_BUFFER = 8 << 20, 1 << 16


def token() -> str:
    """Return a name that no other writer has, whatever the script's random seed."""
    return os.urandom(6).hex()


def file_system(location: Location, options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """Return the fsspec file system of a path or URL, and the path within it."""
    url, options = os.fspath(location), dict(options or {})
    if "://" not in url:
        return LocalFileSystem(), _absolute(url)
    if url.startswith(("s3://", "s3a://")):
        require("s3", "s3fs")
    if url.startswith(WEB):
        require("corpus", "aiohttp")
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=_PATIENCE, sock_read=3 * _PATIENCE)  # and none for a whole download
        options["client_kwargs"] = {"timeout": timeout, **options.get("client_kwargs", {})}
    system, path = fsspec.core.url_to_fs(url, **options)
    system.invalidate_cache()
    if isinstance(system, LocalFileSystem):
        if url.startswith("file://") and not os.path.lexists(path) and os.path.lexists(unquote(path)):
            path = unquote(path)  # as `Path.as_uri` writes it
        return system, _absolute(path)
    return system, path.rstrip("/")


def _absolute(path: str) -> str:
    """Return a path with slashes, as fsspec lists it. `link/..` is the parent of the link's target."""
    parts = Path(path).expanduser().absolute().parts
    resolved = len(parts) - parts[::-1].index("..") if ".." in parts else 1
    return Path(os.path.realpath(Path(*parts[:resolved])), *parts[resolved:]).as_posix()


@contextmanager
def first_contact(system: Any, location: str) -> Iterator[dict[str, Any]]:
    """Yield the options that limit the time of a call to a store. Say so if the store cannot be reached."""
    try:
        yield {"timeout": _PATIENCE} if system.async_impl else {}
    except Exception as error:
        if isinstance(error, FileNotFoundError) or isinstance(system, LocalFileSystem):
            raise
        is_late = isinstance(error, fsspec.FSTimeoutError)
        cause = f"no answer in {_PATIENCE} seconds" if is_late else f"{type(error).__name__}: {error}"
        raise ConnectionError(f"Cannot reach {location} ({cause}). Check its address and credentials.") from error


class UnreachableError(RuntimeError):
    """A file could not be fetched, which says nothing about its content."""

    @property
    def is_missing(self) -> bool:
        return isinstance(self.__cause__, FileNotFoundError)


class DamagedFileError(ValueError):
    """A file of the job's own does not hold what the job wrote."""


class _Fetched(io.RawIOBase):
    """Tells the storage's errors apart from those of damaged content, which decoders raise as `OSError` too."""

    def __init__(self, system: Any, path: str) -> None:
        self._path = path
        is_local = isinstance(system, LocalFileSystem)
        self._file = self._tried(io.FileIO if is_local else partial(system.open, cache_type="none"), path, "rb")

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


def reading(system: Any, path: str, in_order: bool = True) -> Any:
    """Open a file. Unless it is read `in_order`, a store is asked for no byte that the reader does not ask for."""
    file = _Fetched(system, path)
    if isinstance(system, LocalFileSystem):
        return io.BufferedReader(file, _LOCAL_BUFFER)
    return io.BufferedReader(file, _REMOTE_BUFFER) if in_order else file


class Folder:
    def __init__(self, location: Location, options: Mapping[str, Any] | None = None) -> None:
        self.location = os.fspath(location)
        self.system, self.root = file_system(location, options)
        self.is_local = isinstance(self.system, LocalFileSystem)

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

    def open(self, name: str, in_order: bool = True) -> IO[bytes]:
        return reading(self.system, self.path(name), in_order)

    def check_writable(self, is_file: bool = False) -> None:
        """Prove that the folder, or with `is_file` the folder above it, takes files, before any work is done."""
        if self.location.startswith(WEB):
            raise ValueError(f"Cannot write to {self.location}: HTTP is for reading. Name a path or an object store.")
        folder = posixpath.dirname(self.root) if is_file else self.root
        if self.is_local:
            if is_file and os.path.isdir(self.root):
                raise IsADirectoryError(f"{self.location} is a folder. Name a file.")
            existing = next(path for path in (Path(folder), *Path(folder).parents) if path.exists())
            if not existing.is_dir():
                raise FileExistsError(f"Cannot write to {self.location}: {existing} is a file. Name a folder.")
            if not os.access(existing, os.W_OK):
                raise PermissionError(f"Cannot write to {self.location}: the folder {existing} is read-only.")
            return
        draft = posixpath.join(folder, _draft_name())
        try:
            with first_contact(self.system, self.location) as limit:
                if not self.system.async_impl:
                    self.system.makedirs(folder, exist_ok=True)
                self.system.pipe_file(draft, b"probe", **limit)
                with suppress(FileNotFoundError):  # another task's commit has cleared it away
                    self.system.rm_file(draft)
        except FileNotFoundError as error:
            raise FileNotFoundError(f"Cannot write to {self.location} ({error}). Create the bucket first.") from None

    def read_json(self, name: str) -> Any:
        """Return a file's content, or None if there is no such file."""
        try:
            return json.loads(self.system.cat_file(self.path(name)))
        except FileNotFoundError:
            return None
        except ValueError:
            raise DamagedFileError(f"{self.path(name)} is damaged: it is not JSON.") from None

    def write_json(self, name: str, content: Any, exclusive: bool = False) -> None:
        with self.writing(name, exclusive) as file:
            file.write(json.dumps(content, indent=1).encode() + b"\n")

    @contextmanager
    def writing(self, name: str, exclusive: bool = False) -> Iterator[IO[bytes]]:
        """Yield a file that gets its name once it is whole. If `exclusive`, a taken name is a `FileExistsError`."""
        target = self.path(name)
        draft = posixpath.join(posixpath.dirname(target), _draft_name())
        if not self.is_local:
            with tempfile.TemporaryDirectory() as scratch:  # Windows opens no file twice
                with open(os.path.join(scratch, "upload"), "wb") as file:
                    yield file
                self._upload(file.name, target, draft, exclusive)
            return
        os.makedirs(os.path.dirname(target), exist_ok=True)
        try:
            with open(draft, "wb") as local:
                yield local
            flush(Path(draft))
            when_unused(_link if exclusive else os.replace, draft, target)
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
            if self.is_local:
                when_unused(os.replace, self.path(name), self.path(to))
                flush(Path(self.path(to)).parent)
            else:
                self.system.cp_file(self.path(name), self.path(to))
                self.remove(name)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            when_unused(self.system.rm_file, self.path(name))


def _draft_name() -> str:
    return f".{token()}.tmp"


def is_draft(name: str) -> bool:
    """Whether a file is one that `Folder.writing` has not finished."""
    return bool(re.fullmatch(r"\.[0-9a-f]{12}\.tmp", name))


def _link(draft: str, target: str) -> None:
    try:
        os.link(draft, target)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:  # a file system without hard links
        if os.path.exists(target):
            raise FileExistsError(target) from None
        os.replace(draft, target)
