"""Chunked cross-entropy, over more logits than fit in memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from ..modeling.cpu.matmul import matmul

CHUNK_LOGITS = 1 << 24
FEWEST_ROWS = 128  # thinner chunks make the matmul inefficient
MaskByIds = Callable[[slice], Tensor]  # from a chunk's rows to the candidates that they leave out
MaskByLogits = Callable[[slice, Tensor], Tensor]  # the same from the chunk's rows and logits


def summed_cross_entropy(
    anchors: Tensor,
    candidates: Tensor,
    targets: Tensor,
    mask_by_ids: MaskByIds,
    mask_by_logits: MaskByLogits | None = None,
) -> Tensor:
    """Sum the cross-entropy over the rows of `anchors @ candidates.T`, holding only one chunk of rows at a time.

    `mask_by_ids` says which candidates the anchors leave out, except that a row's target always stays.
    `mask_by_logits` then names more, among which is no target.
    """
    needs_gradient = torch.is_grad_enabled()
    return _ChunkedCrossEntropy.apply(anchors, candidates, targets, mask_by_ids, mask_by_logits, needs_gradient)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes gradients in `forward`, chunk by chunk. The loss is a scalar, so `backward` only has to scale them."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        anchors: Tensor,
        candidates: Tensor,
        targets: Tensor,
        mask_by_ids: MaskByIds,
        mask_by_logits: MaskByLogits | None,
        needs_gradient: bool,
    ) -> Tensor:
        losses = anchors.new_empty(len(anchors))
        if needs_gradient:
            anchor_gradient = torch.zeros_like(anchors)
            candidate_gradient = torch.zeros_like(candidates)
        chunk_rows = max(FEWEST_ROWS, CHUNK_LOGITS // max(1, len(candidates)))
        for start in range(0, len(anchors), chunk_rows):
            rows = slice(start, start + chunk_rows)
            row_targets = targets[rows, None]
            logits = matmul(anchors[rows], candidates.T)
            logits.masked_fill_(mask_by_ids(rows).scatter_(1, row_targets, False), -torch.inf)
            if mask_by_logits is not None:
                logits.masked_fill_(mask_by_logits(rows, logits), -torch.inf)

            # The loss is log(sum(exp(logits))) minus the target's logit. All steps reuse the logits' memory.
            logits -= logits.amax(dim=1, keepdim=True)
            target_logits = logits.gather(1, row_targets)
            sums = logits.exp_().sum(dim=1, keepdim=True)
            losses[rows] = (sums.log() - target_logits)[:, 0]
            if needs_gradient:
                # The gradient of the logits is their softmax, minus 1 at the target.
                logit_gradient = logits.div_(sums).scatter_add_(1, row_targets, -torch.ones_like(sums))
                anchor_gradient[rows] = matmul(logit_gradient, candidates)
                candidate_gradient.add_(matmul(logit_gradient.T, anchors[rows]))
        if needs_gradient:
            ctx.save_for_backward(anchor_gradient, candidate_gradient)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        anchor_gradient, candidate_gradient = ctx.saved_tensors
        return anchor_gradient * factor, candidate_gradient * factor, None, None, None, None
