"""Running the real tokens of a padded batch as one long row, with attention within each text."""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from torch import Tensor

from ..export.rounding import unrounded
from ..features import Features, padded_rows, to_device
from ..overrides import evaluating
from ..padding import is_close, warn_once
from .dropout import attention

# Every token attends to its whole text, or to all of it so far, and positions enter through `position_ids` alone.
_PACKABLE = {
    *("albert", "bert", "camembert", "distilbert", "electra", "eurobert", "roberta", "xlm-roberta"),
    *("gemma", "gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"),
}
_PROBE = ["This longer text makes the tokenizer pad the others by a good many positions.", "A text.", "One more text."]
_SHORT = 40  # tokens
_UNCHANGING = ("__getitem__", "to", "detach", "view_as", "contiguous")
_QUESTIONS = ("__get__", "size", "dim", "is_floating_point", "is_complex", "__len__", "__hash__")


class PackedMask(Tensor):
    """Travels through the model as its attention mask, and takes over the attention that it is given to.

    The model is not changed, so other threads are safe. Any other use of the mask is an error, so no architecture
    can silently attend across texts. Activation checkpointing needs `safe_checkpointing`.
    """

    lengths: list[int]
    causal: bool

    @classmethod
    def of(cls, lengths: list[int], causal: bool, device: torch.device) -> PackedMask:
        total = sum(lengths)
        mask = torch.ones((), dtype=torch.bool, device=device).expand(1, 1, total, total).as_subclass(cls)
        mask.lengths, mask.causal = lengths, causal
        return mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if func is F.scaled_dot_product_attention and len(args) == 3:
            mask = options.pop("attn_mask")
            attend = _on_cpu if args[0].is_cpu else _padded_again
            return attend(args, mask.lengths, **{**options, "is_causal": mask.causal})
        if name in _QUESTIONS:
            return Tensor.__torch_function__(func, (), args, kwargs)
        if name in _UNCHANGING:
            return args[0]
        raise TypeError(f"The model passes the attention mask of a packed batch to {name}.")


def _on_cpu(inputs: tuple[Tensor, ...], lengths: list[int], **options: Any) -> Tensor:
    """In training, a call for each short text would cost more than their padding. The short ones come last."""
    count = next((index for index in range(len(lengths), 0, -1) if lengths[index - 1] > _SHORT), 0)
    long, short = lengths[:count], lengths[count:]
    if len(set(short)) < 3 or not (options.get("dropout_p") or inputs[0].requires_grad):
        return _text_by_text(inputs, lengths, **options)
    if not long:
        return _padded_again(inputs, short, **options)
    first, last = zip(*(each.split([sum(long), sum(short)], dim=2) for each in inputs))
    outputs = _text_by_text(first, long, **options), _padded_again(last, short, **options)
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)


def _text_by_text(inputs: tuple[Tensor, ...], lengths: list[int], **options: Any) -> Tensor:
    """Neighbours of one length go together. Inputs and result are [1, heads, tokens, width]."""
    runs = [(len(list(run)), length) for length, run in groupby(lengths)]
    pieces = (each.transpose(1, 2).squeeze(0).split([count * length for count, length in runs]) for each in inputs)
    outputs = [
        attention(*(each.unflatten(0, run).transpose(1, 2) for each in piece), **options).transpose(1, 2).flatten(0, 1)
        for run, *piece in zip(runs, *pieces)
    ]
    return torch.cat(outputs)[None].transpose(1, 2)


def _padded_again(inputs: tuple[Tensor, ...], lengths: list[int], **options: Any) -> Tensor:
    """One call for all texts, which on a GPU is worth more than the padding within it."""
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    places = real.flatten().nonzero()[:, 0].to(inputs[0].device, non_blocking=True)
    padded = [_spread(each.transpose(1, 2).squeeze(0), places, real.shape).transpose(1, 2) for each in inputs]
    mask = None if options["is_causal"] else real[:, None, None].to(places.device, non_blocking=True)
    output = attention(*padded, attn_mask=mask, **options).transpose(1, 2).flatten(0, 1)
    return output.index_select(0, places)[None].transpose(1, 2)


