"""What training needs from a back end."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple, TypedDict, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...distributed.process_group import ProcessGroup
from ..step.model_sync import SettingKey
from ..step.step_losses import StepLosses
from ..step.weights import Weights

T = TypeVar("T")
OptimizerState = dict[str, object]  # the optimizer's state for one parameter
LossScaleState = dict[str, float]  # in the form of torch's GradScaler; empty without loss scaling
WeightCopies = dict[str, Tensor]  # by name, in host memory; the other ranks than the main process have only the names


class BackendState(TypedDict, total=False):
    """A back end's part of a checkpoint, which only the main process holds."""

    weights: WeightCopies
    moments: dict[str, OptimizerState]


class UpdateOutcome(enum.Enum):
    """What became of an attempt to update the weights."""

    APPLIED = enum.auto()
    OVERFLOW = enum.auto()  # the loss scale was too high, and has been lowered
    NOT_FINITE = enum.auto()


class GradientStatus(NamedTuple):
    """What a step's backward passes have left, on one rank or on all together."""

    used: bytes  # a flag for each trained parameter: it has a gradient. Empty if the back end need not know.
    outdated: bool  # a gradient has changed since it was sent to the other ranks


class Backend:
    """Holds the weights and the optimizer state, and applies updates. All ranks call each method together.

    This base class runs the user's own modules and updates nothing, which is enough for evaluating.

    Saved state is whole tensors by parameter name, on the main process alone. It therefore does not depend on the
    back end or on the number of ranks.
    """

    lockstep = False  # every rank must make the same passes through the model
    trains_a_copy = False  # of the user's modules
    takes_sparse_gradients = False  # it reads gradients only after the backward pass, when they are dense again
    optimizer: Optimizer
    gradient_norm: float | None = None  # of the last step, before clipping
    loss_scale = 1.0  # of the last step
    scale_before_failing: LossScaleState | None = None  # the loss scaler's state before a step's first failed attempt

    def __init__(self, weights: Weights, group: ProcessGroup) -> None:
        self.weights = weights
        self.group = group

    def working_copy(self, module: T) -> T:
        """Return the module that is trained in place of one of the user's modules."""
        return module

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return compute_loss()

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add to the gradients. An update follows the `last` batch."""
        raise NotImplementedError

    def overlapping(self, objective: Hashable) -> AbstractContextManager[None]:
        """Return a context for a step's last batch, in which gradients may be exchanged as they arrive."""
        return nullcontext()

    def gradient_status(self) -> GradientStatus:
        """Return the status of this rank's gradients."""
        return GradientStatus(used=b"", outdated=False)

    def agree_on_gradients(
        self, own_tokens: int = 0, on_unfreeze: Callable[[], None] | None = None
    ) -> tuple[GradientStatus, int]:
        """Take in the parameters that any rank has unfrozen, and return the status of the gradients over all ranks.

        The step's token count is added up in the same exchange, and returned too.
        """
        own_report = (self.gradient_status(), own_tokens, self.weights.newly_unfrozen_names())
        statuses = []
        tokens = 0
        unfrozen = []
        for status, count, names in self.group.all_gather_object(own_report):
            statuses.append(status)
            tokens += count
            unfrozen += names
        if unfrozen:
            self.add_parameters(list(dict.fromkeys(unfrozen)))
            if on_unfreeze is not None:
                on_unfreeze()
            statuses = self.group.all_gather_object(self.gradient_status())
        return _merge_statuses(statuses), tokens

    def step(self, objective: int, gradients: GradientStatus, losses: StepLosses) -> UpdateOutcome:
        """Fetch the losses, apply the gradients if both are finite, and clear them."""
        raise NotImplementedError

    def add_parameters(self, names: Sequence[str]) -> None:
        """Train these parameters too, which were frozen until now."""
        raise NotImplementedError

    def follow_the_model(self, settings: Sequence[SettingKey], weights_changed: bool) -> None:
        """Apply changes in the user's modules to the back end's copy of them, if it trains one."""

    @contextmanager
    def whole_model(self, runs: bool = False) -> Iterator[None]:
        """Give the user's model the current weights on every rank, for a block in which it is saved or `runs`."""
        yield

    def close(self) -> None:
        """Leave the current weights in the user's model for good."""

    def get_weight(self, name: str) -> Tensor:
        """Return a trained parameter's whole value."""
        raise NotImplementedError

    def set_weight(self, name: str, value: Tensor) -> None:
        raise NotImplementedError

    def get_optimizer_state(self, name: str) -> OptimizerState:
        """Return the optimizer's state for a trained parameter, in whole tensors."""
        raise NotImplementedError

    def set_optimizer_state(self, name: str, saved: OptimizerState) -> None:
        raise NotImplementedError

    def get_loss_scale_state(self) -> LossScaleState:
        raise NotImplementedError

    def set_loss_scale_state(self, state: LossScaleState) -> None:
        raise NotImplementedError

    def buffers(self) -> dict[str, Tensor]:
        """Return the persistent buffers of the modules that are trained."""
        return self.weights.buffers()

    def reset_optimizer_state(self) -> None:
        self.optimizer.state.clear()

    def copy_weights(self) -> WeightCopies:
        """Copy the trained parameters and the buffers to the main process's host memory."""
        copies = {name: self._copy_on_main(self.get_weight(name)) for name in self.weights.trainable}
        for name, buffer in self.buffers().items():
            copies[name] = self._copy_on_main(buffer)
        return copies

    def load_weights(self, copies: WeightCopies) -> None:
        """Give every rank the weights that the main process holds in `copies`."""
        with torch.no_grad():
            for name in self.weights.trainable:
                self.set_weight(name, self._fetch_from_main(copies, name))
            for name, buffer in self.buffers().items():
                buffer.copy_(self._fetch_from_main(copies, name))

    def state_dict(self) -> BackendState:
        moments = {}
        for name in self.weights.trainable:
            moments[name] = {key: self._copy_on_main(value) for key, value in self.get_optimizer_state(name).items()}
        return {"weights": self.copy_weights(), "moments": moments}

    def load_state_dict(self, state: BackendState) -> None:
        self.load_weights(state.get("weights", {}))
        for name in self.weights.trainable:
            saved = self._fetch_from_main(state.get("moments", {}), name)
            if saved:
                self.set_optimizer_state(name, saved)

    def _copy_on_main(self, value: T) -> T:
        """Copy a tensor to host memory on the main process. The other ranks get None, which they never read."""
        if not self.group.is_main:
            return cast(T, None)
        if isinstance(value, Tensor):
            return cast(T, value.detach().to("cpu", copy=True))
        return value

    def _fetch_from_main(self, held_by_main: Mapping[str, T], name: str) -> T:
        return self.group.broadcast_object(lambda: held_by_main[name])


def _merge_statuses(statuses: list[GradientStatus]) -> GradientStatus:
    """Return the status in which a flag is set if any rank has set it."""
    used = statuses[0].used
    for status in statuses[1:]:
        used = bytes(ours | theirs for ours, theirs in zip(used, status.used))
    return GradientStatus(used, outdated=any(status.outdated for status in statuses))
