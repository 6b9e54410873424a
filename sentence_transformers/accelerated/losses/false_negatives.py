"""Masking the candidates of a global batch that are probably no negatives."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..distributed.process_group import ProcessGroup

_MIXER = 0x2545F4914F6CDD1D  # odd, so that no bit of a query's id is lost in a pair's id


class FalseNegatives:
    """Finds one batch's candidates that pass the positive by the margin, or that some row pairs with the same query.

    All ranks make it together, from the text ids of their rows. It counts what it masks on this rank.
    """

    def __init__(self, margin: float, query_ids: Tensor, positive_ids: Tensor, group: ProcessGroup) -> None:
        self._margin, self._own = margin, (query_ids, positive_ids)
        self._all = group.gather_rows(query_ids), group.gather_rows(positive_ids)
        self.masked = query_ids.new_zeros(())
        self.candidates = 0  # of all ranks' rows, without each row's own positive

    def in_batch(
        self, candidate_ids: Tensor, targets: Tensor, temperature: float, backwards: bool = False
    ) -> Callable[[slice, Tensor], Tensor]:
        """Return the mask for a chunk of logits. `backwards`, the positives are the anchors and the queries compete."""
        anchors, partners = self._all[backwards], self._all[not backwards]
        partners, order = partners.sort()
        anchors, own = anchors[order], self._own[backwards]
        first, after = (torch.searchsorted(partners, candidate_ids, right=right) for right in (False, True))
        self.candidates += len(anchors) * (len(candidate_ids) - 1)

        def mask(rows: slice, logits: Tensor) -> Tensor:
            # The rows that have a candidate as their partner are one run, and one of them may have this anchor.
            so_far = torch.nn.functional.pad((own[rows, None] == anchors).cumsum(dim=1, dtype=torch.int32), (1, 0))
            paired = (so_far[:, after] > so_far[:, first]) & (logits > -torch.inf)
            right = targets[rows, None]
            found = (paired | (logits > logits.gather(1, right) + self._margin / temperature)).scatter_(1, right, False)
            self.masked += found.sum()
            return found

        return mask

    def own_negatives(self, rows: Tensor, negative_ids: Tensor, excess: Tensor, total: int) -> Tensor:
        """Return the mask for rows' own negatives, whose cosines pass the positive's by `excess`."""
        pairs = (self._all[0] * _MIXER + self._all[1]).sort().values
        wanted = self._own[0][rows] * _MIXER + negative_ids
        paired = torch.searchsorted(pairs, wanted, right=True) > torch.searchsorted(pairs, wanted)
        found = paired | (excess > self._margin)
        self.masked += found.sum()
        self.candidates += total
        return found
