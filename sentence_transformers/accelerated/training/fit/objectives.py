"""`fit`'s objectives: checking the user's (data, loss) pairs, and giving each its options and its loader."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from sentence_transformers.base.model import BaseModel
from torch import nn
from torch.utils.data import DataLoader

from ...data.arrow import is_dataset
from ...data.dataset_loader import CheckedDataset, DatasetBatches
from ...data.dataset_rows import StreamedRows
from ...distributed.process_group import ProcessGroup
from ...losses.traits import traits_of
from ...utils.checks import checked_count, checked_number
from ..step.local_batch import longest_text
from ..step.objective import Objective
from .arguments import FitArguments

T = TypeVar("T")
DataAndLoss = tuple[Iterable[object], nn.Module]
GivenObjectives = Iterable[DataAndLoss] | Mapping[str, DataAndLoss]


@dataclass(frozen=True)
class ObjectiveOptions:
    """The arguments of `fit` that may differ from one objective or group to the next."""

    prompts: Mapping[str, str] | None
    negatives_per_row: int | Mapping[str, int] | None
    weights: Mapping[str, float] | None


@dataclass(frozen=True)
class FitObjectives:
    """What a run trains on, and what it validates on."""

    training: list[Objective]
    validation: list[Objective]

    @classmethod
    def from_call(
        cls, model: BaseModel, training: GivenObjectives, validation: GivenObjectives | None, options: ObjectiveOptions
    ) -> FitObjectives:
        """Check the objectives and their options. An option for a name or group applies to both lists alike."""
        trained = _check_objectives(training, model, "train_objectives", kind="objective")
        held_out = []
        if validation:
            held_out = _check_objectives(validation, model, "validation_objectives", kind="validation objective")
        return cls(trained, held_out)._with_options(options)

    def _with_options(self, options: ObjectiveOptions) -> FitObjectives:
        everything = [*self.training, *self.validation]
        prompts = _resolve_prompts(options.prompts, everything)
        negatives = _resolve_negatives(options.negatives_per_row, everything)
        weights = _resolve_weights(options.weights, self.training)

        def complete(objective: Objective) -> Objective:
            name = objective.name
            return replace(objective, prompt=prompts.get(name), negatives=negatives.get(name), weight=weights.get(name))

        return FitObjectives([complete(each) for each in self.training], [complete(each) for each in self.validation])

    def check_ranks_agree(self, group: ProcessGroup) -> None:
        _check_ranks_agree("train_objectives", self.training, group)
        _check_ranks_agree("validation_objectives", self.validation, group)

    def with_loaders(self, model: BaseModel, args: FitArguments, group: ProcessGroup) -> FitObjectives:
        """Give a loader to each objective that has a data set."""
        return FitObjectives(
            training=[_with_loader(each, model, args, group, trains=True) for each in self.training],
            validation=[_with_loader(each, model, args, group, trains=False) for each in self.validation],
        )


def groups_of(name: str) -> list[str]:
    """Return the groups that a name is in: `a` and `a/b` for `a/b/c`."""
    segments = name.split("/")
    return ["/".join(segments[:end]) for end in range(1, len(segments))]


def _check_objectives(given: GivenObjectives, model: BaseModel, argument: str, kind: str) -> list[Objective]:
    objectives = []
    if isinstance(given, Mapping):
        _check_names(list(given), argument)
        for name, pair in given.items():
            objective = _check_pair(pair, model, argument, name, title=f"{kind} {name!r}")
            objectives.append(replace(objective, is_named=True))
    else:
        for number, pair in enumerate(given, 1):
            objectives.append(_check_pair(pair, model, argument, f"objective_{number}", title=f"{kind} {number}"))
    if not objectives:
        raise ValueError(f"{argument} is empty; it needs at least one (loader, loss) pair.")
    return objectives


def _check_pair(pair: object, model: BaseModel, argument: str, name: str, title: str) -> Objective:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{argument} must be a list or dict of (loader, loss) pairs; {title} is not a pair.")
    data, loss = pair
    if not isinstance(loss, nn.Module) and callable(loss):  # as in stock: a function from the model to a loss
        loss = loss(model)
    if is_dataset(data, "DatasetDict", "IterableDatasetDict"):
        raise TypeError(
            f"The {title} has a {type(data).__name__} with {list(data)}. Pass one of its data sets, or one "
            "(dataset, loss) pair for each."
        )
    if not isinstance(data, Iterable) or not isinstance(loss, nn.Module):
        found = f"({type(data).__name__}, {type(loss).__name__})"
        raise TypeError(f"The {title} must be (loader, loss), with a torch.nn.Module as loss; got {found}.")
    return Objective(name, title, loss, traits_of(loss), data)


def _check_names(names: list[str], argument: str) -> None:
    groups: set[str] = set()
    for name in names:
        if not isinstance(name, str) or not name.isprintable() or "" in name.split("/"):
            raise ValueError(f"A name in {argument} must be a text such as 'nli' or 'retrieval/squad', got {name!r}.")
        groups.update(groups_of(name))
    ambiguous = groups.intersection(names)
    if ambiguous:
        raise ValueError(f"{min(ambiguous)!r} in {argument} names both an objective and a group. Rename the objective.")


def _resolve_prompts(given: Mapping[str, str] | None, objectives: list[Objective]) -> dict[str, str]:
    prompts = _resolve_by_name("prompts", given, objectives)
    for name, prompt in prompts.items():
        if not isinstance(prompt, str):
            raise TypeError(f"prompts[{name!r}] must be a text, got {prompt!r}.")
    return prompts


def _resolve_negatives(given: int | Mapping[str, int] | None, objectives: list[Objective]) -> dict[str, int]:
    if given is not None and not isinstance(given, Mapping):
        given = {objective.name: given for objective in objectives}
    by_name = _resolve_by_name("negatives_per_row", given, objectives)
    negatives = {name: checked_count("negatives_per_row", number, least=0) for name, number in by_name.items()}
    for objective in objectives:
        if objective.name in negatives and objective.traits.scores_negatives:
            raise ValueError(
                f"The labels of {objective.title} score its own negatives, so these cannot be drawn. Give "
                "negatives_per_row as a dict that names the other objectives."
            )
    return negatives


def _resolve_weights(given: Mapping[str, float] | None, objectives: list[Objective]) -> dict[str, float]:
    by_name = _resolve_by_name("objective_weights", given, objectives)
    weights = {name: checked_number(f"objective_weights[{name!r}]", weight) for name, weight in by_name.items()}
    missing = [objective.name for objective in objectives if objective.name not in weights]
    if weights and missing:
        raise ValueError(f"objective_weights needs a weight for every objective, and lacks {missing}.")
    return weights


def _resolve_by_name(argument: str, given: Mapping[str, T] | None, objectives: list[Objective]) -> dict[str, T]:
    """Return each objective's value of an option: its own, or else that of its innermost group."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a dict by objective name, got a {type(given).__name__}.")
    names = list(dict.fromkeys(objective.name for objective in objectives))
    values = {}
    known_keys = set()
    for name in names:
        for key in [*groups_of(name), name]:  # the outermost comes first, and is overwritten
            known_keys.add(key)
            if key in given:
                values[name] = given[key]
    unknown = [key for key in given if key not in known_keys]
    if unknown:
        raise ValueError(f"{argument} names {unknown}, but the objectives are {names}.")
    return values


def _check_ranks_agree(argument: str, objectives: list[Objective], group: ProcessGroup) -> None:
    own = [
        (each.name, type(each.loss).__name__, each.prompt, each.negatives, is_dataset(each.data, "Dataset"))
        for each in objectives
    ]
    if any(theirs != own for theirs in group.all_gather_object(own)):
        raise ValueError(
            f"The ranks passed different {argument}; fit needs the same names, kinds of data, losses and "
            "options, in the same order."
        )


def _with_loader(
    objective: Objective, model: BaseModel, args: FitArguments, group: ProcessGroup, trains: bool
) -> Objective:
    data = objective.data
    needs = objective.traits.needs
    if is_dataset(data, "Dataset"):
        rows = CheckedDataset(data, objective.title, needs, objective.negatives, longest_text(model), group, trains)
        batches = DatasetBatches(rows, args.batch_size, shuffle=args.shuffle and trains, draws_negatives=trains)
        return replace(objective, data=batches, is_dataset=True)
    if is_dataset(data, "IterableDataset"):
        loader = DataLoader(StreamedRows(data, objective.title, needs), args.batch_size)
        return replace(objective, data=loader, is_dataset=True)
    return objective
