"""Everything that training changes: the model's tensors and those that the losses add."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from ...digests import digest_items, digest_tensors
from ...distributed.process_group import ProcessGroup
from ...utils.fingerprint import unused_modules
from ..fit.arguments import Objective
from .master_weights import in_fp32, keep_trained_weights_in_fp32
from .model_sync import copy_settings_from_main, differing_settings


def root_of(model: SentenceTransformer, losses: Sequence[nn.Module]) -> nn.ModuleDict:
    return nn.ModuleDict({"model": model, **{f"loss{index}": loss for index, loss in enumerate(losses)}})


def without_guides(root: nn.ModuleDict, objectives: Sequence[Objective]) -> dict[str, nn.Parameter]:
    """Return the parameters that may be trained. A guide never gets a gradient, and is not synchronised or saved."""
    guides = [guide for each in objectives for guide in each.traits.guides]
    guiding = {id(p) for guide in guides for p in guide.parameters()} - set(map(id, root["model"].parameters()))
    return {name: p for name, p in root.named_parameters() if id(p) not in guiding}


class Weights:
    def __init__(
        self,
        model: SentenceTransformer,
        objectives: Sequence[Objective],
        device: torch.device,
        trains: bool = True,
        shards: bool = False,
    ) -> None:
        """Move everything to the device, unless the back end `shards` the weights and the model is on the CPU."""
        self.model, self.device = model, device
        self.losses = losses = [each.loss for each in objectives]
        self.root = root_of(model, losses)
        home = model.device if shards and model.device.type == "cpu" else device
        if any(tensor.device != home for tensor in (*self.root.parameters(), *self.root.buffers())):
            self.root.to(home)
        self.candidates = without_guides(self.root, objectives)
        # `trainable` grows when a layer is unfrozen. A layer that is frozen later stays, and gets no gradient.
        self.trainable = {name: p for name, p in self.candidates.items() if p.requires_grad}
        if trains and not self.trainable:
            raise ValueError(
                f"Nothing to train: every parameter of the model and the losses is frozen. {_remedy(model)}"
            )
        if empty := next((name for name, p in self.trainable.items() if p.numel() == 0), None):
            raise ValueError(
                f"The parameter {empty} is empty. If a sharded run failed, load the model again. Under ZeRO-3, build "
                "losses that copy the model, such as contrastive tension, before you create the Accelerator."
            )
        in_losses = {id(p) for loss in losses for p in loss.parameters()}
        if in_losses and list(model.parameters()) and not any(id(p) in in_losses for p in model.parameters()):
            raise ValueError("No loss holds this model. Build the losses with the model that is trained.")

    def convert_to_fp32(self) -> bool:
        """Give every parameter that is trained, or has been, an fp32 master weight. Return whether any lacked one."""
        trained = (p for name, p in self.candidates.items() if p.requires_grad or name in self.trainable)
        return keep_trained_weights_in_fp32(self.model, self.root, trained)

    def buffers(self) -> dict[str, Tensor]:
        """Return the buffers that are part of a module's state, such as batch norm's running means."""
        persistent = self.root.state_dict().keys()
        return {name: buffer for name, buffer in self.root.named_buffers() if name in persistent}

    def frozen(self) -> list[nn.Parameter]:
        return [parameter for name, parameter in self.root.named_parameters() if name not in self.trainable]

    def copy_from_main(self, group: ProcessGroup) -> None:
        """Give every rank the main process's weights and model settings.

        Scripts rarely seed, so each rank has drawn its own new layers, and has ordered a set of words in its own way.
        """
        if group.size == 1:
            return
        parameters = self.root.named_parameters()
        layout: list[Any] = [(name, tuple(p.shape), p.dtype, p.requires_grad) for name, p in parameters]
        layout += [(name, type(module).__name__) for name, module in self.model.named_modules()]
        if len(set(group.all_gather_object(digest_items(map(repr, layout))))) > 1:
            raise ValueError("The ranks built different models or losses; training needs the same layers on all.")
        copy_settings_from_main(self.root, differing_settings(self.root, group), group)
        # Quantised weights are not floating point, and come from a file.
        floats = [p for p in self.root.parameters() if p.is_floating_point()]
        broadcast([*floats, *self.buffers().values()], group, self.device)

    def frozen_digest(self, as_stored: bool = False) -> str:
        """Hash the frozen weights that a vector depends on: by value, since a saved model has them in fp32."""
        unused = {id(p) for module in unused_modules(self.root) for p in module.parameters()}
        used = [parameter for parameter in self.frozen() if id(parameter) not in unused]
        return digest_tensors(used if as_stored else map(in_fp32, used))

    def requiring_gradients(self) -> list[str]:
        return [name for name, parameter in self.candidates.items() if parameter.requires_grad]

    def newly_unfrozen(self) -> list[str]:
        return [name for name in self.requiring_gradients() if name not in self.trainable]

    def add_trainable(self, names: Iterable[str]) -> dict[str, nn.Parameter]:
        added = {name: self.candidates[name] for name in names}
        self.trainable.update(added)
        return added

    def require_gradients(self, names: Iterable[str]) -> None:
        """Unfreeze these parameters, and freeze all others."""
        wanted = set(names)
        for name, parameter in self.candidates.items():
            parameter.requires_grad_(name in wanted)

    def changing(self) -> dict[str, Tensor]:
        return {**self.trainable, **self.buffers()}

    def require_finite(self) -> None:
        for name, tensor in self.changing().items():
            # A buffer may hold infinities on purpose, as in a mask.
            if tensor.isnan().any() or (name in self.trainable and tensor.isinf().any()):
                raise FloatingPointError(
                    f"The model is not saved, because {name} is not finite. Earlier saves are kept."
                )


def _remedy(model: SentenceTransformer) -> str:
    if adapters := list(getattr(model.transformers_model, "peft_config", None) or ()):
        return (
            "A saved adapter is loaded frozen. To train it further, unfreeze it first: "
            f"for name, p in model.named_parameters(): p.requires_grad_({f'.{adapters[0]}'!r} in name)"
        )
    return "Unfreeze some with requires_grad_(True), or add an adapter with model.add_adapter."


def broadcast(tensors: Iterable[Tensor], group: ProcessGroup, device: torch.device) -> None:
    """Send the main process's tensors by way of `device`, one at a time."""
    group.sync()
    with torch.no_grad():
        for tensor in tensors:
            dist.broadcast(sent := tensor.detach().to(device).contiguous(), src=0)
            if not tensor.is_contiguous() or tensor.device != sent.device:
                tensor.copy_(sent)
