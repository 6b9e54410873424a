"""The frozen teacher of knowledge distillation, which reads the same texts as the student."""

from __future__ import annotations

from contextlib import ExitStack
from functools import cached_property

import torch
from accelerate.utils import extract_model_from_parallel
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Transformer
from torch import Tensor

from ..data.collate import tokenize_texts
from ..modeling.features import Column, Features, count_padded_rows, is_flat, pad_to_side, take_rows, to_device
from ..modeling.optimize import ModelOptimizations, optimize
from ..utils.fingerprint import format1_vocabulary_digest, lasting_digest, stored_fingerprint
from ..utils.patching import override

_PROBE = ["Ünïcode, CamelCase and 1,024 spaces  tell tokenizers apart.", "Short."]


class Teacher:
    """A frozen teacher. It is no torch module, so that nothing optimises, synchronises, shards or saves it."""

    def __init__(self, model: SentenceTransformer, student: SentenceTransformer) -> None:
        if not isinstance(model, SentenceTransformer) or not isinstance(student, SentenceTransformer):
            raise TypeError("The student and the teacher must be SentenceTransformer models.")
        student_weights = {id(weight) for weight in student.parameters()}
        if any(id(weight) in student_weights for weight in model.parameters()):
            raise ValueError("The student shares weights with the teacher. Make it with shrink or copy.deepcopy.")
        self.model = model.eval()
        self.shares_tokens = _tokenize_alike(model, student)
        self._student_padding_side = _padding_side(student)
        self._device: torch.device | None = None
        self._optimizations: ModelOptimizations | None = None

    def __deepcopy__(self, memo: dict[int, object]) -> Teacher:
        return self

    @cached_property
    def digest(self) -> str:
        """The hash of the teacher's weights that a checkpoint stores."""
        return lasting_digest(self.model)

    @cached_property
    def fingerprint(self) -> str:
        """The description of the teacher's weights and settings by which the ranks compare their teachers."""
        return repr(stored_fingerprint(self.model))

    @torch.no_grad()
    def outputs(self, column: Features, hidden_states: bool) -> Features:
        """Run the teacher on a column that was tokenised for the student."""
        device = next(value.device for value in column.values() if isinstance(value, Tensor))
        self.model.eval()
        optimizations = self._move_to(device)
        if not self.shares_tokens:
            column = to_device(self._tokenize_anew(column), device)
        elif "attention_mask" in column or is_flat(column):
            column = self._pad_for_teacher(column)
        return run_forward(optimizations.for_inference(divide=True), dict(column), hidden_states)

    def _move_to(self, device: torch.device) -> ModelOptimizations:
        if self._optimizations is None or self._device != device:
            self._optimizations = optimize(self.model.to(device))
            self._device = device
        return self._optimizations

    def _tokenize_anew(self, column: Features) -> Features:
        """Tokenise the column's texts for the teacher, with the padding that a single process would give them."""
        if not isinstance(column, Column) or column.texts is None:
            raise ValueError("A teacher with another tokenizer needs batches from fit() or smart_batching_collate.")
        if column.cut_from:
            global_texts, own_places = column.cut_from
            global_features = tokenize_texts(self.model, global_texts, column.is_query, column.prompt)
            if count_padded_rows(global_features):
                return take_rows(global_features, own_places)
        return tokenize_texts(self.model, column.texts, column.is_query, column.prompt)

    def _pad_for_teacher(self, column: Features) -> Features:
        """Pad the student's tokens so that the teacher gives the same vectors as its own `encode`."""
        # Positions in a flat batch count from each text's start, as they do with padding on the right.
        side = "right" if getattr(self.model[0], "can_flatten_inputs", False) else _padding_side(self.model)
        if is_flat(column) or side != self._student_padding_side:
            return pad_to_side(column, self.model.tokenizer.pad_token_id, side)
        return column


def _padding_side(model: SentenceTransformer) -> str:
    return getattr(getattr(model, "tokenizer", None), "padding_side", "right")


def _tokenize_alike(teacher: SentenceTransformer, student: SentenceTransformer) -> bool:
    """Whether two models give the same tokens, apart from where they truncate a long text."""
    vocabulary = format1_vocabulary_digest(teacher)
    if vocabulary is None or vocabulary != format1_vocabulary_digest(student):
        return False
    models = (teacher, student)
    with ExitStack() as stack:
        if all(isinstance(each[0], Transformer) for each in models):
            shortest = min(each.max_seq_length for each in models)
            for each in models:
                stack.enter_context(override(each, "max_seq_length", shortest))
        return all(torch.equal(_token_ids(teacher, text), _token_ids(student, text)) for text in _PROBE)


def _token_ids(model: SentenceTransformer, text: str) -> Tensor:
    return model.preprocess([text])["input_ids"]


def run_forward(model: SentenceTransformer, features: Features, hidden_states: bool) -> Features:
    """Run a student or a teacher. With `hidden_states`, the outputs include `all_layer_embeddings`."""
    if not hidden_states:
        return model(features)
    transformer = extract_model_from_parallel(model)[0]
    with override(transformer.model.config, "output_hidden_states", True):
        return model(features)
