"""Which branch of a `Router` each column of training texts takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Router

from ..modeling.features import Features
from ..modeling.tokenizing import tokenize


def features_of(
    model: SentenceTransformer, texts: Sequence[Any], is_query: bool, prompt: str | None = None
) -> Features:
    """Tokenise one column. Where the model tells queries from documents, the features say which they are."""
    if not any(map(_routes_queries, _routers(model))) or _name_their_route(model, texts):
        return tokenize(model, texts, prompt or None)
    task = "query" if is_query else "document"
    return {**tokenize(model, texts, prompt or None, task=task), "task": task}


def check_routes(model: SentenceTransformer, texts: Sequence[Any]) -> None:
    """Refuse texts that would all take a router's default branch, and leave the others untrained."""
    for router in _routers(model):
        by_modality = router.route_mappings or router.sub_modules.keys() & set(router.modalities)
        if len(router.sub_modules) > 1 and not (
            _routes_queries(router) or by_modality or _name_their_route(model, texts)
        ):
            first, second = list(router.sub_modules)[:2]
            raise ValueError(
                f"The model has a Router with the routes {list(router.sub_modules)}, and nothing says which texts take "
                "which. fit sends the first column to 'query' and the others to 'document': build it with "
                f"route_mappings={{('query', None): {first!r}, ('document', None): {second!r}}}."
            )


def _routers(model: SentenceTransformer) -> list[Router]:
    return [module for module in model if isinstance(module, Router)]


def _routes_queries(router: Router) -> bool:
    return {"query", "document"} <= _tasks(router)


def _tasks(router: Router) -> set[str]:
    return {*router.sub_modules, *(task for task, _ in router.route_mappings)}


def _name_their_route(model: SentenceTransformer, texts: Sequence[Any]) -> bool:
    """Return whether the texts are given as `{"route": text}`."""
    return isinstance(model[0], Router) and isinstance(texts[0], dict) and bool(texts[0].keys() & _tasks(model[0]))
