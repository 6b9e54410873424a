"""`CrossEncoder.fit`, on the loop of `SentenceTransformer.fit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from sentence_transformers import CrossEncoder
from torch import nn
from torch.optim import Optimizer

from ...losses.pair_scores import PairScoreLoss
from . import api as shared


def fit(
    self: CrossEncoder,
    train_dataloader: Any,
    evaluator: Any = None,
    epochs: float = 1,
    loss_fct: Any = None,
    activation_fct: Any = nn.Identity(),  # noqa: B008 (stock's default)
    scheduler: str = "WarmupLinear",
    warmup_steps: int = 10000,
    optimizer_class: type[Optimizer] = torch.optim.AdamW,
    optimizer_params: dict[str, object] = {"lr": 2e-5},  # noqa: B006 (stock's default; never changed)
    weight_decay: float = 0.01,
    evaluation_steps: int = 0,
    output_path: str | None = None,
    save_best_model: bool = True,
    max_grad_norm: float = 1,
    use_amp: bool = False,
    callback: Callable[[float, Any, int], None] | None = None,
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
    if refused := options.keys() & {"prompts", "query_prompt", "document_prompt", "negatives_per_row"}:
        raise TypeError(f"CrossEncoder.fit trains on pairs, and takes no {min(refused)}.")
    shared.fit(
        self,
        [(train_dataloader, PairScoreLoss(self, loss_fct, activation_fct))],
        evaluator=evaluator,
        epochs=epochs,
        scheduler=scheduler,
        warmup_steps=warmup_steps,
        optimizer_class=optimizer_class,
        optimizer_params=optimizer_params,
        weight_decay=weight_decay,
        evaluation_steps=evaluation_steps,
        output_path=output_path,
        save_best_model=save_best_model,
        max_grad_norm=max_grad_norm,
        use_amp=use_amp,
        callback=callback,
        show_progress_bar=show_progress_bar,
        accelerator=accelerator,
        **options,
    )
