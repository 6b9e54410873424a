"""Loss traits: the one table of what training must know about each loss. Describe a new loss here."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from inspect import isroutine
from typing import Any

from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from torch import Tensor, nn

from ..data.collate import RowNeeds
from ..modeling.hooks import has_own_forward
from ..modeling.stock_path import loss_reason
from ..utils.model_settings import is_from_library
from .base import GlobalMeanLoss
from .contrastive import ContrastiveBase
from .distillation import LayerwiseDistillationLoss, Teacher
from .mined_triplet import MinedTripletLoss
from .pair_scores import PairScoreLoss


class Scope(enum.Enum):
    """How much of the global batch a loss must see for N processes to give the result of one."""

    ROWS = enum.auto()  # a mean over rows: each rank's local batch is weighted by its rows
    TOKENS = enum.auto()  # a mean over target tokens: each rank's local batch is weighted by its tokens
    SELF = enum.auto()  # the loss gathers and weights local batches of any size itself
    EVEN = enum.auto()  # the loss gathers local batches of equal size; an uneven batch is treated as WHOLE
    WHOLE = enum.auto()  # rows interact: the ranks share the embedding, and each computes the whole loss
    PROCESS = enum.auto()  # declared by the user: treated as ROWS, with the loader's batches kept whole


MODELS = (SentenceTransformer, CrossEncoder)
_WRAPPERS = (losses.MatryoshkaLoss, losses.AdaptiveLayerLoss)
_WITH_OWN_PASSES = (MinedTripletLoss, LayerwiseDistillationLoss)
_ROW_MEANS = (
    *(losses.CosineSimilarityLoss, losses.SoftmaxLoss, losses.ContrastiveLoss, losses.TripletLoss),
    *(losses.MarginMSELoss, losses.DistillKLDivLoss, losses.EmbedDistillLoss, losses.MSELoss),
)
_EXACT_GATHERERS = (losses.MultipleNegativesRankingLoss, losses.CachedMultipleNegativesRankingLoss)
_TENSION = (losses.ContrastiveTensionLoss, losses.ContrastiveTensionLossInBatchNegatives)
# Their `forward` embeds each column and hands the vectors to `compute_loss_from_embeddings`.
_FROM_EMBEDDINGS = (
    *(losses.MultipleNegativesRankingLoss, losses.CoSENTLoss, losses.OnlineContrastiveLoss, losses.ContrastiveLoss),
    losses.GlobalOrthogonalRegularizationLoss,
)
_BY_CLASS = (
    *(losses.BatchAllTripletLoss, losses.BatchHardTripletLoss, losses.BatchSemiHardTripletLoss),
    losses.BatchHardSoftMarginTripletLoss,
)
_LABELLED = (
    *(losses.CosineSimilarityLoss, losses.CoSENTLoss, losses.SoftmaxLoss, losses.ContrastiveLoss, *_BY_CLASS),
    *(losses.OnlineContrastiveLoss, losses.MarginMSELoss, losses.DistillKLDivLoss, losses.EmbedDistillLoss),
    *(losses.MSELoss, losses.ContrastiveTensionLoss, PairScoreLoss),
)
_OF_ONE_TEXT = (
    *(losses.EmbedDistillLoss, losses.MSELoss, losses.GlobalOrthogonalRegularizationLoss, *_BY_CLASS),
    losses.ContrastiveTensionLossInBatchNegatives,
)
_UNLABELLED = (
    *(ContrastiveBase, MinedTripletLoss, *_EXACT_GATHERERS, losses.TripletLoss),
    *(losses.GISTEmbedLoss, losses.CachedGISTEmbedLoss),
)
_MEAN_CRITERIA = (nn.BCEWithLogitsLoss, nn.BCELoss, nn.CrossEntropyLoss, nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss)
_DECLARED = {"process": Scope.PROCESS, "global": Scope.WHOLE}
_WITHOUT_ROLES = (*_OF_ONE_TEXT, *_TENSION, losses.DenoisingAutoEncoderLoss, LayerwiseDistillationLoss, PairScoreLoss)
_DESCRIBING_METHODS = {"__init__", "__repr__", "extra_repr", "get_config_dict"}
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass(frozen=True)
class LossTraits:
    """What a loss and the losses within it need."""

    scope: Scope
    fewest_texts: int | None  # in a row, if rows may differ in length
    students: list[SentenceTransformer]  # further models that the loss trains
    guides: list[SentenceTransformer]  # models among its modules that never get a gradient
    teachers: list[Teacher]  # models that are not among its modules
    miners: list[MinedTripletLoss]  # which run the model on texts from a corpus of their own
    own_backward: list[nn.Module]  # upstream's cached losses, which replay the forward pass and call `backward`
    grad_cache: bool  # our gradient caching, which replays the forward pass within the one backward pass
    scores_negatives: bool  # the labels belong to a row's own negatives
    ties_weights: bool  # the loss ties its decoder's weights to the model's
    steps_before_all_terms: int
    takes_embeddings: nn.Module | None  # the loss within that reads only vectors and labels, which can be gathered
    may_tokenize: bool  # while it runs
    draws: bool  # from Python's or NumPy's generator, or may
    ignored_label: int | None  # rows with this label do not count towards its mean
    has_queries: bool  # its first column holds queries, and the others hold documents
    has_batch_norm: bool  # in the loss or a model, which makes the rows of any loss interact
    may_gather: bool  # it holds a user's code, which may be written for DDP and gather across ranks
    needs: RowNeeds

    @property
    def replays_forward(self) -> bool:
        return self.grad_cache or bool(self.own_backward)

    @property
    def pads_own_batches(self) -> bool:
        """Whether the loss runs the model on batches of its own making, whose padding depends on this rank's rows."""
        return bool(self.miners or self.own_backward)


