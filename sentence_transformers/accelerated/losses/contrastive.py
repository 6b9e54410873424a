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
from ..modeling.columns import embed_columns, embed_each
from ..modeling.features import Features, sent
from ..utils.checks import checked_count, checked_number
from .base import GlobalMeanLoss, text_ids
from .chunked_ce import summed_cross_entropy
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


class ContrastiveBase(GlobalMeanLoss):
    """The base of contrastive losses: a mean over the rows `[query, positive, negative, ...]` of all ranks."""

    uses_negatives = True

    def __init__(
        self, model: SentenceTransformer, temperature: float = 0.05, mini_batch_size: int | None = None
    ) -> None:
        super().__init__(model)
        self.temperature = checked_number("temperature", temperature)
        self.mini_batch_size = None if mini_batch_size is None else checked_count("mini_batch_size", mini_batch_size)

    def summed_parts(self, local: LocalEmbeddings) -> dict[str, Tensor]:
        """Return the loss's terms by name, each summed over this rank's rows."""
        raise NotImplementedError

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Tensor:
        group, columns = self.group, self.filled_columns(sentence_features)
        if not self.uses_negatives:
            columns = columns[:2]
        vectors = self._embed(columns)
        shapes = group.sync(*((*vectors[0].shape, vectors[0].element_size()) if vectors else (0, 0, 0)))
        counts, widths, sizes = zip(*shapes)
        if vectors:
            ids = [text_ids(column, vector) for column, vector in zip(columns, vectors)]
        else:  # a rank without rows still takes part in every exchange, forward and backward
            device = next(self.model.parameters()).device
            dtype = torch.float64 if max(sizes) == 8 else torch.float32
            vectors = [torch.zeros(0, max(widths), dtype=dtype, device=device, requires_grad=True)] * 2
            ids = [torch.zeros(0, dtype=torch.int64, device=device)] * 2
        local = _local_embeddings(group, sum(counts[: group.rank]), columns, vectors, ids)
        # Logits over a small temperature are too coarse in half precision.
        with torch.autocast(local.queries.device.type, enabled=False):
            weight = group.size / max(1, sum(counts))
            return self.total({name: part * weight for name, part in self.summed_parts(local).items()})

    def _embed(self, columns: list[Features]) -> list[Tensor]:
        if self.mini_batch_size:
            vectors = [embed_with_grad_cache(self.model, column, self.mini_batch_size) for column in columns]
        elif any(getattr(column, "rows", None) is not None for column in columns):
            vectors = embed_each(self.model, columns)
        else:
            vectors = embed_columns(self.model, columns)
        return [F.normalize(at_least_fp32(vector), dim=1) for vector in vectors]

    def get_config_dict(self) -> dict[str, Any]:
        return {"temperature": self.temperature, "mini_batch_size": self.mini_batch_size}


def _local_embeddings(
    group: ProcessGroup, first_row: int, columns: list[Features], vectors: list[Tensor], ids: list[Tensor]
) -> LocalEmbeddings:
    queries, positives, *negatives = vectors
    if len(queries) != len(positives):
        raise ValueError(f"Every row needs a query and a positive, got {len(queries)} and {len(positives)}.")
    every_row = torch.arange(len(queries), device=queries.device)
    owners = []
    for column, vector in zip(columns[2:], negatives):
        rows = getattr(column, "rows", None)
        owners.append(every_row if rows is None else sent(rows, queries.device))
        if len(owners[-1]) != len(vector):
            raise ValueError(
                f"A column has {len(vector)} negatives for {len(queries)} rows. Rows with different numbers of "
                "negatives must be collated by fit() or model.smart_batching_collate."
            )
    return LocalEmbeddings(
        group=group,
        first_row=first_row,
        queries=queries,
        positives=positives,
        negatives=torch.cat([positives[:0], *negatives]),
        negative_rows=torch.cat([every_row[:0], *owners]),
        negative_slots=torch.cat([every_row[:0], *(torch.full_like(rows, slot) for slot, rows in enumerate(owners))]),
        most_negatives=len(negatives),
        query_ids=ids[0],
        positive_ids=ids[1],
        negative_ids=torch.cat([ids[1][:0], *ids[2:]]),
    )


class HardNegativesLoss(ContrastiveBase):
    """Cross-entropy of each row's positive against that row's own negatives.

    Rows may have any number of negatives; a row with none adds 0 to the mean.

    Args:
        model: The model to train.
        temperature: What the cosine similarities are divided by.
        mini_batch_size: Turns on gradient caching (GradCache), which holds activations for so many texts at a time.
    """

    def summed_parts(self, local: LocalEmbeddings) -> dict[str, Tensor]:
        return {"hard": summed_hard_negatives_loss(local, self.temperature)}


def summed_hard_negatives_loss(local: LocalEmbeddings, temperature: float) -> Tensor:
    positive = (local.queries * local.positives).sum(dim=1, keepdim=True)
    negative = (local.queries[local.negative_rows] * local.negatives).sum(dim=1)
    no_negatives = positive.new_full((len(positive), local.most_negatives), -torch.inf)
    negatives = no_negatives.index_put((local.negative_rows, local.negative_slots), negative)
    logits = torch.cat([positive, negatives], dim=1) / temperature
    return -logits.log_softmax(dim=1)[:, 0].sum()


class GatheredInBatchNegativesLoss(ContrastiveBase):
    """Cross-entropy of each query against the positives of all ranks.

    A candidate with the same text as the row's positive is no negative, and is masked.

    Args:
        model: The model to train.
        temperature: What the cosine similarities are divided by.
        mini_batch_size: Turns on gradient caching (GradCache), which holds activations for so many texts at a time.
        include_hard_negatives: Make the negatives of all rows candidates too. Otherwise they are not embedded.
        symmetric: Average with the cross-entropy of each positive against the queries of all ranks.
    """

    def __init__(
        self,
        model: SentenceTransformer,
        temperature: float = 0.05,
        mini_batch_size: int | None = None,
        *,
        include_hard_negatives: bool = False,
        symmetric: bool = False,
    ) -> None:
        super().__init__(model, temperature, mini_batch_size)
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

        loss = summed_cross_entropy(local.queries / self.temperature, candidates, targets, same_passage)
        if not self.symmetric:
            return {"in_batch": loss}
        query_ids = gather(local.query_ids)

        def related(rows: slice) -> Tensor:
            """Mask the queries that repeat a passage's own query, or that have the same passage as their positive."""
            return (local.query_ids[rows, None] == query_ids) | (local.positive_ids[rows, None] == positive_ids)

        back = summed_cross_entropy(local.positives / self.temperature, gather(local.queries), targets, related)
        return {"in_batch": (loss + back) / 2}

    def get_config_dict(self) -> dict[str, Any]:
        options = {"include_hard_negatives": self.include_hard_negatives, "symmetric": self.symmetric}
        return super().get_config_dict() | options


class InBatchPlusHardNegativesLoss(GatheredInBatchNegativesLoss):
    """The sum of `GatheredInBatchNegativesLoss`, whose arguments it takes, and `HardNegativesLoss`."""

    uses_negatives = True

    def summed_parts(self, local: LocalEmbeddings) -> dict[str, Tensor]:
        return super().summed_parts(local) | {"hard": summed_hard_negatives_loss(local, self.temperature)}
