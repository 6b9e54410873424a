"""Encoding a chunk of texts in this process, with torch or with ONNX Runtime."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch import Tensor

from ..digests import digest_bytes
from ..modeling.branches import hidden_size
from ..modeling.fallback import FASTER_PATH, or_stock
from ..modeling.features import padded_rows, take, to_device
from ..modeling.hooks import has_user_hooks
from ..modeling.optimize import optimize
from ..modeling.packing.microbatch import MicroBatchCosts
from ..modeling.probe import Padding
from ..modeling.tokenizing.batch import has_plain_preprocessing, tokenize
from ..onnx.export import graph_in, graph_of
from ..onnx.session import Session
from ..utils.checks import is_out_of_memory
from ..utils.compat import (
    INFERENCE_METHOD,
    INFERENCE_STEPS,
    LOCAL_INFERENCE,
    overrides,
    padded_inputs,
    place_modules,
    shallow_copy,
    stock_encode,
    stock_predict,
)
from ..utils.model_settings import describe
from ..utils.switches import default_max_batch_tokens
from .executors.gpu import Pipeline
from .stock_arguments import DEFAULT_BATCH_SIZE

# A matrix of sentence embeddings; for other output values, a list with one item for each text.
Encoded = Any
VECTOR_OPTIONS = ("output_value", "normalize_embeddings", "truncate_dim")
_NAMES = ("torch", "onnx", "onnx-int8")


@dataclass(frozen=True)
class Options:
    """The options that decide the vectors, before quantisation."""

    prompt: str | None = None
    batch_size: int = DEFAULT_BATCH_SIZE
    output_value: str | None = "sentence_embedding"
    normalize_embeddings: bool = False
    truncate_dim: int | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)  # `task` and the modules' own keyword arguments
    max_batch_tokens: int | None = None
    scoring: Mapping[str, Any] | None = None  # a cross-encoder's `activation_fn` and `apply_softmax`

    def as_keywords(self) -> dict[str, Any]:
        """Return the options as keyword arguments of stock's `encode` or `predict`."""
        own = {name: getattr(self, name) for name in VECTOR_OPTIONS} if self.scoring is None else self.scoring
        return {"prompt": self.prompt, "batch_size": self.batch_size, **own, **self.extra}

    def scoring_description(self) -> dict[str, Any]:
        """Describe `scoring` in JSON values that are the same in every process."""
        return {
            name: repr(value if isinstance(value, torch.nn.Module | bool) else describe(value))
            for name, value in (self.scoring or {}).items()
        }

    def description(self) -> str:
        return repr([replace(self, scoring=None), self.scoring_description()])


