"""The Trainer's loader: the batches of one process with the global batch size, the same on every rank."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from sentence_transformers.base.data_collator import DEFAULT_LABEL_COLUMNS
from sentence_transformers.base.sampler import DefaultBatchSampler
from torch.utils.data import ConcatDataset, DataLoader

from ...data.arrow import has_transform, is_dataset, is_same_on_all_ranks, row_costs
from ...data.batches import GlobalBatch, HeldBatch, IndexedBatch, linked
from ...data.rank_data import check_datasets, divided_data_error
from ...data.row_hashes import dataset_digest
from ...data.sources import is_upstreams, raw, rebuilt
from ...digests import digest_items
from ...distributed.process_group import ProcessGroup
from ...modeling.tokenizing.batch import has_plain_preprocessing
from ...utils import rng
from ...utils.checks import length_of
from ...utils.compat import is_split_by_node
from ...utils.logging import logger
from ...utils.model_settings import is_from_library
from ..step.local_batch import longest_text
from . import list_columns as lists
from .stream_checks import ColumnIds, chained, column_ids, gives_other_rows, is_divided

BATCH = "global_batch"  # the one key of what the loader yields
Record = dict[str, Any]
_LOADER_ATTRIBUTES = ("batch_size", "collate_fn", "drop_last", "generator", "num_workers", "pin_memory", "sampler")


class CollatedBatch(HeldBatch):
    """A global batch that the main process has put through a user's collator, which may draw or combine rows."""

    def __init__(self, size: int, inputs: Record, ids: ColumnIds | None = None) -> None:
        super().__init__([])
        self.runs, self.inputs, self.column_ids = [size], inputs, ids or {}


