"""A `save` that is safe in scripts that call it on every rank."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from pathlib import Path

import torch.distributed as dist
from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.modules import Module

from ..digests import digest_items
from ..utils.compat.distributed import default_store, is_sharded
from ..utils.compat.upstream import stock_save
from ..utils.frozen_weights import saving_as_fp32
from ..utils.io import atomic_write, file_lock, files_under
from ..utils.model_settings import is_from_library
from ..utils.patching import override
from . import launcher

_saves: Counter[Path] = Counter()  # by this process, since the ranks last trained together
_round = 0  # how often the ranks have trained together


def forget_saves() -> None:
    """Reset the count of saves. All ranks call this together when their model is about to change."""
    global _round
    _round += 1
    _saves.clear()


@wraps(stock_save)
def save(self: BaseModel, path: str | os.PathLike[str] | None, *args: object, **kwargs: object) -> None:
    def write_as_stock(folder: str | os.PathLike[str] | None) -> None:
        stock_save(self, folder, *args, **kwargs)

    with saving_as_fp32(self):
        if path is None or launcher.world_size() == 1 or is_sharded(self):
            write_as_stock(path)
        else:
            _save_on_rank(self, Path(path).resolve(), write_as_stock)


def _save_on_rank(model: BaseModel, folder: Path, write_as_stock: Callable[[str], None]) -> None:
    """Leave a whole model in the folder, which is the main process's if that saves there too.

    Once the ranks have joined, transformers writes weights on the main process alone, and upstream all the rest on
    every rank. No rank waits for another here, because any of them may be the only one that saves.
    """
    folder.mkdir(parents=True, exist_ok=True)
    _saves[folder] += 1
    if not has_own_save(model):
        _publish(folder, lambda: _write_model(model, folder, write_as_stock))
        return
    # A user's own `save` may wait for the other ranks, so it runs on each, and before the lock is taken.
    with tempfile.TemporaryDirectory(prefix=".save-", dir=folder) as staging:
        _write_model(model, Path(staging), write_as_stock)
        _publish(folder, lambda: _move_files(Path(staging), folder))


def _publish(folder: Path, write: Callable[[], list[str]]) -> None:
    """Lock the folder and call `write`, which returns its files' names, unless the main process has saved there."""
    with file_lock(folder / ".save.lock", required=False):
        if _main_has_saved(folder):
            return
        names = write()
        for shard in folder.glob("model-*-of-*.safetensors"):  # of an earlier model, as stock removes them
            if shard.name not in names:
                shard.unlink()
        if dist.is_initialized() and launcher.rank() == 0:
            lines = [str(_saves[folder]), _signature(folder, names), *names]
            default_store().set(_store_key(folder), "\n".join(lines))


def _write_model(model: BaseModel, folder: Path, write_as_stock: Callable[[str], None]) -> list[str]:
    """Save the model atomically, since another rank may be loading the folder already. Return the files' names."""
    with atomic_write(folder) as draft, ExitStack() as stack:
        for module in model.modules():
            if hasattr(module, "should_save_on_this_rank"):
                # `bool` returns the caller's `is_main_process` as it is, where transformers would also ask for rank 0.
                stack.enter_context(override(module, "should_save_on_this_rank", bool))
        write_as_stock(str(draft))
        return [name.as_posix() for name in files_under(draft)]


def _move_files(source: Path, folder: Path) -> list[str]:
    """Move a saved model into the folder atomically. Return the files' names."""
    with atomic_write(folder) as draft:
        for path in source.iterdir():
            path.rename(draft / path.name)
        return [name.as_posix() for name in files_under(draft)]


def has_own_save(model: BaseModel) -> bool:
    """Whether a user's subclass of the model or of one of its modules takes part in saving."""
    classes = {type(module) for module in model.modules() if isinstance(module, BaseModel | Module)}
    for module_class in classes:
        for name in ("save", "save_pretrained"):
            method = getattr(module_class, name, None)
            if method is not None and not is_from_library(method):
                return True
    return False


def _main_has_saved(folder: Path) -> bool:
    """Whether the folder holds what the main process wrote in this save or a later one, which takes precedence."""
    if launcher.rank() == 0 or not dist.is_initialized() or not default_store().check([_store_key(folder)]):
        return False
    count, signature, *names = default_store().get(_store_key(folder)).decode().split("\n")
    return int(count) >= _saves[folder] and signature == _signature(folder, names)


def _store_key(folder: Path) -> str:
    return f"sentence_transformers_accelerated/saved/{_round}/{digest_items([str(folder)])}"


def _signature(folder: Path, names: list[str]) -> str:
    """Hash the files' sizes and times, to tell the main process's files from namesakes on another machine's disk."""
    found = [os.stat(folder / name) for name in names if (folder / name).exists()]
    return digest_items(f"{each.st_size} {each.st_mtime_ns}" for each in found)
