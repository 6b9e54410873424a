"""The local batch: this rank's tokenised rows of a global batch, built on the host before the step."""

from __future__ import annotations

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from sentence_transformers.base.model import BaseModel
from torch import Tensor

from ...data.batches import GlobalBatch, HeldBatch
from ...data.collate import Batch, Row, check_routes, columns_of, labels_of
from ...distributed.process_group import ProcessGroup
from ...distributed.sharding import balanced_shares, even_shares
from ...losses.traits import Scope
from ...modeling.features import Column, padded_rows, take, token_count
from ...modeling.tokenizing.batch import has_plain_preprocessing, preprocessing_settings
from ...utils.compat import padded_inputs
from ..fit.arguments import Objective


@dataclass(frozen=True)
class LocalBatch:
    """This rank's part of one global batch, with the counts that weight it."""

    columns: list[Column]  # none if the rank has no row
    labels: Tensor | None
    global_rows: int = 0
    weight: float = 1.0  # of this rank's loss, so that the mean over the ranks is the loss of the global batch
    tokens: int = 0  # this rank's count; the sum over the ranks is that of the global batch
    is_global: bool = False  # every rank holds all rows, and the ranks divide each forward pass instead
    order: Tensor | None = None  # the loss gets all ranks' embeddings, which this puts back in the batch's order
    following: GlobalBatch | None = None
    inputs: dict[str, Any] = field(default_factory=dict)  # the columns as a Trainer's collator made them


def longest_text(model: BaseModel) -> float:
    """Estimate how many characters of a text are left after truncation."""
    return 5 * (model.max_seq_length or math.inf)