class Encoder:
    on_gpu = False  # and with inert padding, so that large chunks suit it

    def __init__(self, model: SentenceTransformer) -> None:
        self._model, self.padding = model.eval(), Padding.MATTERS
        place_modules(model)
        # A user's own handling of a batch gets the batches that stock makes.
        if not overrides(model, *INFERENCE_STEPS) and has_plain_preprocessing(model):
            or_stock(model, FASTER_PATH, self._prepare, lambda: None)

    def _prepare(self) -> None:
        model = self._model
        optimizations = optimize(model)
        if optimizations.padding is Padding.INERT:
            self._optimized = optimizations.for_inference(divide=False, pooled_only=True)
            self._costs = MicroBatchCosts.on(model.device, hidden_size(model), training=False)
            self._packs, self.on_gpu = optimizations.packs, model.device.type != "cpu"
        self.padding = optimizations.padding

    @torch.inference_mode()
    def encode(self, texts: list[Any], options: Options) -> Encoded:
        as_stock = partial(self._in_stocks_batches, texts, options)
        if not self._has_faster_path(texts, options):
            return as_stock()
        default_max_batch_tokens()  # a bad value is the user's to hear of
        return or_stock(self._model, FASTER_PATH, partial(self._faster, texts, options), as_stock)

    def _has_faster_path(self, texts: list[Any], options: Options) -> bool:
        regroup = self.padding is Padding.INERT and options.output_value == "sentence_embedding"
        return regroup and not has_user_hooks(self._model) and all(isinstance(text, str) for text in texts)

    def _faster(self, texts: list[Any], options: Options) -> Encoded:
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}  # a repeated text is run once
        if self.on_gpu:
            settings = options.max_batch_tokens, options.prompt, options.truncate_dim, options.normalize_embeddings
            pipeline = Pipeline(self._model, self._optimized, options.batch_size, *settings, dict(options.extra))
            vectors = _as_array(pipeline.run(list(places), to_host=True))
            return vectors if len(places) == len(texts) else vectors[[places[text] for text in texts]]
        features = self._features(list(places), options)
        if padded_rows(features):
            return self._by_length(features, options)[[places[text] for text in texts]]
        return self._in_stocks_batches(texts, options)

    def _in_stocks_batches(self, texts: list[Any], options: Options) -> Encoded:
        batches = _stock_batches(texts, options)
        return joined([_within_memory(lambda part: self._as_stock(part, options), batch) for batch in batches])

    def _features(self, texts: list[Any], options: Options) -> dict[str, Any]:
        return tokenize(self._model, texts, options.prompt, **options.extra)

    def _vectors(self, features: dict[str, Any], options: Options) -> Tensor:
        return self._optimized(to_device(features, self._model.device), **options.extra)["sentence_embedding"]

    def _finished(self, features: dict[str, Any], options: Options) -> np.ndarray:
        vectors = self._vectors(features, options)[..., : options.truncate_dim]
        return _as_array(F.normalize(vectors, dim=1) if options.normalize_embeddings else vectors)

    def _by_length(self, features: dict[str, Any], options: Options) -> np.ndarray:
        def run(span: slice, rows: list[int]) -> np.ndarray:
            return self._finished(take(features, rows, span), options)

        micro_batches = self._costs.within(options.max_batch_tokens).split(features, options.batch_size, self._packs)
        parts = [_within_memory(partial(run, span), rows) for rows, span in micro_batches]
        return joined(parts)[np.argsort([row for rows, _ in micro_batches for row in rows])]

    def _as_stock(self, texts: list[Any], options: Options) -> Encoded:
        model, keywords = _for_one_batch(self._model), options.as_keywords() | {"batch_size": len(texts)}
        output = stock_encode(model, texts, show_progress_bar=False, convert_to_tensor=True, **keywords)
        return _as_array(output) if isinstance(output, Tensor) else [_on_cpu(item) for item in output]


class Scorer(Encoder):
    """Scores a chunk of pairs with a cross-encoder."""

    def _prepare(self) -> None:
        self._optimizations = optimize(self._model)
        self.padding = self._optimizations.padding

    def encode(self, texts: list[Any], options: Options) -> Encoded:
        wrong = [item for item in texts if not isinstance(item, list | tuple)]
        if wrong and has_plain_preprocessing(self._model):
            raise ValueError(f"A CrossEncoder scores pairs, such as (query, document), but got {wrong[0]!r:.80}.")
        return super().encode(texts, options)

    def _has_faster_path(self, texts: list[Any], options: Options) -> bool:
        return self.padding is Padding.INERT and not options.extra.get("processing_kwargs")

    def _faster(self, texts: list[Any], options: Options) -> Encoded:
        fast = self._optimizations.for_inference(divide=True, pooled_only=True, max_tokens=options.max_batch_tokens)
        return _scores(fast, texts, options)

    def _in_stocks_batches(self, texts: list[Any], options: Options) -> Encoded:
        return _scores(self._model, texts, options)


def _scores(model: CrossEncoder, pairs: list[Any], options: Options) -> Encoded:
    score = partial(stock_predict, _for_one_batch(model), show_progress_bar=False, **options.as_keywords())
    return joined([_within_memory(score, batch) for batch in _stock_batches(pairs, options)])


def _stock_batches(texts: list[Any], options: Options) -> list[list[Any]]:
    """Cut a chunk into consecutive batches, which are the batches that stock makes, with the same padding."""
    return [texts[start : start + options.batch_size] for start in range(0, len(texts), options.batch_size)]


def _for_one_batch(model: SentenceTransformer) -> SentenceTransformer:
    """Return a shallow copy whose stock `encode` tokenises as we do, adds no defaults and stays in this process."""
    copy = shallow_copy(model)
    vars(copy).update(default_prompt_name=None, truncate_dim=None, **LOCAL_INFERENCE)
    vars(copy).update(preprocess=partial(tokenize, model))
    return copy


def _as_array(vectors: Tensor) -> np.ndarray:
    return (vectors.float() if vectors.dtype == torch.bfloat16 else vectors).cpu().numpy()


def in_models_dtype(vectors: Tensor, model: SentenceTransformer) -> Tensor:
    """Undo the widening of bf16 vectors, for which NumPy has no type. A model of mixed types may give true fp32."""
    if vectors.dtype != torch.float32 or isinstance(model, CrossEncoder):
        return vectors
    if not any(weight.dtype == torch.bfloat16 for weight in model.parameters()):
        return vectors
    narrow = vectors.bfloat16()
    return narrow if ((narrow == vectors) | vectors.isnan()).all() else vectors


