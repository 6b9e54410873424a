"""`fit`'s objectives and the options that go with each, checked once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sentence_transformers import SentenceTransformer
from torch import nn

from ..losses.traits import LossTraits, traits_of
from ..utils.checks import checked_count, checked_number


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
