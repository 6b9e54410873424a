"""`shrink`: structured pruning of a BERT-family model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from torch import Tensor, nn

from ..distributed import launcher
from ..distributed.process_group import ProcessGroup, world_group
from ..modeling.autocast import copy_in_fp32
from ..modeling.features import Features
from ..utils.checks import check_is_model, checked_count, class_path
from ..utils.compat.upstream import forget_model_card
from ..utils.fingerprint import stored_fingerprint
from ..utils.patching import evaluating
from . import pruning
from .importance import measure_importance, rank_batches, sum_over_ranks
from .pruned import PrunedTransformer
from .refitting import refit_layers

_FAMILY = ("bert", "roberta", "xlm-roberta", "camembert")
_RIDGE = 1e-3  # of the pooled values' mean variance


@dataclass(frozen=True)
class _StudentShape:
    """What `shrink` keeps of a network."""

    layers: tuple[int, ...]
    intermediate_size: int
    heads: int
    hidden_size: int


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
    with launcher.accelerator_or_default(accelerator) as accelerator:
        group = world_group()
        rank_device = launcher.device_of(accelerator)
        with group.guard(), _measuring_modes({"cpu", model.device.type, rank_device.type}):
            _check_model(model)
            shape = _checked_shape(model, layers, intermediate_size, heads, hidden_size)
            sample = group.broadcast_object(lambda: _checked_texts(texts))
            request = (stored_fingerprint(model), shape, bool(refit))
            if any(other != request for other in group.all_gather_object(request)):
                raise ValueError("The ranks passed different models or sizes to shrink.")
            device = rank_device if group.size > 1 else model.device
            return _make_student(model, shape, refit, sample, group, device)


@contextmanager
def _measuring_modes(device_types: set[str]) -> Iterator[None]:
    """Leave inference mode, as importance is a gradient, and autocast, whose cache would keep stale weights."""
    with ExitStack() as modes:
        modes.enter_context(torch.inference_mode(False))
        for device_type in device_types:
            modes.enter_context(torch.autocast(device_type, enabled=False))
        yield


def _make_student(
    teacher: SentenceTransformer,
    shape: _StudentShape,
    refit: bool,
    texts: list[str],
    group: ProcessGroup,
    device: torch.device,
) -> SentenceTransformer:
    """Prune a copy of the teacher on `device`, and return it on the teacher's device and in its dtype."""
    student = copy_in_fp32(teacher).eval()  # half precision would round the corrections away
    forget_model_card(student)
    student.to(device)
    dimensions = _prune_width(student, shape, texts, group)
    pruning.keep_layers(student.transformers_model, shape.layers)
    if refit:
        refit_layers(student, teacher[0].model, shape.layers, dimensions, texts, group)
    student.to(teacher.device)

    if shape.hidden_size < teacher[0].config.hidden_size:
        pooling_config = {**student[1].get_config_dict(), "embedding_dimension": shape.hidden_size}
        student[1] = Pooling(**pooling_config)
        _insert_module(student, 2, _fit_projection(student, teacher, texts, group))
    dtypes = {weight.dtype for weight in teacher.parameters()}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    return student.to(dtype).eval()


def _prune_width(student: SentenceTransformer, shape: _StudentShape, texts: list[str], group: ProcessGroup) -> Tensor:
    """Prune the feed-forward units, heads and hidden dimensions. Return the indices of the kept dimensions."""
    network = student.transformers_model
    attention = network.encoder.layer[0].attention.self
    keeps_everything = (
        shape.intermediate_size == network.config.intermediate_size
        and shape.heads == attention.num_attention_heads
        and shape.hidden_size == network.config.hidden_size
    )
    if keeps_everything:
        return torch.arange(shape.hidden_size)
    importance = measure_importance(student, texts, group)
    pruning.keep_units(network, shape.intermediate_size, importance)
    pruning.keep_heads(network, shape.heads, importance)
    dimensions = pruning.keep_dimensions(network, shape.hidden_size, importance)
    _record_heads(student[0], shape.heads, attention.attention_head_size)
    return dimensions


def _check_model(model: SentenceTransformer) -> None:
    """Refuse a model that is not an unmodified BERT-family encoder with all its weights."""
    first = model[0]
    if type(first) not in (Transformer, PrunedTransformer):
        raise ValueError(f"shrink needs a model that begins with upstream's Transformer, not {class_path(first)}.")
    kind = first.config.model_type
    if kind not in _FAMILY:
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