class GlobalBatchLoader:
    """Follows the DataLoader that stock would build for one process.

    Each rank reads its own rows of a `Dataset`. The main process reads for all where rows cannot be read twice with
    the same result: from a stream, through a transform, with a user's sampler or collator, or if the data differs.
    """

    def __init__(
        self,
        build: Callable[[], DataLoader[Any]],
        accelerator: Accelerator,
        model: Any,
        group: ProcessGroup,
        *,
        trains: bool,
        at_random: bool,
        yields_inputs: bool = False,
    ) -> None:
        """Build the loader on all ranks together.

        Args:
            at_random: The script has drawn from a generator that differs between the ranks.
            yields_inputs: The training loop gets collated global batches, for a subclass that reads them.
        """
        self.build_stocks, loader = build, build()
        self._begins_epoch = self.serves_the_loop = False
        self.dataset: Any = loader.dataset
        if is_split_by_node(self.dataset):
            raise ValueError("The Trainer divides each batch among the ranks. Remove split_dataset_by_node.")
        self._group, self._longest, collator = group, longest_text(model), loader.collate_fn
        self.yields_inputs, self._trains, self._collator = yields_inputs, trains, collator
        self._title = "train_dataset" if trains else "eval_dataset"
        self._collates = yields_inputs or not tokenises_plainly(collator)
        loader.collate_fn = partial(_collated, partial(lists.collate, collator, model)) if self._collates else raw
        loader.pin_memory = False
        config = accelerator.dataloader_config
        seed = group.broadcast_object(lambda: torch.initial_seed() if config.data_seed is None else config.data_seed)
        self._prepared = prepare_data_loader(
            loader, num_processes=1, process_index=0, use_seedable_sampler=config.use_seedable_sampler, data_seed=seed
        )
        self._loader = self._prepared.base_dataloader  # which does not read ahead, so that a checkpoint falls between
        self.batch_sampler = self._loader.batch_sampler
        self.is_stream = is_dataset(self.dataset, "IterableDataset")
        self._parts: Any = self.dataset.datasets if isinstance(self.dataset, ConcatDataset) else [self.dataset]
        self._length = group.broadcast_object(partial(length_of, self._loader))
        self._is_same_data = self.is_stream or is_same_on_all_ranks(self._parts, group)
        if not self._is_same_data:
            check_datasets(self._parts, self._title, trains, at_random, group)
        self._costs = self._costs_if_read_by_all()
        self._at_random = at_random
        self._compares_stream = self.is_stream and group.size > 1 and (trains or not at_random)
        self._epoch = self._epochs_before = self._taken = self._to_skip = 0
        self._at_start = self._random_state()
        self._resumed: dict[str, Any] | None = None
        self._before_first_batch: dict[str, Any] | None = None  # the position of a resumed pass, until it moves on
        self._taken_ids: ColumnIds = {}  # of a stream's rows in this pass
        self._exhausted = self._pass_ended = self._epoch_ended = False

    def __getattr__(self, name: str) -> Any:
        """Give callbacks and subclasses a DataLoader's other attributes."""
        if name not in _LOADER_ATTRIBUTES:
            raise AttributeError(name)
        return self._collator if name == "collate_fn" else getattr(self._loader, name)

    @cached_property
    def _digest(self) -> str | None:
        """A hash of the rows of a `Dataset`."""
        if self.is_stream:
            return None
        return digest_items(dataset_digest(part, part.column_names) for part in self._parts)

    def _costs_if_read_by_all(self) -> np.ndarray | None:
        group = self._group
        plain = not (self.is_stream or self._collates or self._has_transform()) and is_upstreams(self.batch_sampler)
        seed = getattr(self.batch_sampler, "seed", None) if plain else None
        if set(group.all_gather_object(seed)) != {seed} or seed is None:
            return None
        if not self._is_same_data:
            if group.is_main:
                logger.warning(
                    "The ranks hold different data, so the main process reads its own for all, which is slower. Give "
                    "every rank the whole data set, and seed whatever shuffles or samples it."
                )
            return None
        longest = group.broadcast_object(lambda: self._longest)
        texts = ([name for name in part.column_names if name not in DEFAULT_LABEL_COLUMNS] for part in self._parts)
        return np.concatenate([row_costs(part, names, longest) for part, names in zip(self._parts, texts)])

    def _has_transform(self) -> bool:
        return any(map(has_transform, self._parts))

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("A stream has no length.")
        return self._length

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._begins_epoch = epoch + self._epochs_before, True
        self._prepared.set_epoch(self._epoch)

    def skipping(self, count: int) -> GlobalBatchLoader:
        """Begin the next pass after so many batches, unless a checkpoint has given a stream's true position."""
        if not (self.is_stream and self._resumed):
            self._to_skip = count
        return self

    def __iter__(self) -> Iterator[Record]:
        """Serve the training loop, which has just set the epoch. A callback gets stock's batches, on any rank alone."""
        for_loop, self._begins_epoch = self._begins_epoch, False
        self.serves_the_loop |= for_loop
        return self.on_all_ranks() if for_loop else iter(self.build_stocks())

    def on_all_ranks(self) -> Iterator[Record]:
        """Begin a pass. All ranks call this together."""
        skip, resumed, self._to_skip, self._resumed = self._to_skip, self._resumed, 0, None
        if resumed:
            self._restore(resumed["at_start" if skip else "now"])
        self._taken, self._taken_ids, self._at_start = skip, {}, self._random_state()
        self._exhausted = self._pass_ended = self._epoch_ended = False
        self._before_first_batch = resumed if skip else None
        return self._batches(skip, resumed if skip else None)

    def _batches(self, skip: int, resumed: dict[str, Any] | None) -> Iterator[Record]:
        # A callback may have set a transform since the last epoch.
        by_all = self._costs is not None and not any(self._group.all_gather_object(self._has_transform()))
        for batch in (self._by_index if by_all else self._from_main)(skip, partial(self._after_skipping, resumed)):
            self._taken += 1
            self._before_first_batch = None
            yield dict(batch.inputs) if self.yields_inputs and isinstance(batch, CollatedBatch) else {BATCH: batch}
        self._before_first_batch = None
        if resumed and resumed["epoch_ended"] and self._taken == skip:
            # The stream ends just where the run stopped, and that epoch's end has been handled.
            rng.restore(resumed["now"]["global"])
            self._epochs_before += 1
            self._epoch += 1
            self._prepared.set_epoch(self._epoch)
            yield from self.on_all_ranks()
        self._exhausted = True

    def _after_skipping(self, resumed: dict[str, Any] | None) -> None:
        if resumed is None:
            return
        then = resumed["taken_rows"]
        if self.is_stream and then is not None and gives_other_rows(self.dataset, then, self._taken_ids):
            raise _other_rows_error()
        rng.restore(resumed["now"]["global"])

    def end_epoch(self, stopped: bool) -> None:
        """Note that the callbacks have seen the epoch's end. One of them may have `stopped` it early."""
        self._epoch_ended = self.is_stream
        self._pass_ended = self.is_stream and (self._exhausted or stopped)

    def _indices(self, skip: int, after_skipping: Callable[[], None]) -> Iterator[list[int]]:
        batches = iter(self.batch_sampler)
        deque(islice(batches, skip), maxlen=0)
        after_skipping()
        yield from batches

    def _by_index(self, skip: int, after_skipping: Callable[[], None]) -> Iterator[GlobalBatch]:
        assert self._costs is not None
        batches = self._indices(skip, after_skipping)
        return linked(IndexedBatch(np.array(indices), self._read, self._costs) for indices in batches)

    def _read(self, indices: list[int]) -> list[Record]:
        """Read rows, which upstream's samplers take from one data set."""
        starts = [0, *getattr(self.dataset, "cumulative_sizes", ())]
        part = bisect_right(starts, indices[0]) - 1
        return self._parts[part].__getitems__([index - starts[part] for index in indices])

    def _from_main(self, skip: int, after_skipping: Callable[[], None]) -> Iterator[GlobalBatch]:
        batches = self._read_for_all(skip, after_skipping)
        while (batch := self._group.broadcast_object(lambda: next(batches, None))) is not None:
            if self._compares_stream and not skip:
                self._compare_streams(batch)
            yield batch if self._collates else HeldBatch([batch], _texts_of)

    def _compare_streams(self, first_batch: Any) -> None:
        self._compares_stream = False
        start = self._group.broadcast_object(lambda: self._at_start["global"])
        if is_divided(self.dataset, _column_ids(first_batch), len(first_batch), start, self._at_random, self._group):
            raise divided_data_error(self._title)

    def _hashing(self, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            self._taken_ids = chained(self._taken_ids, _column_ids(batch))
            yield batch

    def _read_for_all(self, skip: int, after_skipping: Callable[[], None]) -> Iterator[Any]:
        samplers = getattr(self.batch_sampler, "batch_samplers", [self.batch_sampler])
        looks_at_rows = any(type(each) is not DefaultBatchSampler for each in samplers)
        if self.is_stream or not skip or (looks_at_rows and self._has_transform()):  # it sees what that draws
            batches: Iterator[Any] = iter(self._loader)
            batches = self._hashing(batches) if self.is_stream else batches
            deque(islice(batches, skip), maxlen=0)
            after_skipping()
        else:
            sampler, collate = self._indices(skip, after_skipping), self._loader.collate_fn
            batches = iter(rebuilt(self._loader, self.dataset, batch_sampler=sampler, collate_fn=collate))
        for number, batch in enumerate(batches, skip + 1):
            # Stock reads one batch ahead, which after the last one lets the sampler make its final draws.
            yield from [batch, *islice(batches, number == self._length)]

    def _random_state(self) -> dict[str, Any]:
        generator = getattr(self.batch_sampler, "generator", None)
        own = generator.get_state() if isinstance(generator, torch.Generator) else None
        return {"global": rng.capture(), "sampler": own}

    def _restore(self, state: dict[str, Any]) -> None:
        rng.restore(state["global"])
        if state["sampler"] is not None and getattr(self.batch_sampler, "generator", None) is not None:
            self.batch_sampler.generator.set_state(state["sampler"])

    def position(self) -> dict[str, Any]:
        """Return the place in the data. Only the main process's is complete."""
        return self._before_first_batch or {
            "epoch": self._epoch,
            "taken": self._taken,
            "taken_rows": self._taken_ids,
            "at_start": self._at_start,
            "now": self._random_state(),
            "epoch_ended": self._epoch_ended,
            "pass_ended": self._pass_ended,
        }

    def state_dict(self, position: dict[str, Any]) -> dict[str, Any]:
        return self._group.broadcast_object(lambda: position | {"rows": self._digest})

    def load_state_dict(self, state: dict[str, Any], saves_at_epoch_end: bool) -> None:
        format1 = {"rows": None, "taken_rows": None, "pass_ended": False}
        state = format1 | {"epoch_ended": self.is_stream and saves_at_epoch_end} | state
        if state["rows"] is not None and self._group.broadcast_object(lambda: self._digest) != state["rows"]:
            raise _other_rows_error()
        self._resumed = state
        if self.is_stream:  # the Trainer takes all steps for one epoch, also if the stream has begun anew
            self._epochs_before = state["epoch"] + 1 if state["pass_ended"] else state["epoch"]
            self._to_skip = 0 if state["pass_ended"] else state["taken"]


def tokenises_plainly(collator: Any) -> bool:
    """Whether this is upstream's collator, on the libraries' own `preprocess` of a model."""
    preprocess = getattr(collator, "preprocess_fn", None)
    model = getattr(preprocess, "__self__", None)
    is_models = isinstance(model, torch.nn.Sequential) and preprocess == getattr(model, "preprocess", None)
    return is_from_library(type(collator)) and is_models and has_plain_preprocessing(model)


def _collated(collator: Callable[[list[Record]], Record], rows: list[Record]) -> CollatedBatch:
    ids = column_ids(rows)  # before the collator may change the rows
    return CollatedBatch(len(rows), dict(collator(rows)), ids)


def _column_ids(batch: Any) -> ColumnIds:
    return batch.column_ids if isinstance(batch, CollatedBatch) else column_ids(batch)


def _other_rows_error() -> ValueError:
    return ValueError(
        "Cannot resume: train_dataset gives other rows than before the checkpoint, or the same in another order. "
        "Restore the data, and seed whatever shuffles or draws it. To go on regardless, pass ignore_data_skip=True."
    )


def _texts_of(record: Record) -> list[str]:
    return [value if isinstance(value, str) else "" for value in record.values()]
