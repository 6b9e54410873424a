"""Averaging gradients over the ranks in buckets, which set off while the backward pass goes on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...distributed.process_group import ProcessGroup, gradient_group

_MOST_REPEATS = 3  # after which an objective's gradients wait for the end of the backward pass


class _SentBucket(NamedTuple):
    values: Tensor  # the gradients, flat and one after another
    work: dist.Work


class GradientBuckets:
    """Averages gradients to the same bits whether or not the exchange overlaps the backward pass.

    Every rank sends every bucket, in one order, with zeros for a gradient that it lacks. A bucket sets off early once
    the parameters that the objective used last time have their gradients. It holds copies, so if a gradient changes
    after that, on any rank, the exchange is repeated. Of a word table on the CPU, only the used rows are sent.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], table_ids: set[int], bucket_bytes: float, group: ProcessGroup
    ) -> None:
        # Everything below names a parameter by its index in this list.
        self._parameters = list(parameters.values())
        self._group = group
        self._torch_group = gradient_group()
        self._tables = [index for index, parameter in enumerate(self._parameters) if id(parameter) in table_ids]
        # The model's gradients come after all of a loss's own exchanges, and so cannot cross them.
        self._in_model = [name.startswith("model.") for name in parameters]
        bucketed = [index for index in range(len(parameters)) if index not in self._tables]
        bucketed.sort(key=lambda index: self._in_model[index])
        self._buckets = list(self._fill_buckets(reversed(bucketed), bucket_bytes))
        self._bucket_of = {index: number for number, bucket in enumerate(self._buckets) for index in bucket}
        self._used_by: dict[Hashable, Sequence[int]] = {}
        self._repeats: Counter[Hashable] = Counter()
        self._objective: Hashable = None
        self._sent: list[_SentBucket] = []
        self.outdated = False  # a gradient has changed since its bucket was sent

    def _fill_buckets(self, order: Iterable[int], bucket_bytes: float) -> Iterator[list[int]]:
        """Start a new bucket whenever one is full, and wherever the type changes."""
        bucket: list[int] = []
        for index in order:
            if bucket and self._parameters[index].dtype != self._parameters[bucket[0]].dtype:
                yield bucket
                bucket = []
            bucket.append(index)
            if sum(self._parameters[each].nbytes for each in bucket) >= bucket_bytes:
                yield bucket
                bucket = []
        if bucket:
            yield bucket

    @contextmanager
    def overlapping(self, objective: Hashable) -> Iterator[None]:
        """Exchange gradients during the block, which holds the last backward pass before `average`."""
        self._objective = objective
        self._sent = []
        if objective not in self._used_by or self._repeats[objective] >= _MOST_REPEATS:
            yield
            return
        used = self._used_by[objective]
        trained = [index for index in self._bucket_of if self._parameters[index].requires_grad]
        awaited: list[set[int]] = [set() for _ in self._buckets]
        for index in trained:
            if used[index]:
                awaited[self._bucket_of[index]].add(index)
        self._group.sync()  # from here on every rank sends every bucket, also if it fails
        try:
            with ExitStack() as hooks:
                for index in trained:
                    on_gradient = partial(self._on_gradient, awaited, index)
                    hooks.callback(self._parameters[index].register_post_accumulate_grad_hook(on_gradient).remove)
                yield
        finally:
            self._send_the_rest()
        self._wait()

    def _on_gradient(self, awaited: list[set[int]], index: int, _: Tensor) -> None:
        """Note that a parameter has its gradient, and send the buckets that no longer wait for any."""
        number = self._bucket_of[index]
        if number < len(self._sent):
            self.outdated = True
        awaited[number].discard(index)
        if not self._in_model[index]:
            return
        while len(self._sent) < len(awaited) and not awaited[len(self._sent)]:
            self._send_next()

    @torch.no_grad()
    def _send_next(self) -> None:
        bucket = self._buckets[len(self._sent)]
        values = torch.cat([dense_gradient(self._parameters[index]).reshape(-1) for index in bucket])
        values.div_(self._group.size)
        work = dist.all_reduce(values, group=self._torch_group, async_op=True)
        self._sent.append(_SentBucket(values, work))

    def _send_the_rest(self) -> None:
        while len(self._sent) < len(self._buckets):
            self._send_next()

    def _wait(self) -> None:
        for sent in self._sent:
            sent.work.wait()

    @torch.no_grad()
    def average(self, used: Sequence[int], outdated: bool) -> None:
        """Average the gradients. A weight that no rank `used` gets none, so the optimizer skips it as usual."""
        if outdated:
            self._repeats[self._objective] += 1
            self._sent = []
        self._send_the_rest()
        for index in self._tables:
            if used[index]:
                self._average_used_rows(self._parameters[index])
        self._wait()
        for bucket, sent in zip(self._buckets, self._sent):
            self._unpack(bucket, sent.values, used)
        self._used_by[self._objective] = used
        self._objective = None
        self._sent = []
        self.outdated = False

    def _unpack(self, bucket: list[int], values: Tensor, used: Sequence[int]) -> None:
        """Make a bucket's averaged values the gradients of its parameters."""
        sizes = [self._parameters[index].numel() for index in bucket]
        for index, part in zip(bucket, values.split(sizes)):
            parameter = self._parameters[index]
            if not used[index]:
                parameter.grad = None
            elif parameter.is_contiguous():
                parameter.grad = part.view_as(parameter)
            else:
                parameter.grad = torch.empty_like(parameter).copy_(part.view_as(parameter))

    def _average_used_rows(self, table: nn.Parameter) -> None:
        gradient = dense_gradient(table)
        table.grad = gradient
        used_here = (gradient.amax(dim=1).ne(0) | gradient.amin(dim=1).ne(0)).numpy()
        used_anywhere = np.bitwise_or.reduce(self._group.all_gather_object(np.packbits(used_here)))
        rows = torch.from_numpy(np.unpackbits(used_anywhere).nonzero()[0])
        values = gradient[rows].div_(self._group.size)
        dist.all_reduce(values, group=self._torch_group)
        gradient.index_copy_(0, rows, values)


def dense_gradient(parameter: nn.Parameter) -> Tensor:
    """Return a parameter's gradient as a dense tensor, or zeros if it has none."""
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
