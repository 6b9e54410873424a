"""Running a graph on ONNX Runtime, and checking it against torch."""

from __future__ import annotations

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from ..modeling.features import Features
from ..modeling.probe import SAMPLE
from ..utils.patching import evaluating

PROMPT_LENGTH = "prompt_length"  # an input only of models whose pooling leaves the prompt out
_LONGEST_PROBE = 1024  # words
_FLOAT_TOLERANCE = 1e-4  # of a vector's length
_LEAST_INT8_COSINE = 0.9


class OnnxSession:
    """Runs a graph on the CPU, from tokenised features to sentence embeddings."""

    def __init__(self, graph: bytes, threads: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # errors are raised, not also printed
        options.enable_mem_pattern = False  # it would plan anew for every shape
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._input_names = [graph_input.name for graph_input in self._session.get_inputs()]

    def __call__(self, features: Features) -> np.ndarray:
        prompt_length = np.array([features.get(PROMPT_LENGTH) or 0], np.int64)
        available = {**features, PROMPT_LENGTH: prompt_length}
        inputs = {name: np.ascontiguousarray(available[name]) for name in self._input_names}
        return self._session.run(None, inputs)[0]


def check_graph(graph: bytes, model: SentenceTransformer, int8: bool) -> None:
    """Raise unless the graph gives torch's vectors. Shapes vary, as a trace keeps only its sample's branches."""
    session = OnnxSession(graph, torch.get_num_threads())
    long_text = " ".join(SAMPLE * (_LONGEST_PROBE // 20))
    batches = [([SAMPLE[1]], None), (["Why?", *SAMPLE, "1, 2 and 3"], "query: "), ([long_text, SAMPLE[0]], None)]
    for texts, prompt in batches:
        features = dict(model.preprocess(texts, prompt=prompt))
        found = session(features)
        with torch.no_grad(), evaluating(model):
            expected = model(features)["sentence_embedding"].numpy()
        if found.shape != expected.shape:
            raise ValueError(f"the graph gives the shape {found.shape} where torch gives {expected.shape}")
        if int8:
            _check_cosines(found, expected)
        else:
            _check_distances(found, expected)


def _check_cosines(found: np.ndarray, expected: np.ndarray) -> None:
    norms = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
    cosine = np.min((found * expected).sum(axis=1) / norms)
    if np.isnan(cosine) or cosine < _LEAST_INT8_COSINE:
        raise ValueError(f"in int8 a vector has a cosine of only {cosine:.2f} to torch's")


def _check_distances(found: np.ndarray, expected: np.ndarray) -> None:
    error = np.max(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))
    if np.isnan(error) or error > _FLOAT_TOLERANCE:
        raise ValueError(f"a vector of the graph is off by {error:.2g} of its length from torch's")
