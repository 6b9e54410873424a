"""`SentenceTransformer.fit`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from sentence_transformers import SentenceTransformer
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ...data.arrow import is_dataset
from ...data.dataset_loader import CheckedDataset, DatasetBatches
from ...data.dataset_rows import StreamedRows
from ...distributed.launcher import accelerator_or_default
from ...distributed.process_group import ProcessGroup, world_group
from ...utils.checks import amount, checked_count, count, interval
from ..step.local_batch import longest_text
from .arguments import FitArguments, Objective, objectives_of, rates_of, with_options
from .setup import Setup

Objectives = Iterable[tuple[Any, nn.Module]] | Mapping[str, tuple[Any, nn.Module]]


def fit(
    self: SentenceTransformer,
    train_objectives: Objectives,
    evaluator: Any = None,
    epochs: float = 1,
    steps_per_epoch: int | None = None,
    scheduler: str = "WarmupLinear",
    warmup_steps: int = 10000,
    optimizer_class: type[Optimizer] = torch.optim.AdamW,
    optimizer_params: dict[str, object] = {"lr": 2e-5},  # noqa: B006 (stock's default; never changed)
    weight_decay: float = 0.01,
    evaluation_steps: int = 0,
    output_path: str | os.PathLike[str] | None = None,
    save_best_model: bool = True,
    max_grad_norm: float = 1,
    use_amp: bool = False,
    callback: Callable[[float, Any, int], None] | None = None,
    show_progress_bar: bool = True,
    checkpoint_path: str | os.PathLike[str] | None = None,
    checkpoint_save_steps: int = 500,
    checkpoint_save_total_limit: int = 0,
    resume_from_checkpoint: bool | str | os.PathLike[str] = False,
    *,
    accelerator: Accelerator | None = None,
    max_steps: int | None = None,
    min_lr: float = 0.0,
    learning_rates: Mapping[str, float] | None = None,
    logging_steps: int = 50,
    objective_sampling: str = "round_robin",
    objective_weights: Mapping[str, float] | None = None,
    prompts: Mapping[str, str] | None = None,
    negatives_per_row: int | Mapping[str, int] | None = None,
    validation_objectives: Objectives | None = None,
    rollback_on_spike: float | None = None,
    rollback_window: int = 20,
    max_rollbacks: int = 5,
    batch_size: int = 32,
    shuffle: bool = True,
    query_prompt: str | None = None,
    document_prompt: str | None = None,
    early_stopping_patience: int | None = None,
    resume_on_other_rows: bool = False,
) -> None:
    """Train on every process that the launcher started. All of them must call this.

    The batch size is per process, and N processes with batch b give the weights of one process with batch
    N * b. A step is one optimizer update.

    Args:
        train_objectives: (data, loss) pairs, in a list or by name. The data is a `datasets.Dataset`, an
            `IterableDataset`, or a loader that gives batches of `InputExample`s.
        evaluator: Runs on the main process after each epoch and every `evaluation_steps`; all ranks encode for it.
        epochs: How many passes over the data.
        steps_per_epoch: The steps in an epoch, all objectives together. By default, what the loaders give.
        scheduler: constantlr, warmupconstant, warmuplinear, warmupcosine or warmupcosinewithhardrestarts.
        warmup_steps: The steps over which the learning rate rises from 0.
        optimizer_class: One optimizer of this class serves all objectives.
        optimizer_params: Its keyword arguments.
        weight_decay: For all weights but biases and `LayerNorm` weights.
        evaluation_steps: Also evaluate every so many steps.
        output_path: Gets the best model, or else the last, and the evaluator's files under `eval`.
        save_best_model: Whether the evaluator chooses the saved model.
        max_grad_norm: Gradients are clipped to this norm; 0 or None turns that off.
        use_amp: fp16 on a GPU, unless the Accelerator has a mixed precision of its own.
        callback: Called on the main process with (score, epoch, steps) after each evaluation.
        show_progress_bar: Show the start-up line and a bar, once a machine.
        checkpoint_path: Gets `checkpoint-<step>` folders.
        checkpoint_save_steps: Write a checkpoint every so many steps, and at the end.
        checkpoint_save_total_limit: Keep only so many checkpoints; 0 keeps all.
        resume_from_checkpoint: True for the newest intact checkpoint in `checkpoint_path`, or the path of one.
        accelerator: Sets the devices, accumulation, mixed precision and sharding. By default it is made from the
            launcher's environment.
        max_steps: Train for so many steps, in place of `epochs`.
        min_lr: The learning rate stays at or above this once the warm-up is over.
        learning_rates: Peak rates by parameter name. The first pattern that occurs in a name counts; 0 freezes.
        logging_steps: Send mean metrics to the Accelerator's trackers and to `output_path` every so many steps.
        objective_sampling: "round_robin" takes turns; "proportional" draws by the steps that each has left.
        objective_weights: By name. Each step draws an objective with these odds, in place of `objective_sampling`.
        prompts: By name or group. Each goes before its objective's queries, and is saved in `model.prompts`.
        negatives_per_row: One number, or by name or group: draw so many of a row's negatives each time it is used.
        validation_objectives: Their losses are logged whenever the evaluator is due. Without an evaluator, their
            mean is the score, and the lowest is best.
        rollback_on_spike: Go back to the last good weights when an objective's mean loss passes this many times its
            last good value.
        rollback_window: How many of each objective's steps that mean covers.
        max_rollbacks: One spike more than this ends the run with an error.
        batch_size: For data sets. A loader has its own.
        shuffle: Take a `Dataset`'s rows in a new order each epoch. An `IterableDataset` keeps its own order.
        query_prompt: Goes before the first column's texts, and is saved for `encode_query`. By default the model's
            own. "" means none.
        document_prompt: The same for the other columns' texts and `encode_document`.
        early_stopping_patience: Stop after so many evaluations in a row without a better score. The model ends with
            its best weights.
        resume_on_other_rows: Resume although the data no longer gives the rows that it gave before the checkpoint.
            Rows may then be repeated or missed.
    """
    with accelerator_or_default(accelerator) as accelerator, (group := world_group()).guard(), ExitStack() as cleanup:
        is_path = isinstance(resume_from_checkpoint, str | os.PathLike)
        resume = _absolute(resume_from_checkpoint) if is_path else bool(resume_from_checkpoint)
        patience = early_stopping_patience
        args = FitArguments(
            epochs=amount("epochs", epochs),
            steps_per_epoch=interval("steps_per_epoch", steps_per_epoch),
            scheduler=scheduler,
            warmup_steps=amount("warmup_steps", warmup_steps),
            optimizer_class=optimizer_class,
            optimizer_params=dict(optimizer_params),
            weight_decay=amount("weight_decay", weight_decay),
            evaluation_steps=interval("evaluation_steps", evaluation_steps),
            output_path=_absolute(output_path),
            save_best_model=save_best_model,
            max_grad_norm=0 if max_grad_norm == float("inf") else amount("max_grad_norm", max_grad_norm),
            use_amp=use_amp,
            show_progress_bar=show_progress_bar,
            checkpoint_path=_absolute(checkpoint_path),
            checkpoint_save_steps=interval("checkpoint_save_steps", checkpoint_save_steps),
            checkpoint_save_total_limit=count("checkpoint_save_total_limit", checkpoint_save_total_limit),
            resume_from_checkpoint=resume or False,
            rollback_on_spike=rollback_on_spike,
            rollback_window=count("rollback_window", rollback_window),
            max_rollbacks=count("max_rollbacks", max_rollbacks),
            max_steps=0 if max_steps is None else checked_count("max_steps", max_steps),
            min_lr=amount("min_lr", min_lr),
            learning_rates=rates_of(learning_rates),
            logging_steps=interval("logging_steps", logging_steps),
            objective_sampling=objective_sampling,
            batch_size=checked_count("batch_size", batch_size),
            shuffle=bool(shuffle),
            query_prompt=query_prompt,
            document_prompt=document_prompt,
            early_stopping_patience=0 if patience is None else checked_count("early_stopping_patience", patience),
            resume_on_other_rows=bool(resume_on_other_rows),
        )
        training = objectives_of(train_objectives, self, "train_objectives")
        held_out = objectives_of(validation_objectives, self, "validation_objectives") if validation_objectives else []
        training, held_out = with_options(training, held_out, prompts, negatives_per_row, objective_weights)
        _check_agreement("train_objectives", training, group)
        _check_agreement("validation_objectives", held_out, group)
        args = _agreed(args, group)
        if args.early_stopping_patience and not group.broadcast_object(lambda: evaluator is not None or bool(held_out)):
            raise ValueError("early_stopping_patience needs a score: pass an evaluator or validation_objectives.")
        training = [_with_data(each, self, args, group, trains=True) for each in training]
        held_out = [_with_data(each, self, args, group, trains=False) for each in held_out]
        Setup(self, training, held_out, evaluator, callback, args, accelerator, group, cleanup).build_loop().train()


def _with_data(
    given: Objective, model: SentenceTransformer, args: FitArguments, group: ProcessGroup, trains: bool
) -> Objective:
    """Give the objective a loader if it has a data set."""
    data, title, needs = given.loader, given.title, given.traits.needs
    if is_dataset(data, "Dataset"):
        rows = CheckedDataset(data, title, needs, given.negatives, longest_text(model), group, trains)
        data = DatasetBatches(rows, args.batch_size, shuffle=args.shuffle and trains, draws_negatives=trains)
    elif is_dataset(data, "IterableDataset"):
        data = DataLoader(StreamedRows(data, title, needs), args.batch_size)
    return replace(given, loader=data, is_dataset=data is not given.loader)


def _absolute(path: Any) -> Path | None:
    return Path(os.path.abspath(path)) if path else None


def _check_agreement(argument: str, objectives: list[Objective], group: ProcessGroup) -> None:
    told = [
        (each.name, type(each.loss).__name__, each.prompt, each.negatives, is_dataset(each.loader, "Dataset"))
        for each in objectives
    ]
    if any(theirs != told for theirs in group.all_gather_object(told)):
        raise ValueError(
            f"The ranks passed different {argument}; fit needs the same names, kinds of data, losses and "
            "options, in the same order."
        )


def _agreed(args: FitArguments, group: ProcessGroup) -> FitArguments:
    """Give all ranks the main process's arguments, since a script may derive them from each rank's own data."""
    own = ("optimizer_class", "output_path", "show_progress_bar")
    shared = group.broadcast_object(lambda: {name: value for name, value in vars(args).items() if name not in own})
    return FitArguments(**{**vars(args), **shared})
