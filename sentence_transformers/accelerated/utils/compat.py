"""Every private name of another library that this package uses. `tests/test_patch.py` guards each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState, PartialState
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.base.losses import gradcache
from sentence_transformers.base.losses.merged_forward import embed_columns
from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.training_args import BaseTrainingArguments
from sentence_transformers.sentence_transformer.losses.matryoshka import ForwardDecorator
from sentence_transformers.sentence_transformer.modules import Router, Transformer
from sentence_transformers.sparse_encoder.modules import SparseStaticEmbedding
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import PreTrainedModel, modeling_utils

from .patching import override

__all__ = ["ForwardDecorator", "embed_columns"]
# Taken when this package is first imported, which is before it patches anything.
stock_encode = SentenceTransformer.encode
stock_predict = CrossEncoder.predict
stock_sparse_encode = SparseEncoder.encode
stock_preprocess = Transformer.preprocess
stock_static_preprocess = SparseStaticEmbedding.preprocess
stock_save = BaseModel.save
stock_arguments_post_init = BaseTrainingArguments.__post_init__
stock_start_pool = SentenceTransformer.start_multi_process_pool
stock_stop_pool = SentenceTransformer.stop_multi_process_pool
# What stock's pool calls in the parent and in a worker, and what a worker's `_inference` does with each batch.
POOL_METHODS = ("_multi_process", "_multi_process_worker")
POOL_LIFETIME = ("start_multi_process_pool", "stop_multi_process_pool")
INFERENCE_METHOD = "_inference"
BATCH_METHODS = (INFERENCE_METHOD, "preprocess")
# What stock's `encode` and `predict` call on the model. A user's version must run on the model itself, not on a copy.
INFERENCE_STEPS = (*BATCH_METHODS, "__call__", "tokenize", "eval", "train", "_input_length", "_resolve_prompt")
CALL_STEPS = ("is_singular_input", "get_model_kwargs", "supports", "to", "_resolve_inference_device")
LOCAL_INFERENCE = {"_distributed_inference": None}  # with these attributes, stock's `encode` stays in its process
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # a transformers layer's activation checkpoint
# The Trainer's methods that write into a checkpoint's folder. Our subclass overrides further private ones.
CHECKPOINT_WRITERS = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
TOKENIZER_METHODS = ("__call__", "_encode_plus", "_convert_encoding")  # from a batch of texts to its tokens
GROWTH_TRACKER = "_growth_tracker"  # in the state of torch's GradScaler
# The attributes that torch, transformers and Accelerate give every module.
MODULE_BOOKKEEPING = {*vars(nn.Module()), "_is_hf_initialized", "_hf_hook", "_compiled_call_impl"}

M = TypeVar("M", bound=nn.Module)


def resolve_prompt(model: BaseModel, prompt: str | None, prompt_name: str | None) -> str | None:
    return model._resolve_prompt(prompt, prompt_name)


@torch.inference_mode(False)
def place_modules(model: BaseModel) -> None:
    """Move modules that were added or moved later to the model's device, as stock does before each call."""
    if hasattr(model, "_resolve_inference_device"):
        model._resolve_inference_device(None)
    elif not is_dispatched(model):
        model.to(model.device)


def is_served_by_ranks(model: BaseModel) -> bool:
    """Whether upstream's Trainer divides the model's `encode` calls among its ranks just now."""
    return getattr(model, "_distributed_inference", None) is not None


def input_length(item: Any) -> int:
    """Return the key by which stock `encode` sorts its inputs."""
    return SentenceTransformer._input_length(item)


def row_count(features: dict[str, Any]) -> int:
    return gradcache._get_batch_size(features)


def row_range(features: dict[str, Any], start: int, stop: int) -> dict[str, Any]:
    """Slice rows out of features of any kind, trimming their shared padding unless the model reads padding."""
    if getattr(features, "keeps_padding", False):
        return {key: value[start:stop] if isinstance(value, torch.Tensor) else value for key, value in features.items()}
    return gradcache._create_minibatch(features, start, stop)


