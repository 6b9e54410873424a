"""The local batch: this rank's tokenised rows of a global batch, built on the host before the step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import chain

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor

from ..data.collate import Batch, Row, check_routes, columns_of, labels_of
from ..distributed.process_group import ProcessGroup
from ..distributed.sharding import balanced_shares, even_shares
from ..losses.traits import Scope
from ..modeling.features import Column, padded_rows, take, token_count
from ..utils.compat import input_length, padded_inputs
from .arguments import Objective


@dataclass(frozen=True)
class LocalBatch:
    """This rank's part of one global batch, with the counts that weight it."""

    columns: list[Column]  # none if the rank has no row
    labels: Tensor | None
    global_rows: int
    weight: float  # of this rank's loss, so that the mean over the ranks is the loss of the global batch
    tokens: int  # this rank's count; the sum over the ranks is that of the global batch
    is_global: bool  # every rank holds all rows, and the ranks divide each forward pass instead


@dataclass(frozen=True)
class LocalBatcher:
    """Divides an objective's global batches among the ranks, as its loss allows. All ranks call it together."""

    objective: Objective
    model: SentenceTransformer
    group: ProcessGroup
    lockstep: bool  # every rank must make the same forward passes
    reads_padding: bool  # a trained model's output depends on padding, so rows are padded as in one process

    def with_even_widths(self, batches: list[Batch]) -> list[Batch]:
        """Separate a loader's batches of pairs from its batches of triplets, unless the loss takes both at once."""
        if self.objective.traits.fewest_texts is not None:
            return batches
        parts: dict[tuple[int, int], Batch] = {}
        for number, batch in enumerate(batches):
            for run in batch:
                parts.setdefault((number, len(run[0].texts)), []).append(run)
        return list(parts.values())

    def local_batch(self, batch: Batch, global_padding: bool) -> LocalBatch:
        """Tokenise this rank's rows. With `global_padding`, they are padded to the global batch's width."""
        rows = list(chain.from_iterable(batch))
        self._check_widths(rows)
        check_routes(self.model, rows[0].texts)
        is_global = self._needs_all_rows(rows)
        mine = list(range(len(rows))) if is_global or self.group.size == 1 else self._own_rows(batch, rows)
        columns = self._columns(rows, mine, is_global, global_padding or self.reads_padding)
        for column in columns:
            column.keeps_padding = self.reads_padding and bool(padded_rows(column))
        return LocalBatch(
            columns=columns,
            labels=self._labels(rows, mine),
            global_rows=len(rows),
            weight=1.0 if is_global else self._weight(columns, len(mine) / len(rows)),
            tokens=sum(map(token_count, columns)) if self.group.is_main or not is_global else 0,
            is_global=is_global,
        )

    def _check_widths(self, rows: list[Row]) -> None:
        title, fewest = self.objective.title, self.objective.traits.fewest_texts
        widths = sorted({len(row.texts) for row in rows})
        if widths[0] < (fewest or 0):
            raise ValueError(f"A row of {title} has one text; its loss needs [query, positive, negative, ...].")
        if len(widths) > 1 and fewest is None:
            raise ValueError(
                f"All InputExamples of {title} must have the same number of texts for "
                f"{type(self.objective.loss).__name__}, but one batch has rows of {widths} texts."
            )

    def _needs_all_rows(self, rows: list[Row]) -> bool:
        size, traits = self.group.size, self.objective.traits
        ragged = len({len(row.texts) for row in rows}) > 1
        uneven = ragged or len(rows) % size > 0
        rows_interact = traits.scope is Scope.WHOLE or (traits.scope is Scope.EVEN and uneven)
        out_of_step = self.lockstep and (ragged or len(rows) < size or (uneven and traits.grad_cache))
        # Columns are merged, and so padded alike, only on a rank where none is ragged.
        other_padding = self.reads_padding and (traits.pads_own_batches or (ragged and not traits.grad_cache))
        return size > 1 and (rows_interact or out_of_step or other_padding)

    def _own_rows(self, batch: Batch, rows: list[Row]) -> list[int]:
        rank, size = self.group.rank, self.group.size
        if self.objective.traits.scope is not Scope.UNKNOWN:  # any split gives the same result, so even out the work
            longest = 5 * (self.model.max_seq_length or math.inf)  # about the characters that truncation leaves
            costs = [int(sum(min(input_length(text), longest) for text in row.texts)) for row in rows]
            return balanced_shares(costs, size)[rank]
        if len(batch) != size:
            return even_shares(len(rows), size)[rank]
        first = sum(map(len, batch[:rank]))
        return list(range(first, first + len(batch[rank])))

    def _columns(self, rows: list[Row], mine: list[int], is_global: bool, global_padding: bool) -> list[Column]:
        prompt = self.objective.prompt
        if is_global:
            with padded_inputs(self.model):
                return columns_of(self.model, rows, prompt)
        if global_padding and 0 < len(mine) < len(rows):
            columns = columns_of(self.model, rows, prompt)
            if all(padded_rows(column) for column in columns):
                return [part for column in columns if (part := _part_of(column, mine))]
        return columns_of(self.model, [rows[index] for index in mine], prompt)

    def _labels(self, rows: list[Row], mine: list[int]) -> Tensor | None:
        labels = labels_of(rows)  # of the global batch, so that their type does not depend on the rank's rows
        if labels is None:
            return None
        if labels.dtype == torch.float64 and self.model.dtype != torch.float64:
            labels = labels.float()
        return labels[mine]

    def _weight(self, columns: list[Column], part_of_rows: float) -> float:
        scope, size = self.objective.traits.scope, self.group.size
        if scope is Scope.TOKENS and size > 1:
            tokens = int(columns[-1]["attention_mask"][:, 1:].sum()) if columns else 0
            return size * tokens / max(1, sum(count for (count,) in self.group.sync(tokens)))
        return 1.0 if scope is Scope.SELF else size * part_of_rows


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
