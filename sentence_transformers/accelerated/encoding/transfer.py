"""Sending a model to a new interpreter, without moving it and without shared memory."""

from __future__ import annotations

import io
import pickle
from types import SimpleNamespace

import cloudpickle
import torch
from sentence_transformers import SentenceTransformer


def dump_model(model: SentenceTransformer) -> bytes:
    """cloudpickle also carries classes defined in a script or notebook, which the worker cannot import."""
    buffer = io.BytesIO()
    pickler = SimpleNamespace(__name__="cloudpickle", Pickler=cloudpickle.Pickler, dump=cloudpickle.dump)
    torch.save(model, buffer, pickle_module=pickler, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return buffer.getvalue()


def load_model(data: bytes) -> SentenceTransformer:
    """Only for what the parent process sent over its private channel."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