def untruncated_width(model: SentenceTransformer) -> int:
    """Return the size of the vectors that `forward` gives, whatever `truncate_dim` is."""
    with model.truncate_embeddings(None):
        return model.get_embedding_dimension() or len(stock_encode(model, "probe", show_progress_bar=False))


def make_scheduler(model: SentenceTransformer, optimizer: Optimizer, name: str, warmup: float, total: int) -> LambdaLR:
    return getattr(model, "_get_scheduler", SentenceTransformer._get_scheduler)(
        optimizer, scheduler=name, warmup_steps=warmup, t_total=total
    )


def is_dispatched(model: SentenceTransformer) -> bool:
    """Whether Accelerate's hooks spread the model over several devices."""
    return any(
        getattr(vars(module).get("_hf_hook"), "execution_device", None) is not None for module in model.modules()
    )


def is_sharded(model: torch.nn.Module) -> bool:
    """Whether a sharding library holds the weights, so that this rank has only a part of them."""
    return any(
        hasattr(weight, "ds_id") or hasattr(weight, "device_mesh") or hasattr(weight, "_fsdp_flattened")
        for weight in model.parameters()
    )


@contextmanager
def padded_inputs(model: SentenceTransformer) -> Iterator[None]:
    """Have `preprocess` give one row a text, also where FlashAttention would get one flat sequence."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, Transformer) and module.can_flatten_inputs:
                stack.enter_context(override(module, "can_flatten_inputs", False))
        yield


def attention_implementation(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def commit_hash(config: Any) -> str | None:
    """Return the revision of the hub's repository that a configuration came from."""
    return getattr(config, "_commit_hash", None)


def set_attention_implementation(config: Any, name: str) -> None:
    config._attn_implementation = name


def uncompiled(function: Any) -> Any:
    """Return the original of a function that `torch.compile` made, or None for any other function."""
    return getattr(function, "_torchdynamo_orig_callable", None)


def is_compiled(model: torch.nn.Module) -> bool:
    """Whether `torch.compile` or `Module.compile` was applied to the model or a part of it."""
    return any(
        module._compiled_call_impl is not None
        or "_orig_mod" in module._modules
        or uncompiled(vars(module).get("forward")) is not None
        for module in model.modules()
    )


def has_gradient_hooks(weight: torch.Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def onednn_linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False, residual: Tensor | None = None
) -> Tensor:
    dense = weight if weight.T.is_contiguous() else weight.contiguous()
    if residual is not None:
        return torch.ops.mkldnn._linear_pointwise.binary(rows, residual, dense, bias, "add")
    return torch.ops.mkldnn._linear_pointwise(rows, dense, bias, "gelu" if gelu else "none", [], "none" if gelu else "")


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    longest: int,
    p: float,
    causal: bool,
    scale: float | None,
    window: tuple[int, int],
) -> Tensor:
    options = {"scale": scale, "window_size_left": window[0], "window_size_right": window[1]}
    sizes = offsets, offsets, longest, longest
    return torch.ops.aten._flash_attention_forward(query, key, value, *sizes, p, causal, False, **options)[0]


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, causal: bool, scale: float | None
) -> Tensor:
    inputs, sizes = (query[None], key[None], value[None]), (offsets, offsets, longest, longest)
    learns = any(each.requires_grad for each in inputs)
    return torch.ops.aten._efficient_attention_forward(*inputs, None, *sizes, 0.0, int(causal), learns, scale=scale)[0][
        0
    ]


