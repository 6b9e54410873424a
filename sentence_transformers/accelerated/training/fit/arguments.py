"""`fit`'s arguments and objectives, checked once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer
from torch import nn

from ...data.arrow import is_dataset
from ...data.collate import NO_ROLES, Roles
from ...losses.traits import LossTraits, traits_of
from ...utils.checks import amount, checked_count, checked_number

_SCHEDULERS = ("constantlr", "warmupconstant", "warmuplinear", "warmupcosine", "warmupcosinewithhardrestarts")
_SAMPLINGS = ("round_robin", "proportional")


def rates_of(learning_rates: Any) -> dict[str, float]:
    if learning_rates is None:
        return {}
    if not isinstance(learning_rates, Mapping) or not all(key and isinstance(key, str) for key in learning_rates):
        raise TypeError("learning_rates must be a dict from name patterns to rates, such as {'embeddings': 0}.")
    return {pattern: amount(f"learning_rates[{pattern!r}]", rate) for pattern, rate in learning_rates.items()}


@dataclass(frozen=True)
class FitArguments:
    epochs: float
    steps_per_epoch: int  # 0: as many as the loaders give
    scheduler: str
    warmup_steps: float
    optimizer_class: Callable[..., Any]
    optimizer_params: Mapping[str, Any]
    weight_decay: float
    evaluation_steps: int
    output_path: Path | None
    save_best_model: bool
    max_grad_norm: float  # 0: no clipping
    use_amp: bool
    show_progress_bar: bool
    checkpoint_path: Path | None
    checkpoint_save_steps: int
    checkpoint_save_total_limit: int
    resume_from_checkpoint: bool | Path
    rollback_on_spike: float | None
    rollback_window: int
    max_rollbacks: int
    max_steps: int  # 0: as many as the epochs have
    min_lr: float
    learning_rates: Mapping[str, float]
    logging_steps: int
    objective_sampling: str
    batch_size: int  # of data sets, for each process
    shuffle: bool
    query_prompt: str | None
    document_prompt: str | None
    early_stopping_patience: int  # 0: off
    resume_on_other_rows: bool

    @property
    def uses_checkpoints(self) -> bool:
        return self.checkpoint_path is not None or bool(self.resume_from_checkpoint)

    def __post_init__(self) -> None:
        if self.epochs == 0:
            raise ValueError("epochs must be above 0.")
        if self.rollback_on_spike is not None and not amount("rollback_on_spike", self.rollback_on_spike) > 1:
            raise ValueError(f"rollback_on_spike must be above 1, such as 1.5, got {self.rollback_on_spike!r}.")
        if self.objective_sampling not in _SAMPLINGS:
            raise ValueError(f"objective_sampling must be one of {_SAMPLINGS}, got {self.objective_sampling!r}.")
        for name in ("query_prompt", "document_prompt"):
            if not isinstance(prompt := getattr(self, name), str | None):
                raise TypeError(f"{name} must be a text, such as 'query: ', got {prompt!r}.")
        if self.rollback_window < 1:
            raise ValueError("rollback_window must be at least 1.")
        if not isinstance(self.scheduler, str):
            raise ValueError(f"scheduler must be one of {_SCHEDULERS}, got {self.scheduler!r}.")
        if self.resume_from_checkpoint is True and self.checkpoint_path is None:
            raise ValueError("resume_from_checkpoint=True needs checkpoint_path; or pass the checkpoint's own path.")


@dataclass(frozen=True)
class Objective:
    name: str  # in logs and options
    title: str  # in messages
    loader: Any
    loss: nn.Module
    traits: LossTraits
    is_named: bool
    prompt: str | None = None
    negatives: int | None = None  # how many to draw from a row's pool
    weight: float | None = None
    roles: Roles = NO_ROLES
    is_dataset: bool = False  # the user gave a data set, and not a loader


def objectives_of(given: Any, model: SentenceTransformer, argument: str) -> list[Objective]:
    kind = "validation objective" if argument.startswith("validation") else "objective"
    if isinstance(given, Mapping):
        _check_names(list(given), argument)
        named = [(name, f"{kind} {name!r}", pair) for name, pair in given.items()]
    else:
        named = [(f"objective_{number}", f"{kind} {number}", pair) for number, pair in enumerate(given, 1)]
    objectives = []
    for name, title, pair in named:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{argument} must be a list or dict of (loader, loss) pairs; {title} is not a pair.")
        loader, loss = pair
        if not isinstance(loss, nn.Module) and callable(loss):  # as in stock: a function from the model to a loss
            loss = loss(model)
        if is_dataset(loader, "DatasetDict", "IterableDatasetDict"):
            raise TypeError(
                f"The {title} has a {type(loader).__name__} with {list(loader)}. Pass one of its data sets, or one "
                "(dataset, loss) pair for each."
            )
        if not isinstance(loader, Iterable) or not isinstance(loss, nn.Module):
            found = f"({type(loader).__name__}, {type(loss).__name__})"
            raise TypeError(f"The {title} must be (loader, loss), with a torch.nn.Module as loss; got {found}.")
        objectives.append(Objective(name, title, loader, loss, traits_of(loss), isinstance(given, Mapping)))
    if not objectives:
        raise ValueError(f"{argument} is empty; it needs at least one (loader, loss) pair.")
    return objectives


def groups_of(name: str) -> list[str]:
    """Return the groups that a name is in: `a` and `a/b` for `a/b/c`."""
    segments = name.split("/")
    return ["/".join(segments[:end]) for end in range(1, len(segments))]


def _check_names(names: list[Any], argument: str) -> None:
    for name in names:
        if not isinstance(name, str) or not name.isprintable() or not all(name.split("/")):
            raise ValueError(f"A name in {argument} must be a text such as 'nli' or 'retrieval/squad', got {name!r}.")
    if both := sorted({group for name in names for group in groups_of(name)} & set(names)):
        raise ValueError(f"{both[0]!r} in {argument} names both an objective and a group. Rename the objective.")


def with_options(
    training: list[Objective], validation: list[Objective], prompts: Any, negatives: Any, weights: Any
) -> tuple[list[Objective], list[Objective]]:
    """Give each objective its options. One for a name or a group applies to training and validation alike."""
    everything = [*training, *validation]
    if negatives is not None and not isinstance(negatives, Mapping):
        negatives = dict.fromkeys((objective.name for objective in everything), negatives)
    prompts, negatives = _by_name("prompts", prompts, everything), _by_name("negatives_per_row", negatives, everything)
    weights = _by_name("objective_weights", weights, training)
    for name, prompt in prompts.items():
        if not isinstance(prompt, str):
            raise TypeError(f"prompts[{name!r}] must be a text, got {prompt!r}.")
    negatives = {name: checked_count("negatives_per_row", count, least=0) for name, count in negatives.items()}
    weights = {name: checked_number(f"objective_weights[{name!r}]", weight) for name, weight in weights.items()}
    if weights and (missing := [objective.name for objective in training if objective.name not in weights]):
        raise ValueError(f"objective_weights needs a weight for every objective, and lacks {missing}.")

    for objective in everything:
        if objective.name in negatives and objective.traits.scores_negatives:
            raise ValueError(
                f"The labels of {objective.title} score its own negatives, so these cannot be drawn. Give "
                "negatives_per_row as a dict that names the other objectives."
            )

    def completed(objective: Objective) -> Objective:
        name = objective.name
        return replace(objective, prompt=prompts.get(name), negatives=negatives.get(name), weight=weights.get(name))

    return list(map(completed, training)), list(map(completed, validation))


def _by_name(argument: str, given: Any, objectives: list[Objective]) -> dict[str, Any]:
    """Return each objective's value of an option: its own, or else that of its innermost group."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a dict by objective name, got a {type(given).__name__}.")
    keys = {objective.name: [*groups_of(objective.name), objective.name] for objective in objectives}
    if unknown := [key for key in given if not any(key in each for each in keys.values())]:
        raise ValueError(f"{argument} names {unknown}, but the objectives are {list(keys)}.")
    return {name: given[key] for name, each in keys.items() for key in each if key in given}


def trained_prompts(objectives: list[Objective], args: FitArguments) -> dict[str, str]:
    """Return the prompts to save with the model, under the names that `encode_query` and its like look up."""
    prompts = {each.name: each.prompt for each in objectives if each.prompt}
    for name, prompt in (("query", args.query_prompt), ("document", args.document_prompt)):
        if prompt is not None and prompts.setdefault(name, prompt) != prompt:
            raise ValueError(
                f"{name}_prompt and prompts[{name!r}] would be saved under one name. Rename the objective."
            )
    return prompts
