"""Everything private to upstream, Accelerate or torch that this package relies on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.losses import gradcache
from sentence_transformers.base.losses.merged_forward import embed_columns
from sentence_transformers.base.model import BaseModel
from sentence_transformers.sentence_transformer.losses.matryoshka import ForwardDecorator
from sentence_transformers.sentence_transformer.modules import Transformer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from .overrides import override

__all__ = ["ForwardDecorator", "embed_columns"]

# Taken when this package is first imported, which is before it patches anything.
stock_encode = SentenceTransformer.encode
stock_save = BaseModel.save
stock_cross_encoder_fit = CrossEncoder.fit
stock_stop_pool = SentenceTransformer.stop_multi_process_pool


def resolve_prompt(model: SentenceTransformer, prompt: str | None, prompt_name: str | None) -> str | None:
    return model._resolve_prompt(prompt, prompt_name)


def input_length(item: Any) -> int:
    """The key by which stock `encode` sorts its inputs."""
    return SentenceTransformer._input_length(item)


def row_count(features: dict[str, Any]) -> int:
    return gradcache._get_batch_size(features)


def row_range(features: dict[str, Any], start: int, stop: int) -> dict[str, Any]:
    """Consecutive rows of features of any kind, without the padding that they share unless the model reads it."""
    if getattr(features, "keeps_padding", False):
        return {key: value[start:stop] if isinstance(value, torch.Tensor) else value for key, value in features.items()}
    return gradcache._create_minibatch(features, start, stop)


def untruncated_width(model: SentenceTransformer) -> int:
    """The size of the vectors that `forward` gives, whatever `truncate_dim` is."""
    with model.truncate_embeddings(None):
        return model.get_embedding_dimension() or len(stock_encode(model, "probe", show_progress_bar=False))


def make_scheduler(model: SentenceTransformer, optimizer: Optimizer, name: str, warmup: float, total: int) -> LambdaLR:
    return model._get_scheduler(optimizer, scheduler=name, warmup_steps=warmup, t_total=total)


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


def is_compiled(model: torch.nn.Module) -> bool:
    """Whether `torch.compile` or `Module.compile` was applied to the model or a part of it."""
    return any(
        module._compiled_call_impl is not None
        or "_orig_mod" in module._modules
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
        for module in model.modules()
    )


def has_gradient_hooks(weight: torch.Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def onednn_linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    dense = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, dense, bias, "none", [], "")


def forget_model_card(model: SentenceTransformer) -> None:
    """Otherwise saving would copy the card of the model that this one was made from."""
    model._model_card_text = None


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def forget_workers(loader: Any) -> None:
    """Detach a copy of a DataLoader from the original's persistent workers."""
    loader._iterator = None


def is_split_by_node(dataset: Any) -> bool:
    """Whether `datasets.distributed.split_dataset_by_node` made this streaming data set."""
    return getattr(getattr(dataset, "_distributed", None), "world_size", 1) > 1


def stop_workers(batches: Any) -> None:
    """End the worker processes behind a DataLoader's iterator now, and not when it is collected."""
    getattr(batches, "_shutdown_workers", lambda: None)()
    for worker in getattr(batches, "_workers", ()):  # one that is stuck may ignore the SIGTERM it has had
        worker.kill()


def layer_class_names(root: Any) -> set[str]:
    """The kinds of module that transformers calls a layer, and that are sharded as one."""
    return {name for module in root.modules() for name in getattr(module, "_no_split_modules", None) or ()}
