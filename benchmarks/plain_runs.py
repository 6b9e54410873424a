"""The single measurements of plain.py. Each runs in a process of its own, with or without the patch."""

import asyncio
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import scores
from common import MODEL, peak_memory, report
from speed_runs import CORES, fastest, load, seconds_of


def timed(encode: Callable[[list[Any], int], Any], inputs: list[Any], sizes: list[int]) -> None:
    """One call on all inputs. With one batch size, that is the model's first call, so any probe is timed too."""
    size = fastest(inputs, encode, sizes)
    seconds, result = seconds_of(lambda: encode(inputs, size))
    report(seconds=seconds, batch=size, MB=peak_memory())
    np.save("last.npy", result.to_dense() if hasattr(result, "to_dense") else result)


def encode(texts: list[str], sizes: list[int], model: str = MODEL) -> None:
    network = load(model)
    timed(lambda texts, size: network.encode(texts, batch_size=size), texts, sizes)


def queries(texts: list[str]) -> None:
    """Stock and ours take turns on each query, since the difference is far smaller than the machine's drift."""
    from sentence_transformers.accelerated.utils.compat.upstream import stock_encode

    network = load(MODEL)
    ways = {"stock": partial(stock_encode, network), "ours": network.encode}
    times: dict[str, list[float]] = {name: [] for name in ways}
    for row, text in enumerate(texts):
        for name in sorted(ways, reverse=row % 2 == 1):
            times[name].append(seconds_of(partial(ways[name], text))[0])
    report(**{f"{name}, ms": 1000 * statistics.median(each) for name, each in times.items()})


def predict(texts: list[list[str]], sizes: list[int]) -> None:
    from sentence_transformers import CrossEncoder

    network = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    timed(lambda pairs, size: network.predict(pairs, batch_size=size), texts, sizes)


def make_splade(folder: str, texts: list[str]) -> None:
    """MiniLM with a random vocabulary head, whose bias leaves about 150 words a text active, as training would."""
    import torch
    from sentence_transformers import SparseEncoder
    from sentence_transformers.sparse_encoder.modules import SpladePooling, Transformer

    torch.manual_seed(0)
    first = Transformer(MODEL, transformer_task="fill-mask", max_seq_length=256)
    network = SparseEncoder(modules=[first, SpladePooling("max")], device="cpu")
    weights = network.encode(texts, convert_to_sparse_tensor=False)
    first.model.get_output_embeddings().bias.data -= weights.topk(150).values[:, -1].expm1().median()
    network.save(folder, create_model_card=False)
    report()


def sparse(texts: list[str], sizes: list[int], model: str) -> None:
    from sentence_transformers import SparseEncoder

    network = SparseEncoder(model, device="cpu")
    timed(lambda texts, size: network.encode(texts, batch_size=size), texts, sizes)


def _sorted_batches(texts: list[str], size: int) -> tuple[list[dict[str, np.ndarray]], np.ndarray]:
    """Batches by token count, which is the least padding that a peer can get, and the order that undoes the sorting."""
    ids = _tokenizer()(texts, truncation=True, max_length=256)["input_ids"]
    order = np.argsort([-len(each) for each in ids])
    parts = ([ids[row] for row in order[start : start + size]] for start in range(0, len(ids), size))
    return [dict(_tokenizer().pad({"input_ids": part}, return_tensors="np")) for part in parts], np.argsort(order)


@cache
def _tokenizer() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)


def _pooled(states: list[np.ndarray], batches: list[dict[str, np.ndarray]]) -> np.ndarray:
    sums = [np.einsum("rtw,rt->rw", each, batch["attention_mask"].astype("f")) for each, batch in zip(states, batches)]
    return scores.unit(np.concatenate(sums))


def ctranslate2(texts: list[str], sizes: list[int]) -> None:
    """One replica a core, fed asynchronously."""
    import ctranslate2 as library

    with tempfile.TemporaryDirectory() as folder:
        library.converters.TransformersConverter(MODEL).convert(folder, force=True)
        encoder = library.Encoder(folder, compute_type="float32", inter_threads=CORES, intra_threads=1)

    def run(batch: dict[str, np.ndarray]) -> np.ndarray:
        rows = [ids[real > 0].tolist() for ids, real in zip(batch["input_ids"], batch["attention_mask"])]
        return np.array(encoder.forward_batch(rows).last_hidden_state)

    def encode(texts: list[str], size: int) -> np.ndarray:
        batches, restore = _sorted_batches(texts, size)
        with ThreadPoolExecutor(2 * CORES) as threads:
            return _pooled(list(threads.map(run, batches)), batches)[restore]

    timed(encode, texts, sizes)


def openvino(texts: list[str], sizes: list[int]) -> None:
    """One stream a core, in fp32. Where the processor has bf16, OpenVINO would use that by default."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it would report its use
    import openvino as library
    from huggingface_hub import hf_hub_download

    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(CORES)}
    graph = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    requests = library.AsyncInferQueue(library.Core().compile_model(graph, "CPU", settings))

    def encode(texts: list[str], size: int) -> np.ndarray:
        batches, restore = _sorted_batches(texts, size)
        states: list[Any] = [None] * len(batches)
        requests.set_callback(lambda done, row: states.__setitem__(row, done.get_output_tensor().data.copy()))
        for row, batch in enumerate(batches):
            requests.start_async(batch | {"token_type_ids": np.zeros_like(batch["input_ids"])}, row)
        requests.wait_all()
        return _pooled(states, batches)[restore]

    timed(encode, texts, sizes)


def infinity_emb(texts: list[str], sizes: list[int]) -> None:
    """Its engine in this process, without the HTTP server. An engine has one batch size, so `sizes` holds one."""
    os.environ |= {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0"}
    from infinity_emb import AsyncEmbeddingEngine, EngineArgs
    from transformers import PreTrainedTokenizerBase

    PreTrainedTokenizerBase.batch_encode_plus = PreTrainedTokenizerBase.__call__  # transformers 5 dropped this name
    options = {"engine": "torch", "device": "cpu", "dtype": "float32", "bettertransformer": False}
    engine = AsyncEmbeddingEngine.from_args(EngineArgs(model_name_or_path=MODEL, batch_size=sizes[0], **options))
    loop = asyncio.new_event_loop()
    loop.run_until_complete(engine.astart())
    timed(lambda texts, _: np.array(loop.run_until_complete(engine.embed(texts))[0]), texts, sizes)
    loop.run_until_complete(engine.astop())


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[2]).read_text())
    runs = (encode, queries, predict, make_splade, sparse, ctranslate2, openvino, infinity_emb)
    {each.__name__: each for each in runs}[job.pop("run")](**job)