def _on_cpu(item: Any) -> Any:
    """Copy tensors to the CPU. A view would take its whole batch along when it is pickled."""
    if isinstance(item, Mapping):
        return {key: _on_cpu(value) for key, value in item.items()}
    return item.to("cpu", copy=True) if isinstance(item, Tensor) else item


def joined(parts: Sequence[Encoded]) -> Encoded:
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [item for part in parts for item in part]


def _within_memory(run: Callable[[list[Any]], Encoded], items: list[Any]) -> Encoded:
    """Run a batch, and halve it for as long as it runs out of memory."""
    try:
        return run(items)
    except Exception as error:
        if len(items) == 1 or not is_out_of_memory(error):
            raise
    # Outside the `except` block, whose traceback still holds the failed pass's tensors.
    half = len(items) // 2
    return joined([_within_memory(run, items[:half]), _within_memory(run, items[half:])])


class Runtime:
    """A pool's choice of runtime. It caches the ONNX graph of the latest weights, so no worker depends on a file."""

    def __init__(self, choice: str | os.PathLike[str] = "torch") -> None:
        is_file = isinstance(choice, str | os.PathLike) and os.fspath(choice).endswith(".onnx")
        if not is_file and choice not in _NAMES:
            raise ValueError(f"runtime must be one of {_NAMES} or the path of an .onnx file, got {choice!r}.")
        self._choice, self.is_torch = Path(choice).absolute() if is_file else choice, choice == "torch"
        self._lock = threading.Lock()
        self._last: tuple[str, bytes] | None = None

    def graph(self, model: SentenceTransformer, digest: str) -> bytes | None:
        if self.is_torch:
            return None
        with self._lock:
            if self._last is None or self._last[0] != digest:
                if isinstance(self._choice, Path):
                    self._last = digest, graph_in(self._choice, model)
                else:
                    self._last = digest, graph_of(model, int8=self._choice == "onnx-int8")
            return self._last[1]

    def quantization(self) -> str | None:
        """Name the runtime for an embedding file's record. None stands for torch's vectors, as fp32 ONNX gives too."""
        if isinstance(self._choice, Path) and self._last is not None:
            return f"file {digest_bytes(self._last[1])}"
        return "onnx-int8" if self._choice == "onnx-int8" else None


def encoder_for(model: SentenceTransformer, graph: bytes | None) -> Encoder:
    if isinstance(model, CrossEncoder):
        return Scorer(model)
    return Encoder(model) if graph is None else OnnxEncoder(model, graph)


class OnnxEncoder(Encoder):
    def __init__(self, model: SentenceTransformer, graph: bytes) -> None:
        if overrides(model, INFERENCE_METHOD):
            raise ValueError("An ONNX runtime cannot run the model's own _inference. Use a pool with runtime='torch'.")
        self._model, self._session = model.eval(), Session(graph, torch.get_num_threads())
        with padded_inputs(model):
            inert = has_plain_preprocessing(model) and optimize(model).padding is Padding.INERT
        self.padding = Padding.INERT if inert else Padding.MATTERS
        self._costs, self._packs = MicroBatchCosts.on_cpu(hidden_size(model), training=False), False

    @torch.inference_mode()
    def encode(self, texts: list[Any], options: Options) -> Encoded:
        """Never fall back on torch: the user has chosen this runtime, and a file must not mix the two."""
        run = self._faster if self._has_faster_path(texts, options) else self._in_stocks_batches
        return run(texts, options)

    def _features(self, texts: list[Any], options: Options) -> dict[str, Any]:
        if options.output_value != "sentence_embedding" or options.extra.keys() - {"task", "processing_kwargs"}:
            raise ValueError("An ONNX runtime gives plain sentence embeddings only. Use a pool with runtime='torch'.")
        with padded_inputs(self._model):
            features = super()._features(texts, options)
        if features.get("modality", "text") not in ("text", "message") or not padded_rows(features):
            raise ValueError("An ONNX runtime takes texts only. Use a pool with runtime='torch'.")
        return features

    def _vectors(self, features: dict[str, Any], options: Options) -> Tensor:
        return torch.from_numpy(self._session(features))

    def _as_stock(self, texts: list[Any], options: Options) -> Encoded:
        return self._finished(self._features(texts, options), options)
