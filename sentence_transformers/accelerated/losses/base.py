"""What the contrastive losses share: embedding a rank's rows, and weighting them in the global mean."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from ..collectives import ALONE, Team, world
from ..features import Features
from ..upstream import embed_columns
from .text_ids import text_ids


@dataclass(frozen=True)
class Share:
    """One rank's rows of the global batch, as unit vectors. The ids are equal for equal texts."""

    team: Team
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


class ContrastiveBase(nn.Module):
    """A mean over the rows `[query, positive, negative, ...]` of all ranks.

    Each rank returns its rows' part of that mean times the number of ranks. Averaging over the ranks, as DDP and
    `fit` do, then gives the one-process loss and gradient, however unevenly the rows are shared.
    """

    model: SentenceTransformer
    temperature: float
    gather_across_devices: bool
    uses_negatives = True

    def __init__(self, model: SentenceTransformer, temperature: float = 0.05) -> None:
        super().__init__()
        if isinstance(temperature, bool) or not isinstance(temperature, Real) or not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be a finite number above 0, such as 0.05, got {temperature!r}.")
        self.model = model
        self.temperature = float(temperature)
        self.gather_across_devices = True

    def summed_loss(self, share: Share) -> Tensor:
        """The loss summed over this rank's rows."""
        raise NotImplementedError

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Tensor:
        team = world() if self.gather_across_devices else ALONE
        columns = [column for column in sentence_features if not _is_empty(column)]
        if len(columns) == 1:
            raise ValueError(
                f"{type(self).__name__} needs rows of [query, positive, negative, ...], got one text a row."
            )
        if not self.uses_negatives:
            columns = columns[:2]
        vectors = self._embed(columns)
        shapes = team.sync(*((*vectors[0].shape, vectors[0].element_size()) if vectors else (0, 0, 0)))
        counts, widths, sizes = zip(*shapes)
        if vectors:
            ids = [text_ids(column, vector) for column, vector in zip(columns, vectors)]
        else:  # a rank without rows still takes part in every exchange, forward and backward
            device = next(self.model.parameters()).device
            dtype = torch.float64 if max(sizes) == 8 else torch.float32
            vectors = [torch.zeros(0, max(widths), dtype=dtype, device=device, requires_grad=True)] * 2
            ids = [torch.zeros(0, dtype=torch.int64, device=device)] * 2
        share = _share(team, sum(counts[: team.rank]), columns, vectors, ids)
        # Logits over a small temperature are too coarse in half precision.
        with torch.autocast(share.queries.device.type, enabled=False):
            return self.summed_loss(share) * team.size / max(1, sum(counts))

    def _embed(self, columns: list[Features]) -> list[Tensor]:
        if any(getattr(column, "rows", None) is not None for column in columns):
            vectors = [self.model(column)["sentence_embedding"] for column in columns]
        else:
            vectors = embed_columns(self.model, columns)
        return [F.normalize(vector.to(torch.promote_types(vector.dtype, torch.float32)), dim=1) for vector in vectors]

    def get_config_dict(self) -> dict[str, Any]:
        return {"temperature": self.temperature}


def _is_empty(column: Features) -> bool:
    return not column or ("input_ids" in column and "offsets" not in column and len(column["input_ids"]) == 0)


def _share(team: Team, first_row: int, columns: list[Features], vectors: list[Tensor], ids: list[Tensor]) -> Share:
    queries, positives, *negatives = vectors
    if len(queries) != len(positives):
        raise ValueError(f"Every row needs a query and a positive, got {len(queries)} and {len(positives)}.")
    every_row = torch.arange(len(queries), device=queries.device)
    owners = []
    for column, vector in zip(columns[2:], negatives):
        rows = getattr(column, "rows", None)
        owners.append(every_row if rows is None else rows.to(queries.device))
        if len(owners[-1]) != len(vector):
            raise ValueError(
                f"A column has {len(vector)} negatives for {len(queries)} rows. Rows with different numbers of "
                "negatives must be collated by fit() or model.smart_batching_collate."
            )
    return Share(
        team=team,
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
