"""Running the Trainer's own training and prediction steps on this rank's part of each global batch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...data.arrow import is_dataset
from ...data.batches import GlobalBatch, HeldBatch
from ...distributed import launcher
from ...distributed.process_group import ProcessGroup
from ...distributed.saving import forget_saves
from ...losses.traits import models_in, traits_of
from ...modeling.cpu.allocator import memory_kept
from ...modeling.features import Column, to_device
from ...modeling.optimize import optimize
from ...modeling.stock_path import loss_reason, stock_reason
from ...modeling.tokenizing.batch import tokenize
from ...utils import rng
from ...utils.compat import has_gradient_hooks, mean_loss_since_log
from ...utils.model_settings import is_from_library
from ..backends.base import Backend
from ..backends.ddp import Replicas
from ..fit.arguments import Objective
from ..step.local_batch import LocalBatch, LocalBatcher
from ..step.master_weights import keep_trained_weights_in_fp32
from ..step.own_collectives import refusing_gathered_embeddings
from ..step.precision import Precision
from ..step.train_step import TrainStep
from ..step.weights import Weights, root_of, without_guides
from . import list_columns as lists
from .gradient_averaging import AveragingBackward
from .loader import CollatedBatch, tokenises_plainly

# A subclass's version of one of these sees the whole global batch, as it would in one process.
_OWN_CODE = ("training_step", "prediction_step", "compute_loss", "collect_features", "_prepare_inputs")
READ_THE_LOADER = {"get_batch_samples", "floating_point_ops"}


def losses_of(trainer: Any) -> dict[str | None, nn.Module]:
    return dict(trainer.loss) if isinstance(trainer.loss, Mapping) else {None: trainer.loss}


def own_methods(trainer: Any) -> set[str]:
    """Name the methods that get a batch and that the user has replaced."""
    return {name for name in (*_OWN_CODE, *READ_THE_LOADER) if not is_from_library(getattr(trainer, name))}


def convert_to_fp32(trainer: Any) -> None:
    """Give what the Trainer trains its fp32 master weights, before a checkpoint is loaded into them."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    objectives = [_objective(name, loss) for name, loss in losses_of(trainer).items()]
    root = root_of(model, [each.loss for each in objectives])
    trained = [parameter for parameter in without_guides(root, objectives).values() if parameter.requires_grad]
    keep_trained_weights_in_fp32(model, root, trained)


class CollatorBatcher(LocalBatcher):
    """Makes local batches with the Trainer's collator."""

    trainer: Any
    own_code: bool

    def settings(self) -> Any:
        collator = self.trainer.data_collator
        options = (getattr(collator, name, None) for name in ("prompts", "router_mapping", "max_length"))
        return super().settings(), id(collator), repr([*options])

    def needs_all_rows(self, batch: GlobalBatch, global_padding: bool) -> bool:
        return self.own_code or global_padding or isinstance(batch, CollatedBatch) or len(batch) < self.group.size

    def collated(self, batch: GlobalBatch, mine: list[int], global_padding: bool) -> LocalBatch:
        if isinstance(batch, CollatedBatch):
            inputs = batch.inputs
        else:
            collator = copy.copy(self.trainer.data_collator)
            if tokenises_plainly(collator):
                collator.preprocess_fn = partial(tokenize, collator.preprocess_fn.__self__)
            if isinstance(batch, HeldBatch):
                lists.check_batch(batch.held, self.objective.traits.needs)
            inputs = lists.collate(collator, self.model, batch.rows(mine), self.objective.traits.needs.scores)
        columns = [] if self.own_code else self.trainer.collect_features(inputs)[0]
        return LocalBatch(list(map(Column, columns)), inputs.get("label"), inputs=inputs)


