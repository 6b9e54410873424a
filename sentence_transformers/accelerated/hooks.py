"""Whether a user's code looks at a model's activations, which must then be those that stock computes."""

from __future__ import annotations

from functools import partial
from types import MethodType
from typing import Any

from sentence_transformers import SentenceTransformer
from torch import nn

_KINDS = ("_forward_hooks", "_backward_hooks", "_backward_pre_hooks", "_forward_pre_hooks")
# Their hooks and wrappers collect hidden states, cast, move or gather tensors, and work at any shape.
_HARMLESS_ORIGINS = (
    *("transformers.utils.output_capturing", "transformers.modeling_utils", "peft.utils.other", "peft.peft_model"),
    *("accelerate.", "deepspeed.", "torch.amp.", "torch.distributed.", "torch.nn.utils."),
    *("sentence_transformers.accelerated.speed.", "sentence_transformers.accelerated.training."),
)


def has_user_hooks(model: SentenceTransformer) -> bool:
    """Whether a module has a hook, or has had its `forward` replaced.

    A forward pre-hook on the model itself does not count, since it runs before there is any activation.
    """
    hooks = [hook for kind in _KINDS for hook in getattr(nn.modules.module, f"_global{kind}").values()]
    # transformers puts in the hub's kernels by replacing `forward` too.
    hub_kernels = getattr(getattr(model[0], "model", None), "use_kernels", False)
    for module in model.modules():
        for kind in _KINDS[:-1] if module is model else _KINDS:
            hooks.extend(getattr(module, kind).values())
        if _has_own_forward(module) and not (hub_kernels and isinstance(module.forward, MethodType)):
            hooks.append(module.forward)
    return not all(_origin(hook).startswith(_HARMLESS_ORIGINS) for hook in hooks)


def _has_own_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    if forward is None or hasattr(forward, "_torchdynamo_orig_callable"):
        return False
    return getattr(forward, "__func__", None) is not type(module).forward


def _origin(hook: Any) -> str:
    """The module that defines a hook. `functools.wraps` changes `__module__`, but not `__globals__`."""
    while isinstance(hook, partial):
        hook = hook.func
    if hasattr(hook, "_torchdynamo_orig_callable"):
        return _origin(hook._torchdynamo_orig_callable)
    return getattr(hook, "__globals__", {}).get("__name__") or type(hook).__module__
