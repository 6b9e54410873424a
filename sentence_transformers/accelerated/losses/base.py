"""What the contrastive losses share: embedding a rank's rows, and weighting them in the global mean."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from torch import Tensor

from ..collectives import Team
from ..features import Features
from ..upstream import embed_columns
from .global_mean import GlobalMeanLoss, at_least_fp32, checked_count, checked_number
from .pieces import embed_in_pieces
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


class ContrastiveBase(GlobalMeanLoss):
    """A mean over the rows `[query, positive, negative, ...]` of all ranks."""

    uses_negatives = True

    def __init__(
        self, model: SentenceTransformer, temperature: float = 0.05, mini_batch_size: int | None = None
    ) -> None:
        super().__init__(model)
        self.temperature = checked_number("temperature", temperature)
        self.mini_batch_size = None if mini_batch_size is None else checked_count("mini_batch_size", mini_batch_size)

    def summed_parts(self, share: Share) -> dict[str, Tensor]:
        """The loss's terms, each summed over this rank's rows."""
        raise NotImplementedError

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Tensor:
        team, columns = self.team, self.filled_columns(sentence_features)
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
            weight = team.size / max(1, sum(counts))
            return self.total({name: part * weight for name, part in self.summed_parts(share).items()})

    def _embed(self, columns: list[Features]) -> list[Tensor]:
        if self.mini_batch_size:
            vectors = [embed_in_pieces(self.model, column, self.mini_batch_size) for column in columns]
        elif any(getattr(column, "rows", None) is not None for column in columns):
            vectors = [self.model(column)["sentence_embedding"] for column in columns]
        else:
            vectors = embed_columns(self.model, columns)
        return [F.normalize(at_least_fp32(vector), dim=1) for vector in vectors]

    def get_config_dict(self) -> dict[str, Any]:
        return {"temperature": self.temperature, "mini_batch_size": self.mini_batch_size}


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
