"""The record beside an embedding file: which model, options and input the file belongs to."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer

from ...digests import digest_batches
from ...utils.fingerprint import differing_parts, format1_vocabulary_digest, parameters_digest, stored_fingerprint
from ...utils.io import write_json
from ..batching import WINDOW_ROWS
from ..call import Call
from ..engines.local import Engine
from ..quantization import needs_ranges, quantized
from ..streaming import encode_now

FORMAT = "sentence-transformers-accelerated embeddings"
# Format 1 hashed unused weights too, and neither the tokenizer nor the configuration. Formats 1 and 2 took int8 ranges
# from a sample, and bounded a window by its plain texts alone.
VERSION = 3
# This text's vector stands for what a stored fingerprint cannot cover: hooks, and the code of the modules.
_PROBE = "Which MODEL made these 1,024 vectors? Ünïcode, CamelCase and punctuation (too) tell it apart."


@dataclass
class Record:
    model: dict[str, Any]
    options: dict[str, Any]
    probe: list[float]
    input_digest: str | None  # known beforehand only for input that is held in memory
    window_rows: list[int]  # of the first window, and of the largest
    dtype: str
    width: int | None  # None for one score a row
    ranges: list[list[float]] | None = None
    finished: dict[str, Any] | None = None  # rows, and digests of the input and the vectors
    version: int = 2  # a file keeps the format in which it was begun; the fields are the same in 2 and 3

    @classmethod
    def of(cls, call: Call, engine: Engine, texts: Iterable[Any], first_input: Any = None) -> Record:
        model, options = call.model, call.options
        if options.output_value != "sentence_embedding" or not model.supports("text"):
            raise ValueError("output_path takes sentence embeddings only, from a model that can encode text.")
        probe = _probe_vector(call, engine, first_input)
        if call.ranges is not None and call.ranges.shape[1] != probe.shape[1]:
            raise ValueError(f"ranges has {call.ranges.shape[1]} dimensions, and the vectors have {probe.shape[1]}.")
        stored = quantized(probe, call.precision, np.zeros((2, *probe.shape[1:])))
        in_memory = is_in_memory(texts)
        return cls(
            model=stored_fingerprint(model),
            options={
                "prompt": options.prompt or "",
                "normalize_embeddings": bool(options.normalize_embeddings),
                "truncate_dim": options.truncate_dim and int(options.truncate_dim),
                "precision": call.precision,
                "runtime": call.runtime.quantization(),
                **options.scoring_description(),
                **json.loads(json.dumps({"task": None, **options.extra}, default=repr)),  # as they are read back
            },
            probe=probe.ravel().tolist(),
            input_digest=digest_batches(window.texts for window in call.windows(texts)) if in_memory else None,
            window_rows=[call.first_window_rows, WINDOW_ROWS],
            dtype=stored.dtype.str,
            width=stored.shape[1] if stored.ndim > 1 else None,
            ranges=None if call.ranges is None else call.ranges.tolist(),
        )

    def differences(self, wanted: Record, model: SentenceTransformer) -> list[str]:
        """List how the call that `wanted` describes differs from the call that made this stored record."""
        now = wanted.model
        if self.version == 1:
            now = now | {"weights": parameters_digest(model), "vocabulary": format1_vocabulary_digest(model)}
        found = [f"model ({name})" for name in differing_parts(self.model, now)]
        found += [
            f"{name} (was {self.options.get(name)!r:.80}, now {wanted.options.get(name)!r:.80})"
            for name in sorted(self.options.keys() | wanted.options.keys())
            if self.options.get(name) != wanted.options.get(name)
        ]
        if not found and not _alike(np.array(self.probe), np.array(wanted.probe)):
            found.append("model (same weights, but other vectors: its pooling, modules or tokenizer)")
        if wanted.ranges is not None and wanted.ranges != self.ranges:
            found.append("ranges")
        if None not in (self.input_digest, wanted.input_digest) and self.input_digest != wanted.input_digest:
            found.append("input texts")
        return found

    @property
    def awaits_ranges(self) -> bool:
        """Whether the rows so far are floats, which are quantised once all are known."""
        return self.version >= 3 and needs_ranges(self.options["precision"]) and not (self.ranges or self.finished)

    def of_partial_file(self) -> Record:
        """Describe the rows as they are stored until the file is finished."""
        return replace(self, dtype="<f4") if self.awaits_ranges else self

    @property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * (self.width or 1)

    def shape(self, rows: int) -> tuple[int, ...]:
        return (rows,) if self.width is None else (rows, self.width)

    def calibration(self) -> np.ndarray | None:
        return None if self.ranges is None else np.array(self.ranges, np.float32)

    def write(self, path: Path) -> None:
        write_json(path, {"format": FORMAT, **asdict(self)})

    @classmethod
    def read(cls, path: Path) -> Record:
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            if content.pop("format") != FORMAT:
                raise KeyError("format")
            if (version := content["version"]) <= VERSION:
                return cls(**content)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise FileExistsError(
                f"{str(path)!r} is damaged or is not an embedding record. Move it, or choose another output_path."
            ) from None
        raise ValueError(
            f"{str(path)!r} has format {version}, and this release reads up to {VERSION}. "
            "Upgrade sentence-transformers-accelerated."
        )


def is_in_memory(texts: Iterable[Any]) -> bool:
    return isinstance(texts, list | tuple | np.ndarray) or hasattr(texts, "iloc")


def _probe_vector(call: Call, engine: Engine, first_input: Any) -> np.ndarray:
    """Encode the probe text or, where the user's own code takes no texts but records or the like, the first input."""
    try:
        return encode_now(call, engine, [_PROBE if call.options.scoring is None else (_PROBE, _PROBE)])
    except Exception:
        if first_input is None or isinstance(first_input, str):
            raise
    return encode_now(call, engine, [first_input])


def _alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare two probe vectors, loosely enough for half precision on another device."""
    return first.shape == second.shape and bool(np.linalg.norm(first - second) <= 0.02 * np.linalg.norm(first))


def record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def load_ranges(output_path: str | os.PathLike[str]) -> np.ndarray:
    """Load the calibration of an int8 or uint8 embedding file. Pass it as `ranges=` to quantise queries alike."""
    record = Record.read(record_path(Path(output_path)))
    if record.awaits_ranges:
        raise ValueError(f"{os.fspath(output_path)!r} has no ranges until it is finished. Repeat its call.")
    if (ranges := record.calibration()) is None:
        raise ValueError(f"{os.fspath(output_path)!r} has precision {record.options['precision']}, and so no ranges.")
    return ranges
