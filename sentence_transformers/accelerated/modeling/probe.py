"""Probing whether a model's output depends on padding."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from sentence_transformers.base.model import BaseModel
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sparse_encoder import modules as sparse
from torch import Tensor, nn

from ..utils.checks import is_out_of_memory
from ..utils.compat import stock_class
from ..utils.logging import logger
from ..utils.model_settings import is_from_library
from ..utils.patching import evaluating
from .architectures import LAST_TOKEN_HEADS, MASKED_ATTENTION
from .branches import Branch, branches_of
from .fake_quant import fake_quant_disabled
from .features import Features, padded_rows, real_span, take
from .hooks import has_user_hooks
from .variants import is_standard_transformer

_MASK_AWARE = (
    *(modules.Pooling, modules.WeightedLayerPooling, sparse.SpladePooling, LogitScore),
    *(modules.Dense, modules.Dropout, modules.LayerNorm, modules.Normalize, sparse.SparseAutoEncoder),
)
_OUTPUTS = {  # by task: the network's output that the module reads, and the feature that it writes
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "fill-mask": ("logits", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
_MODEL_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
# Layers of torch that take statistics over a batch, or whose code cannot be seen.
_MIXING_ROWS = ("torch.ao.", "torch.jit.", "torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm")
SAMPLE = ["A short text.", "This longer text makes the tokenizer pad the short one by a good many of its positions."]


class Padding(enum.IntEnum):
    ABSENT = enum.auto()  # the inputs are not padded rows: static embeddings, or FlashAttention's flat batches
    INERT = enum.auto()  # a row's output is the same however it is padded
    MATTERS = enum.auto()  # a row's output depends on its padding, or may


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    with torch.no_grad(), evaluating(model), fake_quant_disabled():
        yield


def padding_of(model: BaseModel, run: bool = True) -> Padding:
    """Probe how padding affects the model as it is now. Check `has_user_hooks` for hooks that are added later.

    Without `run`, texts are only tokenised, and any padding is taken to matter.
    """
    try:
        with probing(model):
            return max(_padding_of(branch, run) for branch in branches_of(model))
    except Exception as error:  # a model that takes no plain text; real errors show on the real inputs
        if is_out_of_memory(error):
            raise
        logger.debug(f"Batches keep their padding, because the model fails on a probe text: {error!r}")
        return Padding.MATTERS


def _padding_of(branch: Branch, run: bool) -> Padding:
    if type(branch.first) is sparse.SparseStaticEmbedding or padded_rows(features := branch.features(SAMPLE)) is None:
        return Padding.ABSENT
    # A short length limit leaves no padding to probe with.
    if not run or obstacle_in(branch) or has_user_hooks(branch.model) or features["attention_mask"].all():
        return Padding.MATTERS
    return Padding.INERT if _passes_probe(branch, features) else Padding.MATTERS


@cache
def warn_once(message: str) -> None:
    logger.warning(message)


def obstacle_in(branch: Branch) -> str | None:
    """Name a part of the branch that may read its padding in a way that a probe can miss."""
    model, first = branch.model, branch.first
    if type(model).forward is not stock_class(model).forward:
        return f"{type(model).__name__} has its own forward"
    if not is_standard_transformer(first) or not isinstance(first.model, nn.Module):
        return f"its input module, {type(first).__name__}, is not upstream's Transformer on torch"
    reads = {(each["method"], each["method_output_name"]) for each in first.modality_config.values()}
    output, feature = _OUTPUTS.get(first.transformer_task, (None, None))
    if reads != {("forward", output)} or first.module_output_name != feature or getattr(first, "query_expansion", None):
        return "its Transformer module reads another output than the usual one"
    if unknown := [module for module in branch.rest if type(module) not in _MASK_AWARE]:
        return f"its {type(unknown[0]).__name__} module may read the padding"
    config = branch.network.config
    if config.model_type not in MASKED_ATTENTION:
        return f"its architecture, {config.model_type}, is not known to ignore padding"
    if config.output_attentions:
        return "output_attentions is set"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its rotary positions depend on the width of the batch"
    if foreign := [layer for layer in _layers_of(branch) if not _is_known_layer(layer)]:
        return f"it has a layer of the class {type(foreign[0]).__name__}"
    if first.transformer_task == "sequence-classification" and _head_reads_padding(config, first.tokenizer):
        return "its classification head may read a padding token"
    adapters = getattr(first.model, "peft_config", {}).values()
    if any(each.is_prompt_learning or getattr(each, "alora_invocation_tokens", None) for each in adapters):
        return "its PEFT adapter depends on the layout of the batch"
    return None


def _layers_of(branch: Branch) -> Iterator[Any]:
    for module in (branch.first.model, *branch.rest):
        yield from module.modules()
        if isinstance(module, modules.Dense):
            yield module.activation_function  # which may be a plain function


def _head_reads_padding(config: Any, tokenizer: Any) -> bool:
    """Tell from the settings. A probe cannot, as long as a new head gives about 0 for any input."""
    if config.model_type in LAST_TOKEN_HEADS:
        return config.pad_token_id != tokenizer.pad_token_id
    return tokenizer.padding_side == "left"


def _is_known_layer(module: Any) -> bool:
    if not isinstance(module, nn.Module):
        return module is None or is_from_library(module)
    if type(module).__module__.startswith(_MIXING_ROWS) or getattr(module, "dim", None) == 0:  # as in Softmax(0)
        return False
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return is_from_library(owner) or owner.__module__.startswith(("bitsandbytes.", "torchao.", "deepspeed."))


def _passes_probe(branch: Branch, features: Features) -> bool:
    """Compare a text's output with and without padding. This catches absolute positions under left padding, say."""
    real, name = features["attention_mask"][0].bool(), branch.first.module_output_name
    agree = partial(is_close, strict=not real[0])  # left padding shifts positions, which may show only slightly
    batches = dict(features), take(features, [0], real_span(real[None]))
    padded, bare = (branch.first(dict(each))[name][0] for each in batches)
    if name == "scores":  # which may be near 0, and so have no scale of their own
        states, bare_states = (branch.backbone(**backbone_inputs(each))[0][0] for each in batches)
        if not agree(states[real], bare_states):
            return False
        padded, bare = (torch.cat([each, each.new_ones(1)]) for each in (padded, bare))
    elif name == "causal_logits":
        padded, bare = padded[-1], bare[-1]
    return agree(padded[real] if name == "token_embeddings" else padded, bare)


def backbone_inputs(features: Features) -> Features:
    inputs = {key: value for key, value in features.items() if key in _MODEL_INPUTS}
    return inputs | {"output_hidden_states": False, "return_dict": True}


def is_close(found: Tensor, expected: Tensor, strict: bool = False) -> bool:
    """Whether two outputs differ by no more than the rounding error of their dtype and of their device's matmul."""
    error = float((found - expected).float().norm() / expected.float().norm())
    steps = 2 if strict else 4  # in half precision, ModernBERT's 22 layers add up to two
    return error <= max(1e-5, steps * torch.finfo(expected.dtype).eps) or error <= 8 * _matmul_error(expected.device)


def _matmul_error(device: torch.device) -> float:
    """Measure the relative error of an fp32 matmul, which TF32 or autocast makes a thousand times larger.

    The settings differ by device and version, so they are not read. Turning TF32 off for a probe is no option: that
    switch is shared by all threads.
    """
    values = torch.randn(256, 256, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    exact = values.double() @ values.double()
    rounded = (values.to(device) @ values.to(device)).cpu().double()
    return float((rounded - exact).norm() / exact.norm())
