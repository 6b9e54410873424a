"""`SentenceTransformer.fit`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack

import torch
from accelerate import Accelerator
from sentence_transformers import SentenceTransformer
from torch.optim import Optimizer

from ...distributed.launcher import accelerator_or_default
from ...distributed.process_group import ProcessGroup, world_group
from ..step.precision import UseAmp
from .arguments import FitArguments
from .evaluation import Evaluator, ScoreCallback
from .objectives import FitObjectives, GivenObjectives, ObjectiveOptions
from .setup import LoopBuilder


def fit(
    self: SentenceTransformer,
    train_objectives: GivenObjectives,
    evaluator: Evaluator | None = None,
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
    use_amp: UseAmp = False,
    callback: ScoreCallback | None = None,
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
    validation_objectives: GivenObjectives | None = None,
    rollback_on_spike: float | None = None,
    rollback_window: int = 20,
    max_rollbacks: int = 5,
    batch_size: int = 32,
    shuffle: bool = True,
    query_prompt: str | None = None,
    document_prompt: str | None = None,
    early_stopping_patience: int | None = None,
    resume_on_other_rows: bool = False,
    max_minutes: float | None = None,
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
        use_amp: True for fp16 on a GPU, or "bf16". The Accelerator's own mixed precision goes first.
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
        max_minutes: Take only the steps that fit into this time, and let the learning rate decay over those. The last
            evaluation and the saving come after it.
    """
    given = dict(locals())  # the arguments, by name
    with accelerator_or_default(accelerator) as accelerator, world_group().guard(), ExitStack() as cleanup:
        group = world_group()
        args = FitArguments.from_call(given)
        options = ObjectiveOptions(prompts, negatives_per_row, objective_weights)
        objectives = FitObjectives.from_call(self, train_objectives, validation_objectives, options)
        objectives.check_ranks_agree(group)
        args = args.as_on_main(group)
        if args.early_stopping_patience:
            _check_has_score(evaluator, objectives, group)
        objectives = objectives.with_loaders(self, args, group)
        loop = LoopBuilder(self, args, accelerator, group, cleanup).build(objectives, evaluator, callback)
        loop.train()


def _check_has_score(evaluator: Evaluator | None, objectives: FitObjectives, group: ProcessGroup) -> None:
    if not group.broadcast_object(lambda: evaluator is not None or bool(objectives.validation)):
        raise ValueError("early_stopping_patience needs a score: pass an evaluator or validation_objectives.")
