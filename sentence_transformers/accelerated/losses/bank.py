"""Recently embedded passages, among which to look for negatives."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn


class Bank(nn.Module):
    """The passages of the last `steps` batches, newest first. As buffers, they are part of a checkpoint."""

    rows: Tensor  # in the corpus; -1 for an empty place
    ids: Tensor
    vectors: Tensor

    def __init__(self, steps: int, samples: int, width: int, handicap: float) -> None:
        super().__init__()
        self.handicap = handicap
        self.register_buffer("rows", torch.full((steps, samples), -1))
        self.register_buffer("ids", torch.zeros(steps, samples, dtype=torch.int64))
        self.register_buffer("vectors", torch.zeros(steps, samples, width))

    def empty_copy(self) -> Bank:
        return Bank(1, *self.vectors.shape[1:], self.handicap).to(self.vectors.device)  # type: ignore[call-arg]

    def add(self, rows: Sequence[int], ids: Tensor, vectors: Tensor) -> None:
        finite = vectors.isfinite().all(dim=1)  # one overflow must not spoil the searches to come
        places = torch.tensor(rows, device=finite.device).where(finite, -1)
        for stored, newest in ((self.rows, places), (self.ids, ids), (self.vectors, vectors.where(finite[:, None], 0))):
            stored.copy_(stored.roll(1, dims=0))
            stored[0] = newest

    def closest(self, queries: Tensor, excluded: Sequence[Collection[int]]) -> list[int]:
        """Each query's nearest corpus row whose id is not `excluded` for it, or -1 if there is none."""
        if not self.rows.numel():
            return [-1] * len(queries)
        ages = torch.arange(len(self.rows), device=queries.device)[:, None]
        penalties = (ages * self.handicap).where(self.rows >= 0, torch.inf).flatten()
        with torch.autocast(queries.device.type, enabled=False):
            distances = torch.cdist(queries, self.vectors.flatten(0, 1).to(queries.dtype)) + penalties
        places: dict[int, list[int]] = {}
        for place, text in enumerate(self.ids.flatten().tolist()):
            places.setdefault(text, []).append(place)
        pairs = [(row, at) for row, texts in enumerate(excluded) for text in texts for at in places.get(text, ())]
        distances[tuple(torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T)] = torch.inf
        least, found = distances.min(dim=1)
        return self.rows.flatten()[found].where(least.isfinite(), -1).tolist()
