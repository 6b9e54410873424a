"""Which prompts and lengths `fit` trains with: by default those that the model is used with afterwards."""

from __future__ import annotations

from sentence_transformers.base.model import BaseModel

from ...data.collate import Roles
from ...utils.compat import resolve_prompt
from .arguments import FitArguments, Objective, trained_prompts


def saved_prompts(model: BaseModel) -> dict[str, str]:
    """Return the prompts of `encode_query`, `encode_document` and `encode`, as "query", "document" and "default".

    The model's other prompts come under their own names, since a text may begin with one.
    """
    default = resolve_prompt(model, None, None) or ""
    document_name = next((name for name in ("document", "passage", "corpus") if name in model.prompts), None)
    query = model.prompts.get("query", default) or ""
    document = model.prompts.get(document_name, default) or ""
    if not query and not document:  # such a model is used through `encode`
        query = document = default
    others = {name: prompt or "" for name, prompt in model.prompts.items()}
    return others | {"query": query, "document": document, "default": default}


def roles_of(objective: Objective, args: FitArguments, saved: dict[str, str] | None) -> Roles:
    """Choose an objective's prompts. `saved` is None in a run that began before 0.6, which took none from the model."""
    query_prompt = args.query_prompt if objective.prompt is None else objective.prompt
    document_prompt = args.document_prompt
    own_lengths = objective.is_dataset or (args.query_prompt, args.document_prompt) != (None, None)
    if saved is None:
        return Roles(query_prompt, document_prompt, own_lengths)
    has_queries = objective.traits.has_queries
    if query_prompt is None:
        query_prompt = saved["query" if has_queries else "default"]
    if document_prompt is None:
        document_prompt = saved["document" if has_queries else "default"]
    known = {query_prompt, document_prompt, *saved.values(), *trained_prompts([], args).values()} - {""}
    return Roles(query_prompt, document_prompt, own_lengths or has_queries, tuple(sorted(known)))