def traits_of(loss: nn.Module) -> LossTraits:
    """Look up the traits of a loss, which may wrap or hold others."""
    parts: list[Any] = list(own_modules(loss))

    def of_kind(*kinds: type) -> list[Any]:
        return [part for part in parts if isinstance(part, kinds)]

    fewest_texts = max((part.fewest_texts for part in of_kind(GlobalMeanLoss)), default=None)
    is_users = loss_reason(loss) is not None
    samples = any(vars(part).get(name, 0) > 0 for part in parts for name in ("n_dims_per_step", "n_layers_per_step"))
    guides = [part.guide for part in parts if "GIST" in type(part).__name__]
    scope = _scope_of(loss)
    has_batch_norm = any(isinstance(module, (*BATCH_NORMS, nn.SyncBatchNorm)) for module in loss.modules())
    return LossTraits(
        scope=Scope.WHOLE if has_batch_norm else scope,
        fewest_texts=fewest_texts,
        students=[part.model1 for part in of_kind(*_TENSION)],
        guides=guides,
        teachers=[part.teacher for part in of_kind(LayerwiseDistillationLoss)],
        miners=of_kind(MinedTripletLoss),
        own_backward=[part for part in parts if getattr(part, "uses_gradient_cache", False)],
        grad_cache=_uses_grad_cache(loss),
        scores_negatives=bool(of_kind(losses.MarginMSELoss, losses.DistillKLDivLoss)),
        ties_weights=bool(of_kind(losses.DenoisingAutoEncoderLoss)),
        steps_before_all_terms=max(getattr(part, "steps_before_all_terms", 0) for part in parts),
        takes_embeddings=None if is_users or has_batch_norm else _taking_embeddings(loss),
        may_tokenize=is_users or bool(guides or of_kind(*_WITH_OWN_PASSES, losses.DenoisingAutoEncoderLoss)),
        draws=is_users or samples,
        ignored_label=next((part.ignore_index for part in of_kind(nn.CrossEntropyLoss, nn.NLLLoss)), None),
        has_queries=not isinstance(_unwrapped(loss), _WITHOUT_ROLES),
        has_batch_norm=has_batch_norm,
        may_gather=is_users and getattr(loss, "batch_scope", None) != "global",
        needs=_needs(loss, fewest_texts),
    )


def _taking_embeddings(loss: Any) -> nn.Module | None:
    inner = loss.loss if type(loss) is losses.MatryoshkaLoss else loss
    steps = {"embed_columns", "compute_loss_from_embeddings"}
    is_plain = isinstance(inner, _FROM_EMBEDDINGS) and steps <= set(type(inner).forward.__code__.co_names)
    return inner if is_plain else None


def _unwrapped(loss: Any) -> nn.Module:
    while isinstance(loss, _WRAPPERS):
        loss = loss.loss
    return loss


def _needs(wrapped: nn.Module, fewest_texts: int | None) -> RowNeeds:
    loss = _unwrapped(wrapped)
    name, even = type(loss).__name__, fewest_texts is None
    scores = any(isinstance(part, ContrastiveBase) and part.teacher_weight > 0 for part in own_modules(loss))
    if loss_reason(loss):  # a loss of the user's own may make the labels that it hands on
        return RowNeeds(name, 1, False, even, scores and isinstance(loss, ContrastiveBase))
    texts = (
        3 if isinstance(loss, losses.TripletLoss | losses.MarginMSELoss) else 1 if isinstance(loss, _OF_ONE_TEXT) else 2
    )
    label = scores or isinstance(loss, _LABELLED)
    return RowNeeds(name, fewest_texts or texts, label, even, scores, isinstance(loss, _UNLABELLED))


