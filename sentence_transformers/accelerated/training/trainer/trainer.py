"""The Trainer subclass. Its loop is stock's, with our batches, gradient exchange and way of writing checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial, wraps
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import sentence_transformers
import torch
import transformers.trainer
from torch import Tensor, nn

from ...data.rank_data import drew_at_random
from ...distributed import launcher
from ...distributed.process_group import ProcessGroup, world_group
from ...losses.traits import figures_of, traits_of
from ...utils import rng
from ...utils.checks import length_of
from ...utils.patching import override
from ..checkpoint import trainer_folder as checkpoints
from ..checkpoint.origin import another_model_error, check_same, continues_run, note_start, origin_digest, structure_of
from ..step.model_changes import syncing_changes
from . import arguments
from . import list_columns as lists
from .jit_checkpoints import agree_on_jit_checkpoints
from .loader import BATCH, CollatedBatch, GlobalBatchLoader
from .steps import READ_THE_LOADER, TrainerSteps, convert_to_fp32, losses_of, own_methods


@dataclass
class _Call:
    """What lasts for the outermost call of `train` or `evaluate`."""

    group: ProcessGroup
    own_methods: set[str]
    cleanup: ExitStack = field(default_factory=ExitStack)
    steps: TrainerSteps | None = None
    train_loader: GlobalBatchLoader | None = None
    resumed_from: str | None = None
    resumed: dict[str, Any] | None = None
    has_new_loss: bool = False  # from a prediction step, and not yet gathered
    step_start: _StepStart | None = None


@dataclass(frozen=True)
class _StepStart:
    """Where the running step began. A checkpoint that is written before its update resumes from there."""

    global_step: int
    batches_trained: int
    position: dict[str, Any]


@dataclass
class _Run:
    """What lasts for one call of `train`."""

    origin: str | None = None  # a hash of the pretrained weights
    has_started: bool = False
    folder: Path | None = None  # that holds this run's checkpoints


class SentenceTransformerTrainer(sentence_transformers.SentenceTransformerTrainer):
    """Upstream's Trainer, with the weights of one process with batch N * b on N processes with batch b.

    It takes upstream's arguments. Every loss and batch sampler sees the global batch, the last batch of an epoch is
    kept, and a checkpoint resumes on any number of processes. DeepSpeed and FSDP are refused: use `model.fit`.
    """

    _call: _Call | None = None
    _run: _Run | None = None

    @wraps(sentence_transformers.SentenceTransformerTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._scripts_random_state = rng.capture()  # from which the data was drawn; stock now seeds all ranks alike
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        arguments.refuse_sharding(self.args)
        super().create_accelerator_and_postprocess()
        launcher.check_sees_all_processes(self.accelerator)
        if (call := self._call) is not None:  # each trial of a hyperparameter search gets a new Accelerator
            call.cleanup.enter_context(override(self.accelerator, "prepare_model", partial(self._prepare_model, call)))

    def add_model_card_callback(self, *args: Any, **kwargs: Any) -> None:
        for data in (self.train_dataset, self.eval_dataset):  # the card's statistics would stumble over a bad row
            self._check_lists(data)
        super().add_model_card_callback(*args, **kwargs)

    def _check_lists(self, data: Any) -> None:
        losses = {name: loss for name, loss in losses_of(self).items() if isinstance(loss, nn.Module)}
        lists.check_data(
            data,
            lambda name: traits_of(loss).needs if (loss := losses.get(name, losses.get(None))) is not None else None,
        )

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train on every process that the launcher started. The arguments are those of upstream's `train`."""
        with (
            self._on_global_batches(),
            override(self, "_run", _Run()),
            override(transformers.trainer, "get_last_checkpoint", checkpoints.last_checkpoint),
        ):
            output = super().train(*args, **kwargs)
            if self._call and self._call.steps and self.args.load_best_model_at_end:
                self._call.steps.weights.copy_from_main(self._call.group)  # another machine has no checkpoint to load
            return output

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._start_run()
        if self._run is not None:
            note_start(self._unwrapped_model, self._run.origin)
        return super()._inner_training_loop(*args, **kwargs)

    def _start_run(self) -> None:
        """Note the starting model and convert it, once `model_init` has made it and before a checkpoint replaces it."""
        if self._run is None or self._run.has_started:
            return
        self._run.has_started = True
        convert_to_fp32(self)
        self._run.origin = world_group().broadcast_object(lambda: origin_digest(self._unwrapped_model))
        if (call := self._call) is not None:
            self._follow_the_loop(call)

    def _evaluate(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        if self.control.should_save or self.args.save_strategy == "best":  # a callback may write into its folder
            self._make_room(trial)
        return super()._evaluate(trial, *args, **kwargs)

    def _make_room(self, trial: Any) -> None:
        """Keep another run's checkpoints in the folder from being replaced or rotated away."""
        folder = Path(self._get_output_dir(trial)).resolve()
        if self._run is None or self._run.folder == folder:
            return
        self._run.folder = folder
        group = world_group()
        for rank in range(group.size):  # with save_on_each_node, several may share the folder
            if rank == group.rank and self.args.should_save:
                checkpoints.set_aside_earlier_run(folder)
            group.sync()

    @property
    def _unwrapped_model(self) -> Any:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    def _follow_the_loop(self, call: _Call) -> None:
        """Keep track of the place in the data, for a checkpoint that is written at any moment."""
        read_samples, end_epoch = self.get_batch_samples, self.callback_handler.on_epoch_end

        def get_batch_samples(*args: Any, **kwargs: Any) -> Any:
            if call.steps is None or call.train_loader is None:
                return read_samples(*args, **kwargs)
            start = _StepStart(self.state.global_step, call.steps.batches_trained, call.train_loader.position())
            samples = read_samples(*args, **kwargs)
            call.step_start = start if samples[0] else None
            return samples

        def on_epoch_end(*args: Any, **kwargs: Any) -> Any:
            control = end_epoch(*args, **kwargs)
            if call.train_loader is not None:
                call.train_loader.end_epoch(stopped=control.should_epoch_stop)
            return control

        def has_changed_state() -> bool:
            return call.steps is not None and bool(call.steps.weights.buffers())

        call.cleanup.enter_context(override(self, "get_batch_samples", get_batch_samples))
        call.cleanup.enter_context(override(self.callback_handler, "on_epoch_end", on_epoch_end))
        agree_on_jit_checkpoints(self.callback_handler.callbacks, has_changed_state, call.group, call.cleanup)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate on every process. The arguments are those of upstream's `evaluate`."""
        with self._on_global_batches():
            return super().evaluate(*args, **kwargs)

    @contextmanager
    def _on_global_batches(self) -> Iterator[None]:
        obstacle = arguments.needs_stocks_step(self)
        if obstacle and self.accelerator.num_processes > 1:
            raise ValueError(f"On several processes, this SentenceTransformerTrainer does not support {obstacle}.")
        if obstacle or self._call is not None:
            yield
            return
        with launcher.accelerator_or_default(self.accelerator), (group := world_group()).guard():
            call = _Call(group, own_methods(self))
            replaced = [
                (self, "_call", call),
                (self, "training_step", partial(self._training_step, call, self.training_step)),
                (self, "prediction_step", partial(self._prediction_step, call, self.prediction_step)),
                (self.args, "dataloader_drop_last", arguments.drops_last(self.args)),
                (self.accelerator, "prepare_model", partial(self._prepare_model, call)),
                (transformers.trainer, "skip_first_batches", partial(_skip, transformers.trainer.skip_first_batches)),
            ]
            with call.cleanup:
                for owner, name, value in replaced:
                    call.cleanup.enter_context(override(owner, name, value))
                call.cleanup.callback(self._forget_loaders)
                yield

    def _forget_loaders(self) -> None:
        getattr(self, "_eval_dataloaders", {}).clear()

    def _prepare_model(self, call: _Call, model: nn.Module, *_: Any, **__: Any) -> nn.Module:
        """Stand in for Accelerate's, whose DDP wrapper misses a loss's own weights and replayed forward passes."""
        if call.steps is None:
            call.steps = TrainerSteps(self, call.own_methods, call.group, call.cleanup)
            call.steps.batches_trained = (call.resumed or {}).get("batches_trained", 0)
        return model

    def _build_dataloader(self, dataset: Any, batch_size: int, dataset_kind: str) -> Any:
        if (call := self._call) is None:
            return super()._build_dataloader(dataset, batch_size, dataset_kind)
        size = arguments.global_batch(self.args, batch_size, call.group.size)
        stocks = partial(super()._build_dataloader, dataset, size, dataset_kind)
        self._check_lists(dataset)
        trains = dataset_kind == "train"
        yields_inputs = trains and bool(call.own_methods & READ_THE_LOADER)
        at_random = drew_at_random(call.group, self._scripts_random_state)
        loader = GlobalBatchLoader(
            stocks,
            self.accelerator,
            self.model,
            call.group,
            trains=trains,
            at_random=at_random,
            yields_inputs=yields_inputs,
        )
        if trains and call.train_loader is None:
            call.train_loader = loader
            if call.resumed_from is not None and not self.args.ignore_data_skip:
                checkpoints.check_batches(call.resumed, self._batches(call), call.resumed_from, call.group)
                if call.resumed is not None:
                    loader.load_state_dict(call.resumed["loader"], self.args.save_strategy == "epoch")
        return loader

    def _batches(self, call: _Call) -> dict[str, int]:
        """Describe what gives a step its place in the data. The keys are stored, and shown in an error."""
        return {
            "a global batch of": arguments.global_batch(self.args, self.args.train_batch_size, call.group.size),
            "gradient_accumulation_steps": self.args.gradient_accumulation_steps,
            "batches in an epoch:": length_of(call.train_loader) or 0,
        }

    def _training_step(
        self, call: _Call, step: Callable[..., Tensor], model: nn.Module, inputs: Any, *rest: Any
    ) -> Any:
        if call.train_loader is not None and call.train_loader.yields_inputs and call.train_loader.serves_the_loop:
            # A subclass may have changed the batch at random, and the main process draws as one process would.
            collated: dict[str, Any] = call.group.broadcast_object(partial(dict, inputs))
            inputs = {BATCH: CollatedBatch(1, collated)}
        if BATCH in inputs and call.steps is not None:
            return call.steps.train(inputs[BATCH], lambda local: step(model, local, *rest))
        if call.group.size > 1:
            raise ValueError(
                "On several processes, this SentenceTransformerTrainer cannot divide the batches of your own "
                "get_train_dataloader or get_resumed_dataloader. Return the loader that the base class gives, and pass "
                "a batch_sampler in the arguments, or a data_collator."
            )
        return step(model, inputs, *rest)

    def _prediction_step(
        self, call: _Call, step: Callable[..., Any], model: nn.Module, inputs: Any, *rest: Any, **options: Any
    ) -> Any:
        if BATCH in inputs and call.steps is not None:
            output = call.steps.evaluate(inputs[BATCH], lambda local: step(model, local, *rest, **options))
            call.has_new_loss = output[0] is not None
            return output
        return step(model, inputs, *rest, **options)

    @property
    def _weight(self) -> float:
        return self._call.steps.weight if self._call and self._call.steps else 1.0

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Return this rank's loss, weighted so that the mean over the ranks is the loss of the global batch."""
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if self._weight == 1:
            return result
        return (result[0] * self._weight, *result[1:]) if return_outputs else result * self._weight

    def collect_features(self, inputs: dict[str, Any]) -> Any:
        columns, labels = super().collect_features(inputs)
        return lists.with_owners(columns, inputs), labels

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log as upstream does, and add what the losses have measured, such as `masked_share`."""
        if "loss" in logs and self._call is not None:
            for name, loss in losses_of(self).items():
                for key, figure in figures_of(loss).items():
                    by_rank = self._call.group.all_gather_object(float(figure))
                    logs[f"{name}_{key}" if name else key] = sum(by_rank) / len(by_rank)
        super().log(logs, *args, **kwargs)

    def track_loss_components(self, loss: dict[str, Tensor]) -> None:
        super().track_loss_components({name: term.detach() * self._weight for name, term in loss.items()})

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Evaluate on global batches, each of which counts for the loss as it does in one process."""
        steps = self._call.steps if self._call and self.is_in_train and self.evaluator is not None else None
        with nullcontext() if steps is None else syncing_changes(steps.backend):
            return self._evaluation_loop(dataloader, *args, **kwargs)

    def _evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if self._call is None or not isinstance(dataloader, GlobalBatchLoader):
            return self._without_preparation_time(super().evaluation_loop(dataloader, *args, **kwargs))
        size = arguments.global_batch(self.args, self.args.eval_batch_size, self._call.group.size)
        counted = _CountedBatches(dataloader, size, self.args.dataloader_drop_last, self._call)
        self.gather_function = counted.gathered  # stock puts its own back after the loop
        output = self._without_preparation_time(super().evaluation_loop(counted, *args, **kwargs))
        return output._replace(num_samples=output.num_samples or counted.rows)

    def _without_preparation_time(self, output: Any) -> Any:
        for key in [key for key in output.metrics if self.is_in_train and key.endswith("_model_preparation_time")]:
            del output.metrics[key]
        return output

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._make_room(trial)
        final = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        with checkpoints.written_atomically(self, final, self._own_state(), world_group()):
            super()._save_checkpoint(model, trial)

    def _own_state(self) -> dict[str, Any] | None:
        call = self._call
        if not (call and call.steps and self._run) or call.train_loader is None or self.args.save_only_model:
            return None
        start = call.step_start
        if start is None or start.global_step != self.state.global_step:
            start = _StepStart(self.state.global_step, call.steps.batches_trained, call.train_loader.position())
        return {
            "batches": self._batches(call),
            "batches_trained": start.batches_trained,
            "loader": call.train_loader.state_dict(start.position),
            "loss_weights": {name: tensor.detach() for name, tensor in self._loss_tensors().items()},
            "pretrained": self._run.origin,
            "reached": origin_digest(self._unwrapped_model) if self.args.should_save else None,
            "structure": structure_of(self._unwrapped_model) if self.args.should_save else None,
            "trained_in_fp32": checkpoints.trained_in_fp32(self._unwrapped_model),
        }

    def _loss_tensors(self) -> dict[str, Tensor]:
        return checkpoints.own_tensors(list(losses_of(self).values()), self.model)

    def _load_from_checkpoint(self, checkpoint_path: str) -> None:
        resumes = self._run is not None and not self._run.has_started  # later, it is the best model that is loaded
        self._start_run()
        state = checkpoints.read_state(checkpoint_path)
        if resumes:
            self._note_resume(Path(checkpoint_path), state)
        if state is not None:
            checkpoints.load_own_tensors(state, self._loss_tensors(), str(checkpoint_path))
        super()._load_from_checkpoint(checkpoint_path)
        if state is not None and state["trained_in_fp32"]:
            self._unwrapped_model.load_state_dict(state["trained_in_fp32"], strict=False)

    def _note_resume(self, checkpoint: Path, state: dict[str, Any] | None) -> None:
        run, model = self._run, self._unwrapped_model
        assert run is not None
        origin = None if state is None else state["pretrained"]
        if state is not None and origin is not None:
            check_same(state.get("structure", {}), structure_of(model), checkpoint)
            is_known = run.origin in (origin, state["reached"])  # the model may be the checkpoint's own
            if not is_known and not continues_run(model, origin, checkpoint):
                raise another_model_error(checkpoint)
        run.origin = origin
        run.folder = checkpoint.resolve().parent
        if (call := self._call) is not None:
            call.resumed_from, call.resumed = str(checkpoint), state
            if len(set(call.group.all_gather_object(checkpoint.name))) > 1:
                raise ValueError("The ranks found different checkpoints to resume from. Pass the path of one.")

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not (self._call and self._call.resumed) or self.args.ignore_data_skip:  # else the loader has done it
            super()._load_rng_state(checkpoint)

    def _checkpoint_push_skip_names(self, checkpoint_folder: str) -> set[str]:
        return super()._checkpoint_push_skip_names(checkpoint_folder) | {checkpoints.STATE}


def _skip(stocks: Callable[..., Any], loader: Any, count: int) -> Any:
    return loader.skipping(count) if isinstance(loader, GlobalBatchLoader) else stocks(loader, count)


class _CountedBatches:
    """An evaluation's batches. As in stock, a loss counts once a row, and all batches but the last count as full."""

    def __init__(self, loader: GlobalBatchLoader, size: int, drop_last: bool, call: _Call) -> None:
        self._loader, self.dataset, self._size, self._call = loader, loader.dataset, size, call
        self._drop_last, self._count, self.rows = drop_last, size, 0

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader) if self.rows else self._counted()  # the first to ask is the loop

    def _counted(self) -> Iterator[Any]:
        total = self._call.group.broadcast_object(partial(length_of, self.dataset))
        for inputs, following in pairwise(chain(self._loader.on_all_ranks(), [None])):
            assert inputs is not None
            self.rows += len(inputs[BATCH])
            if following is None and not self._drop_last:
                self._count = (total or self.rows) % self._size or self._size
            yield inputs

    def gathered(self, values: Any) -> Any:
        """Average a step's loss over the ranks. A subclass's predictions and labels are of the global batch already."""
        is_loss, self._call.has_new_loss = self._call.has_new_loss, False
        if not is_loss:
            return values
        by_rank = self._call.group.all_gather_object(float(values[0]))
        return torch.full((self._count,), sum(by_rank) / len(by_rank))
