"""Checking training rows, drawing their negatives, and turning them into features, routes and labels."""

from __future__ import annotations

import math
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Router
from torch import Tensor

from ..digests import item_id
from ..modeling.features import Column, Features
from ..modeling.tokenizing.batch import has_own_lengths, tokenize
from .teacher_scores import Scores, checked_scores, is_list, padded_scores


class Row(NamedTuple):
    texts: tuple[Any, ...]
    label: Any


@dataclass(frozen=True)
class RowNeeds:
    """What a loss needs of each row."""

    loss: str
    texts: int  # at least
    label: bool
    even: bool  # all rows must have the same number of texts
    scores: bool = False  # the label is a teacher's scores
    ignores_label: bool = False

    def fitted(self, row: Row, where: str) -> Row:
        """Check a teacher's scores, or drop a list that the loss would not read."""
        if self.scores:
            return row._replace(label=checked_scores(row.texts, row.label, where))
        return row._replace(label=0) if self.ignores_label and is_list(row.label) else row


class Roles(NamedTuple):
    """How the first column, the queries, is tokenised otherwise than the documents in the other columns."""

    query_prompt: str | None = None
    document_prompt: str | None = None
    own_lengths: bool = False  # follow the model's `query_length` and `document_length`
    known_prompts: tuple[str, ...] = ()  # a text that begins with one of these gets no second prompt


NO_ROLES = Roles()
Batch = list[list[Row]]  # a global batch, as the runs of rows that the loader made of it


def as_row(example: Any, where: str) -> Row:
    """Check an `InputExample` and return its content. `where` names the example in errors."""
    if not (hasattr(example, "texts") and hasattr(example, "label")):
        raise TypeError(f"{where} is a {type(example).__name__}, not an InputExample(texts=[...], label=...).")
    texts = example.texts
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable) or not (texts := tuple(texts)):
        raise ValueError(f"{where} has texts={example.texts!r:.80}; it needs a list of one or more texts.")
    for position, text in enumerate(texts):
        if text is None or isinstance(text, int | float | bytes):
            shown = "NaN" if isinstance(text, float) and math.isnan(text) else f"{text!r:.80}"
            raise ValueError(f"{where} has {shown} in place of a text, at texts[{position}].")
    label = example.label
    return Row(texts, label.detach().cpu() if isinstance(label, Tensor) else label)


def columns_of(model: Any, rows: Sequence[Row], roles: Roles = NO_ROLES) -> list[Column]:
    """Tokenise column by column. A column holds the rows that are long enough to reach it."""
    if isinstance(model, CrossEncoder):
        return [_pairs_of(model, rows, roles)] if rows else []
    columns = []
    for position in range(max((len(row.texts) for row in rows), default=0)):
        owners = [index for index, row in enumerate(rows) if position < len(row.texts)]
        texts = [rows[index].texts[position] for index in owners]
        texts, prompt = with_one_prompt(texts, roles.document_prompt if position else roles.query_prompt, roles)
        features = features_of(model, texts, position == 0, prompt, roles.own_lengths)
        column = Column.of_rows(features, owners, len(rows))
        column.text_ids = torch.tensor([item_id(rows[index].texts[position]) for index in owners])
        column.texts, column.prompt = texts, prompt
        column.is_query = position == 0
        columns.append(column)
    return columns


def with_one_prompt(texts: list[Any], prompt: str | None, roles: Roles) -> tuple[list[Any], str | None]:
    """Return the texts and the prompt to tokenise them with, so that a text that has its prompt gets no second."""
    if not prompt or not roles.known_prompts:
        return texts, prompt
    written = _any_prompt((prompt, *roles.known_prompts))
    prompts, bare_texts = [], []
    for text in texts:
        match = written.match(text) if isinstance(text, str) else None
        own = match and match.group()
        prompts.append(own or prompt)
        bare_texts.append(text.removeprefix(own) if own else text)
    if len(set(prompts)) == 1:
        return bare_texts, prompts[0]
    return [own + text if isinstance(text, str) else text for own, text in zip(prompts, bare_texts)], None


