"""Triplets whose negatives are mined while training."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from ..data.collate import NO_ROLES, avoid_double_prompt, tokenize_texts
from ..digests import digest_items, item_id
from ..distributed.process_group import ProcessGroup
from ..modeling.autocast import at_least_fp32
from ..modeling.features import Column, Features, to_device
from ..utils.checks import checked_count, checked_number
from ..utils.compat.upstream import padded_inputs, untruncated_width
from ..utils.patching import evaluating
from .base import GlobalMeanLoss, refuse_matryoshka, text_ids

_SAMPLES_PER_FORWARD = 32
_RANDOM_ATTEMPTS = 64  # to draw a negative, before the corpus is searched in order


class _BatchIds(NamedTuple):
    """The text ids of a rank's rows or of the global batch, with what all ranks must agree on."""

    rows: list[list[int]]  # for each row, the ids of its query and then of its positives
    by_text: bool  # the ids are hashes of the texts; without ids from `fit`'s collator, they are of the tokens
    seed: int
    corpus_digest: str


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
        self._corpus = _check_corpus(corpus)
        self.data_digest = digest_items(self._corpus)  # the bank's rows mean nothing in another corpus
        self.samples = min(checked_count("samples", samples, least=0), len(self._corpus))
        self.positive_term = positive_term
        self.temperature = checked_number("temperature", temperature)
        self._known_positives = _hash_positives(positives or {})
        bank_steps = checked_count("bank_steps", bank_steps)
        handicap = checked_number("handicap", handicap, may_be_zero=True)
        self.bank = MemoryBank(bank_steps, self.samples, untruncated_width(model), handicap).to(model.device)

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Tensor:
        refuse_matryoshka(self.model, "MinedTripletLoss keeps vectors of one size, and cannot go under MatryoshkaLoss.")
        group = self.group
        columns = self.filled_columns(sentence_features)
        vectors = [self._embed(column) for column in columns[:2]]
        own_rows = _text_ids_by_row(columns, vectors)
        batch = self._gather_ids(own_rows, columns, group)

        # Validation must not change what training mines from, nor depend on it.
        bank = self.bank if self.training else self.bank.empty_copy()
        self._refill_bank(bank, batch, group)
        if not own_rows:  # the zeros have a gradient, for loops that call backward on every rank
            names = ["query", "positive"] if self.positive_term else ["query"]
            return self.total({name: bank.vectors.new_zeros((), requires_grad=True) for name in names})

        queries, positives = vectors
        query_ids = [row[0] for row in own_rows]
        negative_rows = self._mine_negatives(bank, queries.detach(), query_ids, batch)
        negatives = self._embed(self._tokenize_passages(negative_rows, batch.by_text))

        positive_distances = (queries - positives).norm(dim=1)
        weight = group.size / len(batch.rows)

        def triplet_term(anchors: Tensor) -> Tensor:
            negative_distances = (anchors - negatives).norm(dim=1)
            return F.softplus((positive_distances - negative_distances) / self.temperature).sum() * weight

        terms = {"query": triplet_term(queries)}
        if self.positive_term:
            terms["positive"] = triplet_term(positives)
        return self.total(terms)

    def _embed(self, column: Features) -> Tensor:
        return at_least_fp32(self.model(column)["sentence_embedding"])

    def _gather_ids(self, own_rows: list[list[int]], columns: list[Features], group: ProcessGroup) -> _BatchIds:
        """Return the ids of the global batch, with the main process's seed."""
        own_by_text = all(getattr(column, "text_ids", None) is not None for column in columns)
        by_rank = group.all_gather_object(_BatchIds(own_rows, own_by_text, random.getrandbits(63), self.data_digest))
        if len({each.corpus_digest for each in by_rank}) > 1:
            raise ValueError("The ranks gave MinedTripletLoss different corpora. Sort a corpus that came from a set.")
        by_text = all(each.by_text for each in by_rank)
        if self._known_positives and not by_text:
            raise ValueError("MinedTripletLoss(positives=...) needs batches from fit() or smart_batching_collate.")
        all_rows = list(chain.from_iterable(each.rows for each in by_rank))
        return _BatchIds(all_rows, by_text, by_rank[0].seed, self.data_digest)

    @torch.no_grad()
    def _refill_bank(self, bank: MemoryBank, batch: _BatchIds, group: ProcessGroup) -> None:
        """Add random passages to the bank. Ranks embed equally many, wrapping around, as sharded weights require."""
        if not self.samples:
            return
        rows = random.Random(batch.seed).sample(range(len(self._corpus)), self.samples)
        per_rank = math.ceil(len(rows) / group.size)
        own_places = range(group.rank * per_rank, (group.rank + 1) * per_rank)
        own_rows = [rows[place % len(rows)] for place in own_places]
        vectors = []
        ids = []
        with evaluating(self.model):
            for start in range(0, per_rank, _SAMPLES_PER_FORWARD):
                column = self._tokenize_passages(own_rows[start : start + _SAMPLES_PER_FORWARD], batch.by_text)
                column_vectors = self._embed(column)
                vectors.append(column_vectors)
                ids.append(self._passage_ids(column, len(column_vectors)))
        all_ids = group.gather_rows(torch.cat(ids))
        all_vectors = group.gather_rows(torch.cat(vectors))
        bank.add(rows, all_ids[: len(rows)], all_vectors[: len(rows)])

    def _mine_negatives(self, bank: MemoryBank, queries: Tensor, query_ids: list[int], batch: _BatchIds) -> list[int]:
        """Return the corpus row of each query's negative."""
        related_ids: dict[int, set[int]] = defaultdict(set)  # for each query, itself and all its positives
        for row in batch.rows:
            query_id = row[0]
            related_ids[query_id].update(row, self._known_positives.get(query_id, ()))
        closest_rows = bank.closest(queries, [related_ids[query_id] for query_id in query_ids])
        negative_rows = []
        for query_id, closest_row in zip(query_ids, closest_rows):
            if closest_row >= 0:
                negative_rows.append(closest_row)
            else:
                negative_rows.append(self._draw_negative(related_ids[query_id], batch.seed + query_id, batch.by_text))
        return negative_rows

    def _draw_negative(self, related_ids: set[int], seed: int, by_text: bool) -> int:
        draws = random.Random(seed)
        random_rows = (draws.randrange(len(self._corpus)) for _ in range(_RANDOM_ATTEMPTS))
        for row in chain(random_rows, range(len(self._corpus))):
            if self._passage_id(row, by_text) not in related_ids:
                return row
        raise ValueError("Every passage in MinedTripletLoss's corpus is a positive of one query; it has no negative.")

    def _tokenize_passages(self, rows: Sequence[int], by_text: bool) -> Column:
        texts = [self._corpus[row] for row in rows]
        bare_texts, prompt = avoid_double_prompt(texts, self.roles.document_prompt, self.roles)
        with padded_inputs(self.model):
            features = tokenize_texts(
                self.model, bare_texts, is_query=False, prompt=prompt, own_lengths=self.roles.own_lengths
            )
        column = Column(features)
        if by_text:
            column.text_ids = torch.tensor([item_id(text) for text in texts])
        to_device(column, self.bank.vectors.device)
        return column

    def _passage_id(self, row: int, by_text: bool) -> int:
        if by_text:
            return item_id(self._corpus[row])
        return int(self._passage_ids(self._tokenize_passages([row], by_text=False), 1))

    def _passage_ids(self, column: Column, count: int) -> Tensor:
        no_vectors = self.bank.vectors.new_empty(count, 0)  # texts have tokens, so only the count and device are read
        return text_ids(column, no_vectors)

    def get_config_dict(self) -> dict[str, object]:
        return {
            "samples": self.samples,
            "bank_steps": len(self.bank.rows),
            "handicap": self.bank.handicap,
            "positive_term": self.positive_term,
            "temperature": self.temperature,
        }


