"""Records that tie stored work to a model: its fingerprint, its options and its output for a probe text."""

from __future__ import annotations

from dataclasses import asdict

from sentence_transformers import CrossEncoder, SentenceTransformer

from ..encoding.call import Call
from ..encoding.engines.local import in_process
from ..encoding.npy.record import Record
from ..encoding.runtime import Runtime
from ..utils.stored_format import Content


def record_model(call: Call) -> Content:
    """Describe a call's model and options in JSON values."""
    engine = in_process(call.model, Runtime())
    return asdict(Record.of(call, engine, iter(())))


def compare_records(stored: Content, current: Content, model: SentenceTransformer | CrossEncoder) -> list[str]:
    """List how `model`, whose record is `current`, differs from the model of a stored record."""
    return Record(**stored).differences(Record(**current), model)