class _Filtered(Tensor):
    """A loss that has been through `logging_nan_inf_filter` on the device, so that the Trainer need not wait for it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return False
        return func(*(each.as_subclass(Tensor) if isinstance(each, cls) else each for each in args), **kwargs or {})


class TrainerSteps:
    """What one call of `train` or `evaluate` needs for its steps. `cleanup` undoes what it does to the model."""

    def __init__(self, trainer: Any, own_methods: set[str], group: ProcessGroup, cleanup: ExitStack) -> None:
        self._trainer, self._own_code, self._group = trainer, bool(own_methods), group
        self._own_training_step = "training_step" in own_methods
        self._model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        self._precision = precision = Precision(trainer.accelerator, use_amp=False)
        precision.autocast = None  # the model is cast for the whole run, as Accelerate casts a prepared one
        self._build()
        cleanup.enter_context(precision.evaluating(self._model))
        if self.weights.device.type == "cpu":
            cleanup.enter_context(memory_kept(huge_pages=True))
        self.batches_trained = 0
        self.weight = 1.0  # of this rank's loss in the running step

    def _build(self) -> None:
        trainer, group, accelerator = self._trainer, self._group, self._trainer.accelerator
        for loss in () if trainer.is_in_train else losses_of(trainer).values():
            if hasattr(loss, "model"):  # as stock does: after `model_init`, a loss may hold an earlier model
                trainer.override_model_in_loss(loss, self._model)
        objectives = {name: _objective(name, loss) for name, loss in losses_of(trainer).items()}
        device = launcher.device_of(accelerator)
        self.weights = weights = Weights(self._model, list(objectives.values()), device, trains=trainer.is_in_train)
        if trainer.is_in_train:
            weights.convert_to_fp32()
        weights.copy_from_main(group)
        forget_saves()
        self._replicas = Replicas(weights, group, accelerator) if trainer.is_in_train else None
        self.backend = backend = Backend(weights, group)
        backend.takes_sparse_gradients = device.type == "cpu"
        within, compiling = nn.ModuleList([weights.root, trainer.model]), launcher.compile_options_of(accelerator)
        optimizations = {each: optimize(each, within, compiling) for each in models_in(weights.root)}
        may_read_padding = self._own_code or any(loss_reason(loss) for loss in weights.losses)
        for each, found in optimizations.items():
            found.keeps_padding = may_read_padding or (bool(stock_reason(each)) and not found.compiles)
        self._steps = {
            name: TrainStep(each, optimizations, backend, self._precision, CollatorBatcher)
            for name, each in objectives.items()
        }
        for step in self._steps.values():
            vars(step.batcher).update(trainer=trainer, own_code=self._own_code)
            step.batcher.works_ahead &= not self._own_code
            step.gathering_loss.rows_in_a_pass = _rows_in_a_pass(trainer)
        self._built_for = self._parts()

    def _parts(self) -> list[Any]:
        parameters = list(self.weights.root.parameters())
        return [*losses_of(self._trainer).values(), *parameters, *filter(has_gradient_hooks, parameters)]

    def _follow_callbacks(self) -> None:
        """Build anew if a loss has been replaced, or a parameter added, replaced or given a hook."""
        changed = list(map(id, self._parts())) != list(map(id, self._built_for))
        if any(flag for (flag,) in self._group.sync(changed)):
            self._build()

    def train(self, batch: GlobalBatch, training_step: Callable[[dict[str, Any]], Tensor]) -> Tensor:
        """Add to the gradients, and average them over the ranks if an update follows."""
        self._follow_callbacks()
        assert self._replicas is not None
        step, device = self._step_for(batch), self.weights.device
        step.convert_unfrozen_weights()
        step.tell_step(self.batches_trained)
        updates, local = self._trainer.accelerator.sync_gradients, step.local_batch(batch)
        averaging = AveragingBackward(self._replicas, self.weights, self._group)
        shows_gradients = self._own_code and self._group.size > 1
        with (
            averaging.active(after_backward=self._own_training_step) if shows_gradients else nullcontext(),
            self._replicas.overlapping(step) if updates and step.overlaps(local) else nullcontext(),
            self._running(step, local) as inputs,
            torch.random.fork_rng(devices=[]),
        ):
            rng.seed_torch(device, self._group.rank, self._trainer.args.seed, self.batches_trained)
            loss = training_step(inputs)
        self.batches_trained += 1
        if updates and shows_gradients and self._own_training_step:
            averaging.average_if_changed()
        elif updates:
            self._replicas.average_all()
        filters = self._trainer.args.logging_nan_inf_filter and not loss.is_cpu
        mean = mean_loss_since_log(self._trainer) if filters else None
        return loss if mean is None else loss.where(loss.isfinite(), mean).as_subclass(_Filtered)

    def evaluate(self, batch: GlobalBatch, prediction_step: Callable[[dict[str, Any]], Any]) -> Any:
        self._follow_callbacks()
        step = self._step_for(batch)
        with torch.no_grad(), self._running(step, step.local_batch(batch)) as inputs:
            return prediction_step(inputs)

    def _step_for(self, batch: GlobalBatch) -> TrainStep:
        if None in self._steps:
            return self._steps[None]
        name = (batch.inputs if isinstance(batch, CollatedBatch) else batch.rows([0])[0]).get("dataset_name")
        if name not in self._steps:
            raise ValueError(f"The losses are for the data sets {list(self._steps)}, but a batch comes from {name!r}.")
        return self._steps[name]

    @contextmanager
    def _running(self, step: TrainStep, local: LocalBatch) -> Iterator[dict[str, Any]]:
        ahead = self._step_for(local.following) if local.following and step.batcher.works_ahead else step
        if self._group.size > 1 and (self._own_code or step.objective.traits.draws):
            rng.restore(self._group.broadcast_object(rng.capture))  # the main process draws as one process would
        inputs = copy.copy(local.inputs) | ({} if local.labels is None else {"label": local.labels})
        self.weight = local.weight
        try:
            with (
                refusing_gathered_embeddings() if self._own_code and self._group.size > 1 else nullcontext(),
                step.wrapped_models(local),
                ahead.batcher.preparing(local.following),
            ):
                yield to_device(inputs, self.weights.device)
        finally:
            self.weight = 1.0


def _rows_in_a_pass(trainer: Any) -> int | None:
    keeps_last_batch = is_dataset(trainer.train_dataset, "Dataset") and not trainer.args.dataloader_drop_last
    return len(trainer.train_dataset) if keeps_last_batch else None


def _objective(name: str | None, loss: nn.Module) -> Objective:
    traits = traits_of(loss)
    return Objective(name or "loss", f"the data set {name!r}" if name else "the data set", None, loss, traits, False)
