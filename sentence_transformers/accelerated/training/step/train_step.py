"""The train step: forward and backward passes over local batches, and one optimizer update."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor

from ...data.batches import GlobalBatch
from ...data.collate import with_drawn_negatives
from ...digests import item_id
from ...losses.base import GlobalMeanLoss
from ...losses.traits import MODELS, Scope, figures_of, models_in, own_modules, reads_tokens
from ...modeling.features import sent, to_device
from ...modeling.optimize import ModelOptimizations, optimize
from ...modeling.probe import Padding
from ...modeling.stock_path import loss_reason
from ...utils.logging import logger
from ...utils.patching import evaluating, override
from ...utils.rng import seed_batch
from ..backends.base import Backend, Outcome
from ..fit.arguments import Objective
from .global_batch import dividing_forward_passes, gathering_embeddings
from .gradient_hooks import averaging_before_hooks, hooked_weights
from .local_batch import LocalBatch, LocalBatcher
from .own_collectives import GatheringLoss
from .precision import Precision
from .step_losses import Losses, StepLosses

Optimizations = Mapping[SentenceTransformer, ModelOptimizations]

MAX_SKIPS_IN_A_ROW = 5
_MAX_ATTEMPTS = 24  # from fp16's usual first loss scale, 2**16, to well below 1


class TrainStep:
    """One objective's forward and backward pass. The mean over the ranks is the gradient of the global batch."""

    def __init__(
        self,
        objective: Objective,
        optimizations: Optimizations,
        backend: Backend,
        precision: Precision,
        batcher: type[LocalBatcher] = LocalBatcher,
    ) -> None:
        model = backend.weights.model
        self._hooked = hooked_weights(backend)
        if self._hooked:  # every rank must then reach them in the same backward passes
            objective = replace(objective, traits=replace(objective.traits, scope=Scope.WHOLE, takes_embeddings=None))
        self.objective, self._backend, self._precision = objective, backend, precision
        self.title = f"{objective.title} ({type(objective.loss).__name__})"
        self._loss, self._model = backend.working(objective.loss), backend.working(model)
        self._optimized = {backend.working(each): optimizations[each] for each in (model, *models_in(objective.loss))}
        self._students = [backend.working(each) for each in (model, *objective.traits.students)]
        modules = dict.fromkeys((*self._model.modules(), *self._loss.modules()))
        self._step_followers: list[Any] = [module for module in modules if hasattr(type(module), "begin_step")]
        teachers = [optimize(teacher.model) for teacher in objective.traits.teachers]
        self._pooled_only = not (reads_tokens(objective.loss) or loss_reason(objective.loss))
        self._teacher_reads_padding = _any_reads_padding(teachers)
        # The ranks agree on this, because a hook on one rank alone must not send them down different paths.
        reads_padding = any(backend.group.all_gather_object(_any_reads_padding(self._optimized.values())))
        self.batcher = batcher(objective, self._model, backend.group, backend.lockstep, reads_padding)
        self.gathering_loss = GatheringLoss(self._loss, backend.group)

    def begin(self, steps_done: int) -> None:
        self.convert_unfrozen_weights()
        self.tell_step(steps_done)
        self._train_mode()

    def convert_unfrozen_weights(self) -> None:
        """Give a half-precision layer that has just been unfrozen its fp32 master weights."""
        if self._backend.weights.convert_to_fp32():
            for optimizations in self._optimized.values():
                optimizations.refresh()

    def tell_step(self, steps_done: int) -> None:
        """Tell the modules that follow the step count."""
        for follower in self._step_followers:
            follower.begin_step(steps_done)

    def _train_mode(self) -> None:
        for module in own_modules(self._loss):
            module.training = module.training or not isinstance(module, MODELS)
        for student in self._students:  # any other model in a loss is a teacher, and keeps its mode
            student.train()

    def global_batches(self, batches: list[Any], seed: int | None) -> list[GlobalBatch]:
        """Draw the negatives of a loader's batches, unless the loader has done so."""
        if isinstance(batches[0], GlobalBatch):
            return batches
        return self.batcher.with_even_widths(with_drawn_negatives(batches, self.objective.negatives, seed))

    def local_batch(self, batch: GlobalBatch) -> LocalBatch:
        reads_padding = self._optimized[self._model].padding is Padding.MATTERS
        return self.batcher.local_batch(batch, global_padding=reads_padding or self._teacher_reads_padding)

    def backward(self, batch: LocalBatch, weight: float, last: bool) -> dict[str, Tensor]:
        """Add to the gradients, and return this rank's weighted loss terms. An update follows the `last` batch."""
        self._train_mode()
        with torch.enable_grad(), self._backend.overlapping(self) if last and self.overlaps(batch) else nullcontext():
            return self._run(batch, weight * batch.weight, partial(self._backend.backward, last=last))

    def overlaps(self, batch: LocalBatch) -> bool:
        """Whether gradients may be exchanged during the backward pass: each must arrive once, after all gathering."""
        return not (batch.is_global or self.objective.traits.own_backward)

    def evaluate(self, batch: GlobalBatch, weight: float) -> dict[str, Tensor]:
        """Return this rank's weighted loss terms in eval mode."""
        with evaluating(self._loss), evaluating(self._model):
            local = self.local_batch(batch)
            return self._run(local, weight * local.weight, None)

    def _run(self, batch: LocalBatch, weight: float, backward: Callable[[Tensor], None] | None) -> dict[str, Tensor]:
        if not batch.columns and self.objective.traits.scope is not Scope.SELF:
            return {}
        terms: dict[str, Tensor] = {}
        device = self._backend.weights.device

        def weighted_loss() -> Tensor:
            # Copies, since the model writes its outputs into them and an fp16 overflow runs the batch again.
            columns = [to_device(copy.copy(column), device) for column in batch.columns]
            loss = self._loss(columns, to_device({"label": batch.labels}, device)["label"])
            if isinstance(loss, Mapping):
                terms.update(loss)
                loss = torch.stack(list(loss.values())).sum()
            elif isinstance(self._loss, GlobalMeanLoss):
                terms.update(self._loss.parts)
            terms.update(figures_of(self._loss), loss=loss)
            return loss * weight

        with self.wrapped_models(batch), self.batcher.preparing(batch.following):
            if self._backend.lockstep:
                self._backend.group.sync()  # the last chance to tell of a failure before the library's own collectives
            loss = self._backend.forward(weighted_loss)
            if backward is not None and loss.requires_grad:
                backward(loss)
        return {str(name): term.detach().float().reshape(()) * weight for name, term in terms.items()}

    @contextmanager
    def wrapped_models(self, batch: LocalBatch) -> Iterator[None]:
        """Install the speed-ups, and whatever lets the loss see the other ranks' rows."""
        backend, traits = self._backend, self.objective.traits
        # A sparse gradient has a row for each token, which is too much for the batches of gradient caching.
        sparse = backend.takes_sparse_gradients and not traits.replays_forward
        options: dict[str, Any] = {
            "divide": not (backend.lockstep or self._hooked),
            "autocast": self._precision.autocast,
        }
        # Ranks that divide each forward pass must make the same passes, whatever speed-ups each has.
        options["pooled_only"] = self._pooled_only and not batch.is_global
        with ExitStack() as stack:
            for model, optimizations in self._optimized.items():
                stack.enter_context(optimizations.for_training(model, sparse_gradients=sparse, **options))
            if batch.is_global:
                same_mini_batches = traits.has_batch_norm or (self.batcher.reads_padding and traits.pads_own_batches)
                same_mini_batches = same_mini_batches or bool(self._hooked)
                stack.enter_context(averaging_before_hooks(self._hooked, backend.group))
                division = stack.enter_context(ExitStack())
                division.enter_context(dividing_forward_passes(self._loss, backend.group, same_mini_batches))
                if traits.may_gather:
                    stack.enter_context(self.gathering_loss.watching(stop_dividing=division.close))
            if batch.order is not None:
                order = sent(batch.order, backend.weights.device)
                stack.enter_context(
                    gathering_embeddings(backend.working(traits.takes_embeddings), backend.group, order)
                )
            for miner in traits.miners:
                stack.enter_context(override(backend.working(miner), "roles", self.objective.roles))
            yield


