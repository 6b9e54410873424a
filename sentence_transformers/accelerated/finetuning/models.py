"""Loading the model, the teacher and the retriever of a run, and getting them ready for it."""

from __future__ import annotations

import os
from dataclasses import dataclass

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.model import BaseModel
from torch import nn

from ..jobs.context import JobContext
from ..jobs.loading import default_prompt, kind_of_name, load_as
from ..jobs.model_kinds import CROSS_ENCODER
from ..mining.teacher import check_teacher
from ..retrieval.similarity import CUSTOM, Similarity
from ..storage.folder import Location
from ..utils.checks import checked_count
from ..utils.fingerprint import lasting_digest
from .options import FineTuningOptions
from .recipe import Recipe
from .training.lora import check_takes_lora, unfreeze_adapters
from .training.rates import check_has_token_embeddings

DEFAULT_RETRIEVER = "sentence-transformers/all-MiniLM-L6-v2"
_FOR_DENSE_MODELS = ("query_prompt", "document_prompt", "matryoshka", "temperature", "false_negative_margin")
_FOR_GRADIENT_CACHING = ("mini_batch_size", "mini_batch_num_tokens")


@dataclass(frozen=True)
class RunModels:
    """The model that a run trains, its teacher, and the dense model that searches for it."""

    model: SentenceTransformer | CrossEncoder
    teacher: CrossEncoder | None
    retriever: SentenceTransformer | None  # a dense model is its own; a reranker on graded pairs may need none
    stored_weights: str  # their digest, before half precision was converted to fp32
    was_half_precision: bool

    @property
    def is_reranker(self) -> bool:
        return isinstance(self.model, CrossEncoder)


def load_run_models(context: JobContext, options: FineTuningOptions, is_graded: bool, searches: bool) -> RunModels:
    """Load the models on the CPU, and refuse a recipe that does not suit them. `searches` says if the test does."""
    model = load_trainable_model(context, options.model)
    _check_recipe_suits(options, model, is_graded)
    if options.max_seq_length is not None:
        _set_max_seq_length(model, options.max_seq_length)
    unfreeze_adapters(model)
    stored_weights = lasting_digest(model)
    was_half_precision = convert_half_to_fp32(model)
    teacher = None
    if options.teacher is not None:
        teacher = context.load_cross_encoder(options.teacher)
        prepare_teacher(teacher, options.max_seq_length)
    retriever = None
    if not isinstance(model, CrossEncoder):
        retriever = model
    elif searches:
        retriever = context.load_model(DEFAULT_RETRIEVER if options.retriever is None else options.retriever)
    return RunModels(model, teacher, retriever, stored_weights, was_half_precision)


def load_trainable_model(context: JobContext, given: BaseModel | Location) -> SentenceTransformer | CrossEncoder:
    """Load a dense model or a cross-encoder as what it is."""
    is_name = isinstance(given, str | os.PathLike)
    if isinstance(given, CrossEncoder) or (is_name and kind_of_name(os.fspath(given)) == CROSS_ENCODER):
        return context.load_cross_encoder(given)
    return context.load_model(given)


def choose_prompts(model: BaseModel, recipe: Recipe | None = None) -> dict[str, str]:
    """Return the prompts with which a model scores, mines and trains: the recipe's, or else its own."""
    if isinstance(model, CrossEncoder):  # which puts its default prompt before each pair by itself
        return {"query": "", "document": ""}
    own_prompts = {role: default_prompt(model, role) for role in ("query", "document")}
    return own_prompts if recipe is None else own_prompts | recipe.given_prompts


def _check_recipe_suits(options: FineTuningOptions, model: BaseModel, is_graded: bool) -> None:
    """Refuse what the recipe cannot train, before anything is scored or mined."""
    recipe = options.recipe
    if isinstance(model, CrossEncoder):
        if model.num_labels != 1:
            raise ValueError(f"The model gives {model.num_labels} scores for a pair. Name a reranker, which gives one.")
        _refuse_settings(recipe, (*_FOR_DENSE_MODELS, *_FOR_GRADIENT_CACHING), "a reranker")
    else:
        _check_dense_model(options, model)
    if is_graded:
        for_negatives = ("num_negatives", "negatives_per_row", "false_negative_margin")
        _refuse_settings(recipe, (*for_negatives, *_FOR_GRADIENT_CACHING), "graded pairs")
        if options.teacher is not None:
            raise ValueError("Graded pairs have their own scores. Leave out `teacher`, or set `score_column` to ''.")
    if recipe.embedding_learning_rate is not None:
        check_has_token_embeddings(model)
    if recipe.lora is not None:
        check_takes_lora(model)


