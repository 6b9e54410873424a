"""Records by which stored work is known to be a model's: its fingerprint, its options and its result for a probe."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from ..encoding.call import Call
from ..encoding.encoder import Runtime
from ..encoding.engines.pool import in_process
from ..encoding.npy.record import Record


def record_of(call: Call) -> dict[str, Any]:
    """Describe a call's model and options in JSON values."""
    return asdict(Record.of(call, in_process(call.model, Runtime()), iter(())))


def differences(stored: dict[str, Any], now: dict[str, Any], model: Any) -> list[str]:
    return Record(**stored).differences(Record(**now), model)