def _spread(tokens: Tensor, places: Tensor, shape: torch.Size) -> Tensor:
    return tokens.new_zeros(shape.numel(), *tokens.shape[1:]).index_copy_(0, places, tokens).unflatten(0, shape)


class Packer:
    def __init__(self, model: SentenceTransformer, causal: bool) -> None:
        self._causal = causal
        embeddings = getattr(model.transformers_model, "embeddings", None)
        # RoBERTa's positions begin after its padding id, and pass over that token also where a text contains it.
        number = getattr(embeddings, "create_position_ids_from_input_ids", None)
        self._positions = number and (lambda ids: number(ids, embeddings.padding_idx))  # type: ignore[union-attr]

    @classmethod
    def checked(cls, model: SentenceTransformer) -> Packer | None:
        """For a model whose padding is inert, if packing gives its plain output."""
        if not cls.suits(model):
            return None
        causal = any(getattr(module, "is_causal", False) is True for module in model.modules())
        packer = cls(model, causal)
        try:
            with torch.no_grad(), evaluating(model), unrounded():
                features = to_device(dict(model.preprocess(_PROBE)), model.device)
                real = features["attention_mask"].bool()
                plain = model[0].forward(dict(features))["token_embeddings"][real]
                packed = packer.run(model[0].forward, features, [[1, 2, 0]])["token_embeddings"][real]
            if is_close(packed, plain):
                return packer
            problem = "it changes the output on probe texts"
        except Exception as error:
            problem = f"it fails on probe texts with {error!r}"
        warn_once(f"Packing is off for this {model[0].config.model_type} model, which is slower: {problem}.")
        return None

    @staticmethod
    def suits(model: SentenceTransformer) -> bool:
        """Whether the model's settings allow packing. A callback can change them after the probe."""
        config = model[0].config
        return (
            config.model_type in _PACKABLE
            and config._attn_implementation == "sdpa"  # eager attention adds the mask to its scores
            and not getattr(config, "sliding_window", None)
            # torch's checkpoint wrapper would save the mask as a plain tensor.
            and not any("Checkpoint" in type(module).__name__ for module in model.modules())
        )

    @staticmethod
    def lengths(features: Features) -> list[int] | None:
        """Of the rows, if they can be packed."""
        if not padded_rows(features) or "position_ids" in features:
            return None
        lengths = features["attention_mask"].sum(dim=1).tolist()
        return lengths if min(lengths) > 0 else None

    def run(self, forward: Callable[..., Features], features: Features, passes: list[list[int]], **kwargs: Any) -> Any:
        """One pass for each list of rows. The outputs come back in the batch's own shape, with zeros as padding."""
        real = features["attention_mask"].bool()
        steps = torch.arange(real.shape[1], device=real.device)
        first = real.byte().argmax(dim=1, keepdim=True)
        tensors = {key: value for key, value in features.items() if isinstance(value, Tensor)}
        tensors["position_ids"] = self._positions(features["input_ids"]) if self._positions else steps - first
        places, outputs = [], []
        for rows in passes:
            index = torch.tensor(rows, device=real.device)
            places.append((index[:, None] * len(steps) + steps)[real[index]])
            packed = {key: value.flatten()[places[-1]][None] for key, value in tensors.items()}
            packed["attention_mask"] = PackedMask.of(real[index].sum(dim=1).tolist(), self._causal, real.device)
            outputs.append(forward({**features, **packed}, **kwargs))

        def join(parts: Any) -> Tensor:
            return _spread(torch.cat(list(parts), dim=1).squeeze(0), torch.cat(places), real.shape)

        features["token_embeddings"] = join(output["token_embeddings"] for output in outputs)
        if outputs[0].get("all_layer_embeddings") is not features.get("all_layer_embeddings"):
            features["all_layer_embeddings"] = tuple(map(join, zip(*(out["all_layer_embeddings"] for out in outputs))))
        return features
