"""How much of the global batch a loss must see for N processes to give the result of one."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator

from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from torch import nn

from ..losses.distillation import LayerwiseDistillationLoss
from ..losses.global_mean import GlobalMeanLoss
from ..losses.mined_triplet import MinedTripletLoss
from ..losses.teacher import Teacher


class Scope(enum.Enum):
    ROWS = enum.auto()  # a mean over rows: each rank takes a share, weighted by its rows
    TOKENS = enum.auto()  # a mean over target tokens: the same, weighted by its tokens
    SELF = enum.auto()  # the loss gathers and weights any shares itself
    EVEN = enum.auto()  # it gathers shares of equal size; an uneven batch is treated as WHOLE
    WHOLE = enum.auto()  # rows interact: the ranks share the embedding, and each computes the whole loss
    UNKNOWN = enum.auto()  # a user's loss: treated as ROWS, with the loader's batches kept whole


_WRAPPERS = (losses.MatryoshkaLoss, losses.AdaptiveLayerLoss)
_WITH_OWN_PASSES = (MinedTripletLoss, LayerwiseDistillationLoss)
_ROW_MEANS = (
    *(losses.CosineSimilarityLoss, losses.SoftmaxLoss, losses.ContrastiveLoss, losses.TripletLoss),
    *(losses.MarginMSELoss, losses.DistillKLDivLoss, losses.EmbedDistillLoss, losses.MSELoss),
)
_EXACT_GATHERERS = (losses.MultipleNegativesRankingLoss, losses.CachedMultipleNegativesRankingLoss)
_DECLARED = {"process": Scope.UNKNOWN, "global": Scope.WHOLE}


def own_modules(loss: nn.Module) -> Iterator[nn.Module]:
    """The loss and what it holds, without looking inside embedding models."""
    yield loss
    if not isinstance(loss, SentenceTransformer):
        for child in loss.children():
            yield from own_modules(child)


def models_in(loss: nn.Module) -> list[SentenceTransformer]:
    return list(dict.fromkeys(module for module in own_modules(loss) if isinstance(module, SentenceTransformer)))


def teachers_in(losses: Iterable[nn.Module]) -> list[Teacher]:
    return [
        part.teacher for loss in losses for part in own_modules(loss) if isinstance(part, LayerwiseDistillationLoss)
    ]


def fewest_texts(loss: nn.Module) -> int | None:
    """In a row, for a loss that takes rows of different lengths; None for any other."""
    return max((part.fewest_texts for part in own_modules(loss) if isinstance(part, GlobalMeanLoss)), default=None)


def embeds_in_pieces(loss: nn.Module) -> bool:
    return any(isinstance(part, GlobalMeanLoss) and vars(part).get("mini_batch_size") for part in own_modules(loss))


def caches_gradients(loss: nn.Module) -> bool:
    """In our way or in upstream's."""
    return embeds_in_pieces(loss) or any(getattr(part, "uses_gradient_cache", False) for part in own_modules(loss))


def pads_anew(loss: nn.Module) -> bool:
    """Whether the loss runs the model on batches of its own making, whose padding depends on the rows that it has."""
    return any(isinstance(p, MinedTripletLoss) or getattr(p, "uses_gradient_cache", False) for p in own_modules(loss))


def scope_of(loss: nn.Module) -> Scope:
    if (declared := getattr(loss, "batch_scope", None)) is not None:
        if declared not in _DECLARED:
            raise ValueError(f"{type(loss).__name__}.batch_scope must be 'process' or 'global', got {declared!r}.")
        return _DECLARED[declared]
    if isinstance(loss, _WRAPPERS):
        inner = scope_of(loss.loss)
        # AdaptiveLayerLoss adds a mean over rows, which needs other weights than these inner losses.
        if isinstance(loss, losses.AdaptiveLayerLoss):
            if embeds_in_pieces(loss) or any(isinstance(part, _WITH_OWN_PASSES) for part in own_modules(loss)):
                raise ValueError("AdaptiveLayerLoss cannot wrap mining, distillation, or a loss with mini_batch_size.")
            return {Scope.SELF: Scope.EVEN, Scope.TOKENS: Scope.WHOLE}.get(inner, inner)
        return inner
    if isinstance(loss, LayerwiseDistillationLoss) and loss.task_loss and scope_of(loss.task_loss) is not Scope.SELF:
        return Scope.WHOLE
    if isinstance(loss, GlobalMeanLoss):
        return Scope.SELF if loss.gather_across_devices else Scope.WHOLE
    if isinstance(loss, (*_ROW_MEANS, losses.DenoisingAutoEncoderLoss)) and _is_rewritten(loss):
        return Scope.UNKNOWN
    if isinstance(loss, _ROW_MEANS):
        return Scope.ROWS if _averages(loss) else Scope.WHOLE
    if isinstance(loss, losses.DenoisingAutoEncoderLoss):
        return Scope.WHOLE if loss.need_retokenization else Scope.TOKENS
    gathers = getattr(loss, "gather_across_devices", False)
    if any(base.__module__.startswith(losses.__name__) for base in type(loss).__mro__):
        return Scope.EVEN if gathers and isinstance(loss, _EXACT_GATHERERS) else Scope.WHOLE
    # A user's loss is as demanding as the losses it is made of.
    inner_scopes = {scope_of(child) for child in loss.children() if not isinstance(child, SentenceTransformer)}
    if Scope.WHOLE in inner_scopes:
        return Scope.WHOLE
    return Scope.EVEN if gathers or inner_scopes & {Scope.SELF, Scope.EVEN} else Scope.UNKNOWN


def _is_rewritten(loss: nn.Module) -> bool:
    """A subclass that computes something of its own need not be a mean over rows."""
    methods = (getattr(type(loss), name, None) for name in ("forward", "compute_loss_from_embeddings"))
    return any(method is not None and not method.__module__.startswith(losses.__name__) for method in methods)


def _averages(loss: nn.Module) -> bool:
    """False where an option turns the mean over rows into a sum or a mean weighted by class."""
    criterion = getattr(loss, "loss_fct", None)
    if criterion is not None:
        plain = getattr(criterion, "weight", None) is None and getattr(criterion, "ignore_index", -100) == -100
        return plain and getattr(criterion, "reduction", None) in ("mean", "batchmean")
    return bool(getattr(loss, "size_average", True))
