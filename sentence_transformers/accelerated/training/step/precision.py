"""Mixed precision, as the Accelerator or `use_amp` asks for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ...modeling.autocast import AutocastForward
from ...utils.logging import logger
from ...utils.patching import override

_HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Precision:
    """Models run under autocast and losses in fp32, as with a model that Accelerate has prepared."""

    def __init__(self, accelerator: Accelerator, use_amp: bool, required: torch.dtype | None = None) -> None:
        """`required` is the type in which the model must compute if no mixed precision is asked for."""
        self._accelerator = accelerator
        self.scaler = accelerator.scaler
        self.autocast: Callable[[], Any] | None = accelerator.autocast if accelerator.native_amp else None
        self.name = accelerator.mixed_precision if accelerator.native_amp else "no"
        device = accelerator.device.type
        if accelerator.mixed_precision == "fp8":
            raise ValueError("fit does not support mixed_precision='fp8'. Use 'bf16' or 'fp16'.")
        if accelerator.distributed_type.value == "DEEPSPEED":
            if use_amp and accelerator.mixed_precision == "no":
                raise ValueError("Under DeepSpeed, set mixed_precision on the Accelerator in place of use_amp.")
        elif self.autocast is None and use_amp and device != "cpu":
            self.scaler, self.name = torch.amp.GradScaler(device), "fp16"
            self.autocast = lambda: torch.autocast(device, torch.float16)
        elif self.autocast is None and (use_amp or accelerator.mixed_precision != "no") and accelerator.is_main_process:
            asked = "fp16" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
            logger.warning(f"Mixed precision ({asked}) was asked for, but this {device} run trains without it.")
        if self.autocast is None and required is not None:
            self.name = next(name for name, dtype in _HALF_TYPES.items() if dtype == required)
            self.autocast = partial(torch.autocast, device, required)
            if required == torch.float16 and accelerator.distributed_type.value != "DEEPSPEED":
                self.scaler = torch.amp.GradScaler(device)

    def use_cast_weights(self, name: str) -> None:
        """Turn autocast off for a back end that keeps half-precision weights. Outputs are still converted to fp32."""
        self.name, self.autocast = name, nullcontext

    @contextmanager
    def evaluating(self, model: nn.Module) -> Iterator[None]:
        """Run the user's model in the training precision for the length of a block, as stock's Trainer evaluates it.

        Only `forward` is cast, so an evaluator's similarities stay in fp32. The user's model has fp32 weights also
        where the back end trains a half-precision copy.
        """
        if self.name not in _HALF_TYPES:
            yield
            return
        handler = self._accelerator.autocast_handler
        options = handler.to_kwargs() if handler else {}
        autocast = partial(torch.autocast, self._accelerator.device.type, _HALF_TYPES[self.name], **options)
        with override(model, "forward", AutocastForward(model, autocast, vars(model).get("forward"))):
            yield

    def backward(self, loss: Tensor) -> None:
        if self.scaler is not self._accelerator.scaler:
            loss = self.scaler.scale(loss)
        # The Accelerator divides by this; our batches are weighted by their rows instead.
        self._accelerator.backward(loss * self._accelerator.gradient_accumulation_steps)
