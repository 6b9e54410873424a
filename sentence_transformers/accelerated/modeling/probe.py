"""Probing whether a model's output depends on padding, and whether a user's hooks would notice its removal."""

from __future__ import annotations

import enum
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch import Tensor, nn

from ..utils.compat import backward_hooks, forward_hooks, global_hooks, uncompiled
from ..utils.logging import logger
from ..utils.patching import evaluating
from .fake_quant import fake_quant_disabled
from .features import Features, padded_rows, real_span, take, to_device
from .variants import is_plain_transformer

# Architectures in which tokens meet through masked attention alone, at every length. A probe cannot show that:
# BigBird, for one, changes its attention only in long batches.
_MASKED_ATTENTION = {
    *("albert", "bert", "camembert", "deberta-v2", "distilbert", "electra", "eurobert", "modernbert", "mpnet"),
    *("roberta", "xlm-roberta", "t5", "mt5"),
    *("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"),
}
_MASK_AWARE = (
    *(modules.Pooling, modules.WeightedLayerPooling),
    *(modules.Dense, modules.Dropout, modules.LayerNorm, modules.Normalize),
)
SAMPLE = ["A short text.", "This longer text makes the tokenizer pad the short one by a good many of its positions."]
# Their hooks and wrappers collect hidden states, cast, move or gather tensors, and work at any shape.
_HARMLESS_ORIGINS = (
    *("transformers.utils.output_capturing", "transformers.modeling_utils", "peft.utils.other", "peft.peft_model"),
    *("accelerate.", "deepspeed.", "torch.amp.", "torch.distributed.", "torch.nn.utils."),
    *("sentence_transformers.accelerated.modeling.", "sentence_transformers.accelerated.training."),
)


class Padding(enum.Enum):
    ABSENT = enum.auto()  # the inputs are not padded rows: static embeddings, or FlashAttention's flat batches
    INERT = enum.auto()  # a row's output is the same however it is padded
    MATTERS = enum.auto()  # a row's output depends on its padding, or may


def padding_of(model: SentenceTransformer) -> Padding:
    """Probe how padding affects the model as it is now. Check `has_user_hooks` for hooks that are added later."""
    try:
        with torch.no_grad(), evaluating(model), fake_quant_disabled():
            features = to_device(dict(model.preprocess(SAMPLE)), model.device)
            if padded_rows(features) is None:
                return Padding.ABSENT
            if not _is_known(model) or features["attention_mask"].all():  # a short length limit leaves no padding
                return Padding.MATTERS
            if has_user_hooks(model):
                logger.info("The model has hooks, so its batches keep their padding.")
                return Padding.MATTERS
            if _passes_probe(model, features):
                return Padding.INERT
    except Exception as error:  # a model that takes no plain text; real errors show on the real inputs
        logger.info(f"Batches keep their padding, because the model fails on a probe text: {error!r}")
        return Padding.MATTERS
    warn_once(f"This {model[0].config.model_type} model's output depends on padding, so its batches stay padded.")
    return Padding.MATTERS


@cache
def warn_once(message: str) -> None:
    """Log a warning only once, since probes are repeated for each evaluation and each call."""
    logger.warning(message)


def _is_known(model: SentenceTransformer) -> bool:
    first, *rest = model
    if not is_plain_transformer(first) or first.module_output_name != "token_embeddings":
        return False
    rope = str(getattr(first.config, "rope_parameters", ""))  # these two kinds depend on the batch's width
    return (
        type(model).forward is SentenceTransformer.forward
        and all(type(module) in _MASK_AWARE for module in rest)
        and first.config.model_type in _MASKED_ATTENTION
        and not any(kind in rope for kind in ("dynamic", "longrope"))
    )


def _passes_probe(model: SentenceTransformer, features: Features) -> bool:
    """Compare a text's output with and without padding. This catches absolute positions under left padding, say."""
    real = features["attention_mask"][0].bool()
    padded = model[0](dict(features))["token_embeddings"][0, real]
    bare = model[0](take(features, [0], real_span(real[None])))["token_embeddings"][0]
    return is_close(padded, bare)


def is_close(found: Tensor, expected: Tensor) -> bool:
    """Whether two outputs differ by no more than the rounding error of their dtype and of their device's matmul."""
    error = float((found - expected).float().norm() / expected.float().norm())
    return error <= max(1e-5, 2 * torch.finfo(expected.dtype).eps) or error <= 8 * _matmul_error(expected.device)


def _matmul_error(device: torch.device) -> float:
    """Measure the relative error of an fp32 matmul, which TF32 or autocast makes a thousand times larger.

    The settings differ by device and version, so they are not read. Turning TF32 off for a probe is no option: that
    switch is shared by all threads.
    """
    values = torch.randn(256, 256, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    exact = values.double() @ values.double()
    rounded = (values.to(device) @ values.to(device)).cpu().double()
    return float((rounded - exact).norm() / exact.norm())


def has_user_hooks(model: SentenceTransformer) -> bool:
    """Whether a module has a hook, or has had its `forward` replaced.

    A forward pre-hook on the model itself does not count, since it runs before there is any activation.
    """
    hooks = global_hooks()
    # transformers puts in the hub's kernels by replacing `forward` too.
    hub_kernels = getattr(getattr(model[0], "model", None), "use_kernels", False)
    for module in model.modules():
        hooks += [*forward_hooks(module, pre=module is not model), *backward_hooks(module)]
        if _has_own_forward(module) and not (hub_kernels and isinstance(module.forward, MethodType)):
            hooks.append(module.forward)
    return not all(_origin(hook).startswith(_HARMLESS_ORIGINS) for hook in hooks)


def _has_own_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    if forward is None or uncompiled(forward) is not None:
        return False
    return getattr(forward, "__func__", None) is not type(module).forward


def _origin(hook: Any) -> str:
    """Return the name of a hook's defining module. `functools.wraps` changes `__module__`, but not `__globals__`."""
    while isinstance(hook, partial):
        hook = hook.func
    if (original := uncompiled(hook)) is not None:
        return _origin(original)
    return getattr(hook, "__globals__", {}).get("__name__") or type(hook).__module__
