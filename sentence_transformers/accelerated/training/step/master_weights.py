"""fp32 master weights: a weight in bf16 or fp16 would lose most of its updates to rounding."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import torch
from sentence_transformers.base.model import BaseModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...losses.traits import models_in, own_modules
from ...modeling.autocast import AutocastForward
from ...modeling.features import to_device
from ...utils.compat.hf_transformers import attention_implementation
from ...utils.frozen_weights import HALF_TYPES, FrozenHalfParameter
from ...utils.patching import evaluating


def keep_trained_weights_in_fp32(model: BaseModel, root: nn.Module, trained: Iterable[nn.Parameter]) -> bool:
    """Convert the trained half-precision parameters to fp32 in place, and return whether there were any.

    Frozen parameters keep their type. `root` holds the model and its losses.
    """
    half = [parameter for parameter in trained if parameter.dtype in HALF_TYPES]
    if not half:
        return False
    stored_type = half[0].dtype
    converted = {id(parameter) for parameter in half}
    for parameter in half:
        _convert(parameter)
    if converted <= adapter_parameter_ids(root):
        return True  # PEFT converts an adapter's input and output, so the frozen model runs on in half precision

    students = [each for each in models_in(root) if each is model or converted & parameter_ids(each)]
    for module in own_modules(root):
        if not isinstance(module, BaseModel):
            _compute_in_fp32(module)
    for student in students:
        for module in student.modules():
            _compute_in_fp32(module)
    for student in students:
        if _uses_flash_attention(student):
            _autocast_for_good(student, stored_type)
        if not _runs_with_frozen_half_weights(student):
            student.float()  # its own code mixes the two types; the frozen values stay the same
    return True


def parameter_ids(*modules: nn.Module) -> set[int]:
    """Return the ids of the modules' parameters. Tensors compare by value, so sets of them are made from ids."""
    return {id(parameter) for module in modules for parameter in module.parameters()}


def adapter_parameter_ids(root: nn.Module) -> set[int]:
    """Return the ids of the parameters that PEFT has added to linear layers."""
    found: set[int] = set()
    for module in root.modules():
        base_layer = getattr(module, "base_layer", None)
        if isinstance(base_layer, nn.Module):
            found |= parameter_ids(module) - parameter_ids(base_layer)
    return found


def _convert(parameter: nn.Parameter) -> None:
    """Change the parameter's type and not its identity, which an optimizer of the user's may hold already."""
    parameter.grad = None
    parameter.data = parameter.data.float()
    if type(parameter) is FrozenHalfParameter:
        parameter.__class__ = nn.Parameter  # type: ignore[assignment]


def _compute_in_fp32(module: nn.Module) -> None:
    """Have a module's frozen half-precision parameters compute in fp32, and convert its buffers."""
    for parameter in module.parameters(recurse=False):
        if parameter.dtype in HALF_TYPES and type(parameter) is nn.Parameter:
            parameter.__class__ = FrozenHalfParameter
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.dtype in HALF_TYPES:
            setattr(module, name, buffer.float())


def _runs_with_frozen_half_weights(model: BaseModel) -> bool:
    """Whether a model can compute with the frozen half-precision weights that it has, if any."""
    has_some = any(type(parameter) is FrozenHalfParameter for parameter in model.parameters())
    if not has_some or not model.supports("text"):
        return True
    probe = ("probe", "probe") if model.model_type == "CrossEncoder" else "probe"
    try:
        with evaluating(model), torch.no_grad():
            model(to_device(dict(model.preprocess([probe])), model.device))
    except RuntimeError:
        return False
    return True


def _uses_flash_attention(model: nn.Module) -> bool:
    networks = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return any("flash" in str(attention_implementation(network.config)) for network in networks)


def _autocast_for_good(model: BaseModel, dtype: torch.dtype) -> None:
    """Have the model compute in its stored type, also after training. FlashAttention takes only half precision."""
    autocast = partial(torch.autocast, model.device.type, dtype)
    model.forward = AutocastForward(model, autocast, vars(model).get("forward"))


def required_autocast(model: nn.Module) -> torch.dtype | None:
    """Return the type in which a model with fp32 master weights has to compute, or None if it can do so in fp32."""
    forward = vars(model).get("forward")
    if isinstance(forward, AutocastForward) and isinstance(forward.autocast, partial):
        _, dtype = forward.autocast.args
        return dtype
    return None


def in_fp32(tensor: Tensor) -> Tensor:
    """Return a half-precision tensor's values in fp32, and any other tensor as it is."""
    return tensor.detach().float() if tensor.dtype in HALF_TYPES else tensor
