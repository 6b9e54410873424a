"""What the contrastive losses share: embedding rows of `[query, positive, negative, ...]`, and weighting the ranks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from torch import Tensor

from ..distributed.process_group import ProcessGroup
from ..modeling.autocast import at_least_fp32
from ..modeling.features import Features, copy_to_device, on_host
from ..modeling.packing.columns import embed_columns, embed_each
from ..utils.checks import checked_count, checked_number, checked_real
from .base import GlobalMeanLoss, text_ids
from .false_negatives import FalseNegatives
from .grad_cache import MiniBatchLimits, embed_with_grad_cache


@dataclass(frozen=True)
class LocalEmbeddings:
    """One rank's rows of the global batch, as unit vectors. The ids are equal for equal texts."""

    group: ProcessGroup
    first_row: int  # in the global batch
    global_rows: int
    global_negatives: int
    queries: Tensor
    positives: Tensor
    negatives: Tensor  # of all this rank's rows, column after column
    negative_rows: Tensor  # the row that each negative belongs to
    negative_slots: Tensor  # and its place among that row's negatives
    most_negatives: int  # in one of this rank's rows
    query_ids: Tensor
    positive_ids: Tensor
    negative_ids: Tensor
    teacher_scores: Tensor | None  # for the positive and each slot; -inf where a row has no negative
    false_negatives: FalseNegatives | None


class _NegativeLayout(NamedTuple):
    """Where a rank's negatives belong, column after column. The tensors are on the host."""

    rows: Tensor  # each negative's row
    slots: Tensor  # each negative's place in its row
    counts: Tensor  # each row's number of negatives


class _LocalShape(NamedTuple):
    """The sizes that each rank tells the others. All are 0 on a rank without rows."""

    negatives: int = 0
    rows: int = 0
    width: int = 0
    element_size: int = 0


class _MaskedShares(NamedTuple):
    """The shares of candidates that were masked as false negatives, added up over some calls of the loss."""

    total: Tensor | float = 0.0
    calls: int = 0


