"""Mixed precision, as the Accelerator or `use_amp` asks for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Literal

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ...modeling.autocast import AutocastForward
from ...utils.logging import logger
from ...utils.patching import override

AutocastFactory = Callable[[], AbstractContextManager[object]]
UseAmp = bool | Literal["bf16"]  # True is fp16, as in stock
HALF_TYPES_BY_NAME = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Precision:
    """A run's autocast and loss scaler. Models run under autocast and losses in fp32, as they do under Accelerate."""

    def __init__(self, accelerator: Accelerator, use_amp: UseAmp, required: torch.dtype | None = None) -> None:
        """`required` is the type in which the model must compute if no mixed precision is asked for."""
        if accelerator.mixed_precision == "fp8":
            raise ValueError("fit does not support mixed_precision='fp8'. Use 'bf16' or 'fp16'.")
        self._accelerator = accelerator
        self._device_type = accelerator.device.type
        self._under_deepspeed = accelerator.distributed_type.value == "DEEPSPEED"
        self.scaler = accelerator.scaler
        self.autocast: AutocastFactory | None = accelerator.autocast if accelerator.native_amp else None
        self.name: str = accelerator.mixed_precision if accelerator.native_amp else "no"

        if self._under_deepspeed:
            if use_amp and accelerator.mixed_precision == "no":
                raise ValueError("Under DeepSpeed, set mixed_precision on the Accelerator in place of use_amp.")
        elif self.autocast is None:
            if use_amp == "bf16":
                self._use_own_autocast(torch.bfloat16)
            elif use_amp and self._device_type != "cpu":
                self._use_own_autocast(torch.float16)
            elif use_amp or accelerator.mixed_precision != "no":
                self._warn_of_full_precision()
        if self.autocast is None and required is not None:
            self._use_own_autocast(required)

    def _use_own_autocast(self, dtype: torch.dtype) -> None:
        self.name = "fp16" if dtype == torch.float16 else "bf16"
        self.autocast = partial(torch.autocast, self._device_type, dtype)
        if dtype == torch.float16 and not self._under_deepspeed:
            self.scaler = torch.amp.GradScaler(self._device_type)

    def _warn_of_full_precision(self) -> None:
        if self._accelerator.is_main_process:
            asked = "fp16" if self._accelerator.mixed_precision == "no" else self._accelerator.mixed_precision
            logger.warning(
                f"Mixed precision ({asked}) was asked for, but this {self._device_type} run trains without it."
            )

    def use_cast_weights(self, name: str) -> None:
        """Turn autocast off for a back end that keeps half-precision weights. Outputs are still converted to fp32."""
        self.name = name
        self.autocast = nullcontext

    @contextmanager
    def casting(self, model: nn.Module) -> Iterator[None]:
        """Run the user's model in the training precision for the length of a block, as stock's Trainer evaluates it.

        Only `forward` is cast, so an evaluator's similarities stay in fp32. The user's model has fp32 weights also
        where the back end trains a half-precision copy.
        """
        if self.name not in HALF_TYPES_BY_NAME:
            yield
            return
        handler = self._accelerator.autocast_handler
        options = handler.to_kwargs() if handler else {}
        autocast = partial(torch.autocast, self._accelerator.device.type, HALF_TYPES_BY_NAME[self.name], **options)
        with override(model, "forward", AutocastForward(model, autocast, vars(model).get("forward"))):
            yield

    def backward(self, loss: Tensor) -> None:
        """Run the backward pass, with the loss scale if there is one."""
        if self.scaler is not self._accelerator.scaler:
            loss = self.scaler.scale(loss)
        # The Accelerator divides by this; our batches are weighted by their rows instead.
        self._accelerator.backward(loss * self._accelerator.gradient_accumulation_steps)
