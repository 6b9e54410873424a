"""A BERT-like encoder on a packed batch, with fewer passes over memory than its own layers make."""

from __future__ import annotations

from itertools import accumulate
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...utils.compat import backward_hooks, class_forward, forward_hooks
from ...utils.model_settings import is_from_library
from ..architectures import ENCODER_LAYOUTS, EncoderLayout
from ..cpu.dropout import attention
from ..cpu.kernels import repeats_layers
from ..cpu.matmul import fused_linear
from ..hooks import OUTPUT_CAPTURE, has_own_forward, origin
from .attention import Lengths, PackedMask, Pattern, packed_attention


class FusedEncoder:
    """Stands in for the backbone's `forward`, and uses the backbone's own weights, adapters and dropout rates.

    With `first_token_only`, the last layer's output is valid for each text's first token alone.
    """

    def __init__(self, backbone: Any, first_token_only: bool = False) -> None:
        layout = ENCODER_LAYOUTS[backbone.config.model_type]
        self._backbone, self._plain, self._first_token_only = backbone, backbone.forward, first_token_only
        self._layers = [_Layer(layer, layout) for layer in attrgetter(layout.layers)(backbone)]

    @staticmethod
    def suits(backbone: Any) -> bool:
        """Whether the layers are transformers' own, and nothing waits for them to be called."""
        config = backbone.config
        layout = ENCODER_LAYOUTS.get(config.model_type)
        if layout is None or getattr(config, "is_decoder", False) or repeats_layers(backbone):
            return False
        stack, home = backbone.get_submodule(layout.layers.partition(".")[0]), type(backbone).__module__
        skipped = [stack, *(part for layer in stack.layer for part in _Layer.containers(layer, layout))]
        return (
            home.startswith("transformers.")
            and len(stack.layer) > 0
            and not config.chunk_size_feed_forward
            and all(type(module).__module__ == home for module in skipped)
            and all(map(_is_untouched, stack.modules()))
        )

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if not isinstance(mask := inputs.get("attention_mask"), PackedMask):
            return self._plain(*args, **inputs)
        backbone, lengths = self._backbone, mask.lengths
        names = ("input_ids", "token_type_ids", "position_ids")
        states = backbone.embeddings(*args, **{name: inputs[name] for name in names if inputs.get(name) is not None})
        if hasattr(backbone, "embeddings_project"):  # ELECTRA
            states = backbone.embeddings_project(states)
        pattern = Pattern()
        if backbone.config.model_type == "mpnet":
            pattern = Pattern(pairs=backbone.encoder.compute_position_bias(states[:, : max(lengths)]))
        keeps_all = inputs.get("output_hidden_states")
        keeps_all = backbone.config.output_hidden_states if keeps_all is None else keeps_all
        earlier = []
        for layer in self._layers:
            earlier += [states] if keeps_all else []
            shortcut = self._first_token_only and layer is self._layers[-1] and not keeps_all
            states = (layer.first_tokens if shortcut else layer.all_tokens)(states, lengths, pattern)
        return BaseModelOutputWithPooling(states, hidden_states=(*earlier, states) if keeps_all else None)


def _is_untouched(module: nn.Module) -> bool:
    hooks = [*forward_hooks(module), *backward_hooks(module)]
    unhooked = not hooks or all(origin(hook) == OUTPUT_CAPTURE for hook in hooks)
    return unhooked and not has_own_forward(module) and is_from_library(class_forward(module))


class _Layer:
    def __init__(self, layer: nn.Module, layout: EncoderLayout) -> None:
        def part(path: str | None) -> Any:
            return path and attrgetter(path)(layer)

        self._attention = part(layout.attention)
        self._query, self._key, self._value = attrgetter(*layout.projections)(self._attention)
        self._mix = part(layout.attention_output), part(layout.attention_output_dropout), part(layout.attention_norm)
        self._up, self._activation = part(layout.up), part(layout.activation)
        self._down = part(layout.down), part(layout.output_dropout), part(layout.output_norm)

    @staticmethod
    def containers(layer: nn.Module, layout: EncoderLayout) -> list[nn.Module]:
        """Return the modules whose `forward` this class replaces."""
        paths = [f"{layout.attention}.", layout.attention_output, layout.up, layout.down]
        owners = {path[:end] for path in paths for end, character in enumerate(path) if character == "."}
        return [layer, *(layer.get_submodule(path) for path in owners)]

    def _heads(self, projection: nn.Module, states: Tensor) -> Tensor:
        return fused_linear(projection, states).unflatten(-1, (-1, self._attention.attention_head_size)).transpose(1, 2)

    def _options(self) -> dict[str, Any]:
        attention = self._attention
        drops = attention.training and attention.dropout.training if hasattr(attention, "q") else attention.training
        return {"dropout_p": attention.dropout.p if drops else 0.0, "scale": getattr(attention, "scaling", None)}

    def all_tokens(self, states: Tensor, lengths: Lengths, pattern: Pattern) -> Tensor:
        heads = tuple(self._heads(projection, states) for projection in (self._query, self._key, self._value))
        context = packed_attention(heads, lengths, pattern, **self._options())
        del heads
        return self._after_attention(context, states)

    def first_tokens(self, states: Tensor, lengths: list[int], pattern: Pattern) -> Tensor:
        starts = torch.tensor([0, *accumulate(lengths[:-1])], device=states.device)
        firsts = states.index_select(1, starts)
        queries = self._heads(self._query, firsts).split(1, dim=2)
        keys, values = (self._heads(each, states).split(lengths, dim=2) for each in (self._key, self._value))
        contexts = []
        for query, key, value, length in zip(queries, keys, values, lengths):
            bias = None if pattern.pairs is None else pattern.pairs[..., :1, :length]
            contexts.append(attention(query, key, value, attn_mask=bias, **self._options()))
        outputs = self._after_attention(torch.cat(contexts, dim=2), firsts)
        return states.to(outputs.dtype).index_copy(1, starts, outputs)

    def _after_attention(self, context: Tensor, states: Tensor) -> Tensor:
        states = _added(context.transpose(1, 2).flatten(2), states, *self._mix)
        if type(self._activation) is GELUActivation:
            return _added(fused_linear(self._up, states, gelu=True), states, *self._down)
        return _added(self._activation(fused_linear(self._up, states)), states, *self._down)


def _added(inputs: Tensor, residual: Tensor, linear: nn.Module, dropout: Any, norm: nn.Module) -> Tensor:
    if dropout is not None and dropout.training and dropout.p:
        return norm(dropout(fused_linear(linear, inputs)) + residual)
    return norm(fused_linear(linear, inputs, residual=residual))
