"""The base class of the back ends whose gradients go straight to a torch optimizer: DDP and FSDP."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..arguments import FitArguments
from ..optim import make_optimizer, parameter_groups
from ..precision import Precision
from .base import Backend, OptimizerState, Outcome

_LEAST_FP16_EPS = 1e-4  # about the largest gradient whose square is 0 in fp16


class TorchOptimizerBackend(Backend):
    def start_optimizer(self, parameters: Mapping[str, nn.Parameter], precision: Precision, args: FitArguments) -> None:
        self.parameters, self._precision, self._args = parameters, precision, args
        self.optimizer = make_optimizer(parameters, args, announce=self.group.is_main)
        self.optimizer.zero_grad(set_to_none=True)
        self._fragile = _prone_to_underflow(self.optimizer)

    def extend_optimizer(self, parameters: Mapping[str, nn.Parameter]) -> None:
        for group in parameter_groups(parameters, self._args):
            self.optimizer.add_param_group(group)
        self._fragile = _prone_to_underflow(self.optimizer)

    def whole(self, value: Tensor) -> Tensor:
        """Gather a tensor that is laid out like a parameter. Without sharding, it is whole already."""
        return value

    def own_part(self, value: Tensor, like: Any) -> Tensor:
        """Return this rank's part of a whole tensor, laid out `like` a parameter."""
        return value.to(like.device)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._precision.backward(loss)

    def step(self, objective: int, used: Sequence[bool], finite_loss: bool) -> Outcome:
        try:
            return self._apply() if finite_loss else Outcome.NOT_FINITE
        finally:
            self.optimizer.zero_grad(set_to_none=True)

    def _apply(self) -> Outcome:
        parameters, scaler = [p for p in self.parameters.values() if p.grad is not None], self._precision.scaler
        if not parameters:
            return Outcome.APPLIED
        if any(parameter.grad is not None for parameter in self._fragile):
            raise ValueError(
                f"The model has fp16 weights, which {type(self.optimizer).__name__} would ruin: squared gradients "
                "round to 0 in that type. Call model.float() first. For speed, use the Accelerator's mixed_precision."
            )
        if scaler is not None:
            scaler.scale(torch.ones((), device=parameters[0].device))  # starts the scaler on a rank without rows
            scaler.unscale_(self.optimizer)
        grads = (parameter.grad for parameter in parameters if parameter.grad is not None)
        gradients = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
        norm = self.whole(torch.nn.utils.get_total_norm(gradients))
        self.gradient_norm = float(norm)
        finite = math.isfinite(self.gradient_norm)  # the same on all ranks, whose gradients have been averaged
        if finite:
            if 0 < self._args.max_grad_norm < self.gradient_norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, self._args.max_grad_norm, norm)
            self.optimizer.step()
        if scaler is not None and scaler.is_enabled():
            scale = scaler.get_scale()
            scaler.update()
            if not finite and scaler.get_scale() < scale:
                return Outcome.OVERFLOW
        return Outcome.APPLIED if finite else Outcome.NOT_FINITE

    def weight(self, name: str) -> Tensor:
        return self.whole(self.parameters[name].detach())

    def set_weight(self, name: str, value: Tensor) -> None:
        self.parameters[name].copy_(self.own_part(value, self.parameters[name]))

    def optimizer_state(self, name: str) -> OptimizerState:
        state = self.optimizer.state.get(self.parameters[name], {})
        return {key: self.whole(value) if isinstance(value, Tensor) else value for key, value in state.items()}

    def set_optimizer_state(self, name: str, saved: OptimizerState) -> None:
        parameter = self.parameters[name]

        def placed(key: str, value: Any) -> Any:
            if key == "step" or not isinstance(value, Tensor):
                return step_on_its_device(self.optimizer, value, parameter.device)
            return self.own_part(value, parameter) if value.shape == parameter.shape else value.to(parameter.device)

        self.optimizer.state[parameter] = {key: placed(key, value) for key, value in saved.items()}

    def loss_scale_state(self) -> dict[str, Any]:
        return {} if self._precision.scaler is None else self._precision.scaler.state_dict()

    def load_loss_scale_state(self, state: dict[str, Any]) -> None:
        if self._precision.scaler is not None and state:
            self._precision.scaler.load_state_dict({**self.loss_scale_state(), **state})


def _prone_to_underflow(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Find the fp16 weights of an optimizer like Adam, which divides by squared gradients kept in that type."""
    groups = [g for g in optimizer.param_groups if isinstance(g.get("eps"), float) and g["eps"] < _LEAST_FP16_EPS]
    return [parameter for group in groups for parameter in group["params"] if parameter.dtype == torch.float16]


def step_on_its_device(optimizer: torch.optim.Optimizer, step: Any, device: torch.device) -> Any:
    """Move a step count to where torch keeps it: the CPU, except for fused and capturable optimizers."""
    on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    return step.to(device if on_device else "cpu", copy=True) if isinstance(step, Tensor) else step
