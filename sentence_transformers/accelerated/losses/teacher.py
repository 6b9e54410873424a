"""A model that is only asked, never trained."""

from __future__ import annotations

from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Transformer
from torch import Tensor

from ..features import Features, is_flat, padded_rows, repadded, take, to_device
from ..fingerprint import stored_fingerprint
from ..identity import lasting_digest, vocabulary_digest
from ..overrides import override
from ..padding import Padding, padding_of
from ..routing import features_of
from ..speed.inference import Unpadded

_PROBE = ["Ünïcode, CamelCase and 1,024 spaces  tell tokenizers apart.", "Short."]


class Teacher:
    """Not a torch module, so that nothing optimises, synchronises, shards or saves it."""

    def __init__(self, model: SentenceTransformer, student: SentenceTransformer) -> None:
        if not isinstance(model, SentenceTransformer) or not isinstance(student, SentenceTransformer):
            raise TypeError("The student and the teacher must be SentenceTransformer models.")
        if set(map(id, model.parameters())) & set(map(id, student.parameters())):
            raise ValueError("The student shares weights with the teacher. Make it with shrink or copy.deepcopy.")
        self.model = model.eval()
        self.shares_tokens = _tokenise_alike(model, student)
        self._student_side = _padding_side(student)
        self._runner: tuple[torch.device, SentenceTransformer] | None = None

    def __deepcopy__(self, memo: Any) -> Teacher:
        return self

    @cached_property
    def digest(self) -> str:
        """The hash of its weights that a checkpoint holds."""
        return lasting_digest(self.model)

    @cached_property
    def fingerprint(self) -> str:
        return repr(stored_fingerprint(self.model))

    @torch.no_grad()
    def outputs(self, column: Features, hidden_states: bool) -> Features:
        device = next(value.device for value in column.values() if isinstance(value, Tensor))
        self.model.eval()
        if self._runner is None or self._runner[0] != device:
            inert = padding_of(self.model.to(device)) is Padding.INERT
            self._runner = device, Unpadded(self.model, divide=True).model if inert else self.model
        if not self.shares_tokens:
            if getattr(column, "texts", None) is None:
                raise ValueError("A teacher with another tokenizer needs batches from fit() or smart_batching_collate.")
            column = to_device(self._tokenized(column), device)
        elif "attention_mask" in column or is_flat(column):
            column = self._in_own_layout(column)
        return outputs_of(self._runner[1], dict(column), hidden_states)

    def _tokenized(self, column: Any) -> Features:
        """The column's texts in the teacher's own tokens, with the padding that one process would give them."""
        texts, places = column.cut_from or (column.texts, None)
        features = features_of(self.model, texts, column.is_query, column.prompt)
        if places is None:
            return features
        if padded_rows(features):
            return take(features, places)
        return features_of(self.model, column.texts, column.is_query, column.prompt)

    def _in_own_layout(self, column: Features) -> Features:
        """The student's tokens, padded so that the teacher gives the vectors of its own `encode`."""
        # Positions in a flat batch count from each text's start, as they do with padding on the right.
        side = "right" if getattr(self.model[0], "can_flatten_inputs", False) else _padding_side(self.model)
        if is_flat(column) or side != self._student_side:
            return repadded(column, self.model.tokenizer.pad_token_id, side)
        return column


def _padding_side(model: SentenceTransformer) -> str:
    return getattr(getattr(model, "tokenizer", None), "padding_side", "right")


def _tokenise_alike(teacher: SentenceTransformer, student: SentenceTransformer) -> bool:
    """Apart from where they cut a long text."""
    vocabulary = vocabulary_digest(teacher)
    if vocabulary is None or vocabulary != vocabulary_digest(student):
        return False
    models = teacher, student
    with ExitStack() as stack:
        if all(isinstance(each[0], Transformer) for each in models):
            shortest = min(each.max_seq_length for each in models)
            for each in models:
                stack.enter_context(override(each, "max_seq_length", shortest))
        return all(torch.equal(*(each.preprocess([text])["input_ids"] for each in models)) for text in _PROBE)


def outputs_of(model: SentenceTransformer, features: Features, hidden_states: bool) -> Features:
    if not hidden_states:
        return model(features)
    with override(extract_model_from_parallel(model)[0].model.config, "output_hidden_states", True):
        return model(features)


def depth_and_width(model: SentenceTransformer) -> tuple[int, int]:
    if not isinstance(model[0], Transformer):
        raise ValueError(f"A {type(model[0]).__name__} has no hidden states to match. Set hidden_weight=0.")
    return model[0].config.num_hidden_layers, model[0].config.hidden_size
