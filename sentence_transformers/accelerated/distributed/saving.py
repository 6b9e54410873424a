"""A `save` that is safe in scripts that call it on every rank."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch.distributed as dist
from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.modules import Module

from ..digests import digest_items
from ..utils.compat import default_store, is_sharded, stock_save
from ..utils.frozen_weights import saving_as_fp32
from ..utils.io import atomic_write, file_lock, files_under
from ..utils.model_settings import is_from_library
from ..utils.patching import override
from . import launcher

_saves: Counter[Path] = Counter()  # by this process, since the ranks last trained together
_round = 0


def forget_saves() -> None:
    """Reset the count of saves. All ranks call this together when their model is about to change."""
    global _round
    _round += 1
    _saves.clear()


@wraps(stock_save)
def save(self: BaseModel, path: Any, *args: Any, **kwargs: Any) -> None:
    with saving_as_fp32(self):
        _save(self, path, args, kwargs)


def _save(self: BaseModel, path: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # Once the ranks have joined, transformers writes weights on the main process alone, and upstream all the rest on
    # every rank. No rank waits for another here, because any of them may be the only one that saves.
    if path is None or launcher.world_size() == 1 or is_sharded(self):
        return stock_save(self, path, *args, **kwargs)
    folder = Path(path).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    _saves[folder] += 1
    with ExitStack() as stack:
        write = partial(_write, self, args=args, kwargs=kwargs)
        if has_own_save(self):  # it may wait for the other ranks, so it runs on each, and before the lock is taken
            written = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".save-", dir=folder)))
            write(written)
            write = partial(_move, written)
        stack.enter_context(file_lock(folder / ".save.lock", required=False))
        if not _main_has_saved(folder):
            names = write(folder)
            for shard in folder.glob("model-*-of-*.safetensors"):  # of an earlier model, as stock removes them
                if shard.name not in names:
                    shard.unlink()
            if dist.is_initialized() and launcher.rank() == 0:
                default_store().set(_key(folder), "\n".join([str(_saves[folder]), _signature(folder, names), *names]))


def _write(model: BaseModel, folder: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """Save the model atomically, since another rank may be loading the folder already. Return the files' names."""
    with atomic_write(folder) as draft, ExitStack() as stack:
        for module in model.modules():
            if hasattr(module, "should_save_on_this_rank"):
                stack.enter_context(override(module, "should_save_on_this_rank", bool))
        stock_save(model, str(draft), *args, **kwargs)
        return [name.as_posix() for name in files_under(draft)]


def _move(source: Path, folder: Path) -> list[str]:
    with atomic_write(folder) as draft:
        for path in source.iterdir():
            path.rename(draft / path.name)
        return [name.as_posix() for name in files_under(draft)]


def has_own_save(model: BaseModel) -> bool:
    """Whether a user's subclass of the model or of one of its modules takes part in saving."""
    classes = {type(module) for module in model.modules() if isinstance(module, BaseModel | Module)}
    methods = [getattr(kind, name, None) for kind in classes for name in ("save", "save_pretrained")]
    return not all(method is None or is_from_library(method) for method in methods)


def _main_has_saved(folder: Path) -> bool:
    """Whether the folder holds what the main process wrote in this save or a later one, which takes precedence."""
    if launcher.rank() == 0 or not dist.is_initialized() or not default_store().check([_key(folder)]):
        return False
    count, signature, *names = default_store().get(_key(folder)).decode().split("\n")
    return int(count) >= _saves[folder] and signature == _signature(folder, names)


def _key(folder: Path) -> str:
    return f"sentence_transformers_accelerated/saved/{_round}/{digest_items([str(folder)])}"


def _signature(folder: Path, names: list[str]) -> str:
    """Hash the files' sizes and times, to tell the main process's files from namesakes on another machine's disk."""
    found = [os.stat(folder / name) for name in names if (folder / name).exists()]
    return digest_items(f"{each.st_size} {each.st_mtime_ns}" for each in found)
