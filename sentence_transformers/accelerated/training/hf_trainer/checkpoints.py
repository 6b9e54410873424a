"""Trainer checkpoints that appear whole or not at all, and hold what an exact resume needs beside stock's files."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...distributed.process_group import ProcessGroup
from ...losses.traits import traits_of
from ...utils.compat import CHECKPOINT_WRITERS
from ...utils.io import flush, flush_tree
from ...utils.logging import logger
from ...utils.patching import override
from ..checkpoint.format import remove

FORMAT = "sentence-transformers-accelerated Trainer state"
VERSION = 1
STATE = "accelerated_state.pt"


@contextmanager
def written_atomically(trainer: Any, final: Path, state: dict[str, Any] | None, group: ProcessGroup) -> Iterator[None]:
    """Have stock write the checkpoint `final` under a hidden name, and rename it after its last file."""
    draft, saves = final.with_name(f".{final.name}.tmp"), trainer.args.should_save

    def redirected(write: Callable[..., None], folder: str, *args: Any, **kwargs: Any) -> None:
        if saves:
            write(str(draft), *args, **kwargs)
        group.sync()  # a failure must be heard before stock's own barrier

    def finish(path: str) -> None:
        if trainer.state.best_global_step == trainer.state.global_step:  # stock looked for the folder in vain
            trainer.state.best_model_checkpoint = str(Path(path).parent)
        type(trainer.state).save_to_json(trainer.state, str(draft / Path(path).name))
        if state is not None:
            with (draft / STATE).open("wb") as file:
                torch.save({"format": FORMAT, "version": VERSION, **state}, file)
        flush_tree(draft)
        if final.exists():
            remove(final)
        draft.rename(final)
        flush(final.parent)

    with ExitStack() as stack:
        if saves:
            for leftover in final.parent.glob(".checkpoint-*"):
                shutil.rmtree(leftover, ignore_errors=True)
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
        for name in CHECKPOINT_WRITERS:
            stack.enter_context(override(trainer, name, partial(redirected, getattr(trainer, name))))
        stack.enter_context(override(trainer.state, "save_to_json", finish))
        yield
    trainer.state.best_model_checkpoint = group.broadcast_object(lambda: trainer.state.best_model_checkpoint)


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
    return state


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
