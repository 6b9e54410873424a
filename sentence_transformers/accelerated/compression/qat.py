"""Quantization-aware training (QAT): `fake_quantize`."""

from __future__ import annotations

from pathlib import Path

import torch
from safetensors import safe_open
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Transformer
from torch import nn

from ..modeling.fake_quant import Int8Embedding, Int8Linear
from ..utils.checks import check_is_model, class_path
from ..utils.logging import logger

VERSION = 1  # of the saved scales


def fake_quantize(model: SentenceTransformer) -> SentenceTransformer:
    """Prepare the model, in place, for quantization-aware training (QAT) that matches its int8 export. Return it.

    The new parameters end in `_scale`. A model that was saved in this state and loaded again gets its scales back.
    """
    check_is_model("fake_quantize", model)
    if not isinstance(model[0], Transformer):
        raise ValueError(f"fake_quantize needs a model that begins with a Transformer, not {type(model[0]).__name__}.")
    network = model[0].model
    layers = {name: m for name, m in network.named_modules() if isinstance(m, nn.Linear) and "pooler" not in name}
    if not layers:
        raise ValueError(f"fake_quantize works on torch.nn.Linear layers, and a {type(network).__name__} has none.")
    for name, layer in layers.items():
        if type(layer) not in (nn.Linear, Int8Linear):
            raise ValueError(f"{name} is a {class_path(layer)}, not a plain torch.nn.Linear. Load it unquantized.")
    if not isinstance(model, SentenceTransformer):
        logger.warning(f"export_onnx is for SentenceTransformer models, so this {type(model).__name__} has no export.")
    if (stored := getattr(network.config, "int8_scales", None)) and stored["version"] > VERSION:
        raise ValueError(f"The model's int8 scales have format {stored['version']}. Upgrade this package.")
    new = {name: layer for name, layer in layers.items() if type(layer) is nn.Linear}
    for layer in new.values():
        layer.__class__ = Int8Linear
        layer.weight_scale = nn.Parameter(layer.weight.new_zeros(layer.out_features))
        layer.input_scale = nn.Parameter(layer.weight.new_zeros(1))
    if type(table := network.get_input_embeddings()) is nn.Embedding:
        table.__class__ = Int8Embedding
    if stored and new:
        files = Path(network.name_or_path).glob("model*.safetensors")
        if sum(_restore_scales(new, path) for path in files) < len(new):
            logger.warning("The model's int8 scales start anew: its weights have changed, or it is no local folder.")
    network.config.int8_scales = {"version": VERSION}
    return model


@torch.no_grad()
def _restore_scales(layers: dict[str, nn.Linear], path: Path) -> int:
    count = 0
    with safe_open(path, "pt") as file:
        stored = set(file.keys())
        for name, layer in layers.items():
            keys = [f"{name}.{part}" for part in ("weight", "weight_scale", "input_scale")]
            if stored.issuperset(keys) and torch.equal(file.get_tensor(keys[0]).to(layer.weight), layer.weight):
                for part in ("weight_scale", "input_scale"):
                    layer.get_parameter(part).copy_(file.get_tensor(f"{name}.{part}"))
                count += 1
    return count
