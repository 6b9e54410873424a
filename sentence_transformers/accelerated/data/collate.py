"""Turning training rows into features and labels, with the prompts and routes of queries and documents."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from sentence_transformers import CrossEncoder, InputExample, SentenceTransformer
from sentence_transformers.base.model import BaseModel
from sentence_transformers.sentence_transformer.modules import Router
from torch import Tensor

from ..digests import item_id
from ..modeling.features import Column, Features
from ..modeling.tokenizing.batch import has_own_lengths, tokenize
from .rows import Row, check_example
from .teacher_scores import TeacherScores, is_list_label, pad_scores

_PROMPT_LABEL = re.compile(r"\w+:")


class ColumnRoles(NamedTuple):
    """How the first column, the queries, is tokenised otherwise than the documents in the other columns."""

    query_prompt: str | None = None
    document_prompt: str | None = None
    own_lengths: bool = False  # follow the model's `query_length` and `document_length`
    known_prompts: tuple[str, ...] = ()  # a text that begins with one of these gets no second prompt


NO_ROLES = ColumnRoles()


def smart_batching_collate(
    self: SentenceTransformer, batch: Sequence[InputExample]
) -> tuple[list[Column], Tensor | None]:
    """Turn `InputExample`s into features and labels. Rows may hold different numbers of texts."""
    rows = [check_example(example, f"Row {index} of the batch") for index, example in enumerate(batch)]
    return tokenize_columns(self, rows), collate_labels(self, rows)


def tokenize_columns(model: BaseModel, rows: Sequence[Row], roles: ColumnRoles = NO_ROLES) -> list[Column]:
    """Tokenise the rows column by column. A column holds the rows that are long enough to reach it."""
    if not rows:
        return []
    if isinstance(model, CrossEncoder):
        return [_tokenize_pairs(model, rows, roles)]
    width = max(len(row.texts) for row in rows)
    return [_tokenize_column(model, rows, position, roles) for position in range(width)]


def _tokenize_column(model: SentenceTransformer, rows: Sequence[Row], position: int, roles: ColumnRoles) -> Column:
    is_query = position == 0
    owners = [index for index, row in enumerate(rows) if position < len(row.texts)]
    given_texts = [rows[index].texts[position] for index in owners]
    role_prompt = roles.query_prompt if is_query else roles.document_prompt
    texts, prompt = avoid_double_prompt(given_texts, role_prompt, roles)
    features = tokenize_texts(model, texts, is_query, prompt, roles.own_lengths)
    column = Column.of_rows(features, owners, len(rows))
    column.text_ids = torch.tensor([item_id(text) for text in given_texts])
    column.texts = texts
    column.prompt = prompt
    column.is_query = is_query
    return column


def _tokenize_pairs(model: CrossEncoder, rows: Sequence[Row], roles: ColumnRoles) -> Column:
    pairs = [row.texts for row in rows]
    for pair in pairs:
        if len(pair) != 2:
            raise ValueError(f"A CrossEncoder trains on rows of two texts, but one has {len(pair)}: {pair!r:.200}.")
    if roles.query_prompt:
        queries, prompt = avoid_double_prompt([query for query, _ in pairs], roles.query_prompt, roles)
        documents = [document for _, document in pairs]
        pairs = list(zip(queries, documents))
        column = Column(model.preprocess(pairs, prompt=prompt))
    else:
        column = Column(model.preprocess(pairs))
    column.texts = list(pairs)
    column.text_ids = torch.tensor([item_id(pair) for pair in pairs])
    return column


def tokenize_texts(
    model: SentenceTransformer,
    texts: Sequence[object],
    is_query: bool,
    prompt: str | None = None,
    own_lengths: bool = False,
) -> Features:
    """Tokenise one column's texts. Where the model tells queries from documents, the features say which they are."""
    routes_by_task = any(_routes_queries(router) for router in _routers_in(model))
    depends_on_task = routes_by_task or (own_lengths and has_own_lengths(model))
    if not depends_on_task or _texts_name_their_route(model, texts):
        return tokenize(model, texts, prompt or None)
    task = "query" if is_query else "document"
    return {**tokenize(model, texts, prompt or None, task=task), "task": task}


