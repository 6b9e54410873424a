"""Passing on what an evaluator or a callback changes in the model or a loss. They run on the main process alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..utils.fingerprint import hooks_digest
from ..utils.hashing import digest_tensors
from ..utils.logging import logger
from .backends.base import Backend
from .model_sync import Key, copy_settings_from_main, setting_digests
from .weights import Weights


class _Snapshot(NamedTuple):
    tensors: str
    settings: dict[Key, str]
    requiring_gradients: list[str]
    hooks: str

    @classmethod
    def of(cls, weights: Weights) -> _Snapshot:
        root = weights.root
        tensors = digest_tensors([*root.parameters(), *weights.buffers().values()])
        return cls(tensors, setting_digests(root), weights.requiring_gradients(), hooks_digest(root))


@contextmanager
def sharing_changes(backend: Backend) -> Iterator[None]:
    """After the block, every rank and the back end's own copy of the model have what the main process changed in it."""
    weights, group = backend.weights, backend.group
    if group.size == 1 and backend.working(weights.root) is weights.root:
        yield
        return
    before = group.broadcast_object(lambda: _Snapshot.of(weights))
    yield
    after = group.broadcast_object(lambda: _Snapshot.of(weights))
    if after == before:
        return
    if after.hooks != before.hooks and group.is_main:
        logger.warning(
            "The evaluator or the callback changed the model's hooks, which only the main process gets. If they alter "
            "its output, register them on every rank before fit."
        )
    changed = [key for key, digest in after.settings.items() if before.settings.get(key) != digest]
    weights.require_gradients(after.requiring_gradients)
    copy_settings_from_main(weights.root, changed, group)
    if after.tensors != before.tensors:
        weights.copy_from_main(group)
    backend.follow_the_model(changed, weights_changed=after.tensors != before.tensors)
