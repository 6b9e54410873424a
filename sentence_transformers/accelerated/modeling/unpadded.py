"""Running a padded batch in micro-batches without its padding, and putting the outputs back in the batch's shape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .features import Features, padded_rows, spread, take
from .microbatch import MicroBatchCosts, token_groups
from .packing import Packer

_NEEDS_WHOLE_BATCH = ("position_ids", "labels", "output_attentions")


@dataclass(frozen=True, eq=False)
class UnpaddedForward:
    """Stands in for a network's `forward`. It packs the rows, or else runs rows of like length together.

    The padding comes back as zeros, so heads, pooling and losses cannot tell.
    """

    forward: Callable[..., Any]
    costs: MicroBatchCosts
    packer: Packer | None
    pooler: Callable[[Tensor], Tensor] | None = None  # for a head that reads `pooler_output`
    text_maxima: bool = False  # the output may be [rows, 1, words]: each text's largest logit for each word
    multiple: int = 1  # a made-up text fills each packed row up to a multiple of so many tokens

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = {key: value for key, value in (*zip(["input_ids"], args), *kwargs.items()) if value is not None}
        usual = len(args) < 2 and all(inputs.get(name, False) is False for name in _NEEDS_WHOLE_BATCH)
        output = None
        if usual and padded_rows(inputs) and (lengths := _lengths(inputs["attention_mask"])):
            output = self._by_length(inputs) if self.packer is None else self._packed(self.packer, inputs, lengths)
        return self.forward(*args, **kwargs) if output is None else output

    def _packed(self, packer: Packer, inputs: Features, lengths: list[int]) -> Any:
        real, costs = inputs["attention_mask"].bool(), self.costs
        groups = token_groups(lengths, costs.max_tokens, len(lengths))
        if len(groups) == 1 and real.numel() - sum(lengths) < costs.packing:
            return None
        inputs = inputs | {"position_ids": packer.positions(inputs["input_ids"])}
        indices = [torch.tensor(rows, device=real.device) for rows in groups]
        places = [_places(index, real.shape[1])[real[index]] for index in indices]

        def run(rows: list[int], own_places: Tensor) -> Any:
            own_lengths = [lengths[row] for row in rows]
            count = len(own_places)
            if 0 < (filler := -count % self.multiple) <= costs.max_tokens - count:
                filled = torch.cat([own_places, own_places[:1].expand(filler)])
                output = _per_token(packer.run(self.forward, inputs, filled, [*own_lengths, filler]), count)
            else:
                output = _per_token(packer.run(self.forward, inputs, own_places, own_lengths))
            if self.text_maxima:
                output["logits"] = torch.stack(list(map(_maxima, output["logits"].squeeze(0).split(own_lengths))))[None]
            return output

        outputs = list(map(run, groups, places))
        maxima = partial(spread, places=indices, shape=(len(lengths), 1)) if self.text_maxima else None
        return self._joined(outputs, partial(spread, places=places, shape=real.shape), maxima)

    def _by_length(self, inputs: Features) -> Any:
        mask = inputs["attention_mask"]
        if not self.costs.divides or len(groups := self.costs.split(inputs, len(mask))) == 1:
            return None
        outputs = [_per_token(self.forward(**take(inputs, *group))) for group in groups]
        places = [_places(torch.tensor(rows, device=mask.device), mask.shape[1])[:, span] for rows, span in groups]
        return self._joined(outputs, partial(spread, places=[each.flatten() for each in places], shape=mask.shape))

    def _joined(self, outputs: list[Any], join: Callable[..., Tensor], join_main: Any = None) -> Any:
        first = outputs[0]
        name = next(iter(first))
        fields: dict[str, Any] = {name: (join_main or join)([output[name].flatten(0, 1) for output in outputs])}
        if self.pooler is not None:
            fields["pooler_output"] = self.pooler(fields[name])
        if "hidden_states" in first:
            layers = zip(*(output["hidden_states"] for output in outputs))
            fields["hidden_states"] = tuple(join([part.flatten(0, 1) for part in layer]) for layer in layers)
        return type(first)(**fields)


def _lengths(mask: Tensor) -> list[int] | None:
    """Return the number of tokens in each row, or None unless each row's tokens are one unbroken run."""
    real = mask.bool()
    runs = real[:, :1].sum(dim=1) + (real[:, 1:] & ~real[:, :-1]).sum(dim=1)
    lengths = (real.sum(dim=1) * (runs == 1)).tolist()
    return lengths if min(lengths) > 0 else None


def _places(rows: Tensor, width: int) -> Tensor:
    return rows[:, None] * width + torch.arange(width, device=rows.device)


def _maxima(logits: Tensor) -> Tensor:
    return logits.max(dim=0).values if logits.requires_grad else logits.amax(dim=0)  # `max` saves only its indices


def _per_token(output: Any, count: int | None = None) -> Any:
    """Keep the outputs that go back into the batch, for the first `count` tokens. A decoder's cache is freed."""
    fields = {name: output[name] for name in (next(iter(output)), "hidden_states") if name in output}
    return type(output)(**{name: value if count is None else _first(value, count) for name, value in fields.items()})


def _first(states: Any, count: int) -> Any:
    return states[:, :count] if isinstance(states, Tensor) else tuple(layer[:, :count] for layer in states)


def pooling_maxima(forward: Callable[[Features], Features], features: Features) -> Features:
    """Run SPLADE's max pooling on `text_maxima`. Its activation is monotonic, so the maximum may come first."""
    logits = features["token_embeddings"]
    if logits.shape[1] > 1 or features["attention_mask"].shape[1] == 1:
        return forward(features)
    mask = features["attention_mask"].new_ones(len(logits), 1)
    features["sentence_embedding"] = forward({**features, "attention_mask": mask})["sentence_embedding"]
    return features
