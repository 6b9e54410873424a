"""Finding a user's hooks and replaced methods, which must see the batches that they see on stock."""

from __future__ import annotations

from functools import partial
from types import MethodType

from torch import nn
from transformers import PreTrainedModel

from ..utils.compat.torch_modules import backward_hooks, class_forward, forward_hooks, global_hooks, unwrap_compiled

OUTPUT_CAPTURE = "transformers.utils.output_capturing"
# The hooks and wrappers of these modules collect hidden states, cast, move or gather tensors, and work at any shape.
_HARMLESS_ORIGINS = (
    OUTPUT_CAPTURE,
    "transformers.modeling_utils",
    "peft.utils.other",
    "peft.peft_model",
    "accelerate.",
    "deepspeed.",
    "torch.amp.",
    "torch.distributed.",
    "torch.nn.utils.",
    "sentence_transformers.accelerated.modeling.",
    "sentence_transformers.accelerated.training.",
)


def has_user_hooks(model: nn.Module) -> bool:
    """Whether a module has a hook, or has had its `forward` replaced.

    A forward pre-hook on the model itself does not count, since it runs before there is any activation.
    """
    hooks = global_hooks()
    modules = list(model.modules())
    # transformers puts in the hub's kernels by replacing `forward` too.
    hub_kernels = any(
        isinstance(module, PreTrainedModel) and getattr(module, "use_kernels", False) for module in modules
    )
    for module in modules:
        hooks += forward_hooks(module, pre=module is not model)
        hooks += backward_hooks(module)
        if has_own_forward(module) and not (hub_kernels and isinstance(module.forward, MethodType)):
            hooks.append(module.forward)
    return not all(defining_module(hook).startswith(_HARMLESS_ORIGINS) for hook in hooks)


def has_own_forward(module: nn.Module) -> bool:
    """Whether the instance has another `forward` than its class, other than one that `torch.compile` made."""
    forward = vars(module).get("forward")
    if forward is None or unwrap_compiled(forward) is not None:
        return False
    return getattr(forward, "__func__", None) is not class_forward(module)


def defining_module(hook: object) -> str:
    """Return the name of a hook's defining module. `functools.wraps` changes `__module__`, but not `__globals__`."""
    while isinstance(hook, partial):
        hook = hook.func
    original = unwrap_compiled(hook)
    if original is not None:
        return defining_module(original)
    return getattr(hook, "__globals__", {}).get("__name__") or type(hook).__module__
