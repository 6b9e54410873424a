"""Averaging gradients over the ranks in buckets, which set off while the backward pass goes on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...distributed.process_group import ProcessGroup, gradient_group

_MOST_REPEATS = 3  # after which an objective's gradients wait for the end of the backward pass


class Buckets:
    """Averages gradients to the same bits whether or not the exchange overlaps the backward pass.

    Every rank sends every bucket, in one order, with zeros for a gradient that it lacks. A bucket sets off early once
    the parameters that the objective used last time have their gradients. It holds copies, so if a gradient changes
    after that, on any rank, the exchange is repeated. Of a word table on the CPU, only the used rows are sent.
    """

    def __init__(self, named: Mapping[str, nn.Parameter], tables: set[int], size: float, group: ProcessGroup) -> None:
        self._parameters, self._group, self._channel = list(named.values()), group, gradient_group()
        # The model's gradients come after all of a loss's own exchanges, and so cannot cross them.
        self._in_model = [name.startswith("model.") for name in named]
        self._tables = [index for index, parameter in enumerate(self._parameters) if id(parameter) in tables]
        order = sorted(set(range(len(named))) - set(self._tables), key=lambda index: (self._in_model[index], index))
        self._buckets = list(self._filled(reversed(order), size))
        self._bucket_of = {index: number for number, bucket in enumerate(self._buckets) for index in bucket}
        self._used_by: dict[Hashable, Sequence[bool]] = {}
        self._repeats: Counter[Hashable] = Counter()
        self._objective: Hashable = None
        self._sent: list[tuple[Tensor, Any]] = []
        self.outdated = False  # a gradient has changed since its bucket was sent

    def _filled(self, order: Iterator[int], size: float) -> Iterator[list[int]]:
        bucket: list[int] = []
        for index in order:
            if bucket and self._parameters[index].dtype != self._parameters[bucket[0]].dtype:
                yield bucket
                bucket = []
            bucket.append(index)
            if sum(self._parameters[each].nbytes for each in bucket) >= size:
                yield bucket
                bucket = []
        yield from [bucket] if bucket else []

    @contextmanager
    def overlapping(self, objective: Hashable) -> Iterator[None]:
        """Exchange gradients during the block, which holds the last backward pass before `average`."""
        self._objective, self._sent = objective, []
        if objective not in self._used_by or self._repeats[objective] >= _MOST_REPEATS:
            yield
            return
        used = self._used_by[objective]
        awaited = [{i for i in bucket if used[i] and self._parameters[i].requires_grad} for bucket in self._buckets]
        self._group.sync()  # from here on every rank sends every bucket, also if it fails
        try:
            with ExitStack() as hooks:
                for index in self._bucket_of:
                    if (parameter := self._parameters[index]).requires_grad:
                        hook = parameter.register_post_accumulate_grad_hook(partial(self._arrived, awaited, index))
                        hooks.callback(hook.remove)
                yield
        finally:
            self._send_the_rest()
        self._wait()

    def _arrived(self, awaited: list[set[int]], index: int, _: Tensor) -> None:
        self.outdated |= (number := self._bucket_of[index]) < len(self._sent)
        awaited[number].discard(index)
        while self._in_model[index] and len(self._sent) < len(awaited) and not awaited[len(self._sent)]:
            self._send_next()

    @torch.no_grad()
    def _send_next(self) -> None:
        parameters = (self._parameters[index] for index in self._buckets[len(self._sent)])
        flat = torch.cat([_gradient(parameter).reshape(-1) for parameter in parameters]).div_(self._group.size)
        self._sent.append((flat, dist.all_reduce(flat, group=self._channel, async_op=True)))

    def _send_the_rest(self) -> None:
        while len(self._sent) < len(self._buckets):
            self._send_next()

    def _wait(self) -> None:
        for _, work in self._sent:
            work.wait()

    @torch.no_grad()
    def average(self, used: Sequence[bool], outdated: bool) -> None:
        """Average the gradients. A weight that no rank `used` gets none, so the optimizer skips it as usual."""
        if outdated:
            self._repeats[self._objective] += 1
            self._sent = []
        self._send_the_rest()
        for index in self._tables:
            if used[index]:
                self._average_used_rows(self._parameters[index])
        self._wait()
        for bucket, (flat, _) in zip(self._buckets, self._sent):
            for index, part in zip(bucket, flat.split([self._parameters[index].numel() for index in bucket])):
                parameter, part = self._parameters[index], part.view_as(self._parameters[index])
                part = part if parameter.is_contiguous() else torch.empty_like(parameter).copy_(part)
                parameter.grad = part if used[index] else None
        self._used_by[self._objective] = used
        self._objective, self._sent, self.outdated = None, [], False

    def _average_used_rows(self, table: nn.Parameter) -> None:
        table.grad = gradient = _gradient(table)
        mine = (gradient.amax(dim=1).ne(0) | gradient.amin(dim=1).ne(0)).numpy()
        anyones = np.bitwise_or.reduce(self._group.all_gather_object(np.packbits(mine)))
        rows = torch.from_numpy(np.unpackbits(anyones).nonzero()[0])
        dist.all_reduce(values := gradient[rows].div_(self._group.size), group=self._channel)
        gradient.index_copy_(0, rows, values)


def _gradient(parameter: nn.Parameter) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
