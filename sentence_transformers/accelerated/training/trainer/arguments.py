"""Which of the Trainer's arguments it honours, restores or refuses."""

from __future__ import annotations

from functools import wraps
from typing import Any

from ...distributed import launcher
from ...utils.compat import stock_arguments_post_init

_KEEPS_LAST = "keeps_last_batch"


@wraps(stock_arguments_post_init)
def post_init(self: Any) -> None:
    """Note that `dataloader_drop_last` was off, before upstream turns it on for several processes."""
    asked = self.dataloader_drop_last
    stock_arguments_post_init(self)
    if self.dataloader_drop_last and not asked:
        setattr(self, _KEEPS_LAST, True)


def drops_last(args: Any) -> bool:
    return args.dataloader_drop_last and not getattr(args, _KEEPS_LAST, False)


def global_batch(args: Any, batch_size: int, processes: int) -> int:
    return batch_size if args.accelerator_config.split_batches else batch_size * processes


def refuse_sharding(args: Any) -> None:
    asked = {
        "DeepSpeed": args.deepspeed or launcher.is_set("ACCELERATE_USE_DEEPSPEED"),
        "FSDP": args.fsdp or launcher.is_set("ACCELERATE_USE_FSDP"),
        "parallelism_config": getattr(getattr(args, "parallelism_config", None), "total_size", 1) > 1,
    }
    if name := next((name for name in asked if asked[name]), None):
        raise ValueError(
            f"This SentenceTransformerTrainer does not support {name}. model.fit([(dataset, loss)]) is exact under "
            "DeepSpeed and FSDP2, and upstream's Trainer runs as before."
        )


def needs_stocks_step(trainer: Any) -> str | None:
    """Name a setting whose step we cannot divide among ranks. One process then runs as stock does."""
    args, optimizer = trainer.args, str(getattr(trainer.args.optim, "value", trainer.args.optim))
    found = {
        f"optim={optimizer!r}, which updates during the backward pass": optimizer.endswith(("lomo", "_layerwise")),
        "auto_find_batch_size": args.auto_find_batch_size,
        "a model on several devices": trainer.is_model_parallel or args.n_gpu > 1,
        "mixed_precision='fp8'": trainer.accelerator.mixed_precision == "fp8",
        "XLA": trainer.accelerator.distributed_type.value == "XLA",
    }
    return next((name for name in found if found[name]), None)
