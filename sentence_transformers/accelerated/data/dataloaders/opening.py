"""Finding out what kind of loader the user gave, and making it give lists of `InputExample`s."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from accelerate.data_loader import BatchSamplerShard, DataLoaderAdapter, DataLoaderDispatcher, IterableDatasetShard
from sentence_transformers import InputExample
from sentence_transformers.sentence_transformer.datasets import NoDuplicatesDataLoader
from sentence_transformers.sentence_transformer.losses import ContrastiveTensionDataLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ...utils.checks import length_of
from ...utils.compat.data_loading import forget_workers, is_split_by_node
from ...utils.patching import override
from ..batches import Batching
from .batch_samplers import GlobalBatchSampler, is_finite_sampler

T = TypeVar("T")

# These samplers never look at the rows. Any other may have, and then depends on the rows' places.
_BLIND_SAMPLERS = (SequentialSampler, RandomSampler, DistributedSampler)
_ACCELERATE_SHARDS = (BatchSamplerShard, IterableDatasetShard, DataLoaderDispatcher)


@dataclass(frozen=True)
class OpenedLoader:
    """The user's loader, set up to give batches that are lists of `InputExample`s.

    Its content is counted in units: rows where any run of rows may form a batch, and otherwise the loader's own
    batches, which are never cut.
    """

    loader: Iterable[object]
    by_rows: bool  # a unit is a row
    per_batch: int  # the units that one reading process adds to a global batch
    length: int | None  # the units in one pass, if known
    drop_last: bool
    sharded: bool  # every rank reads its own part; otherwise the main process reads for all
    global_batch: int | None  # in rows
    own_rows: list[object] | None = None  # our private copy of the list that the loader reads, if it reads one

    @property
    def dataset(self) -> object:
        return getattr(self.loader, "dataset", None)

    @property
    def is_stream(self) -> bool:
        return not isinstance(self.loader, DataLoader) or isinstance(self.dataset, IterableDataset)

    @property
    def is_declared_whole(self) -> bool:
        """Whether the user has set `sharded = False`, to say that the main process's rows are all the data."""
        return any(getattr(part, "sharded", None) is False for part in self.parts())

    def is_known_to_end(self) -> bool:
        """Whether a pass is known to end. No row is loaded to find out."""
        if self.is_stream or not isinstance(self.dataset, Sized):
            return False
        return is_finite_sampler(_batch_sampler_of(self.loader), self.dataset)

    def parts(self) -> list[object]:
        """Return the loader and everything in it that takes part in choosing rows."""
        return _parts_of(self.loader)


def collate_unchanged(batch: T) -> T:
    """Return the batch as it is. As a `collate_fn`, this makes a loader give its examples themselves."""
    return batch


@contextmanager
def open_users_loader(loader: Iterable[object], batching: Batching) -> Iterator[OpenedLoader]:
    """Open the user's loader, and leave the loader as it was when the block ends."""
    if isinstance(loader, NoDuplicatesDataLoader | ContrastiveTensionDataLoader):
        yield _open_composing_loader(loader, batching)
    elif isinstance(loader, DataLoader | DataLoaderAdapter):
        yield _open_torch_loader(loader, batching)
    elif hasattr(loader, "collate_fn") or _takes_attributes(loader):  # stock gives every loader a collate_fn
        with override(loader, "collate_fn", collate_unchanged):
            yield _open_by_batches(loader, batching, _is_sharded(loader))
    else:
        yield _open_by_batches(loader, batching, _is_sharded(loader))


def _takes_attributes(loader: object) -> bool:
    dataclass_options = getattr(loader, "__dataclass_params__", None)
    is_frozen = getattr(dataclass_options, "frozen", False)
    return hasattr(loader, "__dict__") and not is_frozen


def _batch_sampler_of(loader: object) -> Any:
    return getattr(loader, "batch_sampler", None)


def _parts_of(loader: object) -> list[object]:
    batch_sampler = _batch_sampler_of(loader)
    parts = [
        loader,
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
        getattr(loader, "sampler", None),
        getattr(loader, "dataset", None),
    ]
    by_id = {id(part): part for part in parts if part is not None}
    return list(by_id.values())


