"""Masking the candidates of a global batch that are probably no negatives."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..distributed.process_group import ProcessGroup
from .chunked_ce import MaskByLogits

_MIXER = 0x2545F4914F6CDD1D  # odd, so that no bit of a query's id is lost in a pair's id


class FalseNegatives:
    """Finds one batch's candidates that pass the positive by the margin, or that some row pairs with the same query.

    All ranks make it together, from the text ids of their rows. It counts what it masks on this rank.
    """

    def __init__(self, margin: float, query_ids: Tensor, positive_ids: Tensor, group: ProcessGroup) -> None:
        self._margin = margin
        self._query_ids = query_ids
        self._positive_ids = positive_ids
        self._all_query_ids = group.gather_rows(query_ids)
        self._all_positive_ids = group.gather_rows(positive_ids)
        self.masked_count = query_ids.new_zeros(())
        self.candidate_count = 0  # of all ranks' rows, without each row's own positive

    def mask_passages(self, passage_ids: Tensor, targets: Tensor, temperature: float) -> MaskByLogits:
        """Return the mask for the logits of this rank's queries against these passages."""
        return self._mask_in_batch(
            self._query_ids, self._all_query_ids, self._all_positive_ids, passage_ids, targets, temperature
        )

    def mask_queries(self, query_ids: Tensor, targets: Tensor, temperature: float) -> MaskByLogits:
        """Return the mask for the logits of this rank's positives against these queries."""
        return self._mask_in_batch(
            self._positive_ids, self._all_positive_ids, self._all_query_ids, query_ids, targets, temperature
        )

    def _mask_in_batch(
        self,
        own_anchor_ids: Tensor,
        all_anchor_ids: Tensor,
        all_partner_ids: Tensor,
        candidate_ids: Tensor,
        targets: Tensor,
        temperature: float,
    ) -> MaskByLogits:
        self.candidate_count += len(all_anchor_ids) * (len(candidate_ids) - 1)
        # Sorted by partner, the rows of the global batch that have a candidate as their partner are one run.
        sorted_partner_ids, order = all_partner_ids.sort()
        sorted_anchor_ids = all_anchor_ids[order]
        run_starts = torch.searchsorted(sorted_partner_ids, candidate_ids)
        run_ends = torch.searchsorted(sorted_partner_ids, candidate_ids, right=True)

        def mask(rows: slice, logits: Tensor) -> Tensor:
            # A candidate is paired with an anchor if a row in the candidate's run has that anchor.
            has_this_anchor = own_anchor_ids[rows, None] == sorted_anchor_ids
            matches_before = F.pad(has_this_anchor.cumsum(dim=1, dtype=torch.int32), (1, 0))
            is_paired = matches_before[:, run_ends] > matches_before[:, run_starts]
            is_paired &= logits > -torch.inf  # what is masked already is not counted

            row_targets = targets[rows, None]
            passes_positive = logits > logits.gather(1, row_targets) + self._margin / temperature
            is_masked = (is_paired | passes_positive).scatter_(1, row_targets, False)
            self.masked_count += is_masked.sum()
            return is_masked

        return mask

    def mask_own_negatives(self, rows: Tensor, negative_ids: Tensor, excess: Tensor, global_count: int) -> Tensor:
        """Return the mask for the negatives of these rows, whose cosines pass their positive's by `excess`."""
        positive_pairs = _pair_ids(self._all_query_ids, self._all_positive_ids).sort().values
        negative_pairs = _pair_ids(self._query_ids[rows], negative_ids)
        run_starts = torch.searchsorted(positive_pairs, negative_pairs)
        run_ends = torch.searchsorted(positive_pairs, negative_pairs, right=True)
        is_paired = run_ends > run_starts
        is_masked = is_paired | (excess > self._margin)
        self.masked_count += is_masked.sum()
        self.candidate_count += global_count
        return is_masked


def _pair_ids(query_ids: Tensor, passage_ids: Tensor) -> Tensor:
    return query_ids * _MIXER + passage_ids