def _hash_positives(positives: Mapping[str, Iterable[str]]) -> dict[int, set[int]]:
    ids = {}
    for query, given in positives.items():
        texts = [given] if isinstance(given, str) else given
        ids[item_id(query)] = {item_id(text) for text in texts}
    return ids


def _check_corpus(corpus: object) -> Sequence[str]:
    if isinstance(corpus, str | Mapping | set | frozenset) or not isinstance(corpus, Iterable):
        raise TypeError(f"corpus must be a list of texts, in a fixed order; got a {type(corpus).__name__}.")
    texts = list(corpus)
    if not texts:
        raise ValueError("corpus is empty; it needs passages to mine negatives from.")
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise ValueError(f"The corpus has {text!r:.60} in row {row}, in place of a text.")
    return texts


def _text_ids_by_row(columns: list[Features], vectors: list[Tensor]) -> list[list[int]]:
    """Return for each row the ids of its texts, of which the query's comes first."""
    if not vectors:
        return []
    queries = vectors[0]
    rows: list[list[int]] = [[] for _ in range(len(queries))]
    for column in columns:
        owners = getattr(column, "rows", None)
        owners = range(len(rows)) if owners is None else owners.tolist()
        for owner, text_id in zip(owners, text_ids(column, queries).tolist()):
            rows[owner].append(text_id)
    return rows