def _is_sharded(loader: object) -> bool:
    """Whether each rank's loader gives that rank's own part of the data."""
    for part in _parts_of(loader):
        declared = getattr(part, "sharded", None)
        if isinstance(declared, bool):
            return declared
        shard_counts = [getattr(part, "num_replicas", None), getattr(part, "world_size", None)]
        if is_split_by_node(part) or any(isinstance(count, int) and count > 1 for count in shard_counts):
            return True
    return False


def _open_by_batches(loader: Iterable[object], batching: Batching, sharded: bool) -> OpenedLoader:
    """Open a loader whose batches must stay whole."""
    sampler = _batch_sampler_of(loader)
    batch_size = getattr(loader, "batch_size", None) or getattr(sampler, "batch_size", None)
    return OpenedLoader(
        loader,
        by_rows=False,
        per_batch=batching.factor_read(sharded),
        length=length_of(loader),
        drop_last=any(getattr(part, "drop_last", False) is True for part in (loader, sampler)),
        sharded=sharded,
        global_batch=batching.global_rows(batch_size, sharded),
    )


def _open_composing_loader(
    original: NoDuplicatesDataLoader | ContrastiveTensionDataLoader, batching: Batching
) -> OpenedLoader:
    """Open a loader that promises something about each whole batch, and so must be asked for global batches."""
    sharded = _is_sharded(original)
    loader = copy.copy(original)
    loader.batch_size = original.batch_size * batching.factor_read(sharded)
    own_rows: list[object]
    if isinstance(loader, NoDuplicatesDataLoader):
        own_rows = _WatchedExamples(original.train_examples, loader.batch_size)
        loader.train_examples = own_rows
        loader.collate_fn = own_rows.finish_batch
    else:
        own_rows = list(original.sentences)
        loader.sentences = own_rows
        loader.collate_fn = collate_unchanged
    return OpenedLoader(
        loader,
        by_rows=True,
        per_batch=loader.batch_size,
        length=len(loader) * loader.batch_size,
        drop_last=True,
        sharded=sharded,
        global_batch=batching.global_rows(original.batch_size, sharded),
        own_rows=own_rows,
    )


class _WatchedExamples(list[InputExample]):
    """Ends `NoDuplicatesDataLoader`'s search for a row that fits the batch, which never ends if there is none."""

    def __init__(self, examples: list[InputExample], batch_size: int) -> None:
        super().__init__(examples)
        self._batch_size = batch_size
        self._reads = 0

    def __getitem__(self, index: Any) -> InputExample:
        self._reads += 1
        if self._reads > 8 * len(self):  # two rounds and their shuffles take 6 reads a row
            raise ValueError(
                f"NoDuplicatesDataLoader cannot fill a global batch of {self._batch_size} rows that share no text: "
                "the data has too few distinct rows. Use a smaller batch."
            )
        return super().__getitem__(index)

    def finish_batch(self, batch: list[InputExample]) -> list[InputExample]:
        """Count the reads anew for the next batch. The loader calls this as its `collate_fn`."""
        self._reads = 0
        return batch


def _open_torch_loader(original: DataLoader | DataLoaderAdapter, batching: Batching) -> OpenedLoader:
    """Open a copy of a `DataLoader`, which Accelerate may have prepared."""
    if isinstance(original, DataLoaderAdapter):
        batching = replace(batching, split_batches=_splits_batches(original))
    loader = _copy_without_sharding(original)
    forget_workers(loader)
    loader.collate_fn = collate_unchanged
    loader.pin_memory = False
    sharded = _is_sharded(loader)
    batch_sampler = loader.batch_sampler
    if type(batch_sampler) is BatchSampler and type(loader).__iter__ is DataLoader.__iter__:
        return _open_by_rows(loader, batch_sampler, batching, sharded)
    if batching.scales_samplers and _scale_batch_sampler(loader, batching.factor_read(sharded)):
        batching = replace(batching, split_batches=True)
    return _open_by_batches(loader, batching, sharded)


