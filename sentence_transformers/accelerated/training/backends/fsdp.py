"""FSDP2, with the settings of Accelerate's plugin."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ...distributed.process_group import ProcessGroup
from ...utils.compat import layer_class_names
from ..fit.arguments import FitArguments
from ..step.precision import Precision
from ..step.weights import Weights
from .base import TorchOptimizerBackend
from .sharded import ShardedBackend


class FSDPBackend(ShardedBackend, TorchOptimizerBackend):
    def __init__(
        self, weights: Weights, group: ProcessGroup, accelerator: Accelerator, precision: Precision, args: FitArguments
    ) -> None:
        super().__init__(weights, group)
        plugin, root = accelerator.state.fsdp_plugin, self.make_working_copy()
        if plugin.activation_checkpointing:  # transformers' own, which unlike Accelerate's replays dropout
            model: Any = self.working(weights.model)
            model.gradient_checkpointing_enable({"use_reentrant": False})
        group.sync()
        options: dict[str, Any] = {
            "mesh": init_device_mesh(weights.device.type, (group.size,)),
            "mp_policy": plugin.mixed_precision_policy or MixedPrecisionPolicy(),
            "offload_policy": plugin.cpu_offload or OffloadPolicy(),
        }
        for unit in _units(root, set(plugin.transformer_cls_names_to_wrap or layer_class_names(root))):
            fully_shard(unit, reshard_after_forward=plugin.reshard_after_forward, **options)
        fully_shard(root, **options)
        self.start_optimizer(self.working_parameters(), precision, args)
        self.empty_the_users_model()

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return self.root(compute_loss)

    def whole(self, value: Tensor) -> Tensor:
        moved = value.to(self.weights.device)
        return moved.full_tensor() if isinstance(moved, DTensor) else value

    def own_part(self, value: Tensor, like: Any) -> Tensor:
        return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None).to(like.device)


def _units(module: nn.Module, names: set[str]) -> Iterator[nn.Module]:
    for child in module.children():
        if type(child).__name__ in names:
            if not hasattr(child, "unshard"):  # a model that several losses hold is met several times
                yield child
        else:
            yield from _units(child, names)