def avoid_double_prompt(
    texts: Sequence[object], prompt: str | None, roles: ColumnRoles
) -> tuple[list[object], str | None]:
    """Return the texts and the prompt to tokenise them with, so that a text that has its prompt gets no second."""
    if not prompt or not roles.known_prompts:
        return list(texts), prompt
    pattern = _compile_prompt_pattern((prompt, *roles.known_prompts))
    prompts = []
    bare_texts: list[object] = []
    for text in texts:
        match = pattern.match(text) if isinstance(text, str) else None
        if match and match.group():
            prompts.append(match.group())
            bare_texts.append(match.string[match.end() :])
        else:
            prompts.append(prompt)
            bare_texts.append(text)
    if len(set(prompts)) == 1:
        return bare_texts, prompts[0]
    # A call takes only one prompt, so each text gets its own written before it.
    return [own + text if isinstance(text, str) else text for own, text in zip(prompts, bare_texts)], None


@cache
def _compile_prompt_pattern(prompts: tuple[str, ...]) -> re.Pattern[str]:
    """Match a prompt as it is, or by its labels: "title: Rome | text: " fills in "title: none | text: "."""
    longest_first = sorted(set(prompts), key=len, reverse=True)
    patterns = [re.escape(prompt) for prompt in longest_first]
    for prompt in longest_first:
        if _PROMPT_LABEL.match(prompt):
            labels = _PROMPT_LABEL.findall(prompt)
            patterns.append(".{0,1000}?".join(labels) + " ?")
    return re.compile("|".join(patterns), re.DOTALL)


def collate_labels(model: BaseModel, rows: Sequence[Row]) -> Tensor | None:
    """Stack the rows' labels, or return None if no row has one. Lists of scores may differ in length."""
    labels = [row.label for row in rows]
    if all(label is None for label in labels):
        return None
    if _are_scores_to_pad(rows):
        return pad_scores([list(map(float, label)) for label in labels], model)
    try:
        return _stack_labels(labels)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"A batch's labels must be numbers, or arrays of one shape; got {labels!r:.200}.") from error


def _are_scores_to_pad(rows: Sequence[Row]) -> bool:
    has_a_score_for_each_document = all(
        is_list_label(row.label) and len(row.label) == len(row.texts) - 1 for row in rows
    )
    if not has_a_score_for_each_document:
        return False
    lengths = {len(row.label) for row in rows}
    return isinstance(rows[0].label, TeacherScores) or len(lengths) > 1


def _stack_labels(labels: list[Any]) -> Tensor:
    if isinstance(labels[0], Tensor):
        return torch.stack(labels)
    if isinstance(labels[0], np.ndarray):
        return torch.from_numpy(np.stack(labels))
    return torch.tensor(labels)


def check_routes(model: BaseModel, texts: Sequence[object]) -> None:
    """Refuse texts that would all take a router's default branch, and leave the others untrained."""
    for router in _routers_in(model):
        routes = list(router.sub_modules)
        has_modality_routes = any(route in router.modalities for route in routes)
        chooses_by_itself = _routes_queries(router) or router.route_mappings or has_modality_routes
        if len(routes) > 1 and not chooses_by_itself and not _texts_name_their_route(model, texts):
            raise ValueError(
                f"The model has a Router with the routes {routes}, and nothing says which texts take "
                "which. fit sends the first column to 'query' and the others to 'document': build it with "
                f"route_mappings={{('query', None): {routes[0]!r}, ('document', None): {routes[1]!r}}}."
            )


def _routers_in(model: BaseModel) -> list[Router]:
    return [module for module in model if isinstance(module, Router)]


def _routes_queries(router: Router) -> bool:
    return {"query", "document"} <= _tasks_of(router)


def _tasks_of(router: Router) -> set[str]:
    mapped_tasks = {task for task, _ in router.route_mappings}
    return set(router.sub_modules) | mapped_tasks


def _texts_name_their_route(model: BaseModel, texts: Sequence[object]) -> bool:
    """Whether the texts are given as `{"route": text}`."""
    if not isinstance(model[0], Router) or not isinstance(texts[0], dict):
        return False
    return not _tasks_of(model[0]).isdisjoint(texts[0])
