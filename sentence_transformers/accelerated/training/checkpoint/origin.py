"""Recognising the pretrained model from which a run began, so that it is not resumed in place of another."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from weakref import WeakKeyDictionary

from sentence_transformers.base.model import BaseModel
from sentence_transformers.sentence_transformer.modules import Transformer
from torch import Tensor, nn

from ...digests import digest_tensors
from ...utils.compat.torch_ops import count_in_place_changes
from ...utils.errors import CannotResumeError
from ...utils.fingerprint import vocabulary_digest
from ..step.master_weights import adapter_parameter_ids, in_fp32

# A script may train a model, and then resume that run on the same object, whose weights have moved on.
_origins_by_model: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def digest_origin(model: BaseModel, in_place_of: Mapping[str, Tensor] | None = None) -> str:
    """Hash the model's pretrained weights. What a script initialises anew in each run does not count.

    That is a head, a pooler, an adapter and the embeddings of added tokens.

    Args:
        in_place_of: Values to take for the model's own, by parameter name.
    """
    rows = _find_pretrained_rows(model)
    replacements = in_place_of or {}
    parts = []
    for name, parameter in model.named_parameters():
        if id(parameter) in rows:
            values = replacements.get(name, parameter)
            parts.append(values[: rows[id(parameter)]])
    return digest_tensors(in_fp32(part) for part in parts)


def _find_pretrained_rows(model: BaseModel) -> dict[int, int | None]:
    """Map the id of each pretrained parameter to the number of its rows that count, or to None for all."""
    rows: dict[int, int | None] = {}
    adapters = adapter_parameter_ids(model)
    for module in model.modules():
        if isinstance(module, Transformer) and isinstance(module.model, nn.Module):
            backbone = getattr(module.model, "base_model", module.model)
            for name, parameter in backbone.named_parameters():
                is_new = id(parameter) in adapters or "pooler." in name or "modules_to_save" in name
                if parameter.ndim and not is_new and not name.endswith("_scale"):
                    rows[id(parameter)] = None
            rows.update(_find_word_table_rows(backbone, getattr(module.tokenizer, "vocab_size", None)))
    if not rows:  # a static model begins with its table
        table = next(model.parameters(), None)
        if table is not None and table.ndim:
            rows[id(table)] = None
    return rows


def _find_word_table_rows(backbone: nn.Module, words: int | None) -> dict[int, int]:
    """Map each table that is longer than the tokenizer's own vocabulary to the size of that vocabulary."""
    tables = [module.weight for module in backbone.modules() if isinstance(module, nn.Embedding)]
    return {id(table): words for table in tables if words and len(table) > words}


def note_start(model: nn.Module, origin: str | None) -> None:
    """Remember that this object has been trained on from these pretrained weights."""
    if origin is not None:
        _origins_by_model.setdefault(model, set()).add(origin)


def continues_run(model: BaseModel, origin: str | None, checkpoint: Path) -> bool:
    """Whether a model whose weights are not the run's first ones comes from that run, or has none to lose."""
    source = Path(getattr(model.transformers_model, "name_or_path", "")).resolve()
    is_sibling = source.name.startswith("checkpoint-") and source.parent == checkpoint.resolve().parent
    return is_sibling or origin in _origins_by_model.get(model, ()) or _is_untrained(model)


def _is_untrained(model: BaseModel) -> bool:
    """Whether a static model's table is still torch's standard normal draw, which a loaded one was not filled with."""
    table = next(model.parameters(), None)
    if model.transformers_model is not None or table is None or not count_in_place_changes(table):
        return False
    values = table.detach().float()
    tolerance = 5 / table.numel() ** 0.5  # five standard errors of the mean
    return abs(float(values.mean())) < tolerance and abs(float(values.std()) - 1) < tolerance


def describe_structure(model: BaseModel) -> dict[str, object]:
    """Describe what gives the weights their meaning. The keys are stored, and shown in an error."""
    return {
        "modules": [[type(each).__name__, str(getattr(each, "pooling_mode", ""))] for each in model],
        "vocabulary": vocabulary_digest(model),
    }


def check_same(then: Mapping[str, object], now: Mapping[str, object], checkpoint: Path) -> None:
    """Refuse a resume if the run differs in something that its checkpoint has recorded."""
    for name, value in now.items():
        if then.get(name, value) != value:
            detail = f" (then {then[name]}, now {value})" if len(str(value)) < 200 else ""
            raise another_run_error(checkpoint, "prompts" if name == "roles" else name, detail)


def another_run_error(checkpoint: Path, name: str, detail: str = "") -> CannotResumeError:
    """Return the error for a checkpoint whose run differs from this one in the respect `name`."""
    remedy = (
        "Run the script as it was, or load the checkpoint with SentenceTransformer(path) and train on from its weights "
        "with a new folder for checkpoints."
    )
    if name == "vocabulary":
        remedy += " If the words came from a set, whose order varies, resume with the model loaded from the checkpoint."
    return CannotResumeError(f"Cannot resume from {str(checkpoint)!r}: the run differs in its {name}{detail}. {remedy}")


def another_model_error(checkpoint: Path) -> CannotResumeError:
    """Return the error for a checkpoint whose run began from other pretrained weights."""
    return CannotResumeError(
        f"Cannot resume from {str(checkpoint)!r}: that run began from other weights than this model's, which the "
        "checkpoint would replace. To train this model, start anew in another folder. To continue that run, load the "
        "model that it began with, or load the model from the checkpoint."
    )
