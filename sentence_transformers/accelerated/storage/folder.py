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
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast
from urllib.parse import unquote

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from ..utils.checks import require
from ..utils.io import atomic_file, flush, when_unused
from .web import WebFiles

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

Location = str | os.PathLike[str]
WEB_PREFIXES = ("http://", "https://")
_PATIENCE = 40  # seconds, for a store's first answer
_REMOTE_BUFFER = 8 << 20
_LOCAL_BUFFER = 1 << 16


def random_name() -> str:
    """Return a name that no other writer has, whatever the script's random seed."""
    return os.urandom(6).hex()


def _find_file_system(location: Location, options: Mapping[str, Any] | None) -> tuple[AbstractFileSystem, str]:
    """Return the fsspec file system of a path or URL, and the path within that system."""
    url = os.fspath(location)
    if "://" not in url:
        return LocalFileSystem(), _absolute_path(url)
    options = dict(options or {})
    if url.startswith(("s3://", "s3a://")):
        require("s3", "s3fs")
    if url.startswith(WEB_PREFIXES):
        require("corpus", "aiohttp")
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=_PATIENCE, sock_read=3 * _PATIENCE)  # and none for a whole download
        options["client_kwargs"] = {"timeout": timeout, **options.get("client_kwargs", {})}
    system, path = fsspec.core.url_to_fs(url, **options)
    system.invalidate_cache()
    if not isinstance(system, LocalFileSystem):
        return system, path.rstrip("/")
    if url.startswith("file://") and not os.path.lexists(path) and os.path.lexists(unquote(path)):
        path = unquote(path)  # as `Path.as_uri` writes it
    return system, _absolute_path(path)


def _absolute_path(path: str) -> str:
    """Return a path with slashes, as fsspec lists it.

    `link/..` is the parent of the link's target, so links are resolved up to the last "..", and no further.
    """
    parts = Path(path).expanduser().absolute().parts
    last_resolved = max((index for index, part in enumerate(parts) if part == ".."), default=0)
    resolved = os.path.realpath(Path(*parts[: last_resolved + 1]))
    return Path(resolved, *parts[last_resolved + 1 :]).as_posix()


@contextmanager
def first_contact(system: AbstractFileSystem, location: str) -> Iterator[dict[str, int]]:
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


class _StoredFile(io.RawIOBase):
    """Tells the storage's errors apart from those of damaged content, which decoders raise as `OSError` too."""

    def __init__(self, system: AbstractFileSystem | WebFiles, path: str) -> None:
        self._path = path
        try:
            if isinstance(system, LocalFileSystem):
                self._file: io.RawIOBase = io.FileIO(path, "rb")
            else:
                self._file = system.open(path, "rb", cache_type="none")
        except Exception as error:
            raise self._unreachable(error) from error

    def _unreachable(self, error: Exception) -> UnreachableError:
        return UnreachableError(f"Cannot read {self._path} ({type(error).__name__}: {error}).")

    def readinto(self, buffer: WriteableBuffer) -> int | None:
        try:
            return self._file.readinto(buffer)
        except Exception as error:
            raise self._unreachable(error) from error

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if hasattr(self, "_file"):  # it is missing if opening failed
            self._file.close()
        super().close()


def open_for_reading(system: AbstractFileSystem | WebFiles, path: str, in_order: bool = True) -> BinaryIO:
    """Open a file. Unless it is read `in_order`, a store is asked for no byte that the reader does not ask for."""
    file = _StoredFile(system, path)
    if isinstance(system, LocalFileSystem):
        return io.BufferedReader(file, _LOCAL_BUFFER)
    if in_order:
        return io.BufferedReader(file, _REMOTE_BUFFER)
    return cast(BinaryIO, file)


class Folder:
    """A path or URL with its file system. The methods take names within the folder. `options` are fsspec's."""

    def __init__(self, location: Location, options: Mapping[str, object] | None = None) -> None:
        self.location = os.fspath(location)
        self.system, self.root = _find_file_system(location, options)
        self.is_local = isinstance(self.system, LocalFileSystem)

    def path(self, name: str) -> str:
        """Return the path that the file system has for a name in the folder."""
        return posixpath.join(self.root, name).rstrip("/")

    def names(self, within: str = "") -> list[str]:
        """List what is directly in a subfolder, by names that begin with the subfolder's."""
        self.system.invalidate_cache()
        subfolder = self.path(within)
        try:
            paths = {path.rstrip("/") for path in self.system.ls(subfolder, detail=False)}
        except FileNotFoundError:
            return []
        paths.discard(subfolder)
        return sorted(posixpath.join(within, posixpath.basename(path)) for path in paths)

    def open(self, name: str, in_order: bool = True) -> BinaryIO:
        """Open a file to read it. Pass `in_order=False` to fetch only some of its parts."""
        return open_for_reading(self.system, self.path(name), in_order)

    def check_writable(self, is_file: bool = False) -> None:
        """Prove that the folder, or with `is_file` the folder above it, takes files, before any work is done."""
        if self.location.startswith(WEB_PREFIXES):
            raise ValueError(f"Cannot write to {self.location}: HTTP is for reading. Name a path or an object store.")
        if self.is_local and is_file and os.path.isdir(self.root):
            raise IsADirectoryError(f"{self.location} is a folder. Name a file.")
        folder = posixpath.dirname(self.root) if is_file else self.root
        if self.is_local:
            self._check_writable_on_disk(Path(folder))
        else:
            self._check_writable_in_store(folder)

    def _check_writable_on_disk(self, folder: Path) -> None:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        if not existing.is_dir():
            raise FileExistsError(f"Cannot write to {self.location}: {existing} is a file. Name a folder.")
        if not os.access(existing, os.W_OK):
            raise PermissionError(f"Cannot write to {self.location}: the folder {existing} is read-only.")

    def _check_writable_in_store(self, folder: str) -> None:
        draft = posixpath.join(folder, _draft_name())
        try:
            with first_contact(self.system, self.location) as time_limit:
                if not self.system.async_impl:
                    self.system.makedirs(folder, exist_ok=True)
                self.system.pipe_file(draft, b"probe", **time_limit)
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

    def write_json(self, name: str, content: object, exclusive: bool = False) -> None:
        """Write a JSON file, as `writing` writes any file."""
        with self.writing(name, exclusive) as file:
            file.write(json.dumps(content, indent=1).encode() + b"\n")

    @contextmanager
    def writing(self, name: str, exclusive: bool = False) -> Iterator[BinaryIO]:
        """Yield a file that gets its name once it is whole. If `exclusive`, a taken name is a `FileExistsError`."""
        target = self.path(name)
        if self.is_local:
            with atomic_file(Path(target), _draft_name(), exclusive) as draft, open(draft, "wb") as file:
                yield file
        else:
            with tempfile.TemporaryDirectory() as scratch:  # Windows opens no file twice
                local = os.path.join(scratch, "upload")
                with open(local, "wb") as file:
                    yield file
                self._upload(local, target, exclusive)

    def _upload(self, local: str, target: str, exclusive: bool) -> None:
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
            folder = posixpath.dirname(target)
            draft = posixpath.join(folder, _draft_name())
            self.system.makedirs(folder, exist_ok=True)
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
        """Remove a file, unless another process has done so."""
        with suppress(FileNotFoundError):
            when_unused(self.system.rm_file, self.path(name))


def _draft_name() -> str:
    return f".{random_name()}.tmp"


def is_draft(name: str) -> bool:
    """Return whether a file is one that `Folder.writing` has not finished."""
    return bool(re.fullmatch(r"\.[0-9a-f]{12}\.tmp", name))
