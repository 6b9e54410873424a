"""`shrink`: structured pruning of a BERT-family model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from accelerate import Accelerator
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from torch import nn

from ..distributed import launcher
from ..distributed.process_group import ProcessGroup, world_group
from ..modeling.autocast import copy_in_fp32
from ..modeling.features import Features
from ..utils.checks import check_is_model, checked_count, class_path
from ..utils.compat import forget_model_card
from ..utils.fingerprint import stored_fingerprint
from ..utils.patching import evaluating
from . import pruning
from .importance import measure, own_batches, summed_over_ranks
from .pruned import PrunedTransformer
from .refitting import refit_layers

_FAMILY = ("bert", "roberta", "xlm-roberta", "camembert")
_RIDGE = 1e-3  # of the pooled values' mean variance


def shrink(
    model: SentenceTransformer,
    texts: Iterable[str],
    layers: int | Sequence[int] | None = None,
    intermediate_size: int | None = None,
    heads: int | None = None,
    hidden_size: int | None = None,
    *,
    refit: bool = False,
    accelerator: Accelerator | None = None,
) -> SentenceTransformer:
    """Return a pruned copy of a BERT- or RoBERTa-family model, to distil. Under a launcher all ranks must call this.

    Args:
        model: The model to copy and prune. It is not changed.
        texts: Typical texts, on which importance is measured; a few hundred will do. Only rank 0's are used.
        layers: How many to keep, evenly spaced from the first to the last, or a list of their indexes.
        intermediate_size: How many feed-forward units each layer keeps.
        heads: How many attention heads each layer keeps. By default all, or as many as fit in `hidden_size`.
        hidden_size: How many hidden dimensions to keep. A linear layer after the pooling restores the vectors' size.
        refit: Solve the kept layers' output weights for the whole model's hidden states on the texts, to make up
            for dropped heads, units and lower layers. The texts' hidden states are held in memory.
        accelerator: Its ranks divide the texts. By default an Accelerator is made from the launcher's environment.
    """
    check_is_model("shrink", model)
    with (
        launcher.accelerator_or_default(accelerator) as accelerator,
        (group := world_group()).guard(),
        ExitStack() as modes,
    ):
        modes.enter_context(torch.inference_mode(False))  # importance is a gradient
        for device in {"cpu", model.device.type, launcher.device_of(accelerator).type}:
            modes.enter_context(torch.autocast(device, enabled=False))  # its cache would keep stale weights
        network = _checked_network(model)
        attention, config = network.encoder.layer[0].attention.self, network.config
        kept_layers = _checked_layers(layers, config.num_hidden_layers)
        units = _checked_size("intermediate_size", intermediate_size, config.intermediate_size)
        width = _checked_size("hidden_size", hidden_size, config.hidden_size)
        all_heads, head_size = attention.num_attention_heads, attention.attention_head_size
        fitting_heads = min(all_heads, max(1, width // head_size))
        heads = _checked_size("heads", fitting_heads if heads is None else heads, all_heads)
        if width < 2:
            raise ValueError("hidden_size must be 2 or more: normalising a single dimension leaves a constant.")
        if width < config.hidden_size and not (len(model) > 1 and type(model[1]) is Pooling):
            raise ValueError("hidden_size needs a model whose Transformer is followed by a Pooling module.")
        sample = group.broadcast_object(lambda: _checked_texts(texts))
        request = (stored_fingerprint(model), kept_layers, units, heads, width, bool(refit))
        if any(theirs != request for theirs in group.all_gather_object(request)):
            raise ValueError("The ranks passed different models or sizes to shrink.")

        student = copy_in_fp32(model).eval()  # half precision would round the corrections away
        forget_model_card(student)
        student.to(launcher.device_of(accelerator) if group.size > 1 else model.device)
        small, dimensions = student.transformers_model, torch.arange(width)
        if (units, heads, width) != (config.intermediate_size, all_heads, config.hidden_size):
            importance = measure(student, sample, group)
            pruning.keep_units(small, units, importance)
            pruning.keep_heads(small, heads, importance)
            dimensions = pruning.keep_dimensions(small, width, importance)
            _describe_heads(student[0], heads, head_size)
        pruning.keep_layers(small, kept_layers)
        if refit:
            refit_layers(student, network, kept_layers, dimensions, sample, group)
        student.to(model.device)
        if width < config.hidden_size:
            student[1] = Pooling(**{**student[1].get_config_dict(), "embedding_dimension": width})
            student.insert(2, _projection(student, model, sample, group))
            student.module_kwargs = _shifted(student.module_kwargs)
        dtypes = {weight.dtype for weight in model.parameters()}
        return student.to(dtypes.pop() if len(dtypes) == 1 else torch.float32).eval()


def _checked_network(model: SentenceTransformer) -> Any:
    first = model[0]
    if type(first) not in (Transformer, PrunedTransformer):
        raise ValueError(f"shrink needs a model that begins with a plain Transformer, not {class_path(first)}.")
    if (kind := first.config.model_type) not in _FAMILY:
        raise ValueError(f"shrink takes encoders of the kinds {', '.join(_FAMILY)}; this model is {kind}.")
    if first.config.is_decoder:
        raise ValueError("shrink takes encoders, and this model's config has is_decoder=True.")
    if not hasattr(first.model, "encoder"):
        raise ValueError(
            f"shrink takes a SentenceTransformer whose network has no task head; this {type(model).__name__} holds a "
            f"{type(first.model).__name__}. To shrink its encoder, load it with SentenceTransformer(name_or_path)."
        )
    for name, module in first.model.named_modules():
        if name.endswith(("query", "key", "value", "dense")) and type(module) is not nn.Linear:
            raise ValueError(f"{name} is a {class_path(module)}. Shrink before you add adapters or quantize.")
    if any(parameter.numel() == 0 for parameter in model.parameters()):
        raise ValueError("The model's weights are sharded. Under ZeRO-3, load it before you create the Accelerator.")
    return first.model


def _checked_size(name: str, wanted: Any, present: int) -> int:
    if wanted is not None and checked_count(name, wanted) > present:
        raise ValueError(f"{name}={wanted} is more than the model's {present}.")
    return present if wanted is None else int(wanted)


def _checked_layers(layers: Any, present: int) -> list[int]:
    if not isinstance(layers, Iterable):
        count = _checked_size("layers", layers, present)
        return [round(place * (present - 1) / max(1, count - 1)) for place in range(count)]
    kept = [checked_count("An index in layers", index, least=0) for index in layers]
    if not kept or kept != sorted(set(kept)) or kept[-1] >= present:
        raise ValueError(f"layers must be a number, or rising indexes from 0 to {present - 1}; got {kept}.")
    return kept


def _checked_texts(texts: Iterable[Any]) -> list[str]:
    if isinstance(texts, str) or not isinstance(texts, Iterable) or not (sample := list(texts)):
        raise ValueError("texts must be a list of one or more texts, on which to measure importance.")
    for row, text in enumerate(sample):
        if not isinstance(text, str):
            raise ValueError(f"The texts have {text!r:.60} in row {row}, in place of a text.")
    return sample


def _describe_heads(module: Transformer, heads: int, head_size: int) -> None:
    config = module.model.config
    if heads * head_size == config.hidden_size:
        module.__class__, config.num_attention_heads = Transformer, heads
        vars(config).pop(PrunedTransformer.key, None)
    else:
        config.num_attention_heads = 1  # any other number might not divide the hidden size
        PrunedTransformer.adopt(module, heads=heads, head_size=head_size)


def _shifted(by_module: dict[str, Any] | None) -> dict[str, Any] | None:
    """Renumber the keys of `module_kwargs` after a module was inserted at index 2."""
    return by_module and {str(int(key) + (int(key) >= 2)) if key.isdigit() else key: v for key, v in by_module.items()}


@torch.no_grad()
def _projection(
    student: SentenceTransformer, teacher: SentenceTransformer, texts: list[str], group: ProcessGroup
) -> Dense:
    """Fit a Dense module that maps the student's pooled vectors to the teacher's, by least squares."""

    def pooled(model: SentenceTransformer, features: Features) -> torch.Tensor:
        return model[1](model[0](dict(features)))["sentence_embedding"].cpu().double()

    narrow, wide = (model[1].get_embedding_dimension() for model in (student, teacher))
    gram = torch.zeros(narrow + 1, narrow + 1 + wide, dtype=torch.float64)
    with evaluating(teacher):
        for batch, features in own_batches(student, texts, group):
            inputs = torch.cat([pooled(student, features), torch.ones(len(batch), 1)], dim=1)
            gram += inputs.T @ torch.cat([inputs, pooled(teacher, features)], dim=1)
    squares, targets = summed_over_ranks([gram], group)[0].split([narrow + 1, wide], dim=1)
    solved = torch.linalg.solve(squares + _RIDGE * squares.diag()[:-1].mean() * torch.eye(narrow + 1), targets)
    weight, bias = group.broadcast_object(lambda: (solved[:-1].T.float().contiguous(), solved[-1].float()))
    dense = Dense(narrow, wide, activation_function=nn.Identity(), init_weight=weight, init_bias=bias)
    return dense.to(teacher.device)
