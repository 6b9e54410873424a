"""Listing the files that a job's inputs name, without those that the job itself writes."""

from __future__ import annotations

import glob
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from ..storage.folder import WEB_PREFIXES, Folder, Location, first_contact
from ..storage.places import Places, is_within
from ..storage.web import WebFiles

_Details = Mapping[str, Any]


class InputFile(NamedTuple):
    system: Any
    path: str
    details: _Details


def list_inputs(
    inputs: Sequence[Location], options: Mapping[str, Any] | None, outputs: Sequence[Folder]
) -> tuple[list[str], list[InputFile]]:
    """Return the folder that each input starts from, and all their files in order."""
    own = Places(outputs)
    places = [Folder(each, options) for each in inputs]
    # On a second run, the shell expands `data/*` to the output `data/vectors` too.
    places = [place for place in places if not _is_output_folder(place, outputs)] or places
    roots: list[str] = []
    files: dict[tuple[str, str], InputFile] = {}
    web = None
    for place in places:
        system = place.system
        if own.hold(system, place.root):
            raise ValueError(f"The input {place.location} is the output, or is in it. Choose another output.")
        if place.location.startswith(WEB_PREFIXES):
            root, found = _files_on_web(place)
            web = web or WebFiles(system)
            system = web
        else:
            root, found = _files_at(place, own)
        if not found:
            raise FileNotFoundError(f"{place.location}: no such file, and no files in such a folder or glob.")
        roots.append(root)
        files |= {(path, str(place.system.protocol)): InputFile(system, path, found[path]) for path in found}
    return roots, [files[key] for key in sorted(files)]


def _is_output_folder(place: Folder, outputs: Sequence[Folder]) -> bool:
    is_folder = place.is_local and os.path.isdir(place.root)
    return is_folder and any(is_within(place, output) and is_within(output, place) for output in outputs)


def _files_at(place: Folder, own: Places) -> tuple[str, dict[str, _Details]]:
    """Return the folder that a file, folder or glob starts from, and its files with their details."""
    system, path = place.system, place.root
    try:
        with first_contact(system, place.location) as limit:
            details = _followed(system, path, system.info(path, **limit))
    except OSError as error:
        if isinstance(error, ConnectionError) or not (isinstance(error, FileNotFoundError) or glob.has_magic(path)):
            raise
    else:
        if details["type"] == "directory":
            return path, dict(_below(system, path, own))
        if details["type"] != "file":
            raise ValueError(f"{path} is not a regular file. The job reads its input twice, so save it to one first.")
        return posixpath.dirname(path), {path: details}
    if not glob.has_magic(path):
        if place.is_local and os.path.exists(path):
            raise ValueError(f"{path} is not a regular file. The job reads its input twice, so save it to one first.")
        return path, {}
    root = _before_glob(path)
    found: dict[str, _Details] = {}
    for match, details in system.glob(path, detail=True).items():
        if not any(map(is_hidden, match[len(root) :].split("/"))) and not own.hold(system, match):
            details = _followed(system, match, details)
            found |= _below(system, match, own) if details["type"] == "directory" else {match: details}
    return root, found


def _files_on_web(place: Folder) -> tuple[str, dict[str, _Details]]:
    """A glob is matched against the links of the server's index pages."""
    system, url = place.system, place.root
    is_glob = "*" in url.partition("?")[0]
    try:
        with first_contact(system, place.location) as limit:
            urls = system.glob(url) if is_glob else [url]
            found = {each: system.info(each, **limit) for each in urls if not each.endswith("/")}
    except FileNotFoundError as error:
        raise FileNotFoundError(f"Cannot fetch {place.location} ({error.__cause__ or 'not found'}).") from None
    return _before_glob(url) if is_glob else posixpath.dirname(url.partition("?")[0]), found


def _before_glob(path: str) -> str:
    return posixpath.dirname(re.split(r"[*?\[]", path)[0])


def _below(system: Any, folder: str, own: Places, above: tuple[str, ...] = ()) -> Iterator[tuple[str, _Details]]:
    real = os.path.realpath(folder) if isinstance(system, LocalFileSystem) else folder
    if real in above:  # a link to a folder that is being listed
        return
    entries = {details["name"].rstrip("/"): details for details in system.ls(folder, detail=True)}
    if above and {f"{folder}/_manifest.json", f"{folder}/_job"} <= entries.keys():  # the vectors of another run
        return
    if above and {f"{folder}/modules.json", f"{folder}/.work"} <= entries.keys():  # the model of a `train` run
        return
    for path, details in entries.items():
        if path != folder and not is_hidden(posixpath.basename(path)) and not own.hold_entry(system, path, details):
            details = _followed(system, path, details)
            if details["type"] == "directory":
                yield from _below(system, path, own, (*above, real))
            else:
                yield path, details


def _followed(system: Any, path: str, details: _Details) -> _Details:
    return system.info(os.path.realpath(path)) if details.get("islink") else details


def is_hidden(name: str) -> bool:
    return name.startswith(("_", "."))


def would_be_listed(file: Folder, inputs: Any, options: Mapping[str, Any] | None) -> bool:
    """Whether a file, once it exists, is in a folder or glob of the inputs."""
    if is_hidden(posixpath.basename(file.root)):
        return False
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs if isinstance(inputs, Sequence) else ()
    for place in (Folder(each, options) for each in given):
        if is_within(file, place):
            return True
        if glob.has_magic(place.root) and type(place.system) is type(file.system):
            root = _before_glob(place.root)
            pattern = glob_translate(place.root[len(root) + 1 :])
            below = name_within(file, root)
            if below and any(re.match(pattern, "/".join(below[: end + 1])) for end in range(len(below))):
                return True
    return False


def name_within(file: Folder, root: str) -> tuple[str, ...]:
    """Return the parts of a file's path below a folder of its file system, or none if it is elsewhere."""
    path, folder = (Path(each).resolve() if file.is_local else PurePosixPath(each) for each in (file.root, root))
    return path.relative_to(folder).parts if path.is_relative_to(folder) else ()
