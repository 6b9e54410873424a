"""Completing a DeepSpeed configuration from `fit`'s arguments, and refusing one that cannot work."""

from __future__ import annotations

import copy
from typing import Any

from ..arguments import Settings


def completed(given: dict[str, Any], settings: Settings, accumulation: int) -> dict[str, Any]:
    config = _without_auto(copy.deepcopy(given))
    zero = config["zero_optimization"]
    if zero.get("stage") not in (1, 2, 3):
        raise ValueError(
            f"fit supports ZeRO stages 1, 2 and 3, not {zero.get('stage')}. For 0, launch without DeepSpeed."
        )
    for section, arguments in (("optimizer", "optimizer_class and optimizer_params"), ("scheduler", "scheduler")):
        if section in config:
            raise ValueError(f"Remove {section!r} from the DeepSpeed config: fit sets it, from {arguments}.")
    if config.get("gradient_clipping", settings.max_grad_norm) != settings.max_grad_norm:
        raise ValueError(
            f"DeepSpeed's gradient_clipping is {config['gradient_clipping']}, and fit's max_grad_norm is "
            f"{settings.max_grad_norm}. Make them equal, or set the first to 'auto'."
        )
    offloads = [zero.get(name) or {} for name in ("offload_optimizer", "offload_param")]
    if any(offload.get("device") == "nvme" or offload.get("ratio", 1) != 1 for offload in offloads):
        raise ValueError("fit supports neither NVMe nor partial offload. Offload to 'cpu'.")
    if config.get("tensor_parallel", {}).get("autotp_size", 0) > 1:
        raise ValueError("fit does not support tensor parallelism. Remove it from the DeepSpeed config.")
    config.pop("train_batch_size", None)
    if config.get("bf16", {}).get("enabled"):
        config["bf16"]["check_grad_overflow"] = True
    return config | {
        # The loaders decide the batches, and fit says when an update is due. Above 1, DeepSpeed keeps gradients.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": max(2, accumulation),
        "gradient_clipping": float(settings.max_grad_norm),
        # The user's optimizer is kept, with its options, also when its state is offloaded.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    """What is left to "auto" gets DeepSpeed's default."""
    kept = {key: value for key, value in section.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}