@dataclass(eq=False)
class LocalBatcher:
    """Divides an objective's global batches among the ranks, as its loss allows. All ranks call it together."""

    objective: Objective
    model: BaseModel
    group: ProcessGroup
    lockstep: bool  # every rank must make the same forward passes
    reads_padding: bool  # a trained model's output depends on padding, so rows are padded as in one process

    def __post_init__(self) -> None:
        self._ahead: tuple[GlobalBatch, Any, Future[LocalBatch]] | None = None
        self._label_type = torch.float64 if self.model.dtype == torch.float64 else torch.float32
        # A tokenizer cannot serve two threads, and a user's preprocessing may draw random numbers.
        busy = self.objective.traits.may_tokenize or self.reads_padding
        self.works_ahead = not busy and has_plain_preprocessing(self.model)
        self._thread = ThreadPoolExecutor(1, "tokenize")

    def with_even_widths(self, batches: list[Batch]) -> list[GlobalBatch]:
        """Separate a loader's batches of pairs from its batches of triplets, unless the loss takes both at once."""
        if self.objective.traits.fewest_texts is not None:
            return list(map(HeldBatch, batches))
        parts: dict[tuple[int, int], Batch] = {}
        for number, batch in enumerate(batches):
            for run in batch:
                parts.setdefault((number, len(run[0].texts)), []).append(run)
        return list(map(HeldBatch, parts.values()))

    def local_batch(self, batch: GlobalBatch, global_padding: bool) -> LocalBatch:
        """Tokenise this rank's rows. With `global_padding`, they are padded to the global batch's width."""
        ahead, self._ahead = self._ahead, None
        global_padding = global_padding or self.reads_padding
        if ahead is not None and ahead[0] is batch and not global_padding and ahead[1] == self.settings():
            local = ahead[2].result()
        else:
            local = self._prepared(batch, global_padding)
        if self._has_ignored_rows(local):
            return self._prepared(batch, global_padding, whole=True)
        return self._agreed(local, batch)

    def _has_ignored_rows(self, local: LocalBatch) -> bool:
        traits = self.objective.traits
        if traits.ignored_label is None or traits.scope is not Scope.ROWS or local.is_global or self.group.size == 1:
            return False
        mine = local.labels is not None and bool((local.labels == traits.ignored_label).any())
        return any(flag for (flag,) in self.group.sync(mine))

    @contextmanager
    def preparing(self, batch: GlobalBatch | None) -> Iterator[None]:
        """Read and tokenise a later batch in a thread, during this block alone. An error waits for that batch."""
        if batch is None or not self.works_ahead:
            yield
            return
        self._ahead = batch, self.settings(), (job := self._thread.submit(self._prepared, batch, False))
        try:
            yield
        finally:
            job.exception()

    def settings(self) -> Any:
        """Return what tokenising depends on and a callback may change."""
        return preprocessing_settings(self.model)

    def _prepared(self, batch: GlobalBatch, global_padding: bool, whole: bool = False) -> LocalBatch:
        """Do the part of the work that needs no other rank."""
        size, scope = self.group.size, self.objective.traits.scope
        uneven = batch.ragged or len(batch) % size > 0
        interact = size > 1 and (scope is Scope.WHOLE or (scope is Scope.EVEN and uneven))
        gathers = interact and self.objective.traits.takes_embeddings is not None
        gathers = gathers and len(batch) >= size and not global_padding
        is_global = size > 1 and (whole or (interact and not gathers) or self.needs_all_rows(batch, global_padding))
        shares = [list(range(len(batch)))] * size if is_global or size == 1 else self._shares(batch)
        mine = shares[self.group.rank]
        with padded_inputs(self.model) if is_global else nullcontext():
            local = self.collated(batch, mine, global_padding)
        for column in local.columns:
            column.keeps_padding = self.reads_padding and bool(padded_rows(column))
        gathers = gathers and not is_global
        return replace(
            local,
            global_rows=len(batch),
            weight=1.0 if is_global or gathers or scope is Scope.SELF else size * len(mine) / len(batch),
            tokens=sum(map(token_count, local.columns)) if self.group.is_main or not is_global else 0,
            is_global=is_global,
            order=torch.tensor([row for share in shares for row in share]).argsort() if gathers else None,
            following=batch.following,
        )

    def _agreed(self, local: LocalBatch, batch: GlobalBatch) -> LocalBatch:
        """Add what depends on the other ranks' rows."""
        group, traits = self.group, self.objective.traits
        if group.size == 1 or local.is_global:
            return local
        if batch.ragged and traits.fewest_texts is None:
            self._check_widths({width for (width,) in group.sync(len(local.columns)) if width})
        if local.order is not None and local.labels is not None:
            return replace(local, labels=torch.cat(group.all_gather_object(local.labels))[local.order])
        if traits.scope is Scope.TOKENS:
            tokens = int(local.columns[-1]["attention_mask"][:, 1:].sum()) if local.columns else 0
            return replace(local, weight=group.size * tokens / max(1, sum(count for (count,) in group.sync(tokens))))
        return local

    def needs_all_rows(self, batch: GlobalBatch, global_padding: bool) -> bool:
        """Whether something other than the loss's scope rules out that each rank tokenises only its own rows."""
        size, traits, ragged = self.group.size, self.objective.traits, batch.ragged
        out_of_step = self.lockstep and (ragged or len(batch) < size or (len(batch) % size > 0 and traits.grad_cache))
        # Columns are merged, and so padded alike, only on a rank where none is ragged.
        return out_of_step or (self.reads_padding and (traits.pads_own_batches or (ragged and not traits.grad_cache)))

    def _shares(self, batch: GlobalBatch) -> list[list[int]]:
        size = self.group.size
        if self.objective.traits.scope is not Scope.PROCESS:  # any split gives the same result, so even out the work
            return balanced_shares(batch.costs(longest_text(self.model)), size)
        if len(batch.runs) != size:
            return even_shares(len(batch), size)
        return [list(range(sum(batch.runs[:rank]), sum(batch.runs[: rank + 1]))) for rank in range(size)]

    def collated(self, batch: GlobalBatch, mine: list[int], global_padding: bool) -> LocalBatch:
        """Return the columns and labels of the rows at the places `mine`."""
        sees_all = global_padding or isinstance(batch, HeldBatch)
        rows: list[Row] = batch.rows(range(len(batch)) if sees_all else mine)
        if not rows:
            return LocalBatch([], None)
        self._check_widths({len(row.texts) for row in rows})
        check_routes(self.model, rows[0].texts)
        places = mine if sees_all else list(range(len(rows)))
        # Of all rows that are held, so that the labels' type does not depend on this rank's rows.
        labels = labels_of(self.model, rows)
        if labels is not None:
            labels = (labels.to(self._label_type) if labels.dtype == torch.float64 else labels)[places]
        if global_padding and 0 < len(places) < len(rows):
            columns = columns_of(self.model, rows, self.objective.roles)
            if all(padded_rows(column) for column in columns):
                return LocalBatch([part for column in columns if (part := _part_of(column, places))], labels)
        return LocalBatch(columns_of(self.model, [rows[place] for place in places], self.objective.roles), labels)

    def _check_widths(self, widths: set[int]) -> None:
        title, fewest = self.objective.title, self.objective.traits.fewest_texts
        if min(widths) < (fewest or 0):
            raise ValueError(f"A row of {title} has one text; its loss needs [query, positive, negative, ...].")
        if len(widths) > 1 and fewest is None:
            raise ValueError(
                f"All rows of {title} must have the same number of texts for "
                f"{type(self.objective.loss).__name__}, but one batch has rows of {sorted(widths)} texts."
            )


def _part_of(column: Column, mine: list[int]) -> Column | None:
    """Return the column of the rows `mine` alone, or None if none of them reaches it."""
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
