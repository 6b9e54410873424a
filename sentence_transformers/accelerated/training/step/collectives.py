"""The small exchanges that training makes between ranks. All ranks call each of them together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ...distributed.process_group import ProcessGroup


def true_on_any_rank(flag: bool, group: ProcessGroup) -> bool:
    return any(theirs for (theirs,) in group.sync(flag))


def sum_over_ranks(count: int, group: ProcessGroup) -> int:
    return sum(theirs for (theirs,) in group.sync(count))


def mean_over_ranks(value: float, group: ProcessGroup) -> float:
    return sum(group.all_gather_object(value)) / group.size


def average_tensor(values: Tensor, group: ProcessGroup) -> Tensor:
    """Return the mean of the ranks' tensors, as a new tensor."""
    share = (values / group.size).contiguous()
    group.sync()
    dist.all_reduce(share)
    return share


def broadcast_tensors(tensors: Iterable[Tensor], group: ProcessGroup, device: torch.device) -> None:
    """Overwrite the tensors with the main process's, which are sent by way of `device`, one at a time."""
    group.sync()
    with torch.no_grad():
        for tensor in tensors:
            sent = tensor.detach().to(device).contiguous()
            dist.broadcast(sent, src=0)
            if not tensor.is_contiguous() or tensor.device != sent.device:
                tensor.copy_(sent)


def restoring_order(shares: Sequence[Sequence[int]]) -> Tensor:
    """Return the index that puts rows, gathered rank by rank from these shares, back in the batch's order."""
    return torch.tensor([row for share in shares for row in share]).argsort()
