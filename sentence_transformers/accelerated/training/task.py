"""One objective's forward and backward pass over a global batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from torch import Tensor

from ..features import Column, padded_rows, take, to_device, token_count
from ..log import logger
from ..losses.global_mean import GlobalMeanLoss
from ..overrides import evaluating, override
from ..padding import Padding, padding_of
from ..planning import balanced_shares, even_shares
from ..routing import check_routes
from ..upstream import input_length, padded_inputs
from .backends.base import Backend
from .collate import Row, columns_of, labels_of
from .feed import Batch
from .objectives import Objective
from .precision import Precision
from .scope import (
    Scope,
    caches_gradients,
    embeds_in_pieces,
    fewest_texts,
    models_in,
    own_modules,
    pads_anew,
    scope_of,
    teachers_in,
)
from .tuning import Tuning
from .whole_batch import sharing_the_embedding


class Task:
    """Adds a rank's part of the gradient; the mean over the ranks is the gradient of the global batch."""

    def __init__(
        self,
        objective: Objective,
        model: SentenceTransformer,
        tunings: Mapping[SentenceTransformer, Tuning],
        backend: Backend,
        precision: Precision,
    ) -> None:
        self.objective, self.name, self.loss = objective, objective.title, backend.working(objective.loss)
        self.tokens = 0  # read by this rank so far
        self.title = f"{self.name} ({type(self.loss).__name__})"
        self._model, self._backend, self._precision = backend.working(model), backend, precision
        self._team = team = backend.team
        self._device = backend.weights.device
        self._scope = scope_of(self.loss)
        self._fewest_texts, self._in_pieces = fewest_texts(self.loss), embeds_in_pieces(self.loss)
        self._tunings = {backend.working(each): tunings[each] for each in (model, *models_in(objective.loss))}
        reads_padding = any(tuning.padding is Padding.MATTERS for tuning in self._tunings.values())
        teachers = teachers_in([self.loss])
        self._teacher_reads_padding = any(padding_of(each.model) is Padding.MATTERS for each in teachers)
        self._reads_padding = any(team.all_gather(reads_padding))  # a hook on one rank must not part their ways
        self._pads_anew = pads_anew(self.loss)
        modules = dict.fromkeys((*self._model.modules(), *self.loss.modules()))
        self._follow_steps: list[Any] = [module for module in modules if hasattr(type(module), "begin_step")]
        # Contrastive tension trains a second copy. Any other model in a loss is a teacher, and keeps its mode.
        tension = (losses.ContrastiveTensionLoss, losses.ContrastiveTensionLossInBatchNegatives)
        self._students = [self._model, *(part.model1 for part in own_modules(self.loss) if isinstance(part, tension))]
        if self._scope is Scope.UNKNOWN and team.size > 1 and team.is_main and not hasattr(self.loss, "batch_scope"):
            logger.warning(
                f"{type(self.loss).__name__} is taken to be a mean over independent rows, and sees one rank's rows. "
                "Set its `batch_scope` to 'global' if rows interact or are summed, or to 'process' to confirm."
            )

    def begin_step(self, steps_done: int) -> None:
        for module in self._follow_steps:
            module.begin_step(steps_done)

    def with_even_widths(self, batches: list[Batch]) -> list[Batch]:
        """Part a loader's batches of pairs from its batches of triplets, unless the loss takes both at once."""
        if self._fewest_texts is not None:
            return batches
        parts: dict[tuple[int, int], Batch] = {}
        for number, batch in enumerate(batches):
            for run in batch:
                parts.setdefault((number, len(run[0].texts)), []).append(run)
        return list(parts.values())

    def backward(self, batch: Batch, weight: float, last: bool) -> dict[str, Tensor]:
        """Returns this rank's part of the weighted loss and its terms. The `last` batch is followed by an update."""
        for module in own_modules(self.loss):
            module.training = module.training or not isinstance(module, SentenceTransformer)
        for student in self._students:
            student.train()
        with torch.enable_grad():
            return self._run(batch, weight, partial(self._backend.backward, last=last))

    def evaluate(self, batch: Batch, weight: float) -> dict[str, Tensor]:
        with evaluating(self.loss), evaluating(self._model):
            return self._run(batch, weight, None)

    def _run(self, batch: Batch, weight: float, backward: Callable[[Tensor], None] | None) -> dict[str, Tensor]:
        rows = list(chain.from_iterable(batch))
        self._check_widths(rows)
        check_routes(self._model, rows[0].texts)
        whole, alone = self._needs_whole(rows), self._team.size == 1
        mine = list(range(len(rows))) if whole or alone else self._shares(batch, rows)[self._team.rank]
        columns = self._columns(rows, mine, whole)
        for column in columns:
            column.keeps_padding = self._reads_padding and bool(padded_rows(column))
        self.tokens += sum(map(token_count, columns)) * (self._team.is_main or not whole)
        weight *= 1.0 if whole else self._share_weight(columns, len(mine) / len(rows))
        if not mine and self._scope is not Scope.SELF:
            return {}
        terms: dict[str, Tensor] = {}

        def weighted_loss() -> Tensor:
            loss = self.loss([to_device(column, self._device) for column in columns], self._labels(rows, mine))
            if isinstance(loss, Mapping):
                terms.update(loss)
                loss = torch.stack(list(loss.values())).sum()
            elif isinstance(self.loss, GlobalMeanLoss):
                terms.update(self.loss.parts)
            terms["loss"] = loss
            return loss * weight

        with self._prepared(whole):
            if self._backend.lockstep:
                self._team.sync()  # the last point at which a failure can be told before the library's own collectives
            loss = self._backend.forward(weighted_loss)
            if backward is not None and loss.requires_grad:
                backward(loss)
        return {str(name): term.detach().float().reshape(()) * weight for name, term in terms.items()}

    def _needs_whole(self, rows: list[Row]) -> bool:
        size, ragged = self._team.size, len({len(row.texts) for row in rows}) > 1
        uneven = ragged or len(rows) % size > 0
        different_passes = ragged or len(rows) < size or (uneven and self._in_pieces)
        out_of_step = self._backend.lockstep and different_passes
        # These pad their own mini-batches or negatives, and columns are merged only where none is ragged.
        other_padding = self._reads_padding and (self._pads_anew or (ragged and not self._in_pieces))
        interacting = self._scope is Scope.WHOLE or (self._scope is Scope.EVEN and uneven)
        return size > 1 and (interacting or out_of_step or other_padding)

    def _check_widths(self, rows: list[Row]) -> None:
        widths = sorted({len(row.texts) for row in rows})
        if widths[0] < (self._fewest_texts or 0):
            raise ValueError(f"A row of {self.name} has one text; its loss needs [query, positive, negative, ...].")
        if len(widths) > 1 and self._fewest_texts is None:
            raise ValueError(
                f"All InputExamples of {self.name} must have the same number of texts for "
                f"{type(self.loss).__name__}, but one batch has rows of {widths} texts."
            )

    def _shares(self, batch: Batch, rows: list[Row]) -> list[list[int]]:
        if self._scope is not Scope.UNKNOWN:  # any split gives the same result, so even out the work
            longest = 5 * (self._model.max_seq_length or math.inf)  # about the characters that truncation leaves
            costs = [int(sum(min(input_length(text), longest) for text in row.texts)) for row in rows]
            return balanced_shares(costs, self._team.size)
        if len(batch) != self._team.size:
            return even_shares(len(rows), self._team.size)
        numbers = iter(range(len(rows)))
        return [[next(numbers) for _ in run] for run in batch]

    def _columns(self, rows: list[Row], mine: list[int], whole: bool) -> list[Column]:
        prompt = self.objective.prompt
        if whole:
            with padded_inputs(self._model):
                return columns_of(self._model, rows, prompt)
        reads_padding = self._teacher_reads_padding or self._tunings[self._model].padding is Padding.MATTERS
        if 0 < len(mine) < len(rows) and (reads_padding or self._reads_padding):
            columns = columns_of(self._model, rows, prompt)  # padded as one process would pad them
            if all(padded_rows(column) for column in columns):
                return [part for column in columns if (part := _part_of(column, mine))]
        return columns_of(self._model, [rows[index] for index in mine], prompt)

    def _labels(self, rows: list[Row], mine: list[int]) -> Tensor | None:
        labels = labels_of(rows)  # of the whole batch, so that their type does not depend on the share
        if labels is None:
            return None
        if labels.dtype == torch.float64 and self._model.dtype != torch.float64:
            labels = labels.float()
        return labels[mine].to(self._device)

    def _share_weight(self, columns: list[Column], part_of_rows: float) -> float:
        if self._scope is Scope.TOKENS and self._team.size > 1:
            tokens = int(columns[-1]["attention_mask"][:, 1:].sum()) if columns else 0
            return self._team.size * tokens / max(1, sum(count for (count,) in self._team.sync(tokens)))
        return 1.0 if self._scope is Scope.SELF else self._team.size * part_of_rows

    @contextmanager
    def _prepared(self, whole: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for model, tuning in self._tunings.items():
                stack.enter_context(tuning.applied(model, self._backend, caches_gradients(self.loss)))
                stack.enter_context(override(model, "forward", self._precision.wrap(model.forward)))
            if whole:
                stack.enter_context(
                    sharing_the_embedding(self.loss, self._team, self._reads_padding and self._pads_anew)
                )
            yield


def _part_of(column: Column, mine: list[int]) -> Column | None:
    """The column of the rows `mine` alone, or None if none of them reaches it."""
    assert column.text_ids is not None and column.texts is not None
    owners = range(len(column.text_ids)) if column.rows is None else column.rows.tolist()
    place = {row: index for index, row in enumerate(owners)}
    kept = [place[row] for row in mine if row in place]
    if not kept:
        return None
    part = Column(take(column, kept))
    part.text_ids = column.text_ids[kept]
    part.texts, part.prompt = [column.texts[index] for index in kept], column.prompt
    part.cut_from, part.is_query = (column.texts, kept), column.is_query
    if len(kept) < len(mine):
        part.rows = torch.tensor([index for index, row in enumerate(mine) if row in place])
    return part
