"""Contrastive losses with in-batch negatives from every rank, hard negatives, or both."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from torch import Tensor

from ..distributed.process_group import ProcessGroup
from ..modeling.autocast import at_least_fp32
from ..modeling.features import Features, on_host, sent
from ..modeling.packing.columns import embed_columns, embed_each
from ..utils.checks import checked_count, checked_number, checked_real
from .base import GlobalMeanLoss, text_ids
from .chunked_ce import summed_cross_entropy
from .false_negatives import FalseNegatives
from .grad_cache import embed_with_grad_cache


@dataclass(frozen=True)
class LocalEmbeddings:
    """One rank's rows of the global batch, as unit vectors. The ids are equal for equal texts."""

    group: ProcessGroup
    first_row: int  # in the global batch
    queries: Tensor
    positives: Tensor
    negatives: Tensor  # of all this rank's rows, column after column
    negative_rows: Tensor  # the row that each negative belongs to
    negative_slots: Tensor  # and its place among that row's negatives
    most_negatives: int
    query_ids: Tensor
    positive_ids: Tensor
    negative_ids: Tensor
    all_negatives: int  # how many the global batch has
    scores: Tensor | None  # the teacher's, for the positive and each slot; -inf where a row has no negative
    suspects: FalseNegatives | None


class ContrastiveBase(GlobalMeanLoss):
    """The base of contrastive losses: a mean over the rows `[query, positive, negative, ...]` of all ranks."""

    uses_negatives = True
    false_negative_margin: float | None = None
    teacher_weight, teacher_temperature = 0.0, 1.0
    _shares: tuple[Tensor | float, int] = (0.0, 0)  # the sum of the masked shares since they were taken, and how many

    def __init__(
        self,
        model: SentenceTransformer,
        temperature: float = 0.05,
        mini_batch_size: int | None = None,
        *,
        false_negative_margin: float | None = None,
        teacher_weight: float = 0.0,
        teacher_temperature: float = 1.0,
    ) -> None:
        super().__init__(model)
        self.temperature = checked_number("temperature", temperature)
        self.mini_batch_size = None if mini_batch_size is None else checked_count("mini_batch_size", mini_batch_size)
        self.false_negative_margin = checked_real("false_negative_margin", false_negative_margin)
        self._use_teacher(teacher_weight, teacher_temperature)

    def _use_teacher(self, weight: float, temperature: float) -> None:
        self.teacher_weight = checked_number("teacher_weight", weight, may_be_zero=True)
        self.teacher_temperature = checked_number("teacher_temperature", temperature)

    def summed_parts(self, local: LocalEmbeddings) -> dict[str, Tensor]:
        """Return the loss's terms by name, each summed over this rank's rows."""
        raise NotImplementedError

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Tensor:
        group, columns = self.group, self.filled_columns(sentence_features)
        if not self.uses_negatives:
            columns = columns[:2]
        vectors = self._embed(columns)
        rows, slots, counts = _places_of_negatives(columns, vectors)
        scores = _checked_scores(labels, counts) if self.teacher_weight else None
        shapes = group.sync(len(rows), *((*vectors[0].shape, vectors[0].element_size()) if vectors else (0, 0, 0)))
        negatives_by_rank, rows_by_rank, widths, sizes = zip(*shapes)
        if vectors:
            ids = [text_ids(column, vector) for column, vector in zip(columns, vectors)]
        else:  # a rank without rows still takes part in every exchange, forward and backward
            device = next(self.model.parameters()).device
            dtype = torch.float64 if max(sizes) == 8 else torch.float32
            vectors = [torch.zeros(0, max(widths), dtype=dtype, device=device, requires_grad=True)] * 2
            ids = [torch.zeros(0, dtype=torch.int64, device=device)] * 2
        queries, margin = vectors[0], self.false_negative_margin
        local = LocalEmbeddings(
            group=group,
            first_row=sum(rows_by_rank[: group.rank]),
            queries=queries,
            positives=vectors[1],
            negatives=torch.cat([vectors[1][:0], *vectors[2:]]),
            negative_rows=sent(rows, queries.device),
            negative_slots=sent(slots, queries.device),
            most_negatives=max(counts.tolist(), default=0),
            query_ids=ids[0],
            positive_ids=ids[1],
            negative_ids=torch.cat([ids[1][:0], *ids[2:]]),
            all_negatives=sum(negatives_by_rank),
            scores=None if scores is None else sent(scores.to(queries.dtype), queries.device),
            suspects=None if margin is None else FalseNegatives(margin, ids[0], ids[1], group),
        )
        # Logits over a small temperature are too coarse in half precision.
        with torch.autocast(queries.device.type, enabled=False):
            weight = group.size / max(1, sum(rows_by_rank))
            value = self.total({name: part * weight for name, part in self.summed_parts(local).items()})
        if local.suspects is not None and torch.is_grad_enabled():
            share = local.suspects.masked * (group.size / max(1, local.suspects.candidates))
            self._shares = self._shares[0] + share, self._shares[1] + 1
        return value

    def take_figures(self) -> dict[str, Tensor]:
        (total, calls), self._shares = self._shares, (0.0, 0)
        return {"masked_share": total / calls} if isinstance(total, Tensor) else {}

    def own_parts(self, local: LocalEmbeddings) -> dict[str, Tensor]:
        """Return the terms that compare a row's positive with that row's own negatives."""
        positive = (local.queries * local.positives).sum(dim=1, keepdim=True)
        negative = (local.queries[local.negative_rows] * local.negatives).sum(dim=1)

        def log_probabilities(negative: Tensor) -> Tensor:
            none = positive.new_full((len(positive), local.most_negatives), -torch.inf)
            cosines = torch.cat(
                [positive, none.index_put((local.negative_rows, local.negative_slots), negative)], dim=1
            )
            return (cosines / self.temperature).log_softmax(dim=1)

        kept = negative
        if local.suspects is not None:
            excess = negative - positive[local.negative_rows, 0]
            masked = local.suspects.own_negatives(local.negative_rows, local.negative_ids, excess, local.all_negatives)
            kept = negative.masked_fill(masked, -torch.inf)
        parts = {"hard": -log_probabilities(kept)[:, 0].sum()}
        if local.scores is not None:  # the teacher has judged every negative, so none is masked
            teacher, absent = (local.scores / self.teacher_temperature).log_softmax(dim=1), local.scores.isinf()
            gaps = teacher.masked_fill(absent, 0) - log_probabilities(negative).masked_fill(absent, 0)
            parts["teacher"] = self.teacher_weight * (teacher.exp() * gaps).sum()
        return parts

    def _embed(self, columns: list[Features]) -> list[Tensor]:
        if self.mini_batch_size:
            vectors = [embed_with_grad_cache(self.model, column, self.mini_batch_size) for column in columns]
        elif any(getattr(column, "rows", None) is not None for column in columns):
            vectors = embed_each(self.model, columns)
        else:
            vectors = embed_columns(self.model, columns)
        return self.comparable(vectors)

    def comparable(self, columns: list[Tensor]) -> list[Tensor]:
        """Return vectors whose products are the similarities. The first column holds the queries."""
        return [F.normalize(at_least_fp32(vectors), dim=1) for vectors in columns]

    def get_config_dict(self) -> dict[str, Any]:
        config: dict[str, Any] = {"temperature": self.temperature, "mini_batch_size": self.mini_batch_size}
        if self.false_negative_margin is not None:
            config["false_negative_margin"] = self.false_negative_margin
        if self.teacher_weight:
            config |= {"teacher_weight": self.teacher_weight, "teacher_temperature": self.teacher_temperature}
        return config


