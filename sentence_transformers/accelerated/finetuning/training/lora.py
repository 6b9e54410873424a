"""Training LoRA adapters in place of a transformer's weights, and merging them into those."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ...utils.compat.hf_transformers import forget_adapters


def _find_networks(module: nn.Module) -> list[PreTrainedModel]:
    """Return the outermost transformers models, of which a `Router` may have several."""
    if isinstance(module, PreTrainedModel):
        return [module]
    return list(dict.fromkeys(network for child in module.children() for network in _find_networks(child)))


def check_takes_lora(model: nn.Module) -> None:
    networks = _find_networks(model)
    if not networks:
        raise ValueError("`lora` adapts a transformer's linear layers, and this model has none. Leave it out.")
    if any(getattr(network, "peft_config", None) for network in networks):
        raise ValueError("The model has an adapter already. Leave out `lora` to train that one.")


def unfreeze_adapters(model: nn.Module) -> None:
    """Make the adapter of a saved model trainable, which transformers loads frozen."""
    for network in _find_networks(model):
        if getattr(network, "peft_config", None) and not any(weight.requires_grad for weight in network.parameters()):
            network.set_adapter(network.active_adapters())


@contextmanager
def adapting_with_lora(model: nn.Module, rank: int, seed: int) -> Iterator[None]:
    """Give every linear layer an adapter, and merge it at the end of the block. An error discards the adapters."""
    from peft import LoraConfig

    was_trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    networks = _find_networks(model)
    torch.manual_seed(seed)
    try:
        for network in networks:
            network.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))
        yield
        for network in networks:
            for layer in _find_adapted_layers(network).values():
                layer.merge()
    finally:
        for network in networks:
            for name, layer in _find_adapted_layers(network).items():
                network.set_submodule(name, layer.get_base_layer())
            forget_adapters(network)
        for parameter, requires_grad in was_trainable.items():
            parameter.requires_grad_(requires_grad)


def _find_adapted_layers(network: PreTrainedModel) -> dict[str, Any]:
    from peft.tuners.lora import LoraLayer

    return {name: module for name, module in network.named_modules() if isinstance(module, LoraLayer)}