def _checked_shape(
    model: SentenceTransformer,
    layers: int | Sequence[int] | None,
    intermediate_size: int | None,
    heads: int | None,
    hidden_size: int | None,
) -> _StudentShape:
    """Check the requested sizes against the model's, and fill in those that are left out."""
    network = model[0].model
    config = network.config
    attention = network.encoder.layer[0].attention.self
    kept_layers = _checked_layers(layers, config.num_hidden_layers)
    intermediate_size = _checked_size("intermediate_size", intermediate_size, config.intermediate_size)
    hidden_size = _checked_size("hidden_size", hidden_size, config.hidden_size)
    if heads is None:
        fitting_heads = max(1, hidden_size // attention.attention_head_size)
        heads = min(attention.num_attention_heads, fitting_heads)
    heads = _checked_size("heads", heads, attention.num_attention_heads)
    if hidden_size < 2:
        raise ValueError("hidden_size must be 2 or more: normalising a single dimension leaves a constant.")
    has_pooling = len(model) > 1 and type(model[1]) is Pooling
    if hidden_size < config.hidden_size and not has_pooling:
        raise ValueError("hidden_size needs a model whose Transformer is followed by a Pooling module.")
    return _StudentShape(tuple(kept_layers), intermediate_size, heads, hidden_size)


def _checked_size(name: str, wanted: int | None, present: int) -> int:
    if wanted is None:
        return present
    size = checked_count(name, wanted)
    if size > present:
        raise ValueError(f"{name}={wanted} is more than the model's {present}.")
    return size


def _checked_layers(layers: int | Sequence[int] | None, present: int) -> list[int]:
    if not isinstance(layers, Iterable):
        count = _checked_size("layers", layers, present)
        return [round(place * (present - 1) / max(1, count - 1)) for place in range(count)]
    kept = [checked_count("An index in layers", index, least=0) for index in layers]
    if not kept or kept != sorted(set(kept)) or kept[-1] >= present:
        raise ValueError(f"layers must be a number, or rising indexes from 0 to {present - 1}; got {kept}.")
    return kept


def _checked_texts(texts: Iterable[str]) -> list[str]:
    is_collection = isinstance(texts, Iterable) and not isinstance(texts, str)
    sample = list(texts) if is_collection else []
    if not sample:
        raise ValueError("texts must be a list of one or more texts, on which to measure importance.")
    for row, text in enumerate(sample):
        if not isinstance(text, str):
            raise ValueError(f"The texts have {text!r:.60} in row {row}, in place of a text.")
    return sample


def _record_heads(module: Transformer, heads: int, head_size: int) -> None:
    """Put the heads into the config: as transformers has them if they fill the hidden size, and else as a variant."""
    config = module.model.config
    if heads * head_size == config.hidden_size:
        module.__class__ = Transformer
        config.num_attention_heads = heads
        vars(config).pop(PrunedTransformer.key, None)
    else:
        config.num_attention_heads = 1  # any other number might not divide the hidden size
        PrunedTransformer.adopt(module, heads=heads, head_size=head_size)


def _insert_module(model: SentenceTransformer, index: int, module: nn.Module) -> None:
    """Insert a module, and renumber the later modules' entries in `module_kwargs`."""
    model.insert(index, module)
    if not model.module_kwargs:
        return
    renumbered = {}
    for name, kwargs in model.module_kwargs.items():
        has_moved = name.isdigit() and int(name) >= index
        new_name = str(int(name) + 1) if has_moved else name
        renumbered[new_name] = kwargs
    model.module_kwargs = renumbered


@torch.no_grad()
def _fit_projection(
    student: SentenceTransformer, teacher: SentenceTransformer, texts: list[str], group: ProcessGroup
) -> Dense:
    """Fit a Dense module that maps the student's pooled vectors to the teacher's, by least squares."""
    narrow = student[1].get_embedding_dimension()
    wide = teacher[1].get_embedding_dimension()
    gram = torch.zeros(narrow + 1, narrow + 1 + wide, dtype=torch.float64)
    with evaluating(teacher):
        for batch, features in rank_batches(student, texts, group):
            inputs = torch.cat([_pooled_vectors(student, features), torch.ones(len(batch), 1)], dim=1)
            gram += inputs.T @ torch.cat([inputs, _pooled_vectors(teacher, features)], dim=1)
    (gram,) = sum_over_ranks([gram], group)

    squares, targets = gram.split([narrow + 1, wide], dim=1)
    penalty = _RIDGE * squares.diag()[:-1].mean()
    solved = torch.linalg.solve(squares + penalty * torch.eye(narrow + 1), targets)
    weight, bias = group.broadcast_object(lambda: (solved[:-1].T.float().contiguous(), solved[-1].float()))
    dense = Dense(narrow, wide, activation_function=nn.Identity(), init_weight=weight, init_bias=bias)
    return dense.to(teacher.device)


def _pooled_vectors(model: SentenceTransformer, features: Features) -> Tensor:
    token_features = model[0](dict(features))
    return model[1](token_features)["sentence_embedding"].cpu().double()
