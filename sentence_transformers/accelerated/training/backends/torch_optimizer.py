"""What the back ends share whose gradients go straight to a torch optimizer."""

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
        self.parameters, self._precision, self._max_grad_norm = parameters, precision, args.max_grad_norm
        self._args = args
        self.optimizer = make_optimizer(parameters, args, announce=self.group.is_main)
        self.optimizer.zero_grad(set_to_none=True)
        self._fragile = _prone_to_underflow(self.optimizer)

    def extend_optimizer(self, parameters: Mapping[str, nn.Parameter]) -> None:
        for group in parameter_groups(parameters, self._args):
            self.optimizer.add_param_group(group)
        self._fragile = _prone_to_underflow(self.optimizer)

    def whole(self, value: Tensor) -> Tensor:
        """The whole of a tensor that is laid out like a parameter."""
        raise NotImplementedError

    def own_part(self, value: Tensor, like: Any) -> Tensor:
        """This rank's part of a whole tensor, laid out `like` a parameter."""
        raise NotImplementedError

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
        gradients = [
            p.grad.coalesce().values() if p.grad.is_sparse else p.grad for p in parameters if p.grad is not None
        ]
        norm = self.whole(torch.nn.utils.get_total_norm(gradients))
        self.gradient_norm = float(norm)
        finite = math.isfinite(self.gradient_norm)  # the same on all ranks, whose gradients have been averaged
        if finite:
            if self._max_grad_norm and self.gradient_norm > self._max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, self._max_grad_norm, norm)
            self.optimizer.step()
        if scaler is None or not scaler.is_enabled():
            return Outcome.APPLIED if finite else Outcome.NOT_FINITE
        scale = scaler.get_scale()
        scaler.update()
        return Outcome.APPLIED if finite else Outcome.OVERFLOW if scaler.get_scale() < scale else Outcome.NOT_FINITE

    def weight(self, name: str) -> Tensor:
        return self.whole(self.parameters[name].detach())

    def set_weight(self, name: str, value: Tensor) -> None:
        self.parameters[name].copy_(self.own_part(value, self.parameters[name]))

    def optimizer_state(self, name: str) -> OptimizerState:
        state = self.optimizer.state.get(self.parameters[name], {})
        return {key: self.whole(value) if isinstance(value, Tensor) else value for key, value in state.items()}

    def set_optimizer_state(self, name: str, moments: OptimizerState) -> None:
        parameter = self.parameters[name]

        def placed(key: str, value: Any) -> Any:
            if key == "step" or not isinstance(value, Tensor):
                return step_on_its_device(self.optimizer, value, parameter.device)
            return self.own_part(value, parameter) if value.shape == parameter.shape else value.to(parameter.device)

        self.optimizer.state[parameter] = {key: placed(key, value) for key, value in moments.items()}

    def loss_scale_state(self) -> dict[str, Any]:
        return {} if self._precision.scaler is None else self._precision.scaler.state_dict()

    def load_loss_scale_state(self, state: dict[str, Any]) -> None:
        if self._precision.scaler is not None and state:
            self._precision.scaler.load_state_dict({**self.loss_scale_state(), **state})


def _prone_to_underflow(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Adam and its like divide by the root of squared gradients, which they keep in the weights' type."""
    groups = [g for g in optimizer.param_groups if isinstance(g.get("eps"), float) and g["eps"] < _LEAST_FP16_EPS]
    return [parameter for group in groups for parameter in group["params"] if parameter.dtype == torch.float16]


def step_on_its_device(optimizer: torch.optim.Optimizer, step: Any, device: torch.device) -> Any:
    """torch keeps a step count on the CPU, except for its fused and capturable optimizers."""
    on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    return step.to(device if on_device else "cpu", copy=True) if isinstance(step, Tensor) else step
