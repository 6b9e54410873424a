"""Communication between ranks that ends in an error on all of them when one fails.

Every exchange opens with `ProcessGroup.sync`, one small message of fixed size on a gloo group of our own. A rank that
has failed sends that same message with a flag set, so it is heard whichever exchange the others have reached.
"""

from __future__ import annotations

import atexit
import pickle
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
# A dead rank closes its sockets and is noticed at once, so this only has to outlast a slow save or evaluator.
_PATIENCE = timedelta(hours=2)
# A failed rank gives up on telling the others after this long: they may sit in a collective that is not ours.
_FAILURE_PATIENCE = timedelta(seconds=20)
_SYNC_VALUES = 4  # the most that one `sync` carries. They follow the size of the rank's error report, or 0 without one.
_REPORTED = "_known_to_all_ranks"  # marks an exception that need not be sent again


class _Failure(NamedTuple):
    """The error of the lowest rank that has failed."""

    rank: int
    traceback: str
    error: BaseException


class ProcessGroup:
    """Collectives over all ranks. Without a torch `group`, this process is the only rank and nothing is sent."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group
        self._out_of_step = False
        self.rank = 0 if group is None else dist.get_rank()
        self.size = 1 if group is None else dist.get_world_size()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sync(self, *values: int) -> list[list[int]]:
        """Wait for all ranks and return each rank's `values`. If a rank has failed, raise its error."""
        if self.size == 1:
            return [list(values)]
        table = self._gather_values([0, *values], _PATIENCE)
        if any(row[0] for row in table):
            failure = self._exchange_failures(b"", table)
            setattr(failure.error, _REPORTED, True)
            raise failure.error from RemoteError(f"Rank {failure.rank} failed first:\n{failure.traceback}")
        return [row[1 : 1 + len(values)] for row in table]

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Raise on all ranks any exception that leaves the block on one rank."""
        try:
            yield
            self.sync()
        except BaseException as error:
            if self.size > 1 and not getattr(error, _REPORTED, False):
                setattr(error, _REPORTED, True)
                report = describe_error(error)
                with suppress(RuntimeError):  # the others are gone or stuck; this rank's error still stands
                    table = self._gather_values([len(report)], _FAILURE_PATIENCE)
                    self._exchange_failures(report, table)
            raise

    def all_gather_object(self, value: T) -> list[T]:
        """Return each rank's value, in rank order."""
        if self.size == 1:
            return [value]
        data = pickle.dumps(value)
        sizes = [size for (size,) in self.sync(len(data))]
        return [pickle.loads(part) for part in self._all_gather_bytes(data, sizes)]

    def broadcast_object(self, produce: Callable[[], T]) -> T:
        """Run `produce` on the main process alone, and return its result on every rank."""
        if self.size == 1:
            return produce()
        if self.is_main:
            value = produce()
            data = bytearray(pickle.dumps(value))
            self.sync(len(data))
        else:
            (size,) = self.sync(0)[0]
            data = bytearray(size)
        with torch.inference_mode(False):
            dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), src=0, group=self._group)
        return value if self.is_main else pickle.loads(data)

    def gather_rows(self, rows: Tensor) -> Tensor:
        """All-gather rows in rank order, with gradient. The ranks may hold different numbers of rows, or none.

        The gradient that returns to a row is the sum of what every rank's loss sends it. Averaging the weights'
        gradients over the ranks therefore gives the gradient of the mean of the ranks' losses.
        """
        if self.size == 1:
            return rows
        if rows.is_floating_point() and torch.is_grad_enabled() and not rows.requires_grad:
            rows = rows.detach().requires_grad_()  # every rank must take part in the backward exchange
        return _GatherRows.apply(rows, self)

    @torch.inference_mode(False)
    def _gather_values(self, values: list[int], patience: timedelta) -> list[list[int]]:
        if self._out_of_step:
            raise RuntimeError("The ranks lost touch in an earlier failure. Launch the script again.")
        table = torch.zeros(self.size, 1 + _SYNC_VALUES, dtype=torch.int64, device="cpu")
        table[self.rank, : len(values)] = torch.tensor(values, device="cpu")
        try:
            dist.all_reduce(table, group=self._group, async_op=True).wait(patience)
        except RuntimeError:
            self._out_of_step = True
            raise
        return table.tolist()

    @torch.inference_mode(False)
    def _all_gather_bytes(self, data: bytes, sizes: list[int]) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data.ljust(max(sizes), b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(mine) for _ in sizes]
        dist.all_gather(parts, mine, group=self._group)
        return [part[:size].numpy().tobytes() for part, size in zip(parts, sizes)]

    def _exchange_failures(self, own_report: bytes, table: list[list[int]]) -> _Failure:
        """Exchange the error reports whose sizes the table's first column gives, and return the first."""
        reports = self._all_gather_bytes(own_report, [row[0] for row in table])
        failed_ranks = [rank for rank, report in enumerate(reports) if report]
        text, error = restore_error(reports[failed_ranks[0]])
        return _Failure(failed_ranks[0], text, error)


