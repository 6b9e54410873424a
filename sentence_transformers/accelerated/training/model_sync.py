"""Giving every rank the main process's settings: vocabularies, tokenizers, configurations and modules' attributes."""

from __future__ import annotations

import pickle
import re
from collections.abc import Collection
from typing import Any

import cloudpickle
from torch import Tensor, nn

from ..distributed.process_group import ProcessGroup
from ..losses.traits import models_in
from ..utils.hashing import digest_items
from ..utils.model_settings import describe, settings_of

Key = tuple[str, str]  # a module's path, and the name of its attribute
_PER_RANK = re.compile(r"(^|_)(device|gpu|rank|main|world)($|_)")


def setting_digests(root: nn.Module, models_only: bool = False) -> dict[Key, str]:
    """Hash each setting of the models and losses in `root`."""
    in_models = {module for model in models_in(root) for module in model.modules()}
    known: dict[int, tuple[Any, str]] = {}  # all layers hold the same configuration object
    digests = {}
    for path, module in root.named_modules():
        for name, value in settings_of(module).items() if module in in_models or not models_only else ():
            if not _PER_RANK.search(name):
                if id(value) not in known:
                    known[id(value)] = value, digest_items([repr(describe(value))])
                digests[path, name] = known[id(value)][1]
    return digests


def differing_settings(root: nn.Module, group: ProcessGroup) -> list[Key]:
    """The settings in which some rank's models differ from the main process's. A loss may differ on purpose."""
    mine = setting_digests(root, models_only=True)
    differing = [key for key, digest in group.broadcast_object(lambda: mine).items() if mine.get(key) != digest]
    return list(dict.fromkeys(key for each in group.all_gather_object(differing) for key in each))


def copy_settings_from_main(root: nn.Module, keys: Collection[Key], group: ProcessGroup) -> None:
    if not keys or group.size == 1:
        return
    data = group.broadcast_object(
        lambda: cloudpickle.dumps([getattr(root.get_submodule(path), name) for path, name in keys])
    )
    for (path, name), value in () if group.is_main else zip(keys, pickle.loads(data)):
        assign_setting(root.get_submodule(path), name, value)


def assign_setting(module: nn.Module, name: str, value: Any) -> None:
    """Change an object such as a tokenizer in place, because losses and other modules may hold it too."""
    present = getattr(module, name, None)
    if isinstance(value, Tensor) and isinstance(present, Tensor):
        setattr(module, name, value.to(present.device))
    elif type(present) is type(value) and not isinstance(value, dict | type) and getattr(value, "__dict__", None):
        vars(present).update(vars(value))
    else:
        setattr(module, name, value)
