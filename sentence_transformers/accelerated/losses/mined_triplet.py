"""Triplets whose negatives are mined while training."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from ..data.collate import NO_ROLES, features_of, with_one_prompt
from ..digests import digest_items, item_id
from ..distributed.process_group import ProcessGroup
from ..modeling.autocast import at_least_fp32
from ..modeling.features import Column, Features, to_device
from ..utils.checks import checked_count, checked_number
from ..utils.compat import ForwardDecorator, padded_inputs, untruncated_width
from ..utils.patching import evaluating
from .base import GlobalMeanLoss, text_ids

_SAMPLES_PER_FORWARD = 32


class MinedTripletLoss(GlobalMeanLoss):
    """Triplet loss with mined negatives: softplus(d(q, p) - d(q, n)), where d is the Euclidean distance.

    Rows are `[query, positive, further positive, ...]`. For each batch, random passages are embedded without gradient
    and join a bank. A query's negative is the closest entry that is not its positive, or else a random passage.

    Args:
        model: The model to train.
        corpus: The passages, the same on all ranks.
        samples: How many passages join the bank with each batch, all ranks together. With 0, negatives are random.
        bank_steps: For how many batches a passage stays in the bank.
        handicap: What each batch of age adds to an entry's distance, because its vector is out of date.
        positives: Each query's positives, where it has some outside its row. Those in the same batch are known.
        positive_term: Add softplus(d(q, p) - d(p, n)).
        temperature: What the differences of distances are divided by.
    """

    roles = NO_ROLES  # `fit` sets them, so that the corpus is tokenised like the other documents

    def __init__(
        self,
        model: SentenceTransformer,
        corpus: Sequence[str],
        *,
        samples: int = 32,
        bank_steps: int = 32,
        handicap: float = 0.002,
        positives: Mapping[str, Iterable[str]] | None = None,
        positive_term: bool = False,
        temperature: float = 1.0,
    ) -> None:
        super().__init__(model)
        self._corpus = _checked_corpus(corpus)
        self.data_digest = digest_items(self._corpus)  # the bank's rows mean nothing in another corpus
        self.samples = min(checked_count("samples", samples, least=0), len(self._corpus))
        self.positive_term, self.temperature = positive_term, checked_number("temperature", temperature)
        self._known = {
            item_id(query): set(map(item_id, [texts] if isinstance(texts, str) else texts))
            for query, texts in (positives or {}).items()
        }
        steps, handicap = checked_count("bank_steps", bank_steps), checked_number("handicap", handicap, True)
        self.bank = Bank(steps, self.samples, untruncated_width(model), handicap).to(model.device)

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Tensor:
        if isinstance(self.model.forward, ForwardDecorator):
            raise ValueError("MinedTripletLoss keeps vectors of one size, and cannot go under MatryoshkaLoss.")
        group, columns = self.group, self.filled_columns(sentence_features)
        vectors = [self._embed(column) for column in columns[:2]]
        # Without ids from `fit`'s collator, texts are told apart by their tokens.
        by_text = all(getattr(column, "text_ids", None) is not None for column in columns)
        own = _ids_by_row(columns, vectors)
        gathered = group.all_gather_object((own, by_text, random.getrandbits(63), self.data_digest))
        rows_by_rank, by_text_by_rank, seeds, digests = zip(*gathered)
        rows, by_text, seed = [row for each in rows_by_rank for row in each], all(by_text_by_rank), seeds[0]
        if len(set(digests)) > 1:
            raise ValueError("The ranks gave MinedTripletLoss different corpora. Sort a corpus that came from a set.")
        if self._known and not by_text:
            raise ValueError("MinedTripletLoss(positives=...) needs batches from fit() or smart_batching_collate.")
        # Validation must not change what training mines from, nor depend on it.
        bank = self.bank if self.training else self.bank.empty_copy()
        self._refill(bank, random.Random(seed).sample(range(len(self._corpus)), self.samples), by_text, group)
        names = ("query", "positive")[: 1 + self.positive_term]
        if not own:  # the zeros have a gradient, for loops that call backward on every rank
            return self.total({name: bank.vectors.new_zeros((), requires_grad=True) for name in names})
        related: dict[int, set[int]] = defaultdict(set)
        for row in rows:
            related[row[0]].update(row, self._known.get(row[0], ()))
        queries, positives = vectors
        mined = bank.closest(queries.detach(), [related[row[0]] for row in own])
        chosen = [
            self._random_negative(related[row[0]], seed + row[0], by_text) if found < 0 else found
            for row, found in zip(own, mined)
        ]
        negatives = self._embed(self._column(chosen, by_text))
        near = (queries - positives).norm(dim=1)
        far = {name: (anchors - negatives).norm(dim=1) for name, anchors in zip(names, vectors)}
        weight = group.size / len(rows)
        return self.total({name: F.softplus((near - d) / self.temperature).sum() * weight for name, d in far.items()})

    def _embed(self, column: Features) -> Tensor:
        return at_least_fp32(self.model(column)["sentence_embedding"])

    def _column(self, rows: Sequence[int], by_text: bool) -> Column:
        texts = [self._corpus[row] for row in rows]
        with padded_inputs(self.model):
            bare_texts, prompt = with_one_prompt(list(texts), self.roles.document_prompt, self.roles)
            column = Column(features_of(self.model, bare_texts, False, prompt, self.roles.own_lengths))
        column.text_ids = torch.tensor([item_id(text) for text in texts]) if by_text else None
        to_device(column, self.bank.vectors.device)
        return column

    def _ids(self, column: Column, count: int) -> Tensor:
        return text_ids(column, self.bank.vectors.new_empty(count, 0))

    @torch.no_grad()
    def _refill(self, bank: Bank, rows: list[int], by_text: bool, group: ProcessGroup) -> None:
        """Add corpus rows to the bank. Ranks embed equally many, wrapping around, as sharded weights require."""
        if not rows:
            return
        size = -(-len(rows) // group.size)
        mine = [rows[place % len(rows)] for place in range(group.rank * size, (group.rank + 1) * size)]
        vectors, ids = [], []
        with evaluating(self.model):
            for start in range(0, size, _SAMPLES_PER_FORWARD):
                column = self._column(mine[start : start + _SAMPLES_PER_FORWARD], by_text)
                vectors.append(self._embed(column))
                ids.append(self._ids(column, len(vectors[-1])))
        bank.add(rows, *(group.gather_rows(torch.cat(each))[: len(rows)] for each in (ids, vectors)))

    def _random_negative(self, related: set[int], seed: int, by_text: bool) -> int:
        draws, size = random.Random(seed), len(self._corpus)
        for attempt in range(64 + size):
            row = draws.randrange(size) if attempt < 64 else attempt - 64
            found = item_id(self._corpus[row]) if by_text else int(self._ids(self._column([row], False), 1))
            if found not in related:
                return row
        raise ValueError("Every passage in MinedTripletLoss's corpus is a positive of one query; it has no negative.")

    def get_config_dict(self) -> dict[str, Any]:
        bank = {"samples": self.samples, "bank_steps": len(self.bank.rows), "handicap": self.bank.handicap}
        return {**bank, "positive_term": self.positive_term, "temperature": self.temperature}


def _checked_corpus(corpus: Any) -> Sequence[str]:
    if isinstance(corpus, str | Mapping | set | frozenset) or not isinstance(corpus, Iterable):
        raise TypeError(f"corpus must be a list of texts, in a fixed order; got a {type(corpus).__name__}.")
    texts = list(corpus)
    if not texts:
        raise ValueError("corpus is empty; it needs passages to mine negatives from.")
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise ValueError(f"The corpus has {text!r:.60} in row {row}, in place of a text.")
    return texts


def _ids_by_row(columns: list[Features], vectors: list[Tensor]) -> list[list[int]]:
    rows: list[list[int]] = [[] for _ in (vectors[0] if vectors else ())]
    for column in columns:
        owners = getattr(column, "rows", None)
        for row, text in zip(range(len(rows)) if owners is None else owners.tolist(), text_ids(column, vectors[0])):
            rows[row].append(int(text))
    return rows


class Bank(nn.Module):
    """A memory bank of the last `steps` batches' passages, newest first, in buffers so that checkpoints hold it."""

    rows: Tensor  # in the corpus; -1 for an empty place
    ids: Tensor
    vectors: Tensor

    def __init__(self, steps: int, samples: int, width: int, handicap: float) -> None:
        super().__init__()
        self.handicap = handicap
        self.register_buffer("rows", torch.full((steps, samples), -1))
        self.register_buffer("ids", torch.zeros(steps, samples, dtype=torch.int64))
        self.register_buffer("vectors", torch.zeros(steps, samples, width))

    def empty_copy(self) -> Bank:
        return Bank(1, *self.vectors.shape[1:], self.handicap).to(self.vectors.device)  # type: ignore[call-arg]

    def add(self, rows: Sequence[int], ids: Tensor, vectors: Tensor) -> None:
        finite = vectors.isfinite().all(dim=1)  # one overflow must not spoil the searches to come
        places = torch.tensor(rows, device=finite.device).where(finite, -1)
        for stored, newest in ((self.rows, places), (self.ids, ids), (self.vectors, vectors.where(finite[:, None], 0))):
            stored.copy_(stored.roll(1, dims=0))
            stored[0] = newest

    def closest(self, queries: Tensor, excluded: Sequence[Collection[int]]) -> list[int]:
        """Return each query's nearest corpus row whose id is not `excluded` for that query, or -1 if there is none."""
        if not self.rows.numel():
            return [-1] * len(queries)
        ages = torch.arange(len(self.rows), device=queries.device)[:, None]
        penalties = (ages * self.handicap).where(self.rows >= 0, torch.inf).flatten()
        with torch.autocast(queries.device.type, enabled=False):
            distances = torch.cdist(queries, self.vectors.flatten(0, 1).to(queries.dtype)) + penalties
        places: dict[int, list[int]] = {}
        for place, text in enumerate(self.ids.flatten().tolist()):
            places.setdefault(text, []).append(place)
        pairs = [(row, at) for row, texts in enumerate(excluded) for text in texts for at in places.get(text, ())]
        distances[tuple(torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T)] = torch.inf
        least, found = distances.min(dim=1)
        return self.rows.flatten()[found].where(least.isfinite(), -1).tolist()
