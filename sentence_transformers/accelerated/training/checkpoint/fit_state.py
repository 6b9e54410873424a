"""The state file of one of `fit`'s checkpoints: what it holds, and how earlier versions of it are converted."""

from __future__ import annotations

from typing import Any, TypedDict

from ...utils.stored_format import Content, StoredFormat
from ..backends.base import BackendState, WeightCopies

# The key under "parts" of each of the training loop's `ResumableParts`.
PART_KEYS = {
    "scheduler": "course",
    "updater": "updater",
    "rollback": "rollback",
    "evaluation": "evaluation",
    "metrics": "meter",
    "metrics_logger": "journal",
}


class ParameterNames(TypedDict):
    trained: list[str]  # at any time so far
    requiring_gradients: list[str]  # now


class _RequiredState(TypedDict):
    identity: dict[str, object]  # what must not differ at a resume, under the words of the error message
    pretrained: str | None  # a hash of the weights that the run began with
    first_settings: dict[str, object] | None  # the model's, when the run began
    uses_saved_prompts: bool
    fingerprint: dict[str, object] | None  # the model's, at the checkpoint
    scales_samplers: bool
    parameters: ParameterNames | None
    parts: dict[str, Any]  # each part's `state_dict`
    backend: BackendState
    rollback_copies: dict[str, WeightCopies]


class FitState(_RequiredState, total=False):
    """What `fit` needs to resume, beside the model's own files."""

    best_weights: WeightCopies  # for early stopping
    origin: str  # formats 1 and 2: a hash of the first parameter
    trained_origin: str | None  # format 2: a hash of the backbone's trained parameters


def find_missing_keys(state: Content) -> list[str]:
    missing = [key for key in _RequiredState.__annotations__ if key not in state]
    parts = state.get("parts", {})
    return missing + [f"parts/{key}" for key in PART_KEYS.values() if key not in parts]


def _from_version_1(state: Content) -> Content:
    """Add defaults for the keys that all checkpoints of version 1 lack, or only its early ones."""
    identity: Content = {"order or names of objectives": [], "prompts": [], "teacher": [], "mining corpus": []}
    identity.update(state.get("identity", {}))
    no_work = {"rows": 0.0, "tokens": 0.0, "seconds": 0.0}
    parts = {"meter": {"window": [{}, {}, [], no_work, {}]}, "journal": {"path": None, "lines": 0}}
    parts.update(state.get("parts", {}))
    defaults = {"trained_origin": None, "fingerprint": None, "parameters": None, "scales_samplers": False}
    return {**defaults, **state, "identity": identity, "parts": parts}


def _from_version_2(state: Content) -> Content:
    """Have the run go on as it began: without the prompts that the model has saved."""
    return {**state, "pretrained": None, "first_settings": None, "uses_saved_prompts": False}


CHECKPOINT_FORMAT = StoredFormat("checkpoint", version=3, migrations={1: _from_version_1, 2: _from_version_2})