class ContrastiveBase(GlobalMeanLoss):
    """The base of contrastive losses: a mean over the rows `[query, positive, negative, ...]` of all ranks."""

    uses_negatives = True
    mini_batch_num_tokens: int | None = None
    false_negative_margin: float | None = None
    teacher_weight = 0.0
    teacher_temperature = 1.0
    teacher_margin: float | None = None
    _masked_shares = _MaskedShares()  # since `take_figures`

    def __init__(
        self,
        model: SentenceTransformer,
        temperature: float = 0.05,
        mini_batch_size: int | None = None,
        *,
        mini_batch_num_tokens: int | None = None,
        false_negative_margin: float | None = None,
        teacher_weight: float = 0.0,
        teacher_temperature: float = 1.0,
        teacher_margin: float | None = None,
    ) -> None:
        super().__init__(model)
        self.temperature = checked_number("temperature", temperature)
        self.mini_batch_size = None if mini_batch_size is None else checked_count("mini_batch_size", mini_batch_size)
        if mini_batch_num_tokens is not None:
            self.mini_batch_num_tokens = checked_count("mini_batch_num_tokens", mini_batch_num_tokens)
        self.false_negative_margin = checked_real("false_negative_margin", false_negative_margin)
        self._use_teacher(teacher_weight, teacher_temperature, teacher_margin)

    def _use_teacher(self, weight: float, temperature: float, margin: float | None) -> None:
        self.teacher_weight = checked_number("teacher_weight", weight, may_be_zero=True)
        self.teacher_temperature = checked_number("teacher_temperature", temperature)
        self.teacher_margin = checked_real("teacher_margin", margin)
        if margin is not None and not weight:
            raise ValueError("teacher_margin needs a teacher's scores, which are read with a teacher_weight above 0.")

    def summed_parts(self, local: LocalEmbeddings) -> dict[str, Tensor]:
        """Return the loss's terms by name, each summed over this rank's rows."""
        raise NotImplementedError

    def comparable(self, columns: list[Tensor]) -> list[Tensor]:
        """Return vectors whose products are the similarities. The first column holds the queries."""
        return [F.normalize(at_least_fp32(vectors), dim=1) for vectors in columns]

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Tensor:
        columns = self.filled_columns(sentence_features)
        if not self.uses_negatives:
            columns = columns[:2]
        local = self._embed_rows(columns, labels)
        weight = local.group.size / max(1, local.global_rows)
        # Logits over a small temperature are too coarse in half precision.
        with torch.autocast(local.queries.device.type, enabled=False):
            sums = self.summed_parts(local)
            value = self.total({name: part * weight for name, part in sums.items()})
        if local.false_negatives is not None and torch.is_grad_enabled():
            self._record_masked_share(local.false_negatives, local.group)
        return value

    def _embed_rows(self, columns: list[Features], labels: Tensor | None) -> LocalEmbeddings:
        """Embed this rank's rows, and find their place in the global batch. All ranks call this together."""
        group = self.group
        vectors = self.comparable(self._embed_columns(columns))
        layout = _lay_out_negatives(columns, vectors)
        teacher_scores = _check_teacher_scores(labels, layout.counts) if self.teacher_weight else None
        shapes = _exchange_shapes(vectors, layout, group)
        if vectors:
            ids = [text_ids(column, column_vectors) for column, column_vectors in zip(columns, vectors)]
        else:  # a rank without rows still takes part in every exchange, forward and backward
            no_vectors = self._make_empty_vectors(shapes)
            no_ids = torch.zeros(0, dtype=torch.int64, device=no_vectors.device)
            vectors = [no_vectors, no_vectors]
            ids = [no_ids, no_ids]
        queries, positives, *negatives = vectors
        query_ids, positive_ids, *negative_ids = ids

        if teacher_scores is not None:
            teacher_scores = copy_to_device(teacher_scores.to(queries.dtype), queries.device)
        false_negatives = None
        if self.false_negative_margin is not None:
            false_negatives = FalseNegatives(self.false_negative_margin, query_ids, positive_ids, group)
        return LocalEmbeddings(
            group=group,
            first_row=sum(shape.rows for shape in shapes[: group.rank]),
            global_rows=sum(shape.rows for shape in shapes),
            global_negatives=sum(shape.negatives for shape in shapes),
            queries=queries,
            positives=positives,
            # The empty slice keeps a rank without negatives in the backward pass of their exchange.
            negatives=torch.cat([positives[:0], *negatives]),
            negative_rows=copy_to_device(layout.rows, queries.device),
            negative_slots=copy_to_device(layout.slots, queries.device),
            most_negatives=max(layout.counts.tolist(), default=0),
            query_ids=query_ids,
            positive_ids=positive_ids,
            negative_ids=torch.cat([positive_ids[:0], *negative_ids]),
            teacher_scores=teacher_scores,
            false_negatives=false_negatives,
        )

    def _embed_columns(self, columns: list[Features]) -> list[Tensor]:
        if self.mini_batch_size or self.mini_batch_num_tokens:
            limits = MiniBatchLimits(self.mini_batch_size, self.mini_batch_num_tokens)
            return [embed_with_grad_cache(self.model, column, limits) for column in columns]
        is_ragged = any(getattr(column, "rows", None) is not None for column in columns)
        if is_ragged:
            return embed_each(self.model, columns)
        return embed_columns(self.model, columns)

    def _make_empty_vectors(self, shapes: list[_LocalShape]) -> Tensor:
        """Return a column without rows, in the width and type of the other ranks' vectors."""
        width = max(shape.width for shape in shapes)
        element_size = max(shape.element_size for shape in shapes)
        dtype = torch.float64 if element_size == torch.float64.itemsize else torch.float32
        device = next(self.model.parameters()).device
        return torch.zeros(0, width, dtype=dtype, device=device, requires_grad=True)

    def _record_masked_share(self, false_negatives: FalseNegatives, group: ProcessGroup) -> None:
        share = false_negatives.masked_count * (group.size / max(1, false_negatives.candidate_count))
        self._masked_shares = _MaskedShares(self._masked_shares.total + share, self._masked_shares.calls + 1)

    def take_figures(self) -> dict[str, Tensor]:
        total, calls = self._masked_shares
        self._masked_shares = _MaskedShares()
        return {"masked_share": total / calls} if isinstance(total, Tensor) else {}

    def get_config_dict(self) -> dict[str, object]:
        config: dict[str, object] = {"temperature": self.temperature, "mini_batch_size": self.mini_batch_size}
        if self.mini_batch_num_tokens:
            config["mini_batch_num_tokens"] = self.mini_batch_num_tokens
        if self.false_negative_margin is not None:
            config["false_negative_margin"] = self.false_negative_margin
        if self.teacher_weight:
            config["teacher_weight"] = self.teacher_weight
            config["teacher_temperature"] = self.teacher_temperature
        if self.teacher_margin is not None:
            config["teacher_margin"] = self.teacher_margin
        return config


