"""Undoing what transformers does to a model that is loaded while a ZeRO 3 Accelerator exists.

It loads the weights in shards, and with mixed precision it rounds them to half precision.
"""

from __future__ import annotations

from collections.abc import Sequence

import deepspeed
import torch
from sentence_transformers.base.model import BaseModel
from torch import Tensor, nn
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from ...utils.compat.hf_transformers import commit_hash
from ...utils.compat.upstream import stock_class
from ...utils.frozen_weights import HALF_TYPES
from ..step.master_weights import adapter_parameter_ids


def undo_partitioned_loading(modules: Sequence[nn.Module]) -> None:
    """Make such models whole and unrounded again. Later loads are not sharded: one on a single rank would hang."""
    unset_hf_deepspeed_config()
    root = nn.ModuleList(modules)
    models = [module for module in root.modules() if isinstance(module, BaseModel)]
    partitioned = [model for model in models if any(_is_partitioned(each) for each in model.parameters())]
    _gather_parameters(root)
    for model in partitioned:
        model.cpu()
        if model.dtype in HALF_TYPES:
            _restore_stored_values(model)


def _is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def _gather_parameters(root: nn.Module) -> None:
    """Replace each sharded parameter by a whole one on the CPU. Tied parameters stay tied."""
    replaced: dict[nn.Parameter, nn.Parameter] = {}
    for module in root.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if not _is_partitioned(parameter):
                continue
            if parameter not in replaced:
                with deepspeed.zero.GatheredParameters(parameter):
                    values = parameter.detach().to("cpu", copy=True)
                replaced[parameter] = nn.Parameter(values, parameter.requires_grad)
            setattr(module, name, replaced[parameter])


@torch.no_grad()
def _restore_stored_values(model: BaseModel) -> None:
    """Read the model's files again, and take from them each weight of which the model holds the rounded values."""
    network = model.transformers_model
    try:
        stored = stock_class(model)(
            network.name_or_path,
            device="cpu",
            revision=commit_hash(network.config),
            trust_remote_code=model.trust_remote_code,
        )
    except (OSError, ValueError, AttributeError) as error:
        raise _rounded_weights_error() from error
    # An adapter has moved each layer that it wraps to `base_layer`.
    originals = {name.replace(".base_layer", ""): tensor for name, tensor in stored.state_dict().items()}
    adapters = adapter_parameter_ids(model)
    restored: list[tuple[nn.Parameter, Tensor]] = []
    for name, tensor in model.state_dict(keep_vars=True).items():
        original = originals.get(name.replace(".base_layer", ""))
        if isinstance(tensor, nn.Parameter) and original is not None and torch.equal(original.to(tensor.dtype), tensor):
            restored.append((tensor, original))
    # A new head, or a table that has grown, is not in the files.
    pretrained = [parameter for parameter in model.parameters() if id(parameter) not in adapters]
    if len(restored) < len(pretrained) / 2:
        raise _rounded_weights_error()
    model.to(stored.dtype)
    for tensor, original in restored:
        tensor.data = original


def _rounded_weights_error() -> ValueError:
    return ValueError(
        "ZeRO 3 rounded the model's weights to half precision while it loaded them, and they cannot be read again "
        "from the model's files. Load the model before you create the Accelerator, or set zero3_init_flag to false."
    )
