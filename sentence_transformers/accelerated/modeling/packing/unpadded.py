"""Running a padded batch in micro-batches without its padding, and putting the outputs back in the batch's shape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..features import Features, on_host, padded_rows, sent, spread, take
from .columns import together
from .microbatch import MicroBatchCosts, token_groups
from .packer import Packer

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
        if usual and padded_rows(inputs):
            output = self._by_length(inputs) if self.packer is None else self._packed(self.packer, inputs)
        return self.forward(*args, **kwargs) if output is None else output

    def _packed(self, packer: Packer, inputs: Features) -> Any:
        announced = together.get()
        if announced is not None and announced.columns[announced.current]["input_ids"] is inputs["input_ids"]:
            if announced.current == 0 and not self.text_maxima:
                names = [key for key, value in inputs.items() if isinstance(value, Tensor)]
                columns = [inputs | {key: column[key] for key in names} for column in announced.columns]
                announced.outputs = self._all_packed(packer, columns)
            if announced.outputs:
                return announced.outputs[announced.current]
        return (self._all_packed(packer, [inputs]) or [None])[0]

    def _all_packed(self, packer: Packer, batches: list[Features]) -> list[Any] | None:
        """Run the real tokens of several padded batches together. The host works out where each token belongs."""
        masks, costs = [on_host(each["attention_mask"]).numpy() != 0 for each in batches], self.costs
        if (spans := _spans(masks)) is None:
            return None
        (starts, counts), size, device = spans, sum(mask.size for mask in masks), batches[0]["input_ids"].device
        lengths = counts.tolist()
        groups = token_groups(lengths, costs.max_tokens, len(lengths))
        if len(groups) == 1 and size - sum(lengths) < costs.packing:
            return None
        batches = [each | {"position_ids": packer.positions(each["input_ids"])} for each in batches]
        inputs = batches[0] if len(batches) == 1 else _end_to_end(batches)
        places = [sent(torch.from_numpy(_runs(starts[rows], counts[rows])), device) for rows in groups]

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

        outputs, maxima = list(map(run, groups, places)), None
        if self.text_maxima:
            indices = [sent(torch.tensor(rows, device="cpu"), device) for rows in groups]
            maxima = partial(_spread, places=indices, shapes=[(len(lengths), 1)])
        return self._joined(outputs, partial(_spread, places=places, shapes=[mask.shape for mask in masks]), maxima)

    def _by_length(self, inputs: Features) -> Any:
        mask = inputs["attention_mask"]
        if not self.costs.divides or _spans([on_host(mask).numpy() != 0]) is None:
            return None
        if len(groups := self.costs.split(inputs, len(mask))) == 1:
            return None
        outputs = [_per_token(self.forward(**take(inputs, *group))) for group in groups]
        everywhere = torch.arange(mask.numel(), device="cpu").view(mask.shape)
        places = [sent(everywhere[rows, span].flatten(), mask.device) for rows, span in groups]
        return self._joined(outputs, partial(_spread, places=places, shapes=[mask.shape]))[0]

    def _joined(self, outputs: list[Any], join: Callable[..., list[Tensor]], join_main: Any = None) -> list[Any]:
        """Turn the micro-batches' outputs into one output for each padded batch."""
        first = outputs[0]
        name = next(iter(first))
        fields: dict[str, Any] = {name: (join_main or join)([output[name].flatten(0, 1) for output in outputs])}
        if self.pooler is not None:
            fields["pooler_output"] = list(map(self.pooler, fields[name]))
        if "hidden_states" in first:
            layers = zip(*(output["hidden_states"] for output in outputs))
            fields["hidden_states"] = list(zip(*(join([part.flatten(0, 1) for part in layer]) for layer in layers)))
        return [type(first)(**dict(zip(fields, values))) for values in zip(*fields.values())]


def _spans(masks: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
    """Return each row's first flat place and its number of tokens, or None unless its tokens are one unbroken run."""
    starts, counts, offset = [], [], 0
    for real in masks:
        first, count = real.argmax(axis=1), real.sum(axis=1)
        if not np.array_equal(first + count, real.shape[1] - real[:, ::-1].argmax(axis=1)):
            return None
        starts.append(offset + real.shape[1] * np.arange(len(real)) + first)
        counts.append(count)
        offset += real.size
    return np.concatenate(starts), np.concatenate(counts)


def _runs(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())


def _end_to_end(batches: list[Features]) -> Features:
    names = (key for key, value in batches[0].items() if isinstance(value, Tensor))
    return batches[0] | {key: torch.cat([each[key].flatten() for each in batches]) for key in names}


def _spread(parts: list[Tensor], places: list[Tensor], shapes: list[Any]) -> list[Tensor]:
    if len(shapes) == 1:
        return [spread(parts, places, shapes[0])]
    sizes = [rows * width for rows, width in shapes]
    flat = spread(parts, places, (1, sum(sizes))).squeeze(0)
    return [each.unflatten(0, shape) for each, shape in zip(flat.split(sizes), shapes)]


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
