"""Contrastive losses with in-batch negatives from every rank, hard negatives, or both."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from torch import Tensor

from .chunked_ce import summed_cross_entropy
from .contrastive_base import ContrastiveBase, LocalEmbeddings


class HardNegativesLoss(ContrastiveBase):
    """Cross-entropy of each row's positive against that row's own negatives.

    Rows may have any number of negatives; a row with none adds 0 to the mean.

    Args:
        model: The model to train.
        temperature: What the cosine similarities are divided by.
        mini_batch_size: Turns on gradient caching (GradCache), which holds activations for so many texts at a time.
        mini_batch_num_tokens: Turns it on for so many tokens at a time. If both are given, both limits hold.
        false_negative_margin: Mask a candidate whose cosine to the query passes the positive's by more than this, and
            any positive that a row of the global batch has for the same query.
        teacher_weight: Add so many times the KL divergence from a teacher's scores. A row's label is then a list of
            scores for its positive and its negatives.
        teacher_temperature: What those scores are divided by.
        teacher_margin: Mask a row's own negative that the teacher scores less than this below the positive. The KL
            divergence still has it.
    """

    def summed_parts(self, local: LocalEmbeddings) -> dict[str, Tensor]:
        return _hard_negative_terms(self, local)


class GatheredInBatchNegativesLoss(ContrastiveBase):
    """Cross-entropy of each query against the positives of all ranks.

    A candidate with the same text as the row's positive is no negative, and is masked.

    Args:
        model: The model to train.
        temperature: What the cosine similarities are divided by.
        mini_batch_size: Turns on gradient caching (GradCache), which holds activations for so many texts at a time.
        mini_batch_num_tokens: Turns it on for so many tokens at a time. If both are given, both limits hold.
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
        mini_batch_num_tokens: int | None = None,
        include_hard_negatives: bool = False,
        symmetric: bool = False,
        false_negative_margin: float | None = None,
    ) -> None:
        super().__init__(
            model,
            temperature,
            mini_batch_size,
            mini_batch_num_tokens=mini_batch_num_tokens,
            false_negative_margin=false_negative_margin,
        )
        self.include_hard_negatives = include_hard_negatives
        self.symmetric = symmetric

    @property
    def uses_negatives(self) -> bool:  # type: ignore[override]
        return self.include_hard_negatives

    def summed_parts(self, local: LocalEmbeddings) -> dict[str, Tensor]:
        gather = local.group.gather_rows
        targets = local.first_row + torch.arange(len(local.queries), device=local.queries.device)
        all_positives = gather(local.positives)
        all_positive_ids = gather(local.positive_ids)
        passages = all_positives
        passage_ids = all_positive_ids
        if self.include_hard_negatives:
            passages = torch.cat([all_positives, gather(local.negatives)])
            passage_ids = torch.cat([all_positive_ids, gather(local.negative_ids)])
        loss = self._queries_against_passages(local, passages, passage_ids, targets)
        if self.symmetric:
            loss = (loss + self._positives_against_queries(local, all_positive_ids, targets)) / 2
        return {"in_batch": loss}

    def _queries_against_passages(
        self, local: LocalEmbeddings, passages: Tensor, passage_ids: Tensor, targets: Tensor
    ) -> Tensor:
        def repeats_positive(rows: slice) -> Tensor:
            return local.positive_ids[rows, None] == passage_ids

        is_false_negative = None
        if local.false_negatives is not None:
            is_false_negative = local.false_negatives.mask_passages(passage_ids, targets, self.temperature)
        anchors = local.queries / self.temperature
        return summed_cross_entropy(anchors, passages, targets, repeats_positive, is_false_negative)

    def _positives_against_queries(self, local: LocalEmbeddings, all_positive_ids: Tensor, targets: Tensor) -> Tensor:
        all_query_ids = local.group.gather_rows(local.query_ids)
        all_queries = local.group.gather_rows(local.queries)

        def shares_a_text(rows: slice) -> Tensor:
            same_query = local.query_ids[rows, None] == all_query_ids
            same_positive = local.positive_ids[rows, None] == all_positive_ids
            return same_query | same_positive

        is_false_negative = None
        if local.false_negatives is not None:
            is_false_negative = local.false_negatives.mask_queries(all_query_ids, targets, self.temperature)
        anchors = local.positives / self.temperature
        return summed_cross_entropy(anchors, all_queries, targets, shares_a_text, is_false_negative)

    def get_config_dict(self) -> dict[str, object]:
        config = super().get_config_dict()
        config["include_hard_negatives"] = self.include_hard_negatives
        config["symmetric"] = self.symmetric
        return config


