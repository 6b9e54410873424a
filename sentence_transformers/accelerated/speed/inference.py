"""A model without its padding, for passes that need no gradient."""

from __future__ import annotations

from typing import Any

from sentence_transformers import SentenceTransformer

from ..features import Features
from ..hooks import has_user_hooks
from ..overrides import twin
from ..upstream import is_compiled
from .autocast import AutocastForward
from .kernels import with_fast_kernels
from .packing import Packer
from .passes import PassCosts, without_padding
from .products import prefers_onednn


class Unpadded:
    """For a model whose padding is inert. Unless it may `divide` a batch, the caller does so by `costs`."""

    def __init__(self, model: SentenceTransformer, divide: bool) -> None:
        self.model, self.costs, self.packs = model, PassCosts.on(model.device, model, training=False), False
        if is_compiled(model):
            return
        packer, forward = Packer.checked(model), model[0].forward
        if model.device.type == "cpu" and prefers_onednn():
            forward = with_fast_kernels(forward, model)
        self.model, self.packs = twin(model), packer is not None
        if isinstance(model.forward, AutocastForward):
            self.model.forward = model.forward.bound_to(self.model)
        self.model[0] = twin(model[0])
        unpadded = without_padding(forward, self.costs if divide else self.costs.in_one_pass(), packer)

        def unless_changed(features: Features, **kwargs: Any) -> Features:
            changed = has_user_hooks(model) or (packer is not None and not packer.suits(model))
            return (model[0].forward if changed else unpadded)(features, **kwargs)

        self.model[0].forward = unless_changed