def mark_dynamic(tensor: Tensor, dimension: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def mean_loss_since_log(trainer: Any) -> Tensor | None:
    """Return what transformers' Trainer logs in place of a loss that is not finite, if it shows that."""
    total = getattr(trainer, "_tr_loss", None)
    return None if total is None else total / (1 + trainer.state.global_step - trainer._globalstep_last_logged)


def changes_of(tensor: Tensor) -> int:
    """Return how often the tensor was changed in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def forget_model_card(model: SentenceTransformer) -> None:
    """Drop the cached model card, so that saving does not copy the card of the model that this one was made from."""
    model._model_card_text = None


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def forget_workers(loader: Any) -> None:
    """Detach a copy of a DataLoader from the original's persistent workers."""
    loader._iterator = None


def is_split_by_node(dataset: Any) -> bool:
    """Whether `datasets.distributed.split_dataset_by_node` made this streaming data set."""
    return getattr(getattr(dataset, "_distributed", None), "world_size", 1) > 1


def table_rows(dataset: Any) -> Any:
    """Return each row's place in a `Dataset`'s table as an array, or None if they are in the table's order."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy().astype("int64")


def dataset_fingerprint(dataset: Any) -> str:
    return dataset._fingerprint


def stop_workers(batches: Any) -> None:
    """End the worker processes behind a DataLoader's iterator now, and not when it is collected."""
    getattr(batches, "_shutdown_workers", lambda: None)()
    for worker in getattr(batches, "_workers", ()):  # one that is stuck may ignore the SIGTERM it has had
        worker.kill()


def layer_class_names(root: Any) -> set[str]:
    """Return the names of the module classes that transformers treats as layers, each to be sharded as a unit."""
    return {name for module in root.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def _function(owner: Any, name: str) -> Any:
    method = getattr(owner, name, None)
    return getattr(method, "__func__", method)


def stock_class(model: BaseModel) -> Any:
    """Return the class of upstream's that the model is an instance of."""
    return next(kind for kind in type(model).__mro__ if kind.__module__.startswith("sentence_transformers."))


def overrides(model: BaseModel, *names: str) -> bool:
    """Whether a subclass or an instance attribute replaces one of these methods."""
    return any(_function(model, name) is not _function(stock_class(model), name) for name in names)


def text_route(router: Router, task: str | None) -> str:
    return router._resolve_route(task=task, modality="text")


def class_forward(module: nn.Module) -> Any:
    """Return the `forward` of the module's class, or None for TorchScript."""
    return getattr(type(module), "forward", None)


def is_thread_observed() -> bool:
    """Whether a profiler or a dispatch mode is active, each of which sees its own thread only."""
    return torch.autograd._profiler_enabled() or torch._C._len_torch_dispatch_stack() > 0


def forward_hooks(module: nn.Module, pre: bool = True) -> list[Any]:
    return [*(module._forward_pre_hooks.values() if pre else ()), *module._forward_hooks.values()]


def backward_hooks(module: nn.Module) -> list[Any]:
    return [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def global_hooks() -> list[Any]:
    """Return the forward and backward hooks that apply to every module."""
    kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    return [hook for kind in kinds for hook in getattr(nn.modules.module, f"_global_{kind}").values()]


def unsaved_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}


def checkpoint_replays_rng(device_module: Any) -> bool:
    """Whether torch's activation checkpoint restores the generator of this kind of device."""
    return bool(getattr(device_module, "_initialized", False))


def is_context_variable(value: Any) -> bool:
    return isinstance(value, ContextVar) or type(value).__name__ == "CompileableContextVar"


@contextmanager
def accelerate_state_kept() -> Iterator[None]:
    """Undo what making an Accelerator does to Accelerate's singletons.

    Otherwise it would reset the accumulation of the user's own Accelerator and fix the precision of later ones.
    Under FSDP, later ones would also get no plugin.
    """
    singletons = (PartialState, AcceleratorState, GradientState)
    states = [(each._shared_state, dict(each._shared_state)) for each in singletons]
    try:
        yield
    finally:
        for state, before in states:
            state.clear()
            state.update(before)


def has_hub_kernel(module: torch.nn.Module) -> bool:
    return "_kernel_repo" in vars(module)


def without_hub_kernel(module: torch.nn.Module) -> torch.nn.Module:
    """Copy a module without its hub kernel, which cannot be imported by name and may not suit a worker's device."""
    plain = shallow_copy(module)
    for name in ("forward", "_kernel_repo"):
        vars(plain).pop(name, None)
    return plain


def uses_hub_kernels(network: PreTrainedModel) -> bool:
    parts = (part for module in network.modules() for part in (module, *vars(module).get("_kernel_funcs", {}).values()))
    return getattr(network, "use_kernels", False) and any(map(has_hub_kernel, parts))


def register_outputs(network: PreTrainedModel) -> None:
    """Register the network's outputs as its constructor does, or `output_hidden_states` silently gives none."""
    registry = getattr(modeling_utils, "_CAN_RECORD_REGISTRY", {})
    dict.__setitem__(registry, str(type(network)), getattr(network, "_can_record_outputs", None))


def load_hub_kernels(network: PreTrainedModel) -> None:
    vars(network).pop("_kernels_device", None)  # the parent's
    network.set_use_kernels(True)


def forget_deepspeeds_ended_group() -> None:
    """Drop DeepSpeed's cached copy of the world process group if `Accelerator.end_training` has destroyed it."""
    from deepspeed.utils import groups

    try:
        dist.get_backend(groups._WORLD_GROUP)
    except ValueError:
        groups._WORLD_GROUP = None


def shallow_copy(module: M) -> M:
    """Return a module with the same weights, hooks and children, whose own attributes can change independently."""
    kind: Any = type(module)
    other = object.__new__(_without_finalizer(kind) if hasattr(kind, "__del__") else kind)
    vars(other).update(vars(module), _modules=dict(module._modules))
    return other


@cache
def _without_finalizer(kind: Any) -> Any:
    """A copy's `__del__` would release what the original still uses."""
    return type(kind.__name__, (kind,), {"__del__": lambda _: None, "__module__": kind.__module__})


def copy_replacing(root: M, forwards: Mapping[nn.Module, Any]) -> M:
    """Return a shallow copy in which these modules have another `forward`. Only the modules above them are copied."""

    def copied(module: Any) -> Any:
        children = {name: copied(child) for name, child in module._modules.items() if child is not None}
        if module not in forwards and all(child is module._modules[name] for name, child in children.items()):
            return module
        other = shallow_copy(module)
        other._modules.update(children)
        if module in forwards:
            vars(other)["forward"] = forwards[module]
        elif getattr(vars(other).get("forward"), "__func__", None) is type(module).forward:
            del vars(other)["forward"]  # left behind by a loss, and bound to the original
        return other

    return copied(root)


def zero3_flat_tensor(zero: Any, parameter: nn.Parameter) -> torch.Tensor:
    """Return the flat fp32 tensor in which ZeRO 3 updates this rank's part of a parameter."""
    subgroup, _, _ = zero.grad_position[zero.get_param_id(parameter)]
    return zero.fp32_partitioned_groups_flat[subgroup]


def link_zero_state(parameter: Any, flat: torch.Tensor, state: dict[str, Any]) -> None:
    """Let the `safe_*` functions of ZeRO 1 and 2 find a parameter's part of the flat tensor's optimizer state."""
    if parameter._hp_mapping is not None:
        parameter._hp_mapping.set_optim_state_fragment(flat, state)


def without_order_warning(collator: Any, column: str) -> Any:
    """Keep upstream's collator from warning that a column, which it gets alone, is out of order."""
    getattr(collator, "_warned_columns", set[Any]()).add((column,))
    return collator


def sdpa_priority() -> list[int]:
    """Return the order in which `scaled_dot_product_attention` tries its back ends."""
    return torch._C._get_sdp_priority_order()


def set_sdpa_priority(order: list[int]) -> None:
    torch._C._set_sdp_priority_order(order)
