"""Giving every rank the main process's settings: vocabularies, tokenizers, configurations and modules' attributes."""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

import cloudpickle
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ...digests import digest_items
from ...distributed.process_group import ProcessGroup
from ...losses.traits import models_in
from ...utils.model_settings import describe, fields_of, is_from_library, is_tokenizer, settings_of

Key = tuple[str, ...]  # the attribute names that lead from the root module to a setting
_PER_RANK = re.compile(r"(^|_)(device|gpu|rank|main|world)($|_)")
_OBJECT_DEPTH = 3


def setting_digests(root: nn.Module, models_only: bool = False) -> dict[Key, str]:
    """Hash each setting of the models and losses in `root`. A module without weights counts as a setting too."""
    in_models = {module for model in models_in(root) for module in model.modules()}
    known: dict[int, tuple[Any, str]] = {}  # all layers hold the same configuration object
    digests = {}
    for path, module in root.named_modules():
        if path and (module in in_models or not models_only):
            owner = tuple(path.split("."))
            if next(module.parameters(), None) is None and next(module.buffers(), None) is None:
                digests[owner] = type(module).__name__
            for name, setting in settings_of(module).items():
                for key, value in _leaves((*owner, name), setting, _OBJECT_DEPTH):
                    if id(value) not in known:
                        known[id(value)] = value, digest_items([repr(describe(value))])
                    digests[key] = known[id(value)][1]
    return digests


def _leaves(key: Key, value: Any, depth: int) -> Iterator[tuple[Key, Any]]:
    """Split a user's object into its fields, so that only those that differ are copied, and nothing else."""
    is_whole = not depth or is_from_library(type(value)) or is_tokenizer(key[-1], value) or hasattr(value, "__len__")
    if is_whole or not (fields := fields_of(value)):
        yield key, value
        return
    yield key, type(value)
    for name, field in fields.items():
        yield from _leaves((*key, name), field, depth - 1)


def differing_settings(root: nn.Module, group: ProcessGroup) -> list[Key]:
    """Find the settings in which some rank's models differ from the main process's. A loss may differ on purpose."""
    mine = setting_digests(root, models_only=True)
    mains = group.broadcast_object(lambda: mine)
    differing = [key for key in mains if mine.get(key) != mains[key] and not _PER_RANK.search(key[-1])]
    return list(dict.fromkeys(key for each in group.all_gather_object(differing) for key in each))


def copy_settings_from_main(root: nn.Module, keys: Collection[Key], group: ProcessGroup) -> None:
    """Copy these settings to the other ranks. A reference to a module or weight becomes that rank's own."""
    if not keys or group.size == 1:
        return
    pickles = group.broadcast_object(lambda: [_pickled(root, key) for key in keys])
    for key, data in zip(keys, pickles):
        if data is not None and not group.is_main:
            assign_setting(root, key, _Unpickler(root, data).load())


def remove_settings(root: nn.Module, keys: Collection[Key]) -> None:
    for key in keys:
        with suppress(AttributeError):  # the main process has removed it already, or it went with its owner
            delattr(setting_at(root, key[:-1]), key[-1])


def setting_at(root: nn.Module, key: Key) -> Any:
    return reduce(getattr, key, root)


def assign_setting(root: nn.Module, key: Key, value: Any) -> None:
    """Set a setting. A tokenizer or configuration changes in place, because other modules may hold it too."""
    owner, name = setting_at(root, key[:-1]), key[-1]
    present = getattr(owner, name, None)
    is_shared = is_tokenizer(name, value) or isinstance(value, PreTrainedConfig)
    if is_shared and type(present) is type(value) and getattr(value, "__dict__", None):
        vars(present).update(vars(value))
    elif isinstance(value, Tensor) and isinstance(present, Tensor):
        setattr(owner, name, value.to(present.device))
    else:
        setattr(owner, name, value)


def _pickled(root: nn.Module, key: Key) -> bytes | None:
    value = setting_at(root, key)
    named = [*root.named_modules(), *root.named_parameters()]
    paths = {id(each): path for path, each in named if tuple(path.split("."))[: len(key)] != key}
    pickler = type("Pickler", (cloudpickle.Pickler,), {"persistent_id": lambda _, each: paths.get(id(each))})
    try:
        pickler(file := io.BytesIO()).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        owner = setting_at(root, key[:-1])
        if is_from_library(type(owner)) and fields_of(value) is None and not hasattr(value, "__len__"):
            return None  # such as a file or a lock that a script keeps on a module, which does not read it
        raise ValueError(
            f"The main process has another {'.'.join(key)} than the other ranks, and cannot send it to them ({error}). "
            "Set it alike on every rank, before training."
        ) from error
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    def __init__(self, root: nn.Module, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._root = root

    def persistent_load(self, path: str) -> Any:
        return setting_at(self._root, tuple(filter(None, path.split("."))))
