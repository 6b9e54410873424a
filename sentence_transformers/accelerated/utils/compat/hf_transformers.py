"""Private names of transformers: its configurations, its Trainer, and the kernels that it loads from the Hub."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils

from .torch_modules import shallow_copy

if TYPE_CHECKING:
    from transformers import Trainer

CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # a layer's activation checkpoint
# The Trainer's methods that write into a checkpoint's folder. Our subclass overrides further private ones.
CHECKPOINT_WRITERS = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
TOKENIZER_METHODS = ("__call__", "_encode_plus", "_convert_encoding")  # from a batch of texts to its tokens


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return getattr(config, "_attn_implementation", None)


def set_attention_implementation(config: PreTrainedConfig, name: str) -> None:
    config._attn_implementation = name


def commit_hash(config: PreTrainedConfig) -> str | None:
    """Return the revision of the Hub's repository that a configuration came from."""
    return getattr(config, "_commit_hash", None)


def layer_class_names(root: nn.Module) -> set[str]:
    """Return the names of the module classes that transformers treats as layers, each to be sharded as a unit."""
    names: set[str] = set()
    for module in root.modules():
        names.update(getattr(module, "_no_split_modules", None) or ())
    return names


def register_outputs(network: PreTrainedModel) -> None:
    """Register the network's outputs as its constructor does, or `output_hidden_states` silently gives none."""
    registry = getattr(modeling_utils, "_CAN_RECORD_REGISTRY", {})
    dict.__setitem__(registry, str(type(network)), getattr(network, "_can_record_outputs", None))


def is_context_variable(value: object) -> bool:
    """Whether the value is a `ContextVar`, or transformers' wrapper of one."""
    return isinstance(value, ContextVar) or type(value).__name__ == "CompileableContextVar"


def mean_loss_since_log(trainer: Trainer) -> Tensor | None:
    """Return what transformers' Trainer logs in place of a loss that is not finite, if it shows that."""
    total = getattr(trainer, "_tr_loss", None)
    if total is None:
        return None
    return total / (1 + trainer.state.global_step - trainer._globalstep_last_logged)


def has_hub_kernel(module: nn.Module) -> bool:
    """Whether the module's `forward` is a kernel from the Hub."""
    return "_kernel_repo" in vars(module)


def uses_hub_kernels(network: PreTrainedModel) -> bool:
    """Whether the network has `use_kernels`, and a kernel from the Hub in one of its modules or their functions."""
    if not getattr(network, "use_kernels", False):
        return False
    for module in network.modules():
        functions = vars(module).get("_kernel_funcs", {}).values()
        if has_hub_kernel(module) or any(has_hub_kernel(function) for function in functions):
            return True
    return False


def without_hub_kernel(module: nn.Module) -> nn.Module:
    """Copy a module without its hub kernel, which cannot be imported by name and may not suit a worker's device."""
    unmodified = shallow_copy(module)
    for name in ("forward", "_kernel_repo"):
        vars(unmodified).pop(name, None)
    return unmodified


def load_hub_kernels(network: PreTrainedModel) -> None:
    """Load the kernels for the device that the network has in this process."""
    vars(network).pop("_kernels_device", None)  # the parent's
    network.set_use_kernels(True)


def forget_adapters(network: PreTrainedModel) -> None:
    """Have a network whose adapter layers are gone save its whole weights again."""
    network._hf_peft_config_loaded = False
    vars(network).pop("peft_config", None)
