"""`CrossEncoder.fit`, on the loop of `SentenceTransformer.fit`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate import Accelerator
from sentence_transformers import CrossEncoder
from torch import Tensor, nn
from torch.optim import Optimizer

from ...losses.pair_scores import PairScoreLoss
from ..step.precision import UseAmp
from . import api
from .evaluation import Evaluator, ScoreCallback

_OWN_ARGUMENTS = ("self", "train_dataloader", "loss_fct", "activation_fct", "options")
_NOT_FOR_PAIRS = {"prompts", "query_prompt", "document_prompt", "negatives_per_row"}


def fit(
    self: CrossEncoder,
    train_dataloader: Iterable[object],
    evaluator: Evaluator | None = None,
    epochs: float = 1,
    loss_fct: Callable[[Tensor, Tensor], Tensor] | None = None,
    activation_fct: Callable[[Tensor], Tensor] = nn.Identity(),  # noqa: B008 (stock's default)
    scheduler: str = "WarmupLinear",
    warmup_steps: int = 10000,
    optimizer_class: type[Optimizer] = torch.optim.AdamW,
    optimizer_params: dict[str, object] = {"lr": 2e-5},  # noqa: B006 (stock's default; never changed)
    weight_decay: float = 0.01,
    evaluation_steps: int = 0,
    output_path: str | None = None,
    save_best_model: bool = True,
    max_grad_norm: float = 1,
    use_amp: UseAmp = False,
    callback: ScoreCallback | None = None,
    show_progress_bar: bool = True,
    *,
    accelerator: Accelerator | None = None,
    **options: Any,
) -> None:
    """Train on every process that the launcher started. All of them must call this.

    N processes with batch b give the weights of one process with batch N * b. The arguments mean what they do in
    `SentenceTransformer.fit`, whose further ones, such as `checkpoint_path`, may be given as `options`.

    Args:
        train_dataloader: A loader of `InputExample`s with two texts and a label, or a data set with those columns.
        loss_fct: Takes the scores and the labels. By default binary cross-entropy for one label, else cross-entropy.
        activation_fct: Is applied to the scores before `loss_fct`.
    """
    given = dict(locals())  # the arguments, by name
    refused = options.keys() & _NOT_FOR_PAIRS
    if refused:
        raise TypeError(f"CrossEncoder.fit trains on pairs, and takes no {min(refused)}.")
    shared = {name: value for name, value in given.items() if name not in _OWN_ARGUMENTS}
    loss = PairScoreLoss(self, loss_fct, activation_fct)
    api.fit(self, [(train_dataloader, loss)], **shared, **options)
