"""Chunked cross-entropy, over more logits than fit in memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..modeling.cpu.matmul import matmul

CHUNK_LOGITS = 1 << 24
FEWEST_ROWS = 128  # thinner chunks make the matmul inefficient
Masked = Callable[[slice], Tensor]
Suspects = Callable[[slice, Tensor], Tensor]


def summed_cross_entropy(
    anchors: Tensor, candidates: Tensor, targets: Tensor, masked: Masked, suspects: Suspects | None = None
) -> Tensor:
    """Sum the cross-entropy over the rows of `anchors @ candidates.T`, holding only one chunk of rows at a time.

    `masked(rows)` says which candidates those anchors leave out. A row's target always stays.
    `suspects(rows, logits)` then names more, among which is no target.
    """
    return _ChunkedCrossEntropy.apply(anchors, candidates, targets, masked, suspects, torch.is_grad_enabled())


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes gradients in `forward`, chunk by chunk. The loss is a scalar, so `backward` only has to scale them."""

    @staticmethod
    def forward(
        ctx: Any,
        anchors: Tensor,
        candidates: Tensor,
        targets: Tensor,
        masked: Masked,
        suspects: Suspects | None,
        learn: bool,
    ) -> Tensor:
        losses = anchors.new_empty(len(anchors))
        gradients = (torch.zeros_like(anchors), torch.zeros_like(candidates)) if learn else ()
        step = max(FEWEST_ROWS, CHUNK_LOGITS // max(1, len(candidates)))
        for start in range(0, len(anchors), step):
            rows = slice(start, start + step)
            right = targets[rows, None]
            logits = matmul(anchors[rows], candidates.T)
            logits.masked_fill_(masked(rows).scatter_(1, right, False), -torch.inf)
            if suspects is not None:
                logits.masked_fill_(suspects(rows, logits), -torch.inf)
            logits -= logits.amax(dim=1, keepdim=True)
            right_logits = logits.gather(1, right)
            sums = logits.exp_().sum(dim=1, keepdim=True)
            losses[rows] = (sums.log() - right_logits)[:, 0]
            if gradients:
                errors = logits.div_(sums).scatter_add_(1, right, -torch.ones_like(sums))
                gradients[0][rows] = matmul(errors, candidates)
                gradients[1].add_(matmul(errors.T, anchors[rows]))
        ctx.save_for_backward(*gradients)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return (*(gradient * factor for gradient in ctx.saved_tensors), None, None, None, None)
