"""What kind of loader the user gave, and how to read raw examples from it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderAdapter, DataLoaderDispatcher, IterableDatasetShard
from sentence_transformers.base.sampler import DefaultBatchSampler, MultiDatasetDefaultBatchSampler
from sentence_transformers.sentence_transformer.datasets import NoDuplicatesDataLoader
from sentence_transformers.sentence_transformer.losses import ContrastiveTensionDataLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ..utils.checks import length_of
from ..utils.compat import forget_workers, is_split_by_node
from ..utils.patching import override
from ..utils.rng import Stream, capture

_BLIND_SAMPLERS = (SequentialSampler, RandomSampler, DistributedSampler)


@dataclass(frozen=True)
class Batching:
    """How a loader's batches become global batches."""

    ranks: int
    split_batches: bool = False  # a loader's batch is the global batch already
    scales_samplers: bool = True  # runs that began with checkpoint format 1 join a batch sampler's batches instead

    def factor_read(self, sharded: bool) -> int:
        """Return how many times the loader's batch size one reading process takes."""
        return 1 if sharded or self.split_batches else self.ranks

    def global_rows(self, size: int | None, sharded: bool) -> int | None:
        return size * (self.ranks if sharded else self.factor_read(sharded)) if size else None


@dataclass(frozen=True)
class Source:
    """A loader whose batches are lists of raw examples.

    Its content is counted in units: rows where any run of rows may form a batch, and otherwise the loader's own
    batches, which are never cut.
    """

    loader: Any
    by_rows: bool
    per_batch: int  # the units that one reading process adds to a global batch
    length: int | None  # the units in one pass, if known
    drop_last: bool
    sharded: bool  # every rank reads its own part; otherwise the main process reads for all
    global_batch: int | None  # in rows
    own_rows: list[Any] | None = None  # our private copy of the list that the loader reads, if it reads one

    @property
    def is_stream(self) -> bool:
        return not isinstance(self.loader, DataLoader) or isinstance(self.loader.dataset, IterableDataset)

    @property
    def is_declared_whole(self) -> bool:
        """Whether the user has set `sharded = False`, to say that the main process's rows are all the data."""
        return any(getattr(part, "sharded", None) is False for part in self.parts())

    def is_known_to_end(self) -> bool:
        """Return whether the batch sampler ends within twice the data set's rows. No row is loaded to find out."""
        if self.is_stream or not isinstance(dataset := self.loader.dataset, Sized):
            return False
        sampler = self.loader.batch_sampler

        def ends(batches: Iterator[Any]) -> bool:
            return all(rows <= 2 * len(dataset) for rows in accumulate(map(len, batches)))

        return is_upstreams(getattr(sampler, "users", sampler)) or bool(_trial(sampler, dataset, ends))

    def parts(self) -> list[Any]:
        return _parts(self.loader)


def raw(batch: Any) -> Any:
    return batch


@contextmanager
def opened(loader: Any, batching: Batching) -> Iterator[Source]:
    """Open the user's loader as a `Source`, and leave the loader as it was when the block ends."""
    if isinstance(loader, NoDuplicatesDataLoader | ContrastiveTensionDataLoader):
        yield _composing_source(loader, batching)
    elif isinstance(loader, DataLoader | DataLoaderAdapter):
        yield _torch_source(loader, batching)
    elif hasattr(loader, "collate_fn") or _takes_attributes(loader):  # stock gives every loader a collate_fn
        with override(loader, "collate_fn", raw):
            yield _batch_source(loader, batching, _is_sharded(loader))
    else:
        yield _batch_source(loader, batching, _is_sharded(loader))


def _takes_attributes(loader: Any) -> bool:
    is_frozen = getattr(getattr(loader, "__dataclass_params__", None), "frozen", False)
    return hasattr(loader, "__dict__") and not is_frozen


