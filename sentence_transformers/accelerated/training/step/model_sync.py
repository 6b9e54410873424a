"""Giving every rank the main process's settings: vocabularies, tokenizers, configurations and modules' attributes."""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain

import cloudpickle
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ...digests import digest_items
from ...distributed.process_group import ProcessGroup
from ...losses.traits import models_in
from ...utils.model_settings import describe, fields_of, is_from_library, is_tokenizer, settings_of

SettingKey = tuple[str, ...]  # the attribute names that lead from the root module to a setting
_PER_RANK = re.compile(r"(^|_)(device|gpu|rank|main|world)($|_)")
_OBJECT_DEPTH = 3


def digest_settings(root: nn.Module, models_only: bool = False) -> dict[SettingKey, str]:
    """Hash each setting of the models and losses in `root`. A module without weights counts as a setting too."""
    in_models = {module for model in models_in(root) for module in model.modules()}
    # All layers hold the same configuration object, which is hashed once.
    digests_by_id: dict[int, str] = {}
    hashed_values = []  # held, so that no other object gets their id
    digests = {}
    for path, module in root.named_modules():
        if not path or (models_only and module not in in_models):
            continue
        owner = tuple(path.split("."))
        if not _has_tensors(module):
            digests[owner] = type(module).__name__
        for name, setting in settings_of(module).items():
            for key, value in _split_into_fields((*owner, name), setting, _OBJECT_DEPTH):
                if id(value) not in digests_by_id:
                    digests_by_id[id(value)] = digest_items([repr(describe(value))])
                    hashed_values.append(value)
                digests[key] = digests_by_id[id(value)]
    return digests


def _has_tensors(module: nn.Module) -> bool:
    tensors = chain(module.parameters(), module.buffers())
    return next(tensors, None) is not None


def _split_into_fields(key: SettingKey, value: object, depth: int) -> Iterator[tuple[SettingKey, object]]:
    """Split a user's object into its fields, so that only those that differ are copied, and nothing else."""
    is_whole = not depth or is_from_library(type(value)) or is_tokenizer(key[-1], value) or hasattr(value, "__len__")
    fields = None if is_whole else fields_of(value)
    if not fields:
        yield key, value
        return
    yield key, type(value)
    for name, field in fields.items():
        yield from _split_into_fields((*key, name), field, depth - 1)


def find_differing_settings(root: nn.Module, group: ProcessGroup) -> list[SettingKey]:
    """Find the settings in which some rank's models differ from the main process's. A loss may differ on purpose."""
    own = digest_settings(root, models_only=True)
    on_main = group.broadcast_object(lambda: own)
    differing = [key for key in on_main if own.get(key) != on_main[key] and not _PER_RANK.search(key[-1])]
    on_any_rank = chain.from_iterable(group.all_gather_object(differing))
    return list(dict.fromkeys(on_any_rank))


def copy_settings_from_main(root: nn.Module, keys: Collection[SettingKey], group: ProcessGroup) -> None:
    """Copy these settings to the other ranks. A reference to a module or weight becomes that rank's own."""
    if not keys or group.size == 1:
        return
    pickles = group.broadcast_object(lambda: [_pickle_setting(root, key) for key in keys])
    for key, data in zip(keys, pickles):
        if data is not None and not group.is_main:
            assign_setting(root, key, _SettingUnpickler(root, data).load())


def remove_settings(root: nn.Module, keys: Collection[SettingKey]) -> None:
    for key in keys:
        with suppress(AttributeError):  # the main process has removed it already, or it went with its owner
            delattr(get_setting(root, key[:-1]), key[-1])


def get_setting(root: nn.Module, key: SettingKey) -> object:
    value: object = root
    for name in key:
        value = getattr(value, name)
    return value


def assign_setting(root: nn.Module, key: SettingKey, value: object) -> None:
    """Set a setting. A tokenizer or configuration changes in place, because other modules may hold it too."""
    owner = get_setting(root, key[:-1])
    name = key[-1]
    present = getattr(owner, name, None)
    is_shared = is_tokenizer(name, value) or isinstance(value, PreTrainedConfig)
    if is_shared and type(present) is type(value) and getattr(value, "__dict__", None):
        vars(present).update(vars(value))
    elif isinstance(value, Tensor) and isinstance(present, Tensor):
        setattr(owner, name, value.to(present.device))
    else:
        setattr(owner, name, value)


def _pickle_setting(root: nn.Module, key: SettingKey) -> bytes | None:
    """Pickle a setting, or return None for one that cannot be pickled and does not matter."""
    value = get_setting(root, key)
    file = io.BytesIO()
    try:
        _SettingPickler(file, root, key).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        owner = get_setting(root, key[:-1])
        if is_from_library(type(owner)) and fields_of(value) is None and not hasattr(value, "__len__"):
            return None  # such as a file or a lock that a script keeps on a module, which does not read it
        raise ValueError(
            f"The main process has another {'.'.join(key)} than the other ranks, and cannot send it to them ({error}). "
            "Set it alike on every rank, before training."
        ) from error
    return file.getvalue()


class _SettingPickler(cloudpickle.Pickler):
    """Pickles the modules and parameters outside the setting as their paths from the root."""

    def __init__(self, file: io.BytesIO, root: nn.Module, key: SettingKey) -> None:
        self._paths: dict[int, str] = {}
        for path, part in [*root.named_modules(), *root.named_parameters()]:
            is_within_setting = tuple(path.split("."))[: len(key)] == key
            if not is_within_setting:
                self._paths[id(part)] = path
        super().__init__(file)

    def persistent_id(self, value: object) -> str | None:
        return self._paths.get(id(value))


class _SettingUnpickler(pickle.Unpickler):
    """Turns the paths that `_SettingPickler` wrote into this rank's own modules and parameters."""

    def __init__(self, root: nn.Module, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._root = root

    def persistent_load(self, path: str) -> object:
        if not path:
            return self._root
        return get_setting(self._root, tuple(path.split(".")))