def _places_of_negatives(columns: list[Features], vectors: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return, on the host, each negative's row and its place in that row, and each row's number of negatives."""
    if vectors and len(vectors[0]) != len(vectors[1]):
        raise ValueError(f"Every row needs a query and a positive, got {len(vectors[0])} and {len(vectors[1])}.")
    every_row = torch.arange(len(vectors[0]) if vectors else 0, device="cpu")
    rows, slots, counts = [every_row[:0]], [every_row[:0]], torch.zeros_like(every_row)
    for column, vector in zip(columns[2:], vectors[2:]):
        owners = getattr(column, "rows", None)
        rows.append(owners := every_row if owners is None else on_host(owners))
        if len(owners) != len(vector):
            raise ValueError(
                f"A column has {len(vector)} negatives for {len(every_row)} rows. Rows with different numbers of "
                "negatives must be collated by fit() or model.smart_batching_collate."
            )
        slots.append(counts[owners])
        counts[owners] += 1
    return torch.cat(rows), torch.cat(slots), counts


def _checked_scores(labels: Tensor | None, negatives: Tensor) -> Tensor:
    """Return the teacher's scores on the host, with a column for the positive and for each place of a negative."""
    if not len(negatives):
        return torch.zeros(0, 1, device="cpu")
    if labels is None or labels.ndim != 2 or len(labels) != len(negatives):
        found = "no labels" if labels is None else f"labels of the shape {tuple(labels.shape)}"
        raise ValueError(f"With teacher_weight, each row's label is a list of scores, but the batch has {found}.")
    scores = on_host(labels).detach().double()
    given = scores != -torch.inf
    fits = (given == (torch.arange(scores.shape[1], device="cpu") <= negatives[:, None])).all(dim=1)
    if not (good := fits & (negatives < scores.shape[1]) & (scores.isfinite() == given).all(dim=1)).all():
        row = int(good.int().argmin())
        raise ValueError(
            f"Row {row} of the batch has the teacher scores {scores[row][given[row]].tolist()}. It needs "
            f"{int(negatives[row]) + 1}, for its positive and its negatives, and none may be NaN or infinite."
        )
    return scores[:, : int(negatives.max()) + 1]


class HardNegativesLoss(ContrastiveBase):
    """Cross-entropy of each row's positive against that row's own negatives.

    Rows may have any number of negatives; a row with none adds 0 to the mean.

    Args:
        model: The model to train.
        temperature: What the cosine similarities are divided by.
        mini_batch_size: Turns on gradient caching (GradCache), which holds activations for so many texts at a time.
        false_negative_margin: Mask a candidate whose cosine to the query passes the positive's by more than this, and
            any positive that a row of the global batch has for the same query.
        teacher_weight: Add so many times the KL divergence from a teacher's scores. A row's label is then a list of
            scores for its positive and its negatives.
        teacher_temperature: What those scores are divided by.
    """

    def summed_parts(self, local: LocalEmbeddings) -> dict[str, Tensor]:
        return self.own_parts(local)


class GatheredInBatchNegativesLoss(ContrastiveBase):
    """Cross-entropy of each query against the positives of all ranks.

    A candidate with the same text as the row's positive is no negative, and is masked.

    Args:
        model: The model to train.
        temperature: What the cosine similarities are divided by.
        mini_batch_size: Turns on gradient caching (GradCache), which holds activations for so many texts at a time.
        include_hard_negatives: Make the negatives of all rows candidates too. Otherwise they are not embedded.
        symmetric: Average with the cross-entropy of each positive against the queries of all ranks.
        false_negative_margin: Mask a candidate whose cosine to the query passes the positive's by more than this, and
            any positive that a row of the global batch has for the same query.
    """

    def __init__(
        self,
        model: SentenceTransformer,
        temperature: float = 0.05,
        mini_batch_size: int | None = None,
        *,
        include_hard_negatives: bool = False,
        symmetric: bool = False,
        false_negative_margin: float | None = None,
    ) -> None:
        super().__init__(model, temperature, mini_batch_size, false_negative_margin=false_negative_margin)
        self.include_hard_negatives = include_hard_negatives
        self.symmetric = symmetric

    @property
    def uses_negatives(self) -> bool:  # type: ignore[override]
        return self.include_hard_negatives

    def summed_parts(self, local: LocalEmbeddings) -> dict[str, Tensor]:
        gather = local.group.gather_rows
        targets = local.first_row + torch.arange(len(local.queries), device=local.queries.device)
        candidates, positive_ids = gather(local.positives), gather(local.positive_ids)
        candidate_ids = positive_ids
        if self.include_hard_negatives:
            candidates = torch.cat([candidates, gather(local.negatives)])
            candidate_ids = torch.cat([positive_ids, gather(local.negative_ids)])

        def same_passage(rows: slice) -> Tensor:
            return local.positive_ids[rows, None] == candidate_ids

        suspects = local.suspects.in_batch(candidate_ids, targets, self.temperature) if local.suspects else None
        loss = summed_cross_entropy(local.queries / self.temperature, candidates, targets, same_passage, suspects)
        if not self.symmetric:
            return {"in_batch": loss}
        query_ids = gather(local.query_ids)

        def related(rows: slice) -> Tensor:
            """Mask the queries that repeat a passage's own query, or that have the same passage as their positive."""
            return (local.query_ids[rows, None] == query_ids) | (local.positive_ids[rows, None] == positive_ids)

        if local.suspects is not None:
            suspects = local.suspects.in_batch(query_ids, targets, self.temperature, backwards=True)
        queries = gather(local.queries)
        back = summed_cross_entropy(local.positives / self.temperature, queries, targets, related, suspects)
        return {"in_batch": (loss + back) / 2}

    def get_config_dict(self) -> dict[str, Any]:
        options = {"include_hard_negatives": self.include_hard_negatives, "symmetric": self.symmetric}
        return super().get_config_dict() | options


class InBatchPlusHardNegativesLoss(GatheredInBatchNegativesLoss):
    """The sum of `GatheredInBatchNegativesLoss` and `HardNegativesLoss`, whose arguments it takes."""

    uses_negatives = True

    def __init__(
        self,
        model: SentenceTransformer,
        temperature: float = 0.05,
        mini_batch_size: int | None = None,
        *,
        include_hard_negatives: bool = False,
        symmetric: bool = False,
        false_negative_margin: float | None = None,
        teacher_weight: float = 0.0,
        teacher_temperature: float = 1.0,
    ) -> None:
        options: dict[str, Any] = {"include_hard_negatives": include_hard_negatives, "symmetric": symmetric}
        super().__init__(model, temperature, mini_batch_size, false_negative_margin=false_negative_margin, **options)
        self._use_teacher(teacher_weight, teacher_temperature)

    def summed_parts(self, local: LocalEmbeddings) -> dict[str, Tensor]:
        return super().summed_parts(local) | self.own_parts(local)