def _parts(loader: Any) -> list[Any]:
    """Return the loader and everything in it that takes part in choosing rows."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    found = [loader, batch_sampler, getattr(batch_sampler, "sampler", None)]
    found += [getattr(loader, name, None) for name in ("sampler", "dataset")]
    return list({id(part): part for part in found if part is not None}.values())


def _is_sharded(loader: Any) -> bool:
    for part in _parts(loader):
        if isinstance(declared := getattr(part, "sharded", None), bool):
            return declared
        replicas = [getattr(part, name, None) for name in ("num_replicas", "world_size")]
        if is_split_by_node(part) or any(isinstance(number, int) and number > 1 for number in replicas):
            return True
    return False


def _batch_source(loader: Any, batching: Batching, sharded: bool) -> Source:
    sampler = getattr(loader, "batch_sampler", None)
    size = getattr(loader, "batch_size", None) or getattr(sampler, "batch_size", None)
    drop_last = any(getattr(part, "drop_last", False) is True for part in (loader, sampler))
    per_batch, rows = batching.factor_read(sharded), batching.global_rows(size, sharded)
    return Source(loader, False, per_batch, length_of(loader), drop_last, sharded, rows)


def _composing_source(original: Any, batching: Batching) -> Source:
    """Wrap a loader that promises something about each whole batch, and so must be asked for global batches."""
    sharded = _is_sharded(original)
    loader = copy.copy(original)
    loader.collate_fn = raw
    rows: list[Any]
    loader.batch_size = size = original.batch_size * batching.factor_read(sharded)
    if isinstance(loader, NoDuplicatesDataLoader):
        loader.train_examples = rows = _WatchedExamples(original.train_examples, size)
        loader.collate_fn = loader.train_examples.batch_done
    else:
        loader.sentences = rows = list(original.sentences)
    global_rows = batching.global_rows(original.batch_size, sharded)
    return Source(loader, True, size, len(loader) * size, True, sharded, global_rows, rows)


class _WatchedExamples(list[Any]):
    """Ends `NoDuplicatesDataLoader`'s search for a row that fits the batch, which never ends if there is none."""

    def __init__(self, examples: list[Any], batch_size: int) -> None:
        super().__init__(examples)
        self._batch_size = batch_size
        self._reads = 0

    def __getitem__(self, index: Any) -> Any:
        self._reads += 1
        if self._reads > 8 * len(self):  # two rounds and their shuffles take 6 reads a row
            raise ValueError(
                f"NoDuplicatesDataLoader cannot fill a global batch of {self._batch_size} rows that share no text: "
                "the data has too few distinct rows. Use a smaller batch."
            )
        return super().__getitem__(index)

    def batch_done(self, batch: Any) -> Any:
        self._reads = 0
        return batch


def _torch_source(original: Any, batching: Batching) -> Source:
    if isinstance(original, DataLoaderAdapter):
        batching = replace(batching, split_batches=_splits_batches(original))
    loader = _unsharded(original)
    forget_workers(loader)
    loader.collate_fn = raw
    loader.pin_memory = False
    sharded = _is_sharded(loader)
    batches = loader.batch_sampler
    if type(batches) is not BatchSampler or type(loader).__iter__ is not DataLoader.__iter__:
        factor = batching.factor_read(sharded) if batching.scales_samplers else 1
        if factor > 1 and (scaled := GlobalBatchSampler(batches, factor)).is_obeyed(loader.dataset):
            vars(loader).update(batch_sampler=scaled, batch_size=loader.batch_size and scaled.batch_size)
            batching = replace(batching, split_batches=True)
        return _batch_source(loader, batching, sharded)
    rows = length_of(loader.dataset if isinstance(loader.dataset, IterableDataset) else batches.sampler)
    size, own_rows = batches.batch_size, None
    # A sampler of another kind may have looked at the rows, and so depends on their places.
    if type(loader.dataset) in (list, tuple) and type(batches.sampler) in _BLIND_SAMPLERS:
        vars(loader)["dataset"] = own_rows = list(loader.dataset)
    per_batch, global_rows = size * batching.factor_read(sharded), batching.global_rows(size, sharded)
    return Source(loader, True, per_batch, rows, batches.drop_last, sharded, global_rows, own_rows)


def _splits_batches(prepared: Any) -> bool:
    """Return whether the Accelerator that prepared this loader has `split_batches`."""
    shards = (BatchSamplerShard, IterableDatasetShard, DataLoaderDispatcher)
    return any(part.split_batches for part in _parts(prepared) if isinstance(part, shards))