def _exchange_shapes(vectors: list[Tensor], layout: _NegativeLayout, group: ProcessGroup) -> list[_LocalShape]:
    own_shape = _LocalShape()
    if vectors:
        queries = vectors[0]
        rows, width = queries.shape
        own_shape = _LocalShape(len(layout.rows), rows, width, queries.element_size())
    return [_LocalShape(*numbers) for numbers in group.sync(*own_shape)]


def _lay_out_negatives(columns: list[Features], vectors: list[Tensor]) -> _NegativeLayout:
    if vectors and len(vectors[0]) != len(vectors[1]):
        raise ValueError(f"Every row needs a query and a positive, got {len(vectors[0])} and {len(vectors[1])}.")
    row_count = len(vectors[0]) if vectors else 0
    every_row = torch.arange(row_count, device="cpu")
    nothing = every_row[:0]  # `torch.cat` refuses an empty list
    rows = [nothing]
    slots = [nothing]
    counts = torch.zeros_like(every_row)
    for column, negatives in zip(columns[2:], vectors[2:]):
        owners = getattr(column, "rows", None)
        owners = every_row if owners is None else on_host(owners)
        if len(owners) != len(negatives):
            raise ValueError(
                f"A column has {len(negatives)} negatives for {row_count} rows. Rows with different numbers of "
                "negatives must be collated by fit() or model.smart_batching_collate."
            )
        rows.append(owners)
        slots.append(counts[owners])
        counts[owners] += 1
    return _NegativeLayout(torch.cat(rows), torch.cat(slots), counts)


def _check_teacher_scores(labels: Tensor | None, negative_counts: Tensor) -> Tensor:
    """Return the teacher's scores on the host, with a column for the positive and for each slot of a negative."""
    if len(negative_counts) == 0:
        return torch.zeros(0, 1, device="cpu")
    if labels is None or labels.ndim != 2 or len(labels) != len(negative_counts):
        found = "no labels" if labels is None else f"labels of the shape {tuple(labels.shape)}"
        raise ValueError(f"With teacher_weight, each row's label is a list of scores, but the batch has {found}.")
    scores = on_host(labels).detach().double()
    width = scores.shape[1]
    needed_counts = negative_counts + 1
    is_needed = torch.arange(width, device="cpu") < needed_counts[:, None]
    is_padding = scores == -torch.inf
    is_right = torch.where(is_needed, scores.isfinite(), is_padding)
    is_good_row = is_right.all(dim=1) & (needed_counts <= width)
    if not is_good_row.all():
        row = int(is_good_row.int().argmin())
        given = scores[row][~is_padding[row]].tolist()
        raise ValueError(
            f"Row {row} of the batch has the teacher scores {given}. It needs "
            f"{int(needed_counts[row])}, for its positive and its negatives, and none may be NaN or infinite."
        )
    return scores[:, : int(needed_counts.max())]
