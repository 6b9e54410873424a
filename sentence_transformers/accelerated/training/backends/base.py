"""What the loop needs from a back end, and what the back ends with a plain torch optimizer share."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...distributed.process_group import ProcessGroup
from ..fit.arguments import FitArguments
from ..fit.optim import make_optimizer, parameter_groups
from ..step.master_weights import in_fp32
from ..step.precision import Precision
from ..step.step_losses import StepLosses
from ..step.weights import Weights

T = TypeVar("T")
OptimizerState = dict[str, Any]  # the optimizer's state for one parameter


class Outcome(enum.Enum):
    APPLIED = enum.auto()
    OVERFLOW = enum.auto()  # the loss scale was too high, and has been lowered
    NOT_FINITE = enum.auto()


class Backend:
    """Holds the weights and the optimizer state, and applies updates. All ranks call each method together.

    Saved state is whole tensors by parameter name, on the main process alone. It therefore does not depend on the
    back end or on the number of ranks.
    """

    lockstep = False  # every rank must make the same passes through the model
    takes_sparse_gradients = False  # it reads gradients only after the backward pass, when they are dense again
    optimizer: Optimizer
    gradient_norm: float | None = None  # of the last step, before clipping
    loss_scale = 1.0  # of the last step
    scale_before_failing: dict[str, Any] | None = None  # the loss scaler's state before a step's first failed attempt

    def __init__(self, weights: Weights, group: ProcessGroup) -> None:
        self.weights, self.group = weights, group

    def working(self, module: T) -> T:
        """Return the module that is trained in place of one of the user's modules."""
        return module

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return compute_loss()

    def backward(self, loss: Tensor, last: bool) -> None:
        raise NotImplementedError

    def overlapping(self, objective: Hashable) -> AbstractContextManager[None]:
        """Return a context for a step's last batch, in which gradients may be exchanged as they arrive."""
        return nullcontext()

    def step(self, objective: int, used: Sequence[bool], losses: StepLosses) -> Outcome:
        """Fetch the losses, apply the gradients if both are finite, and clear them."""
        raise NotImplementedError

    def has_gradients(self) -> bytes:
        """Flag the parameters that got a gradient on this rank, if the back end needs to know."""
        return b""

    def add_parameters(self, names: Sequence[str]) -> None:
        """Train these parameters too, which were frozen until now."""
        raise NotImplementedError

    def follow_the_model(self, settings: Sequence[tuple[str, ...]], weights_changed: bool) -> None:
        """Apply changes in the user's modules to the back end's copy of them, if it trains one."""

    @contextmanager
    def whole_model(self, runs: bool = False) -> Iterator[None]:
        """Give the user's model the current weights on every rank, for a block in which it is saved or `runs`."""
        yield

    def close(self) -> None:
        """Leave the current weights in the user's model for good."""

    def weight(self, name: str) -> Tensor:
        raise NotImplementedError

    def set_weight(self, name: str, value: Tensor) -> None:
        raise NotImplementedError

    def optimizer_state(self, name: str) -> OptimizerState:
        raise NotImplementedError

    def set_optimizer_state(self, name: str, saved: OptimizerState) -> None:
        raise NotImplementedError

    def loss_scale_state(self) -> dict[str, Any]:
        """Return the loss scaler's state in the form of torch's GradScaler; empty without loss scaling."""
        raise NotImplementedError

    def load_loss_scale_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def buffers(self) -> dict[str, Tensor]:
        return self.weights.buffers()

    def reset_optimizer_state(self) -> None:
        self.optimizer.state.clear()

    def copy_of_weights(self) -> dict[str, Tensor]:
        copies = {name: self._copy_on_main(self.weight(name)) for name in self.weights.trainable}
        return copies | {name: self._copy_on_main(buffer) for name, buffer in self.buffers().items()}

    def load_weights(self, copies: dict[str, Tensor]) -> None:
        with torch.no_grad():
            for name in self.weights.trainable:
                self.set_weight(name, self._broadcast(copies, name))
            for name, buffer in self.buffers().items():
                buffer.copy_(self._broadcast(copies, name))

    def state_dict(self) -> dict[str, Any]:
        optimizer_states = {
            name: {key: self._copy_on_main(value) for key, value in self.optimizer_state(name).items()}
            for name in self.weights.trainable
        }
        return {"weights": self.copy_of_weights(), "moments": optimizer_states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_weights(state.get("weights", {}))
        for name in self.weights.trainable:
            if saved := self._broadcast(state.get("moments", {}), name):
                self.set_optimizer_state(name, saved)

    def _copy_on_main(self, value: Any) -> Any:
        if not self.group.is_main:
            return None
        return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value

    def _broadcast(self, held_by_main: dict[str, Any], name: str) -> Any:
        return self.group.broadcast_object(lambda: held_by_main[name])


class TorchOptimizerBackend(Backend):
    def start_optimizer(self, parameters: Mapping[str, nn.Parameter], precision: Precision, args: FitArguments) -> None:
        self.parameters, self._precision, self._args = parameters, precision, args
        self.optimizer = make_optimizer(parameters, args, announce=self.group.is_main)
        self.optimizer.zero_grad(set_to_none=True)

    def extend_optimizer(self, parameters: Mapping[str, nn.Parameter]) -> None:
        for group in parameter_groups(parameters, self._args):
            self.optimizer.add_param_group(group)

    def whole(self, value: Tensor) -> Tensor:
        """Gather a tensor that is laid out like a parameter. Without sharding, it is whole already."""
        return value

    def own_part(self, value: Tensor, like: Any) -> Tensor:
        """Return this rank's part of a whole tensor, laid out `like` a parameter."""
        return value.to(like.device)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._precision.backward(loss)

    def step(self, objective: int, used: Sequence[bool], losses: StepLosses) -> Outcome:
        try:
            return self._apply(losses)
        finally:
            self.optimizer.zero_grad(set_to_none=True)

    def _apply(self, losses: StepLosses) -> Outcome:
        parameters, scaler = [p for p in self.parameters.values() if p.grad is not None], self._precision.scaler
        if not parameters:
            losses.fetch()
            return Outcome.APPLIED if losses.is_finite else Outcome.NOT_FINITE
        scale = torch.ones((), device=self.weights.device)
        if scaler is not None:
            scale = scaler.scale(scale)  # which also starts the scaler on a rank without rows
            scaler.unscale_(self.optimizer)
        grads = (parameter.grad for parameter in parameters if parameter.grad is not None)
        gradients = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
        norm = self.whole(torch.nn.utils.get_total_norm(gradients))
        self.gradient_norm, self.loss_scale = losses.fetch(norm, scale)
        finite = losses.is_finite and math.isfinite(self.gradient_norm)  # the same on all ranks
        if finite:
            if 0 < self._args.max_grad_norm < self.gradient_norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, self._args.max_grad_norm, norm)
            self.optimizer.step()
        elif self.scale_before_failing is None:
            self.scale_before_failing = self.loss_scale_state()
        if scaler is not None and scaler.is_enabled():
            scaler.update()
            if not finite and losses.is_finite and scaler.get_scale() < self.loss_scale:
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
            value = in_fp32(value)  # releases before 0.6 trained half-precision weights as they were
            return self.own_part(value, parameter) if value.shape == parameter.shape else value.to(parameter.device)

        self.optimizer.state[parameter] = {key: placed(key, value) for key, value in saved.items()}

    def loss_scale_state(self) -> dict[str, Any]:
        return {} if self._precision.scaler is None else self._precision.scaler.state_dict()

    def load_loss_scale_state(self, state: dict[str, Any]) -> None:
        if self._precision.scaler is not None and state:
            self._precision.scaler.load_state_dict({**self.loss_scale_state(), **state})


def step_on_its_device(optimizer: torch.optim.Optimizer, step: Any, device: torch.device) -> Any:
    """Move a step count to where torch keeps it: the CPU, except for fused and capturable optimizers."""
    on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    return step.to(device if on_device else "cpu", copy=True) if isinstance(step, Tensor) else step
