"""Sequence packing: running the real tokens of a padded batch as one long row."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from sentence_transformers.base.model import BaseModel
from torch import Tensor
from transformers.models.mpnet.modeling_mpnet import create_position_ids_from_input_ids

from ...utils.checks import is_out_of_memory
from ...utils.compat import attention_implementation, shallow_copy
from ..architectures import MASK_PER_LAYER_TYPE, ONE_WINDOW, PACKABLE
from ..branches import Branch, branches_of
from ..features import Features
from ..probe import backbone_inputs, is_close, obstacle_in, probing, warn_once
from .attention import Lengths, PackedMask, attention_dtype
from .compiling import reading_offsets, with_plain_masks
from .fused_encoder import FusedEncoder
from .varlen import Use, kernel_for

_PROBE = ["This longer text makes the tokenizer pad the others by a good many positions.", "A text.", "One more text."]
_PROBE_WINDOW = 2


class Packer:
    """Makes the packed inputs for one backbone."""

    def __init__(self, backbone: Any) -> None:
        config, self._backbone = backbone.config, backbone
        causal = any(vars(module).get("is_causal") is True for module in backbone.modules())
        self._causal = causal and getattr(config, "is_causal", True) is not False
        self._per_layer_type = config.model_type in MASK_PER_LAYER_TYPE
        slides = "sliding_attention" in config.layer_types if self._per_layer_type else config.model_type in ONE_WINDOW
        self._options = {"use_cache": False} if causal and getattr(config, "use_cache", False) else {}
        self.window = config.sliding_window if slides else None

    @classmethod
    def checked(cls, model: BaseModel, compiles: bool = False) -> list[bool] | None:
        """Return which branches give their plain output when packed, or None if none does. Padding must be inert."""
        passed = [
            not obstacle_in(each) and not cls.obstacle(each) and _passes(each, compiles) for each in branches_of(model)
        ]
        return passed if any(passed) else None

    @staticmethod
    def obstacle(branch: Branch) -> str | None:
        """Name a setting that rules out packing. A callback can change them after the probe."""
        config = branch.backbone.config
        if config.model_type == "mpnet":  # whose own attention takes no mask of ours
            return None if FusedEncoder.suits(branch.backbone) else "its MPNet layers are wrapped or replaced"
        if config.model_type not in PACKABLE:
            return f"its architecture, {config.model_type}, cannot be packed"
        if attention_implementation(config) != "sdpa":  # eager attention adds the mask to its scores
            return f"packing needs SDPA attention, not {attention_implementation(config)}"
        if any("Checkpoint" in type(module).__name__ for module in branch.network.modules()):
            return "torch's checkpoint wrapper would save the packed mask as a plain tensor"
        return None

    def positions(self, tokens: Tensor) -> Tensor:
        """Return the position that the backbone gives each token of a padded batch."""
        embeddings: Any = getattr(self._backbone, "embeddings", None)
        # RoBERTa's and MPNet's positions begin after the padding id, and skip that token also within a text.
        if self._backbone.config.model_type == "mpnet":
            return create_position_ids_from_input_ids(tokens, embeddings.padding_idx)
        if number := getattr(embeddings, "create_position_ids_from_input_ids", None):
            return number(tokens, embeddings.padding_idx)
        return torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)

    def run(self, forward: Callable[..., Any], inputs: Features, places: Tensor, lengths: list[int]) -> Any:
        """Run the tokens at these flat places of a padded batch, which has `position_ids`, as one row."""
        tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor)}
        if len(places) > 1:  # transformers reshapes the mask of a single token
            del tensors["attention_mask"]
        packed: Features = {key: value.flatten().index_select(0, places)[None] for key, value in tensors.items()}
        if len(places) > 1:
            lengths = Lengths(lengths, places.device)
            mask: Any = PackedMask.of(lengths, self._causal, places.device, self.window)
            if self._per_layer_type:
                mask = {"sliding_attention": mask, "full_attention": PackedMask.of(lengths, self._causal, mask.device)}
            packed["attention_mask"] = mask
        return forward(**{**inputs, **packed, **self._options})

    def has_kernel(self) -> bool:
        """Whether attention needs no padding in inference on this GPU."""
        config, weight = self._backbone.config, next(self._backbone.parameters())
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        use = Use(weight.device, attention_dtype(weight), width, 1, self._causal, bool(self.window), False, False)
        return config.model_type != "mpnet" and kernel_for(use) is not None


def _passes(branch: Branch, compiles: bool) -> bool:
    """Compare packed and plain outputs, by the model's own layers and by the fused encoder, as far as each applies."""
    if compiles and branch.backbone.config.model_type == "mpnet":  # it packs only in the fused encoder
        return False
    try:
        with probing(branch.model):
            backbone, inputs = branch.backbone, backbone_inputs(branch.features(_PROBE))
            backbones = [backbone, _with_narrow_window(backbone)] if Packer(backbone).window else [backbone]
            if all(_packs_alike(each, inputs, compiles) for each in backbones):
                return True
        problem = "it changes the output on probe texts"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        problem = f"it fails on probe texts with {error!r}"
    warn_once(f"Packing is off for this {branch.backbone.config.model_type} model, which is slower: {problem}.")
    return False


def _packs_alike(backbone: Any, inputs: Features, compiles: bool) -> bool:
    real, packer = inputs["attention_mask"].bool(), Packer(backbone)
    plain = backbone.forward(**inputs)[0][real]
    inputs = inputs | {"position_ids": packer.positions(inputs["input_ids"])}
    ways = [] if backbone.config.model_type == "mpnet" else [backbone.forward]
    ways += [FusedEncoder(backbone)] if FusedEncoder.suits(backbone) else []
    places, lengths = real.flatten().nonzero()[:, 0], real.sum(dim=1).tolist()
    if compiles:
        with reading_offsets(backbone):
            output = packer.run(with_plain_masks(backbone.forward, backbone), inputs, places, lengths)
        return is_close(output[0][0], plain)
    return all(is_close(packer.run(way, inputs, places, lengths)[0][0], plain) for way in ways)


def _with_narrow_window(backbone: Any) -> Any:
    """Return a shallow copy whose sliding window is narrow enough to show on the probe texts.

    It ends after the first sliding layer. On such unfamiliar states, trained layers amplify rounding a hundredfold.
    """
    narrow, config = shallow_copy(backbone), backbone.config
    first = config.layer_types.index("sliding_attention") if config.model_type in MASK_PER_LAYER_TYPE else 0
    narrow.layers = backbone.layers[: first + 1]
    vars(narrow).pop("forward", None)
    narrow.config = copy.copy(backbone.config)
    narrow.config.sliding_window = _PROBE_WINDOW
    return narrow
