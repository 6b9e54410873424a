"""Turning a network's layers into fake-quantized ones, with the scales that its saved weights hold."""

from __future__ import annotations

from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel

from ..utils.checks import class_path
from ..utils.compat.hf_transformers import commit_hash
from ..utils.stored_format import StoredFormat
from .fake_quant import Int8Embedding, Int8Linear

_FORMAT = StoredFormat("int8 scales", version=1)
_SCALE_NAMES = ("weight_scale", "input_scale")


def was_trained_for_int8(network: PreTrainedModel) -> bool:
    """Whether the network is fake-quantized, or was so when it was saved."""
    return bool(getattr(network.config, "int8_scales", None))


def add_fake_quantization(network: PreTrainedModel) -> bool:
    """Change the layers in place. Return False if the network was saved with scales and its files cannot be found.

    A layer whose weights have changed since they were saved starts with new scales, as its old ones no longer fit.
    """
    layers = _quantizable_layers(network)
    has_saved_scales = was_trained_for_int8(network)
    if has_saved_scales:
        _FORMAT.check_version(network.config.int8_scales["version"], "The model's int8_scales entry")

    new_layers = {name: layer for name, layer in layers.items() if type(layer) is nn.Linear}
    for layer in new_layers.values():
        _convert_linear(layer)
    word_table = network.get_input_embeddings()
    if type(word_table) is nn.Embedding:
        word_table.__class__ = Int8Embedding
    network.config.int8_scales = {"version": _FORMAT.version}

    if not has_saved_scales or not new_layers:
        return True
    files = _weight_files(network)
    for path in files:
        _restore_scales(new_layers, path)
    return bool(files)


def _quantizable_layers(network: PreTrainedModel) -> dict[str, nn.Linear]:
    """Return the linear layers outside the pooler by name, and refuse a network in which one cannot be quantized."""
    layers = {}
    for name, module in network.named_modules():
        if not isinstance(module, nn.Linear) or "pooler" in name:
            continue
        if type(module) not in (nn.Linear, Int8Linear):
            raise ValueError(f"{name} is a {class_path(module)}, not torch's own nn.Linear. Load it unquantized.")
        layers[name] = module
    if not layers:
        raise ValueError(f"fake_quantize works on torch.nn.Linear layers, and a {type(network).__name__} has none.")
    return layers


def _convert_linear(layer: nn.Linear) -> None:
    dtype = torch.promote_types(layer.weight.dtype, torch.float32)  # half precision would round what was learned
    layer.__class__ = Int8Linear
    layer.weight_scale = nn.Parameter(torch.zeros(layer.out_features, dtype=dtype, device=layer.weight.device))
    layer.input_scale = nn.Parameter(torch.zeros(1, dtype=dtype, device=layer.weight.device))


def _weight_files(network: PreTrainedModel) -> list[Path]:
    """Return the files that the network was loaded from, in a local folder or in the hub's cache."""
    folder = Path(network.name_or_path)
    if not folder.is_dir():
        try:
            config = try_to_load_from_cache(network.name_or_path, "config.json", revision=commit_hash(network.config))
        except ValueError:  # the name of a folder that is gone
            return []
        if not isinstance(config, str):
            return []
        folder = Path(config).parent
    return sorted(folder.glob("model*.safetensors"))


@torch.no_grad()
def _restore_scales(layers: dict[str, nn.Linear], path: Path) -> None:
    with safe_open(path, "pt") as file:
        stored_keys = set(file.keys())
        for name, layer in layers.items():
            if not stored_keys.issuperset(f"{name}.{part}" for part in ("weight", *_SCALE_NAMES)):
                continue
            stored_weight = file.get_tensor(f"{name}.weight").to(layer.weight)
            if torch.equal(stored_weight, layer.weight):
                for part in _SCALE_NAMES:
                    layer.get_parameter(part).copy_(file.get_tensor(f"{name}.{part}"))
