"""Records that tie stored work to a model: its fingerprint, its options and its output for a probe text."""

from __future__ import annotations

from dataclasses import asdict

from sentence_transformers import CrossEncoder, SentenceTransformer

from ..encoding.engine_call import EngineCall
from ..encoding.engines.base import create_in_process_engine
from ..encoding.npy.record import EmbeddingRecord
from ..encoding.runtime import Runtime
from ..utils.stored_format import Content


def record_model(call: EngineCall) -> Content:
    """Describe a call's model and options in JSON values."""
    engine = create_in_process_engine(call.model, Runtime())
    return asdict(EmbeddingRecord.of(call, engine, iter(())))


def compare_records(stored: Content, current: Content, model: SentenceTransformer | CrossEncoder) -> list[str]:
    """List how `model`, whose record is `current`, differs from the model of a stored record."""
    return EmbeddingRecord(**stored).differences(EmbeddingRecord(**current), model)
