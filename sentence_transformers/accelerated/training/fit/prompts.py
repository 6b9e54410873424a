"""Which prompts and lengths `fit` trains with: by default those that the model is used with afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sentence_transformers.base.model import BaseModel

from ...data.collate import ColumnRoles
from ...utils.compat.upstream import resolve_prompt
from ..step.objective import Objective
from .arguments import FitArguments

_DOCUMENT_PROMPT_NAMES = ("document", "passage", "corpus")  # as `encode_document` looks them up


def read_saved_prompts(model: BaseModel) -> dict[str, str]:
    """Return the prompts of `encode_query`, `encode_document` and `encode`, as "query", "document" and "default".

    The model's other prompts come under their own names, since a text may begin with one.
    """
    prompts = {name: prompt or "" for name, prompt in model.prompts.items()}
    default = resolve_prompt(model, None, None) or ""
    query = prompts.get("query", default)
    document_prompts = [prompts[name] for name in _DOCUMENT_PROMPT_NAMES if name in prompts]
    document = document_prompts[0] if document_prompts else default
    if not query and not document:  # such a model is used through `encode`
        query = document = default
    return {**prompts, "query": query, "document": document, "default": default}


def prompts_to_save(objectives: Sequence[Objective], args: FitArguments) -> dict[str, str]:
    """Return the prompts to save with the model, under the names that `encode_query` and its like look up."""
    prompts = {objective.name: objective.prompt for objective in objectives if objective.prompt}
    for name, prompt in (("query", args.query_prompt), ("document", args.document_prompt)):
        if prompt is None:
            continue
        if name in prompts and prompts[name] != prompt:
            raise ValueError(
                f"{name}_prompt and prompts[{name!r}] would be saved under one name. Rename the objective."
            )
        prompts[name] = prompt
    return prompts


def with_roles(objectives: Sequence[Objective], args: FitArguments, saved: dict[str, str] | None) -> list[Objective]:
    """Choose each objective's prompts. `saved` is None in a run that began before 0.6, which took none of them."""
    return [replace(objective, roles=_choose_roles(objective, args, saved)) for objective in objectives]


def _choose_roles(objective: Objective, args: FitArguments, saved: dict[str, str] | None) -> ColumnRoles:
    query_prompt = args.query_prompt if objective.prompt is None else objective.prompt
    document_prompt = args.document_prompt
    given_prompts = [prompt for prompt in (args.query_prompt, args.document_prompt) if prompt is not None]
    own_lengths = objective.is_dataset or bool(given_prompts)
    if saved is None:
        return ColumnRoles(query_prompt, document_prompt, own_lengths)
    has_queries = objective.traits.has_queries
    if query_prompt is None:
        query_prompt = saved["query" if has_queries else "default"]
    if document_prompt is None:
        document_prompt = saved["document" if has_queries else "default"]
    known_prompts = {query_prompt, document_prompt, *saved.values(), *given_prompts} - {""}
    return ColumnRoles(query_prompt, document_prompt, own_lengths or has_queries, tuple(sorted(known_prompts)))
