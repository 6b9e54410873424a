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
    if after.hooks != before.hooks:
        _warn_of("changed the model's hooks", backend)
    changed = [key for key, digest in after.settings.items() if before.settings.get(key) != digest]
    if removed := [key for key in before.settings.keys() - after.settings.keys() if key[:-1] not in changed]:
        _warn_of(f"removed {'.'.join(min(removed))}", backend)
    weights.require_gradients(after.requiring_gradients)
    copy_settings_from_main(weights.root, changed, group)
    if after.tensors != before.tensors:
        weights.copy_from_main(group)
    backend.follow_the_model(changed, weights_changed=after.tensors != before.tensors)


def _warn_of(change: str, backend: Backend) -> None:
    if backend.group.is_main:
        logger.warning(
            f"The evaluator or the callback {change}, which cannot be passed on to other ranks or to a sharded copy. "
            "If that alters the output, do it on every rank before fit."
        )
