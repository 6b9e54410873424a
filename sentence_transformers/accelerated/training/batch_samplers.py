"""Asking a batch sampler for global batches, so that what it promises about a batch holds across the ranks."""

from __future__ import annotations

import copy
from typing import Any

from sentence_transformers.base.sampler import DefaultBatchSampler, MultiDatasetDefaultBatchSampler

from .randomness import Stream, capture


def scaled_sampler(sampler: Any, factor: int, dataset: Any) -> Any | None:
    """A copy of the sampler whose batches are `factor` times as large, or None if it cannot be asked for those."""
    size = getattr(sampler, "__dict__", {}).get("batch_size")
    if not isinstance(size, int):
        return None
    scaled = copy.copy(sampler)
    scaled.batch_size = size * factor
    if isinstance(sampler, MultiDatasetDefaultBatchSampler):
        scaled.batch_samplers = [scaled_sampler(each, factor, dataset) for each in sampler.batch_samplers]
        if any(each is None for each in scaled.batch_samplers):
            return None
    is_upstreams = type(sampler).__module__ == DefaultBatchSampler.__module__
    return scaled if is_upstreams or _obeys(scaled, sampler, dataset) else None


def _obeys(scaled: Any, original: Any, dataset: Any) -> bool:
    """Try out a deep copy. A sampler may have planned its batches already, or only report `batch_size`."""
    try:
        with Stream(capture()).active():
            first = next(iter(copy.deepcopy(scaled, {id(dataset): dataset})))
            fewer = not hasattr(scaled, "__len__") or len(scaled) < len(original) or len(original) == 1
        return fewer and len(first) > original.batch_size
    except Exception:  # it is then read as it is, where a real fault shows
        return False