def figures_of(loss: nn.Module) -> dict[str, Tensor]:
    """Take what the loss, or a loss within it, has measured beside its value."""
    parts = (part for part in own_modules(loss) if isinstance(part, GlobalMeanLoss))
    return {name: figure for part in parts for name, figure in part.take_figures().items()}


def own_modules(loss: nn.Module) -> Iterator[nn.Module]:
    """Yield the loss and the modules that it holds, without looking inside embedding models."""
    yield loss
    if not isinstance(loss, MODELS):
        for child in loss.children():
            yield from own_modules(child)


def models_in(loss: nn.Module) -> list[Any]:
    return list(dict.fromkeys(module for module in own_modules(loss) if isinstance(module, MODELS)))


def has_mini_batches(loss: nn.Module) -> bool:
    return any(vars(part).get("mini_batch_size") for part in own_modules(loss))


def reads_tokens(loss: nn.Module) -> bool:
    """Whether a loss of the library reads a token's output, and not only sentence embeddings or scores."""
    return any(isinstance(part, losses.AdaptiveLayerLoss | LayerwiseDistillationLoss) for part in own_modules(loss))


def _uses_grad_cache(loss: nn.Module) -> bool:
    return any(isinstance(part, GlobalMeanLoss) and vars(part).get("mini_batch_size") for part in own_modules(loss))


def _scope_of(loss: nn.Module) -> Scope:
    if (declared := getattr(loss, "batch_scope", None)) is not None:
        if declared not in _DECLARED:
            raise ValueError(f"{type(loss).__name__}.batch_scope must be 'process' or 'global', got {declared!r}.")
        return _DECLARED[declared]
    if _has_users_code(loss):
        return Scope.WHOLE
    if isinstance(loss, _WRAPPERS):
        inner = _scope_of(loss.loss)
        # AdaptiveLayerLoss adds a mean over rows, which needs other weights than these inner losses.
        if isinstance(loss, losses.AdaptiveLayerLoss):
            if _uses_grad_cache(loss) or any(isinstance(part, _WITH_OWN_PASSES) for part in own_modules(loss)):
                raise ValueError("AdaptiveLayerLoss cannot wrap mining, distillation, or a loss with mini_batch_size.")
            return {Scope.SELF: Scope.EVEN, Scope.TOKENS: Scope.WHOLE}.get(inner, inner)
        return inner
    if isinstance(loss, LayerwiseDistillationLoss) and loss.task_loss and _scope_of(loss.task_loss) is not Scope.SELF:
        return Scope.WHOLE
    if isinstance(loss, PairScoreLoss):
        by_row = _works_row_by_row(loss.activation_fn) and type(loss.loss_fct) in _MEAN_CRITERIA
        return Scope.ROWS if by_row and _averages(loss) else Scope.WHOLE
    if isinstance(loss, GlobalMeanLoss):
        return Scope.SELF if loss.gather_across_devices else Scope.WHOLE
    if isinstance(loss, _ROW_MEANS):
        return Scope.ROWS if _averages(loss) else Scope.WHOLE
    if isinstance(loss, losses.DenoisingAutoEncoderLoss):
        return Scope.WHOLE if loss.need_retokenization else Scope.TOKENS
    gathers = isinstance(loss, _EXACT_GATHERERS) and loss.gather_across_devices
    return Scope.EVEN if gathers else Scope.WHOLE


def _has_users_code(module: nn.Module) -> bool:
    """Whether a user's class or method takes part in the module's computation, in which rows may then interact."""
    own_classes = [kind for kind in type(module).__mro__ if kind is not object and not is_from_library(kind)]
    methods = {name for kind in own_classes for name, value in vars(kind).items() if isroutine(value)}
    return bool(methods - _DESCRIBING_METHODS) or has_own_forward(module)


def _works_row_by_row(transformation: Any) -> bool:
    return transformation is None or type(transformation) in (nn.Identity, nn.Sigmoid, nn.Tanh, nn.ReLU)


def _averages(loss: nn.Module) -> bool:
    """Whether the loss is a plain mean over rows, which an option can turn into a sum or a class-weighted mean."""
    if not _works_row_by_row(getattr(loss, "cos_score_transformation", None)):
        return False
    criterion = getattr(loss, "loss_fct", None)
    if criterion is not None:
        if not isinstance(criterion, nn.Module) or _has_users_code(criterion):
            return False
        plain = getattr(criterion, "weight", None) is None and getattr(criterion, "ignore_index", -100) == -100
        return plain and getattr(criterion, "reduction", None) in ("mean", "batchmean")
    return bool(getattr(loss, "size_average", True))
