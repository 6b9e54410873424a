"""The part of our Trainers that writes whole checkpoints, and resumes from one on any number of processes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import transformers.trainer
from torch import Tensor, nn
from transformers import TrainerControl
from transformers.trainer_utils import TrainOutput

from ...distributed.process_group import world_group
from ...utils.checks import length_of
from ...utils.logging import logger
from ...utils.patching import override
from ..checkpoint import trainer_folder, trainer_state
from ..checkpoint.origin import (
    another_model_error,
    check_same,
    continues_run,
    describe_structure,
    digest_origin,
    note_start,
)
from ..checkpoint.trainer_state import TrainerExtraState
from ..step.preparation import add_master_weights
from . import arguments
from .call import StepStart, TrainerCall
from .jit_checkpoints import agree_on_jit_checkpoints
from .loader import GlobalBatchLoader
from .steps import losses_of, objectives_of, unwrap_model
from .training_mixin import TrainingMixin


@dataclass
class _TrainingRun:
    """What lasts for one call of `train`, also where stock's step runs."""

    has_started: bool = False
    origin: str | None = None  # a hash of the pretrained weights
    folder: Path | None = None  # that holds this run's checkpoints


class CheckpointMixin(TrainingMixin):
    """Follows a run from its start, so that a checkpoint can be written at any moment and belongs to this run alone."""

    _run: _TrainingRun | None = None

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train on every process that the launcher started. The arguments are those of upstream's `train`."""
        with (
            self._on_global_batches(),
            override(self, "_run", _TrainingRun()),
            override(transformers.trainer, "get_last_checkpoint", trainer_folder.find_last_checkpoint),
        ):
            output = super().train(*args, **kwargs)
            if self._call and self._call.steps and self.args.load_best_model_at_end:
                self._call.steps.weights.copy_from_main(self._call.group)  # another machine has no checkpoint to load
            return output

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._start_run()
        if self._run is not None:
            note_start(unwrap_model(self), self._run.origin)
        return super()._inner_training_loop(*args, **kwargs)

    def _start_run(self) -> None:
        """Note the starting model and convert it, once `model_init` has made it and before a checkpoint replaces it."""
        if self._run is None or self._run.has_started:
            return
        self._run.has_started = True
        model = unwrap_model(self)
        add_master_weights(model, list(objectives_of(self).values()))
        self._run.origin = world_group().broadcast_object(lambda: digest_origin(model))
        if self._call is not None:
            self._follow_the_loop(self._call)

    def _follow_the_loop(self, call: TrainerCall) -> None:
        """Keep track of the place in the data, for a checkpoint that is written at any moment."""
        handler = self.callback_handler
        get_batch_samples = partial(self._get_batch_samples, call, self.get_batch_samples)
        call.cleanup.enter_context(override(self, "get_batch_samples", get_batch_samples))
        call.cleanup.enter_context(override(handler, "on_epoch_end", partial(_end_epoch, call, handler.on_epoch_end)))
        agree_on_jit_checkpoints(handler.callbacks, call)

    def _get_batch_samples(
        self, call: TrainerCall, read_step: Callable[..., tuple[object, ...]], *args: Any, **kwargs: Any
    ) -> tuple[object, ...]:
        start = self._present_position(call)
        samples = read_step(*args, **kwargs)
        has_batches = bool(samples[0])
        call.step_start = start if has_batches else None
        return samples

    def _present_position(self, call: TrainerCall) -> StepStart | None:
        if call.steps is None or call.train_loader is None:
            return None
        return StepStart(self.state.global_step, call.steps.batches_trained, call.train_loader.position())

    def _evaluate(self, trial: object, *args: Any, **kwargs: Any) -> dict[str, float]:
        if self.control.should_save or self.args.save_strategy == "best":  # a callback may write into its folder
            self._make_room(trial)
        return super()._evaluate(trial, *args, **kwargs)

    def _make_room(self, trial: object) -> None:
        """Keep another run's checkpoints in the folder from being replaced or rotated away."""
        folder = Path(self._get_output_dir(trial)).resolve()
        if self._run is None or self._run.folder == folder:
            return
        self._run.folder = folder
        group = world_group()
        for rank in range(group.size):  # with save_on_each_node, several may share the folder
            if rank == group.rank and self.args.should_save:
                trainer_folder.set_aside_earlier_run(folder)
            group.sync()

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        self._make_room(trial)
        final = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        with trainer_folder.writing_atomically(self, final, self._collect_extra_state(), world_group()):
            super()._save_checkpoint(model, trial)

    def _collect_extra_state(self) -> TrainerExtraState | None:
        call = self._call
        if call is None or call.train_loader is None or self._run is None or self.args.save_only_model:
            return None
        is_within_step = call.step_start is not None and call.step_start.global_step == self.state.global_step
        start = call.step_start if is_within_step else self._present_position(call)
        if start is None:
            return None
        model = unwrap_model(self)
        return TrainerExtraState(
            batches=self._describe_batches(call),
            batches_trained=start.batches_trained,
            loader=call.train_loader.state_dict(start.position),
            loss_weights={name: tensor.detach() for name, tensor in self._find_loss_tensors().items()},
            pretrained=self._run.origin,
            reached=digest_origin(model) if self.args.should_save else None,
            structure=describe_structure(model) if self.args.should_save else None,
            trained_in_fp32=trainer_state.find_fp32_adapter_weights(model),
        )

    def _describe_batches(self, call: TrainerCall) -> dict[str, int]:
        """Describe what gives a step its place in the data. The keys are stored, and shown in an error."""
        return {
            "a global batch of": arguments.global_batch_size(self.args, self.args.train_batch_size, call.group.size),
            "gradient_accumulation_steps": self.args.gradient_accumulation_steps,
            "batches in an epoch:": length_of(call.train_loader) or 0,
        }

    def _find_loss_tensors(self) -> dict[str, Tensor]:
        return trainer_state.find_loss_tensors(list(losses_of(self).values()), self.model)

    def _checkpoint_push_skip_names(self, checkpoint_folder: str) -> set[str]:
        return super()._checkpoint_push_skip_names(checkpoint_folder) | {trainer_state.STATE_FILE}

    def _load_from_checkpoint(self, checkpoint_path: str) -> None:
        resumes = self._run is not None and not self._run.has_started  # later, it is the best model that is loaded
        self._start_run()
        state = trainer_state.read_state(checkpoint_path)
        if resumes:
            self._continue_run(Path(checkpoint_path), state)
        if state is not None:
            trainer_state.load_loss_tensors(state["loss_weights"], self._find_loss_tensors(), str(checkpoint_path))
        super()._load_from_checkpoint(checkpoint_path)
        if state is not None and state["trained_in_fp32"]:
            unwrap_model(self).load_state_dict(state["trained_in_fp32"], strict=False)

    def _continue_run(self, checkpoint: Path, state: TrainerExtraState | None) -> None:
        """Refuse a checkpoint of another model. Otherwise make this run the one that wrote it."""
        run = self._run
        assert run is not None
        if state is not None and state["pretrained"] is not None:
            model = unwrap_model(self)
            check_same(state.get("structure") or {}, describe_structure(model), checkpoint)
            is_known = run.origin in (state["pretrained"], state["reached"])  # the model may be the checkpoint's own
            if not is_known and not continues_run(model, state["pretrained"], checkpoint):
                raise another_model_error(checkpoint)
        run.origin = None if state is None else state["pretrained"]
        run.folder = checkpoint.resolve().parent
        if self._call is not None:
            self._call.resumed_from = str(checkpoint)
            self._call.resumed_state = state
            if len(set(self._call.group.all_gather_object(checkpoint.name))) > 1:
                raise ValueError("The ranks found different checkpoints to resume from. Pass the path of one.")

    def _adopt_train_loader(self, call: TrainerCall, loader: GlobalBatchLoader) -> None:
        """Also move the loader to the place at which the checkpoint was written."""
        super()._adopt_train_loader(call, loader)
        if call.resumed_from is None or self.args.ignore_data_skip:
            return
        state = call.resumed_state
        if state is not None:
            trainer_state.check_same_batches(state["batches"], self._describe_batches(call), call.resumed_from)
            loader.load_state_dict(state["loader"], saves_at_epoch_end=self.args.save_strategy == "epoch")
        elif call.group.is_main:
            logger.warning(
                f"{call.resumed_from!r} was written by stock's Trainer or with save_only_model. It lacks a loss's own "
                "weights and the exact place in the data, so some rows may be repeated or missed."
            )

    def _load_rng_state(self, checkpoint: str | None) -> None:
        has_own_state = self._call is not None and self._call.resumed_state is not None
        if not has_own_state or self.args.ignore_data_skip:  # else the loader has done it
            super()._load_rng_state(checkpoint)


def _end_epoch(
    call: TrainerCall, call_callbacks: Callable[..., TrainerControl], *args: Any, **kwargs: Any
) -> TrainerControl:
    control = call_callbacks(*args, **kwargs)
    if call.train_loader is not None:
        call.train_loader.end_epoch(stopped=control.should_epoch_stop)
    return control