def _any_reads_padding(optimizations: Iterable[ModelOptimizations]) -> bool:
    return any(each.padding is Padding.MATTERS for each in optimizations)


@dataclass(frozen=True)
class Update:
    """What a step measured, over all ranks."""

    losses: Losses
    rows: int
    tokens: int
    gradient_norm: float | None
    loss_scale: float

    @property
    def loss(self) -> float:
        """The mean over the step's rows, or NaN if the update was skipped."""
        return self.losses["loss"]


class Updater:
    """Makes one optimizer update, which is redone after an fp16 overflow and skipped if it is not finite."""

    def __init__(self, backend: Backend, steps: list[TrainStep], seed: int) -> None:
        self._backend, self._steps, self._seed = backend, steps, seed
        self._skips_in_a_row = [0] * len(steps)

    def update(self, objective: int, batches: list[Any], step: int, on_unfreeze: Callable[[], None]) -> Update:
        """Train on these global batches. `on_unfreeze` runs before a newly unfrozen parameter's first update."""
        backend, train_step = self._backend, self._steps[objective]
        backend.scale_before_failing = None
        train_step.begin(step - 1)
        local_batches = self._local_batches(train_step, batches, step)
        for _ in range(_MAX_ATTEMPTS):
            pending, tokens, used = self._gradients(train_step, local_batches, step, on_unfreeze)
            outcome, losses = backend.step(objective, used, pending), pending.means
            if outcome is not Outcome.OVERFLOW:
                break
        if outcome is Outcome.APPLIED:
            self._skips_in_a_row[objective] = 0
        else:
            backend.load_loss_scale_state(backend.scale_before_failing or {})  # the scale was not at fault
            self._skips_in_a_row[objective] += 1
            if backend.group.is_main:
                what = "gradient" if math.isfinite(losses["loss"]) else "loss"
                logger.warning(f"Skipping step {step}: the {what} of {train_step.title} is not finite.")
            losses = {"loss": math.nan}
        rows = sum(batch.global_rows for batch in local_batches)
        return Update(losses, rows, tokens, backend.gradient_norm, backend.loss_scale)

    def _local_batches(self, train_step: TrainStep, batches: list[Any], step: int) -> list[LocalBatch]:
        draws = item_id(f"negatives {self._seed} {step}")
        local_batches = []
        for number, batch in enumerate(train_step.global_batches(batches, draws)):
            self._seed_batch(step, number)  # a model's own preprocessing may draw too
            local_batches.append(train_step.local_batch(batch))
        return local_batches

    def _seed_batch(self, step: int, number: int) -> None:
        seed_batch(self._backend.weights.device, self._backend.group.rank, self._seed, step, number)

    def _gradients(
        self, train_step: TrainStep, batches: list[LocalBatch], step: int, on_unfreeze: Callable[[], None]
    ) -> tuple[StepLosses, int, list[bool]]:
        """Return the step's losses and tokens, and which parameters got a gradient on some rank."""
        backend, group = self._backend, self._backend.group
        rows = sum(batch.global_rows for batch in batches)
        parts = []
        for number, batch in enumerate(batches):
            self._seed_batch(step, number)
            parts.append(train_step.backward(batch, batch.global_rows / rows, last=number == len(batches) - 1))
        own_tokens = sum(batch.tokens for batch in batches)
        mine = (own_tokens, backend.has_gradients(), backend.weights.newly_unfrozen())
        tokens, reached, unfrozen = zip(*group.all_gather_object(mine))
        if any(unfrozen):
            backend.add_parameters(list(dict.fromkeys(chain.from_iterable(unfrozen))))
            on_unfreeze()
            reached = tuple(group.all_gather_object(backend.has_gradients()))
        return StepLosses(parts, group), sum(tokens), [any(flags) for flags in zip(*reached)]

    def abort_reason(self, step: int, last: bool) -> Exception | None:
        """Return the error to stop with, if an objective's updates keep being skipped."""
        never_trained = last and sum(self._skips_in_a_row) == step
        for train_step, skips in zip(self._steps, self._skips_in_a_row):
            if skips >= MAX_SKIPS_IN_A_ROW or (skips and never_trained):
                return FloatingPointError(
                    f"Stopping at step {step}: the last {skips} updates of {train_step.title} were not finite. "
                    "Check its labels and the learning rate."
                )
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed, "skips": list(self._skips_in_a_row), "loss_scale": self._backend.loss_scale_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self._skips_in_a_row = state["seed"], state["skips"]
        self._backend.load_loss_scale_state(state["loss_scale"])
