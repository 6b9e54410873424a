"""What the loop needs from a back end, and the state that all back ends store alike."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...distributed.process_group import ProcessGroup
from ..weights import Weights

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

    def __init__(self, weights: Weights, group: ProcessGroup) -> None:
        self.weights, self.group = weights, group

    def working(self, module: T) -> T:
        """Return the module that is trained in place of one of the user's modules."""
        return module

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return compute_loss()

    def backward(self, loss: Tensor, last: bool) -> None:
        raise NotImplementedError

    def step(self, objective: int, used: Sequence[bool], finite_loss: bool) -> Outcome:
        """Apply the gradients if they and the loss are finite, and clear them."""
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
    def whole_model(self) -> Iterator[None]:
        """Give the user's model the current weights on every rank, for the length of a block."""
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