def _unsharded(loader: Any) -> Any:
    """Return a copy of the loader without torch's and Accelerate's sharding.

    Both repeat rows to even out the ranks, and both lose rows unless all ranks hold the data in the same order.
    Read whole by the main process, the loader gives the same global batches without either fault.
    """
    prepared = isinstance(loader, DataLoaderAdapter)
    loader = loader.base_dataloader if prepared else loader
    dataset, batches = loader.dataset, loader.batch_sampler
    if isinstance(dataset, IterableDatasetShard):
        return rebuilt(loader, dataset.dataset, batch_size=dataset.batch_size, drop_last=dataset.drop_last)
    if isinstance(batches, BatchSamplerShard):
        batches = batches.batch_sampler
    if type(batches) is BatchSampler and type(batches.sampler) is DistributedSampler:
        sampler = copy.copy(batches.sampler)
        sampler.num_samples = sampler.total_size = min(sampler.total_size, len(dataset))
        sampler.num_replicas, sampler.rank = 1, 0
        batches = BatchSampler(sampler, batches.batch_size, batches.drop_last)
    if batches is loader.batch_sampler or getattr(loader, "sharded", False):
        return copy.copy(loader)
    return rebuilt(loader, dataset, batch_sampler=batches)


def rebuilt(loader: Any, dataset: Any, **batching: Any) -> DataLoader[Any]:
    kept = ("num_workers", "timeout", "worker_init_fn", "multiprocessing_context", "generator", "prefetch_factor")
    options = {name: getattr(loader, name) for name in (*kept, "persistent_workers")}
    return DataLoader(dataset, **batching, **options)


class GlobalBatchSampler:
    """Asks the user's batch sampler for batches `factor` times as large, so that its promise holds across the ranks.

    The sampler has the larger `batch_size` only while its own code runs. All its other state stays the user's.
    """

    def __init__(self, users: Any, factor: int) -> None:
        self.users, self._factor = users, factor

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("users"), name)

    @property
    def batch_size(self) -> int:
        return self.users.batch_size * self._factor

    def _scaled(self, function: Callable[..., Any], *arguments: Any) -> Any:
        nested = self.users.batch_samplers if isinstance(self.users, MultiDatasetDefaultBatchSampler) else []
        samplers = {id(each): each for each in (self.users, *nested)}.values()
        for sampler in samplers:
            sampler.batch_size *= self._factor
        try:
            return function(*arguments)
        finally:
            for sampler in samplers:
                sampler.batch_size //= self._factor

    def __len__(self) -> int:
        return self._scaled(len, self.users)

    def __iter__(self) -> Iterator[Any]:
        return iter(partial(self._scaled, next, self._scaled(iter, self.users), None), None)

    def is_obeyed(self, dataset: Any) -> bool:
        """Test whether the sampler follows a new `batch_size`. It may only report one, or have planned its batches."""
        if not isinstance(getattr(self.users, "__dict__", {}).get("batch_size"), int):
            return False
        if is_upstreams(self.users):
            return True
        first = _trial(self, dataset, lambda batches: len(next(batches)))
        before, now = length_of(self.users), length_of(self) if first else None
        return (first or 0) > self.users.batch_size and (before in (None, 1) or (now or 0) < (before or 0))


def is_upstreams(sampler: Any) -> bool:
    """Whether a batch sampler, and each within it, is one of upstream's classes."""
    nested = sampler.batch_samplers if isinstance(sampler, MultiDatasetDefaultBatchSampler) else []
    return all(type(each).__module__ == DefaultBatchSampler.__module__ for each in (sampler, *nested))


def _trial(sampler: Any, dataset: Any, measure: Callable[[Iterator[Any]], int]) -> int | None:
    """Measure the batches of a deep copy, so that neither the sampler's state nor the random state moves."""
    try:
        with Stream(capture()).active():
            return measure(iter(copy.deepcopy(sampler, {id(dataset): dataset})))
    except Exception:  # the sampler is then read as it is, where a real fault shows
        return None
