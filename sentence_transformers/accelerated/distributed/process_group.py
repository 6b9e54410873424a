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
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
# A dead rank closes its sockets and is noticed at once, so this only has to outlast a slow save or evaluator.
_PATIENCE = timedelta(hours=2)
# A failed rank gives up on telling the others after this long: they may sit in a collective that is not ours.
_FAILURE_PATIENCE = timedelta(seconds=20)
_SYNC_VALUES = 4
_REPORTED = "_known_to_all_ranks"


class ProcessGroup:
    """Collectives over all ranks. Without a torch `group`, this process is the only rank and nothing is sent."""

    def __init__(self, group: Any = None) -> None:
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
            rank, text, error = self._first_failure(b"", table)
            setattr(error, _REPORTED, True)
            raise error from RemoteError(f"Rank {rank} failed first:\n{text}")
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
                    self._first_failure(report, self._gather_values([len(report)], _FAILURE_PATIENCE))
            raise

    def all_gather_object(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        data = pickle.dumps(value)
        sizes = [size for (size,) in self.sync(len(data))]
        return [pickle.loads(part) for part in self._exchange(data, sizes)]

    def broadcast_object(self, produce: Callable[[], T]) -> T:
        """Run `produce` on the main process alone, and return its result on every rank."""
        if self.size == 1:
            return produce()
        if self.is_main:
            value = produce()
            data = bytearray(pickle.dumps(value))
            self.sync(len(data))
        else:
            data = bytearray(self.sync(0)[0][0])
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
    def _exchange(self, data: bytes, sizes: list[int]) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data.ljust(max(sizes), b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(mine) for _ in sizes]
        dist.all_gather(parts, mine, group=self._group)
        return [part[:size].numpy().tobytes() for part, size in zip(parts, sizes)]

    def _first_failure(self, report: bytes, table: list[list[int]]) -> tuple[int, str, BaseException]:
        reports = self._exchange(report, [row[0] for row in table])
        rank = next(rank for rank, report in enumerate(reports) if report)
        return (rank, *restore_error(reports[rank]))


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: ProcessGroup) -> Tensor:
        counts = [count for (count,) in group.sync(len(rows))]
        ctx.group, ctx.start, ctx.count = group, sum(counts[: group.rank]), len(rows)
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
        return total[ctx.start : ctx.start + ctx.count], None


SINGLE_PROCESS = ProcessGroup()


_world: tuple[Any, ProcessGroup] | None = None


def _let_gloo_finish() -> None:
    """gloo's threads take the GIL to drop a finished exchange's tensors, and abort if Python is shutting down."""
    time.sleep(0.25)


def world_group() -> ProcessGroup:
    """Return the process group of all ranks. Every rank must make the first call together."""
    global _world
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return SINGLE_PROCESS
    if _world is None or _world[0] is not dist.group.WORLD:
        atexit.unregister(_let_gloo_finish)
        atexit.register(_let_gloo_finish)
        _world = (dist.group.WORLD, ProcessGroup(dist.new_group(backend="gloo", timeout=_PATIENCE)))
    return _world[1]


_gradients: tuple[Any, Any] | None = None


def gradient_group() -> Any:
    """Return a torch group of all ranks for gradients alone, whose exchanges run beside a loss's. Call it together."""
    global _gradients
    if _gradients is None or _gradients[0] is not dist.group.WORLD:
        _gradients = dist.group.WORLD, dist.new_group()
    return _gradients[1]


class RemoteError(RuntimeError):
    """The traceback of a failure in another process."""


def describe_error(error: BaseException) -> bytes:
    """Serialise an exception and its traceback in a form that any process can read."""
    try:
        pickled = pickle.dumps(error)
    except Exception:
        pickled = b""
    return pickle.dumps(("".join(traceback.format_exception(error)), f"{type(error).__name__}: {error}", pickled))


def restore_error(report: bytes) -> tuple[str, BaseException]:
    text, summary, pickled = pickle.loads(report)
    try:
        return text, pickle.loads(pickled)
    except Exception:
        return text, RuntimeError(summary)