class InBatchPlusHardNegativesLoss(GatheredInBatchNegativesLoss):
    """The sum of `GatheredInBatchNegativesLoss` and `HardNegativesLoss`, whose arguments it takes."""

    uses_negatives = True

    def __init__(
        self,
        model: SentenceTransformer,
        temperature: float = 0.05,
        mini_batch_size: int | None = None,
        *,
        mini_batch_num_tokens: int | None = None,
        include_hard_negatives: bool = False,
        symmetric: bool = False,
        false_negative_margin: float | None = None,
        teacher_weight: float = 0.0,
        teacher_temperature: float = 1.0,
        teacher_margin: float | None = None,
    ) -> None:
        super().__init__(
            model,
            temperature,
            mini_batch_size,
            mini_batch_num_tokens=mini_batch_num_tokens,
            include_hard_negatives=include_hard_negatives,
            symmetric=symmetric,
            false_negative_margin=false_negative_margin,
        )
        self._use_teacher(teacher_weight, teacher_temperature, teacher_margin)

    def summed_parts(self, local: LocalEmbeddings) -> dict[str, Tensor]:
        return super().summed_parts(local) | _hard_negative_terms(self, local)


def _hard_negative_terms(loss: ContrastiveBase, local: LocalEmbeddings) -> dict[str, Tensor]:
    """Return the terms that compare a row's positive with that row's own negatives, summed over this rank's rows."""
    positive_cosines = (local.queries * local.positives).sum(dim=1, keepdim=True)
    negative_cosines = (local.queries[local.negative_rows] * local.negatives).sum(dim=1)

    kept_cosines = negative_cosines
    if local.false_negatives is not None:
        excess = negative_cosines - positive_cosines[local.negative_rows, 0]
        is_false_negative = local.false_negatives.mask_own_negatives(
            local.negative_rows, local.negative_ids, excess, local.global_negatives
        )
        kept_cosines = negative_cosines.masked_fill(is_false_negative, -torch.inf)
    logits = _arrange_by_row(local, positive_cosines, kept_cosines) / loss.temperature
    if local.teacher_scores is not None and loss.teacher_margin is not None:
        is_rated_highly = local.teacher_scores[:, 1:] > local.teacher_scores[:, :1] - loss.teacher_margin
        logits = logits.masked_fill(F.pad(is_rated_highly, (1, 0)).to(logits.device), -torch.inf)
    terms = {"hard": -logits.log_softmax(dim=1)[:, 0].sum()}

    if local.teacher_scores is not None:  # the teacher has judged every negative, so none is masked
        student_logits = _arrange_by_row(local, positive_cosines, negative_cosines) / loss.temperature
        teacher_logits = local.teacher_scores / loss.teacher_temperature
        divergence = _summed_kl_divergence(teacher_logits, student_logits, is_absent=local.teacher_scores.isinf())
        terms["teacher"] = loss.teacher_weight * divergence
    return terms


def _arrange_by_row(local: LocalEmbeddings, positive_cosines: Tensor, negative_cosines: Tensor) -> Tensor:
    """Return a matrix of each row's positive and then its negatives, with -inf where the row has no more."""
    empty_slots = positive_cosines.new_full((len(positive_cosines), local.most_negatives), -torch.inf)
    filled_slots = empty_slots.index_put((local.negative_rows, local.negative_slots), negative_cosines)
    return torch.cat([positive_cosines, filled_slots], dim=1)


def _summed_kl_divergence(teacher_logits: Tensor, student_logits: Tensor, is_absent: Tensor) -> Tensor:
    """Return the sum of p * (log p - log q), where p is the teacher's softmax and q the student's."""
    log_p = teacher_logits.log_softmax(dim=1)
    log_q = student_logits.log_softmax(dim=1)
    log_ratio = log_p.masked_fill(is_absent, 0) - log_q.masked_fill(is_absent, 0)  # -inf minus -inf is NaN
    return (log_p.exp() * log_ratio).sum()
