"""The interface of a training loader, and the function that opens the user's data as one."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Protocol

from torch.utils.data import DataLoader

from ..distributed.process_group import ProcessGroup
from ..utils.rng import RandomStream, draw_seed
from .batches import Batching
from .dataloaders.distributed import DistributedLoader
from .dataloaders.opening import open_users_loader
from .dataset_loader import DatasetBatches, DatasetLoader
from .rows import RowNeeds


class Loader(Protocol):
    """Gives every rank the same global batches of one objective, pass after pass, and can resume within a pass.

    All ranks call each method together. A loader counts its data in units. A unit is a row where any rows may form a
    batch. Where a batch sampler composes the batches, a unit is one of those batches, and is never cut.
    """

    name: str  # of the objective, for messages
    columns: list[str]
    per_batch: int  # the units that one reading process adds to a global batch
    drop_last: bool

    @property
    def global_batch(self) -> int | None:
        """The number of rows in a full global batch, if known."""

    @property
    def row_count(self) -> int | None:
        """The number of rows in the data, if known."""

    @property
    def length(self) -> int | None:
        """The number of units that a pass will use, if known."""

    @property
    def size(self) -> str:
        """The data's size in words. It must stay the same for a saved position to keep its meaning."""

    @property
    def untouched(self) -> bool:
        """Whether this pass has given nothing yet."""

    @property
    def units_left(self) -> int:
        """The number of units that this pass is expected to give yet."""

    def batches_in(self, units: int) -> int:
        """Return how many global batches so many units make."""

    def compare_ranks(self, trains: bool = True) -> None:
        """Refuse data that the ranks have divided among them. This comes before the first pass."""

    def start_pass(self) -> None:
        """Begin the next pass over the data."""

    def take(self, count: int) -> list[Any]:
        """Return up to `count` global batches of this pass: `GlobalBatch`es from a `Dataset`, and else `Batch`es."""

    def count_surplus(self) -> int:
        """Return how many global batches this pass has beyond `length`. Only the first call in a pass counts them."""

    def state_dict(self) -> dict[str, Any]:
        """Return the position, with hashes by which a resumed run recognises its rows."""

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Go to the saved position, and return whether the rows are the same as before."""


@contextmanager
def open_loader(
    users_loader: DatasetBatches | Iterable[object],
    name: str,
    needs: RowNeeds,
    batching: Batching,
    stream: RandomStream,
    group: ProcessGroup,
    *,
    resumable: bool = False,
    survives_signals: bool = False,
) -> Iterator[Loader]:
    """Open the user's loader for all ranks, with `stream` as its random state, and restore it after the block."""
    if isinstance(users_loader, DatasetBatches):
        with stream.active():
            seed = group.broadcast_object(draw_seed)
        yield DatasetLoader(users_loader, batching.factor_read(sharded=False), seed, group)
        return
    with open_users_loader(users_loader, batching) as opened:
        if survives_signals and isinstance(opened.loader, DataLoader):
            opened.loader.worker_init_fn = partial(_ignore_stop_signals, opened.loader.worker_init_fn)
        with closing(DistributedLoader(opened, name, needs, stream, group, resumable)) as loader:
            yield loader


def _ignore_stop_signals(users_init: Callable[[int], None] | None, worker: int) -> None:
    """Make a DataLoader worker ignore signals. Launchers signal it too, and a dead worker would end the run."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    if users_init is not None:
        users_init(worker)