def _refuse_settings(recipe: Recipe, names: tuple[str, ...], subject: str) -> None:
    for name in names:
        if getattr(recipe, name):
            raise ValueError(f"`{name}` does not apply to {subject}. Leave it out.")


def _check_dense_model(options: FineTuningOptions, model: SentenceTransformer) -> None:
    if options.retriever is not None:
        raise ValueError("`retriever` finds a reranker's candidates, and a dense model finds its own. Leave it out.")
    if Similarity(model).name == CUSTOM:
        raise ValueError(
            f"{type(model).__name__} has a `similarity` method of its own, which this recipe's loss cannot train. "
            "Train it in a Python script, with a loss that takes that method, such as "
            "MultipleNegativesRankingLoss(model, similarity_fct=model.similarity)."
        )
    sizes = options.recipe.matryoshka
    if sizes and sizes[0] > (model.get_embedding_dimension() or 0):
        raise ValueError(
            f"`matryoshka` has the size {sizes[0]}, but the model's vectors have {model.get_embedding_dimension()} "
            "dimensions."
        )


def list_smaller_sizes(recipe: Recipe, model: BaseModel) -> list[int]:
    """Return the Matryoshka sizes below that of the whole vectors, which are always trained and scored."""
    return [size for size in recipe.matryoshka if size < model.get_embedding_dimension()]


def load_saved_weights(model: BaseModel, output: Location, trust_remote_code: bool) -> None:
    """Make a loaded model the one that a finished run has saved."""
    kind = CrossEncoder if isinstance(model, CrossEncoder) else SentenceTransformer
    saved = load_as(kind, os.path.expanduser(output), trust_remote_code, device="cpu")
    if any(weight.dtype == torch.float32 for weight in saved.parameters()):
        convert_half_to_fp32(model)
    model.load_state_dict(saved.state_dict())
    model.prompts.update(saved.prompts)
    if saved.max_seq_length != model.max_seq_length:
        model.max_seq_length = saved.max_seq_length


def prepare_teacher(teacher: CrossEncoder, max_seq_length: int | None) -> None:
    """Make the teacher give logits, for no more of a pair than the student reads."""
    check_teacher(teacher)
    teacher.activation_fn = nn.Identity()
    if max_seq_length is not None:
        teacher.max_seq_length = min(teacher.max_seq_length, 2 * max_seq_length)


def convert_half_to_fp32(model: BaseModel) -> bool:
    """Convert a model in half precision as training would, so that both of its scores are of one kind.

    Return whether the model was converted. One with frozen weights in half precision is not.
    """
    half = [weight for weight in model.parameters() if weight.dtype in (torch.float16, torch.bfloat16)]
    if not half or not all(weight.requires_grad for weight in half):
        return False
    model.float()
    return True


def _set_max_seq_length(model: BaseModel, tokens: int) -> None:
    checked_count("max_seq_length", tokens, least=3)
    positions = _count_positions(model[0])
    if positions is not None and tokens > positions:
        raise ValueError(f"`max_seq_length` is {tokens}, but the model has {positions} positions. Lower it.")
    try:
        model.max_seq_length = tokens
    except AttributeError:
        raise ValueError("`max_seq_length` does not apply to static embeddings. Leave it out.") from None


def _count_positions(transformer: nn.Module) -> int | None:
    """Return how many tokens a model's first module can read, or None if it states no limit."""
    config = getattr(transformer, "config", None)
    positions = getattr(config, "max_position_embeddings", None)
    network = getattr(transformer, "model", None)
    embeddings = getattr(network, "embeddings", None)
    padding_index = getattr(embeddings, "padding_idx", None)
    if positions is None or padding_index is None:
        return positions
    return positions - (padding_index + 1)  # RoBERTa's positions begin after the padding's