@cache
def _any_prompt(prompts: tuple[str, ...]) -> re.Pattern[str]:
    """Match a prompt as it is, or by its labels: "title: Rome | text: " fills in "title: none | text: "."""
    longest_first = sorted(set(prompts), key=len, reverse=True)
    patterns = list(map(re.escape, longest_first))
    for prompt in longest_first:
        if re.match(r"\w+:", prompt):
            patterns.append(".{0,1000}?".join(re.findall(r"\w+:", prompt)) + " ?")
    return re.compile("|".join(patterns), re.DOTALL)


def _pairs_of(model: Any, rows: Sequence[Row], roles: Roles) -> Column:
    if odd := next((row.texts for row in rows if len(row.texts) != 2), None):
        raise ValueError(f"A CrossEncoder trains on rows of two texts, but one has {len(odd)}: {odd!r:.200}.")
    pairs = [row.texts for row in rows]
    if roles.query_prompt:
        queries, prompt = with_one_prompt([query for query, _ in pairs], roles.query_prompt, roles)
        pairs = [(query, document) for query, (_, document) in zip(queries, pairs)]
        column = Column(model.preprocess(pairs, prompt=prompt))
    else:
        column = Column(model.preprocess(pairs))
    column.texts, column.text_ids = pairs, torch.tensor([item_id(pair) for pair in pairs])
    return column


def labels_of(model: Any, rows: Sequence[Row]) -> Tensor | None:
    labels = [row.label for row in rows]
    if all(label is None for label in labels):
        return None
    score_texts = all(is_list(row.label) and len(row.label) == len(row.texts) - 1 for row in rows)
    if score_texts and (isinstance(labels[0], Scores) or len(set(map(len, labels))) > 1):
        return padded_scores([list(map(float, label)) for label in labels], model)
    try:
        if isinstance(labels[0], Tensor):
            return torch.stack(labels)
        return torch.from_numpy(np.stack(labels)) if isinstance(labels[0], np.ndarray) else torch.tensor(labels)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"A batch's labels must be numbers, or arrays of one shape; got {labels!r:.200}.") from error


def smart_batching_collate(self: SentenceTransformer, batch: Sequence[Any]) -> tuple[list[Column], Tensor | None]:
    """Turn `InputExample`s into features and labels. Rows may hold different numbers of texts."""
    rows = [as_row(example, f"Row {index} of the batch") for index, example in enumerate(batch)]
    return columns_of(self, rows), labels_of(self, rows)


def with_drawn_negatives(batches: list[Batch], count: int | None, seed: int | None) -> list[Batch]:
    """Cut each row down to at most `count` distinct negatives: drawn at random, or without a seed the first ones."""
    if count is None:
        return batches
    draws = None if seed is None else random.Random(seed)
    return [[[with_some_negatives(row, count, draws) for row in run] for run in batch] for batch in batches]


def with_some_negatives(row: Row, count: int, draws: random.Random | None) -> Row:
    if len(row.texts) <= 2:
        return row
    has_scores = isinstance(row.label, Scores)
    if not has_scores and np.ndim(row.label):
        raise ValueError(
            "negatives_per_row would separate a row's texts from its list of labels. Give negatives_per_row as a "
            "dict that names the other objectives."
        )
    by_id = {item_id(text): place for place, text in enumerate(row.texts[2:], 2)}
    by_id.pop(item_id(row.texts[1]), None)
    pool = list(by_id.values())
    places = [1, *(pool[:count] if draws is None else draws.sample(pool, min(count, len(pool))))]
    label = Scores(row.label[place - 1] for place in places) if has_scores else row.label
    return Row((row.texts[0], *(row.texts[place] for place in places)), label)


def features_of(
    model: SentenceTransformer,
    texts: Sequence[Any],
    is_query: bool,
    prompt: str | None = None,
    own_lengths: bool = False,
) -> Features:
    """Tokenise one column. Where the model tells queries from documents, the features say which they are."""
    by_task = any(map(_routes_queries, _routers(model))) or (own_lengths and has_own_lengths(model))
    if not by_task or _name_their_route(model, texts):
        return tokenize(model, texts, prompt or None)
    task = "query" if is_query else "document"
    return {**tokenize(model, texts, prompt or None, task=task), "task": task}


def check_routes(model: Any, texts: Sequence[Any]) -> None:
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
