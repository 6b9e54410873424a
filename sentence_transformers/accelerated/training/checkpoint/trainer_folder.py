"""Trainer checkpoints that appear whole or not at all, and hold what an exact resume needs beside stock's files."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer import TRAINER_STATE_NAME

from ...distributed.process_group import ProcessGroup
from ...distributed.saving import has_own_save
from ...losses.traits import traits_of
from ...utils.compat import CHECKPOINT_WRITERS
from ...utils.frozen_weights import HALF_TYPES
from ...utils.io import files_under, flush, flush_tree, when_unused, write_json
from ...utils.logging import logger
from ...utils.model_settings import is_from_library
from ...utils.patching import override
from .format import remove_leftovers
from .replacing import stale_weights

FORMAT = "sentence-transformers-accelerated Trainer state"
VERSION = 2
STATE = "accelerated_state.pt"


@contextmanager
def written_atomically(trainer: Any, final: Path, state: dict[str, Any] | None, group: ProcessGroup) -> Iterator[None]:
    """Have stock write the checkpoint `final` under a hidden name, and rename it after its last file.

    A subclass's own writers run as on stock: on every rank, and into the folder itself. The other files join theirs,
    and `trainer_state.json`, without which nothing resumes from the folder, comes last.
    """
    draft, saves = final.with_name(f".{final.name}.tmp"), trainer.args.should_save
    own_writers = _own_writers(trainer)

    def redirected(write: Callable[..., None], folder: str, *args: Any, **kwargs: Any) -> None:
        if saves:
            write(str(draft), *args, **kwargs)
        group.sync()  # a failure must be heard before stock's own barrier

    def finish(path: str) -> None:
        if trainer.state.best_global_step == trainer.state.global_step:  # stock looked for the folder in vain
            trainer.state.best_model_checkpoint = str(Path(path).parent)
        type(trainer.state).save_to_json(trainer.state, str(draft / TRAINER_STATE_NAME))
        if state is not None:
            with (draft / STATE).open("wb") as file:
                torch.save({"format": FORMAT, "version": VERSION, **state}, file)
        flush_tree(draft)
        if final.exists():
            _move_into(final, draft, has_model="save_model" not in own_writers)
        else:
            when_unused(os.rename, draft, final)
        flush(final.parent)

    with ExitStack() as stack:
        if saves:
            remove_leftovers(final.parent)
            draft.mkdir(parents=True)
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
        if own_writers:
            final.mkdir(parents=True, exist_ok=True)
            (final / TRAINER_STATE_NAME).unlink(missing_ok=True)
            group.sync()
        for name in CHECKPOINT_WRITERS:
            if name not in own_writers:
                stack.enter_context(override(trainer, name, partial(redirected, getattr(trainer, name))))
        stack.enter_context(override(trainer.state, "save_to_json", finish))
        yield
    trainer.state.best_model_checkpoint = group.broadcast_object(lambda: trainer.state.best_model_checkpoint)


def _own_writers(trainer: Any) -> set[str]:
    """Name the Trainer's methods that write into a checkpoint, and that run a user's code."""
    own = {name for name in CHECKPOINT_WRITERS if not is_from_library(getattr(trainer, name))}
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if not is_from_library(trainer._save) or has_own_save(model):
        own.add("save_model")
    return own


def _move_into(final: Path, draft: Path, has_model: bool) -> None:
    """Move a checkpoint's files into a folder that exists, and keep the other files there."""
    stale = stale_weights(final, draft) if has_model else set()
    for name in (Path(TRAINER_STATE_NAME), Path(STATE), *stale):
        (final / name).unlink(missing_ok=True)
    for file in files_under(draft):
        if file != Path(TRAINER_STATE_NAME):
            (final / file).parent.mkdir(parents=True, exist_ok=True)
            when_unused(os.replace, draft / file, final / file)
    flush_tree(final)
    when_unused(os.replace, draft / TRAINER_STATE_NAME, final / TRAINER_STATE_NAME)
    flush(final)