class MemoryBank(nn.Module):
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

    def empty_copy(self) -> MemoryBank:
        """Return an empty bank with room for one batch's passages."""
        _, samples, width = self.vectors.shape
        return MemoryBank(1, samples, width, self.handicap).to(self.vectors.device)

    def add(self, rows: Sequence[int], ids: Tensor, vectors: Tensor) -> None:
        """Store one batch's passages, and drop the oldest batch's."""
        is_finite = vectors.isfinite().all(dim=1)  # one overflow must not spoil the searches to come
        _push_front(self.rows, torch.tensor(rows, device=is_finite.device).where(is_finite, -1))
        _push_front(self.ids, ids)
        _push_front(self.vectors, vectors.where(is_finite[:, None], 0))

    def closest(self, queries: Tensor, excluded: Sequence[Collection[int]]) -> list[int]:
        """Return each query's nearest corpus row whose id is not `excluded` for that query, or -1 if there is none."""
        if not self.rows.numel():
            return [-1] * len(queries)
        ages = torch.arange(len(self.rows), device=queries.device)[:, None]
        penalties = (ages * self.handicap).where(self.rows >= 0, torch.inf).flatten()
        with torch.autocast(queries.device.type, enabled=False):
            distances = torch.cdist(queries, self.vectors.flatten(0, 1).to(queries.dtype)) + penalties
        query_numbers, places = self._find_excluded(excluded)
        distances[query_numbers, places] = torch.inf
        least_distances, closest_places = distances.min(dim=1)
        return self.rows.flatten()[closest_places].where(least_distances.isfinite(), -1).tolist()

    def _find_excluded(self, excluded: Sequence[Collection[int]]) -> tuple[Tensor, Tensor]:
        """Return the query's number and the place in the flattened bank, for each entry that a query excludes."""
        places_by_id: dict[int, list[int]] = defaultdict(list)
        for place, text_id in enumerate(self.ids.flatten().tolist()):
            places_by_id[text_id].append(place)
        query_numbers = []
        places = []
        for query_number, excluded_ids in enumerate(excluded):
            for text_id in excluded_ids:
                for place in places_by_id.get(text_id, ()):
                    query_numbers.append(query_number)
                    places.append(place)
        return torch.tensor(query_numbers, dtype=torch.int64), torch.tensor(places, dtype=torch.int64)


def _push_front(buffer: Tensor, newest: Tensor) -> None:
    buffer.copy_(buffer.roll(1, dims=0))
    buffer[0] = newest