class _GatherRows(torch.autograd.Function):
    """An all-gather of unequal numbers of rows, whose backward pass sums all ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: ProcessGroup) -> Tensor:
        counts = [count for (count,) in group.sync(len(rows))]
        start = sum(counts[: group.rank])
        ctx.group = group
        ctx.own_rows = slice(start, start + len(rows))
        with torch.inference_mode(False):
            padded = rows.new_zeros((max(1, *counts), *rows.shape[1:]))
            padded[: len(rows)] = rows.detach()
            parts = [torch.empty_like(padded) for _ in counts]
            dist.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        ctx.group.sync()
        dist.all_reduce(total)
        return total[ctx.own_rows], None


SINGLE_PROCESS = ProcessGroup()
# Each holds one entry, under torch's default group. That group changes when it is destroyed and started again.
_world_groups: dict[dist.ProcessGroup | None, ProcessGroup] = {}
_gradient_groups: dict[dist.ProcessGroup | None, dist.ProcessGroup] = {}


def _let_gloo_finish() -> None:
    """Wait at exit for gloo's threads. They take the GIL to drop tensors, and abort if Python is shutting down."""
    time.sleep(0.25)


def world_group() -> ProcessGroup:
    """Return the process group of all ranks. Every rank must make the first call together."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return SINGLE_PROCESS
    if dist.group.WORLD not in _world_groups:
        atexit.unregister(_let_gloo_finish)
        atexit.register(_let_gloo_finish)
        group = ProcessGroup(dist.new_group(backend="gloo", timeout=_PATIENCE))
        _world_groups.clear()
        _world_groups[dist.group.WORLD] = group
    return _world_groups[dist.group.WORLD]


def gradient_group() -> dist.ProcessGroup:
    """Return a torch group of all ranks for gradients alone, whose exchanges run beside a loss's. Call it together."""
    if dist.group.WORLD not in _gradient_groups:
        group = dist.new_group()
        _gradient_groups.clear()
        _gradient_groups[dist.group.WORLD] = group
    return _gradient_groups[dist.group.WORLD]


class RemoteError(RuntimeError):
    """The traceback of a failure in another process."""


def describe_error(error: BaseException) -> bytes:
    """Serialise an exception and its traceback in a form that any process can read."""
    try:
        pickled = pickle.dumps(error)
    except Exception:
        pickled = b""
    text = "".join(traceback.format_exception(error))
    summary = f"{type(error).__name__}: {error}"
    return pickle.dumps((text, summary, pickled))


def restore_error(report: bytes) -> tuple[str, BaseException]:
    """Return a `describe_error` report's traceback and exception. One that cannot be unpickled is a RuntimeError."""
    text, summary, pickled = pickle.loads(report)
    try:
        return text, pickle.loads(pickled)
    except Exception:
        return text, RuntimeError(summary)
