"""Turning a network's layers into fake-quantized ones, with the scales that its saved weights hold."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open
from torch import nn

from ..utils.checks import class_path
from ..utils.compat import commit_hash
from .fake_quant import Int8Embedding, Int8Linear

VERSION = 1  # of the saved scales


def was_trained_for_int8(network: Any) -> bool:
    return bool(getattr(network.config, "int8_scales", None))


def add_fake_quantization(network: Any) -> bool:
    """Change the layers in place. Return False if the network was saved with scales and its files cannot be found.

    A layer whose weights have changed since they were saved starts with new scales, as its old ones no longer fit.
    """
    layers = {name: m for name, m in network.named_modules() if isinstance(m, nn.Linear) and "pooler" not in name}
    if not layers:
        raise ValueError(f"fake_quantize works on torch.nn.Linear layers, and a {type(network).__name__} has none.")
    for name, layer in layers.items():
        if type(layer) not in (nn.Linear, Int8Linear):
            raise ValueError(f"{name} is a {class_path(layer)}, not a plain torch.nn.Linear. Load it unquantized.")
    was_saved = was_trained_for_int8(network)
    if was_saved and (version := network.config.int8_scales["version"]) > VERSION:
        raise ValueError(f"The model's int8 scales have format {version}. Upgrade this package.")
    new = {name: layer for name, layer in layers.items() if type(layer) is nn.Linear}
    for layer in new.values():
        dtype = torch.promote_types(layer.weight.dtype, torch.float32)  # half precision would round what was learned
        layer.__class__ = Int8Linear
        layer.weight_scale = nn.Parameter(torch.zeros(layer.out_features, dtype=dtype, device=layer.weight.device))
        layer.input_scale = nn.Parameter(torch.zeros(1, dtype=dtype, device=layer.weight.device))
    if type(table := network.get_input_embeddings()) is nn.Embedding:
        table.__class__ = Int8Embedding
    network.config.int8_scales = {"version": VERSION}
    if not (was_saved and new):
        return True
    files = _weight_files(network)
    for path in files:
        _restore_scales(new, path)
    return bool(files)


def _weight_files(network: Any) -> list[Path]:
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
        stored = set(file.keys())
        for name, layer in layers.items():
            keys = [f"{name}.{part}" for part in ("weight", "weight_scale", "input_scale")]
            if stored.issuperset(keys) and torch.equal(file.get_tensor(keys[0]).to(layer.weight), layer.weight):
                for part in ("weight_scale", "input_scale"):
                    layer.get_parameter(part).copy_(file.get_tensor(f"{name}.{part}"))