def _open_by_rows(loader: DataLoader, batch_sampler: BatchSampler, batching: Batching, sharded: bool) -> OpenedLoader:
    """Open a `DataLoader` whose batches are only consecutive runs of what its sampler or stream gives."""
    is_stream = isinstance(loader.dataset, IterableDataset)
    length = length_of(loader.dataset if is_stream else batch_sampler.sampler)
    own_rows = None
    dataset: object = loader.dataset
    if (type(dataset) is list or type(dataset) is tuple) and type(batch_sampler.sampler) in _BLIND_SAMPLERS:
        own_rows = list(dataset)
        vars(loader)["dataset"] = own_rows  # DataLoader refuses the assignment
    return OpenedLoader(
        loader,
        by_rows=True,
        per_batch=batch_sampler.batch_size * batching.factor_read(sharded),
        length=length,
        drop_last=batch_sampler.drop_last,
        sharded=sharded,
        global_batch=batching.global_rows(batch_sampler.batch_size, sharded),
        own_rows=own_rows,
    )


def _scale_batch_sampler(loader: DataLoader, factor: int) -> bool:
    """Make the loader's batches `factor` times as large if its batch sampler allows that. Return whether it did."""
    if factor <= 1:
        return False
    scaled = GlobalBatchSampler(_batch_sampler_of(loader), factor)
    if not scaled.is_obeyed(loader.dataset):
        return False
    attributes = vars(loader)  # DataLoader refuses these assignments
    attributes["batch_sampler"] = scaled
    if loader.batch_size:
        attributes["batch_size"] = scaled.batch_size
    return True


def _splits_batches(prepared: DataLoaderAdapter) -> bool:
    """Whether the Accelerator that prepared this loader has `split_batches`."""
    return any(part.split_batches for part in _parts_of(prepared) if isinstance(part, _ACCELERATE_SHARDS))


def _copy_without_sharding(original: DataLoader | DataLoaderAdapter) -> DataLoader:
    """Return a copy of the loader without torch's and Accelerate's sharding.

    Both repeat rows to even out the ranks, and both lose rows unless all ranks hold the data in the same order.
    Read whole by the main process, the loader gives the same global batches without either fault.
    """
    loader: Any = original.base_dataloader if isinstance(original, DataLoaderAdapter) else original
    dataset = loader.dataset
    if isinstance(dataset, IterableDatasetShard):
        return rebuild_dataloader(loader, dataset.dataset, batch_size=dataset.batch_size, drop_last=dataset.drop_last)
    batch_sampler = loader.batch_sampler
    if isinstance(batch_sampler, BatchSamplerShard):
        batch_sampler = batch_sampler.batch_sampler
    if type(batch_sampler) is BatchSampler and type(batch_sampler.sampler) is DistributedSampler:
        sampler = _for_one_process(batch_sampler.sampler, len(dataset))
        batch_sampler = BatchSampler(sampler, batch_sampler.batch_size, batch_sampler.drop_last)
    if batch_sampler is loader.batch_sampler or getattr(loader, "sharded", False):
        return copy.copy(loader)
    return rebuild_dataloader(loader, dataset, batch_sampler=batch_sampler)


def _for_one_process(original: DistributedSampler, row_count: int) -> DistributedSampler:
    """Return a copy of the sampler that gives all ranks' rows, without those repeated to even out the ranks."""
    sampler = copy.copy(original)
    sampler.total_size = min(sampler.total_size, row_count)
    sampler.num_samples = sampler.total_size
    sampler.num_replicas = 1
    sampler.rank = 0
    return sampler


def rebuild_dataloader(loader: DataLoader, dataset: Dataset, **options: Any) -> DataLoader:
    """Return a new `DataLoader` with this data set and these options, and the workers and generator of `loader`."""
    return DataLoader(
        dataset,
        num_workers=loader.num_workers,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=loader.generator,
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
        **options,
    )
