"""Asking the user's batch sampler for global batches, and finding out how a sampler behaves without disturbing it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, TypeVar

from sentence_transformers.base.sampler import DefaultBatchSampler, MultiDatasetDefaultBatchSampler
from torch.utils.data import BatchSampler

from ...utils.checks import length_of
from ...utils.rng import RandomStream, capture_state

T = TypeVar("T")


class GlobalBatchSampler:
    """Asks the user's batch sampler for batches `factor` times as large, so that its promise holds across the ranks.

    The sampler has the larger `batch_size` only while its own code runs. All its other state stays the user's.
    """

    def __init__(self, users_sampler: BatchSampler, factor: int) -> None:
        self.users_sampler = users_sampler
        self._factor = factor

    def __getattr__(self, name: str) -> Any:
        # `copy.deepcopy` looks up attributes before the copy has any, and `self.users_sampler` would then recurse.
        return getattr(vars(self).get("users_sampler"), name)

    @property
    def batch_size(self) -> int:
        return self.users_sampler.batch_size * self._factor

    def __len__(self) -> int:
        with self._scaled_batch_size():
            return len(self.users_sampler)

    def __iter__(self) -> Iterator[list[int]]:
        with self._scaled_batch_size():
            batches = iter(self.users_sampler)
        return self._draw_scaled(batches)

    def _draw_scaled(self, batches: Iterator[list[int]]) -> Iterator[list[int]]:
        while True:
            with self._scaled_batch_size():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    @contextmanager
    def _scaled_batch_size(self) -> Iterator[None]:
        samplers = _with_nested_samplers(self.users_sampler)
        for sampler in samplers:
            sampler.batch_size *= self._factor
        try:
            yield
        finally:
            for sampler in samplers:
                sampler.batch_size //= self._factor

    def is_obeyed(self, dataset: object) -> bool:
        """Test whether the sampler follows a new `batch_size`. It may only report one, or have planned its batches."""
        attributes = getattr(self.users_sampler, "__dict__", {})
        if not isinstance(attributes.get("batch_size"), int):
            return False
        if is_upstream_sampler(self.users_sampler):
            return True
        first_size = _measure_copy(self, dataset, lambda batches: len(next(batches)))
        if not first_size or first_size <= self.users_sampler.batch_size:
            return False
        own_length = length_of(self.users_sampler)
        if own_length is None or own_length == 1:
            return True
        scaled_length = length_of(self) or 0
        return scaled_length < own_length


def is_upstream_sampler(sampler: BatchSampler) -> bool:
    """Whether a batch sampler, and each within it, is one of upstream's classes."""
    upstream_module = DefaultBatchSampler.__module__
    return all(type(each).__module__ == upstream_module for each in _with_nested_samplers(sampler))


def is_finite_sampler(sampler: BatchSampler | GlobalBatchSampler, dataset: Sized) -> bool:
    """Whether a batch sampler ends within twice the data set's rows. No row is loaded to find out."""
    users_sampler = sampler.users_sampler if isinstance(sampler, GlobalBatchSampler) else sampler
    if is_upstream_sampler(users_sampler):
        return True

    def ends_in_time(batches: Iterator[list[int]]) -> bool:
        rows = 0
        for batch in batches:
            rows += len(batch)
            if rows > 2 * len(dataset):
                return False
        return True

    return bool(_measure_copy(sampler, dataset, ends_in_time))


def _with_nested_samplers(sampler: BatchSampler) -> list[BatchSampler]:
    """Return the sampler and those that it holds for several data sets, each once."""
    nested = sampler.batch_samplers if isinstance(sampler, MultiDatasetDefaultBatchSampler) else []
    by_id = {id(each): each for each in (sampler, *nested)}
    return list(by_id.values())


def _measure_copy(
    sampler: BatchSampler | GlobalBatchSampler, dataset: object, measure: Callable[[Iterator[list[int]]], T]
) -> T | None:
    """Measure the batches of a deep copy, so that neither the sampler's state nor the random state moves."""
    not_copied = {id(dataset): dataset}
    try:
        with RandomStream(capture_state()).active():
            return measure(iter(copy.deepcopy(sampler, not_copied)))
    except Exception:  # the sampler is then read as it is, where a real fault shows
        return None
