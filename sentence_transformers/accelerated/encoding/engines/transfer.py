"""Sending a model to a new interpreter, without moving it and without shared memory.

A pickle leaves out what transformers keeps in its own modules. That is sent along, or set up again on arrival.
"""

from __future__ import annotations

import importlib
import io
import pickle
import sys
import threading
import weakref
from types import SimpleNamespace
from typing import Any

import cloudpickle
import torch
from sentence_transformers import SentenceTransformer
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.hub_kernels import is_kernel
from transformers.modeling_flash_attention_utils import lazy_import_flash_attention

from ...utils.compat.hf_transformers import (
    attention_implementation,
    has_hub_kernel,
    is_context_variable,
    load_hub_kernels,
    register_outputs,
    uses_hub_kernels,
    without_hub_kernel,
)
from ...utils.model_settings import is_pool

_INTERFACES = (AttentionInterface, AttentionMaskInterface)


class ModelPickle:
    """A model's pickle, shared by the workers that start together and freed when the last has received it."""

    def __init__(self, model: SentenceTransformer) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._last: weakref.ref[memoryview] | None = None

    def data(self) -> memoryview:
        with self._lock:
            data = None if self._last is None else self._last()
            if data is None:
                data = _dump(self._model)
                self._last = weakref.ref(data)
            return data


class _Pickler(cloudpickle.Pickler):
    """cloudpickle also carries classes defined in a script or notebook, which the worker cannot import."""

    def reducer_override(self, obj: object) -> Any:
        # A hook that is pickled by value brings copies of its globals. These must stay the worker's own.
        if is_context_variable(obj):
            location = _find_global(obj)
            if location is not None:
                return _import_global, location
        if is_pool(obj):  # a model may hold its own
            return type(None), ()
        if isinstance(obj, torch.nn.Module) and has_hub_kernel(obj):
            return without_hub_kernel(obj).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(obj)


def _find_global(obj: object) -> tuple[str, str] | None:
    """Return the module and the name under which a worker can import this very object."""
    for module_name, module in list(sys.modules.items()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is obj and module_name != "__main__":
                return module_name, name
    return None


def _import_global(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


def _networks(model: SentenceTransformer) -> list[PreTrainedModel]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _attention_names(model: SentenceTransformer) -> set[str]:
    names = {attention_implementation(network.config) for network in _networks(model)}
    return {name for name in names if name}


def _dump(model: SentenceTransformer) -> memoryview:
    """Pickle the model, its attention functions from each of `_INTERFACES`, and its networks that use hub kernels."""
    names = [name for name in _attention_names(model) if not is_kernel(name)]
    attention = []
    for interface in _INTERFACES:
        registered = interface()
        attention.append({name: registered[name] for name in names if name in registered})
    kernelized = [network for network in _networks(model) if uses_hub_kernels(network)]
    buffer = io.BytesIO()
    pickler = SimpleNamespace(__name__="cloudpickle", Pickler=_Pickler, dump=cloudpickle.dump)
    try:
        torch.save((model, attention, kernelized), buffer, pickler, pickle.HIGHEST_PROTOCOL)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"The model cannot be sent to a worker: {error}. Remove that attribute or hook before starting the pool."
        ) from error
    return buffer.getbuffer()


def load_model(data: bytes, device: str) -> SentenceTransformer:
    """Rebuild the model on `device`. The data must come from the parent process, over its private channel."""
    model, attention, kernelized = torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
    model.to(device)
    for interface, functions in zip(_INTERFACES, attention):
        for name, function in functions.items():
            interface.register(name, function)
    for name in filter(is_kernel, _attention_names(model)):
        # The parent has loaded this kernel, so the user has allowed it.
        trust = {} if name.startswith("kernels-community/") else {"allow_all_kernels": True}
        lazy_import_flash_attention(name, **trust)
    for network in _networks(model):
        register_outputs(network)
    for network in kernelized:
        load_hub_kernels(network)
    return model