def whole_checkpoints(folder: str | Path) -> list[Path]:
    """List the checkpoints in a folder that were written to their end, by their steps."""
    found = [path for path in Path(folder).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    whole = [path for path in found if (path / TRAINER_STATE_NAME).is_file()]
    return sorted(whole, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def last_checkpoint(folder: str) -> str | None:
    """Stand in for stock's `get_last_checkpoint`, which also takes a folder that holds only a callback's file."""
    whole = whole_checkpoints(folder)
    return str(whole[-1]) if whole else None


def set_aside_earlier_run(folder: Path) -> None:
    """Move an earlier run's checkpoints to a subfolder, where a new run neither replaces nor resumes them."""
    earlier = whole_checkpoints(folder)
    if not earlier:
        return
    names = (folder / f"earlier-run-{number}" for number in count(1))
    target = next(path for path in names if not path.exists())
    target.mkdir()
    for checkpoint in earlier:
        when_unused(os.rename, checkpoint, target / checkpoint.name)
        _point_at_moved_best(target / checkpoint.name / TRAINER_STATE_NAME, earlier)
    logger.warning(
        f"This run starts anew, so the earlier run's checkpoints have moved to {str(target)!r}. To continue that run, "
        "pass one of them as resume_from_checkpoint. Otherwise you can delete the folder."
    )


def _point_at_moved_best(file: Path, moved: list[Path]) -> None:
    """Have a moved checkpoint name its own run's best model, and not what a new run writes under that path."""
    with suppress(json.JSONDecodeError):  # a damaged checkpoint only moves
        state = json.loads(file.read_text(encoding="utf-8"))
        best = Path(state.get("best_model_checkpoint") or "").resolve()
        if best in moved:
            write_json(file, state | {"best_model_checkpoint": str(file.parents[1] / best.name)})


def read_state(folder: str | Path) -> dict[str, Any] | None:
    """Return what we have added to a checkpoint, or None for one of stock's."""
    if not (path := Path(folder, STATE)).exists():
        return None
    state = torch.load(path, map_location="cpu", weights_only=True)
    if state["version"] > VERSION:
        raise ValueError(
            f"{str(path)!r} has format {state['version']}, and this release reads up to {VERSION}. "
            "Upgrade sentence-transformers-accelerated."
        )
    if state["version"] == 1:
        state |= {"pretrained": None, "trained_in_fp32": {}}
    return state


def trained_in_fp32(model: nn.Module) -> dict[str, Tensor]:
    """Return the fp32 weights of a model whose frozen base is in half precision. Loading its files may round them."""
    parameters = dict(model.named_parameters())
    has_adapter = any(getattr(module, "peft_config", None) for module in model.modules())
    if not has_adapter or not any(parameter.dtype in HALF_TYPES for parameter in parameters.values()):
        return {}
    return {name: parameter.detach() for name, parameter in parameters.items() if parameter.dtype == torch.float32}


def own_tensors(losses: list[nn.Module], model: nn.Module) -> dict[str, Tensor]:
    """Return the losses' weights and buffers that the model's files lack, such as a classifier's."""
    elsewhere = [model, *(guide for loss in losses for guide in traits_of(loss).guides)]
    seen = {id(tensor) for module in elsewhere for tensor in module.state_dict(keep_vars=True).values()}
    tensors = nn.ModuleList(losses).state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items()) if isinstance(tensor, Tensor)}
    return {name: tensors[name] for key, name in first_names.items() if key not in seen}


def load_own_tensors(state: dict[str, Any], tensors: dict[str, Tensor], folder: str) -> None:
    saved = state["loss_weights"]
    if {name: each.shape for name, each in saved.items()} != {name: each.shape for name, each in tensors.items()}:
        raise ValueError(
            f"Cannot resume from {folder!r}: its losses have other weights than these. To train on with another loss, "
            "load the model with SentenceTransformer(path)."
        )
    with torch.no_grad():
        for name, tensor in tensors.items():
            tensor.copy_(saved[name])


def check_batches(state: dict[str, Any] | None, now: dict[str, int], folder: str, group: ProcessGroup) -> None:
    """Refuse a resume at which the saved step would stand for another place in the data."""
    if state is None:
        if group.is_main:
            logger.warning(
                f"{folder!r} was written by stock's Trainer or with save_only_model. It lacks a loss's own weights "
                "and the exact place in the data, so some rows may be repeated or missed."
            )
    elif (then := state["batches"]) != now:
        differences = ", ".join(f"{key} {then[key]} (now {now[key]})" for key in now if then[key] != now[key])
        raise ValueError(
            f"Cannot resume from {folder!r}: that run had {differences}, so rows would be repeated or missed. The "
            "global batch is per_device_train_batch_size times the number of processes. Restore these values, or "
            "pass ignore_data_skip=True."
        )
