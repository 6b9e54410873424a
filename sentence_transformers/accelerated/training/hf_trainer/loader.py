"""The Trainer's loader: the batches of one process with the global batch size, the same on every rank."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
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
from ...data.sources import is_upstreams, raw, rebuilt
from ...distributed.process_group import ProcessGroup
from ...modeling.tokenizing import has_plain_preprocessing
from ...utils import rng
from ...utils.checks import length_of
from ...utils.compat import is_split_by_node
from ...utils.logging import logger
from ...utils.model_settings import is_from_library
from ..local_batch import longest_text
from . import lists

BATCH = "global_batch"  # the one key of what the loader yields
Record = dict[str, Any]


class CollatedBatch(HeldBatch):
    """A global batch that the main process has put through a user's collator, which may draw or combine rows."""

    def __init__(self, size: int, inputs: Record) -> None:
        super().__init__([])
        self.runs, self.inputs = [size], inputs


class GlobalBatchLoader:
    """Follows the DataLoader that stock would build for one process.

    Each rank reads its own rows of a `Dataset`. The main process reads for all where rows cannot be read twice with
    the same result: from a stream, through a transform, with a user's sampler or collator, or if the data differs.
    """

    def __init__(
        self, build: Callable[[], DataLoader[Any]], accelerator: Accelerator, model: Any, group: ProcessGroup
    ) -> None:
        self.build_stocks, loader = build, build()
        self._begins_epoch = False
        self.dataset: Any = loader.dataset
        if is_split_by_node(self.dataset):
            raise ValueError("The Trainer divides each batch among the ranks. Remove split_dataset_by_node.")
        self._group, self._longest, collator = group, longest_text(model), loader.collate_fn
        self._collates = not tokenises_plainly(collator)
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
        self._costs = self._costs_if_read_by_all()
        self._epoch = self._epochs_before = self._taken = self._to_skip = 0
        self._at_start = self._random_state()
        self._resumed: dict[str, Any] | None = None

    def _costs_if_read_by_all(self) -> np.ndarray | None:
        group = self._group
        plain = not (self.is_stream or self._collates or self._has_transform()) and is_upstreams(self.batch_sampler)
        seed = getattr(self.batch_sampler, "seed", None) if plain else None
        if set(group.all_gather_object(seed)) != {seed} or seed is None:
            return None
        if not is_same_on_all_ranks(self._parts, group):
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
        return self.on_all_ranks() if for_loop else iter(self.build_stocks())

    def on_all_ranks(self) -> Iterator[Record]:
        skip, resumed, self._to_skip, self._resumed = self._to_skip, self._resumed, 0, None
        if resumed:
            self._restore(resumed["at_start" if skip else "now"])
        self._taken, self._at_start = skip, self._random_state()
        after_skipping = partial(rng.restore, resumed["now"]["global"]) if resumed and skip else lambda: None
        # A callback may have set a transform since the last epoch.
        by_all = self._costs is not None and not any(self._group.all_gather_object(self._has_transform()))
        for batch in (self._by_index if by_all else self._from_main)(skip, after_skipping):
            self._taken += 1
            yield {BATCH: batch}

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
            yield batch if self._collates else HeldBatch([batch], _texts_of)

    def _read_for_all(self, skip: int, after_skipping: Callable[[], None]) -> Iterator[Any]:
        samplers = getattr(self.batch_sampler, "batch_samplers", [self.batch_sampler])
        looks_at_rows = any(type(each) is not DefaultBatchSampler for each in samplers)
        if self.is_stream or not skip or (looks_at_rows and self._has_transform()):  # it sees what that draws
            batches = iter(self._loader)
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

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "taken": self._taken, "at_start": self._at_start, "now": self._random_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resumed = state
        if self.is_stream:  # the Trainer takes all steps for one epoch, also if the stream has begun anew
            self._epochs_before, self._to_skip = state["epoch"], state["taken"]


def tokenises_plainly(collator: Any) -> bool:
    """Whether this is upstream's collator, on the libraries' own `preprocess` of a model."""
    preprocess = getattr(collator, "preprocess_fn", None)
    model = getattr(preprocess, "__self__", None)
    is_models = isinstance(model, torch.nn.Sequential) and preprocess == getattr(model, "preprocess", None)
    return is_from_library(type(collator)) and is_models and has_plain_preprocessing(model)


def _collated(collator: Callable[[list[Record]], Record], rows: list[Record]) -> CollatedBatch:
    return CollatedBatch(len(rows), dict(collator(rows)))


def _texts_of(record: Record) -> list[str]:
    return [value if isinstance(value, str) else "" for value in record.values()]
