"""The corpus job: its speed beside the pool and beside stock under Ray Data, the cost of an update, and its memory.

python benchmarks/corpus.py data/

Ray looks for outside addresses unless it runs in a network namespace of its own: see docs/performance.md.
"""

import argparse
import gzip
import inspect
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import sentence_transformers as st
import torch
from common import MODEL, in_turns, measure, peak_memory, report
from parent import Constant

SHARD_ROWS = 100_000
BLOCKS = 8  # Ray would make one block of so small a corpus, and use one actor


def stock_under_ray(inputs: Path, output: Path, batch_size: int) -> None:
    import ray

    class Embed:
        def __init__(self) -> None:
            self.model = st.SentenceTransformer(MODEL)

        def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
            vectors = self.model.encode_document(list(batch["text"]), batch_size=batch_size)
            return {"id": batch["id"], "embedding": vectors}

    actors = ray.data.ActorPoolStrategy(size=len(os.sched_getaffinity(0)))
    ray.data.read_parquet(inputs).repartition(BLOCKS).map_batches(Embed, batch_size=1024, compute=actors).write_parquet(
        output
    )


def ours_under_ray(inputs: Path, output: Path) -> None:
    import ray

    actors = ray.data.ActorPoolStrategy(size=len(os.sched_getaffinity(0)))
    options = {"fn_constructor_args": (MODEL,), "fn_constructor_kwargs": {"keep_columns": ["id"]}, "compute": actors}
    ray.data.read_parquet(inputs).repartition(BLOCKS).map_batches(
        st.accelerated.Embedder, batch_size=1024, **options
    ).write_parquet(output)


def ours(inputs: Path, output: Path) -> None:
    st.accelerated.encode_corpus(MODEL, inputs, output, "id")


def pool(inputs: Path, _: Path) -> None:
    st.SentenceTransformer(MODEL).encode_multi_process(pq.read_table(inputs)["text"].to_pylist())


WAYS: dict[str, Callable[[Path, Path], None]] = {
    "the pool": pool,
    "the job": ours,
    "Embedder, Ray": ours_under_ray,
    "stock, Ray, batch 4": partial(stock_under_ray, batch_size=4),
    "stock, Ray, batch 32": partial(stock_under_ray, batch_size=32),
}


def timed(way: str, inputs: Path) -> None:
    """Loading the model and starting workers is timed. Imports and Ray's own start are not."""
    if "Ray" in way:
        import ray

        os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "AWS_EC2_METADATA_DISABLED": "true", "OMP_NUM_THREADS": "1"}
        cpus = 2 * len(os.sched_getaffinity(0))  # so that reading and writing take no actor's place
        ray.init(num_cpus=cpus, include_dashboard=False, _node_ip_address="127.0.0.1")
    elif way == "the job":
        import sentence_transformers.accelerated.corpus  # noqa: F401
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        WAYS[way](inputs, Path(folder, "out"))
        seconds = time.perf_counter() - began
    report(**{"texts a second": pq.read_table(inputs, columns=["id"]).num_rows / seconds})


def write(folder: Path, ids: np.ndarray, text_of: Callable[[int], str], rows: int = SHARD_ROWS) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for start in range(0, len(ids), rows):
        some = ids[start : start + rows].tolist()
        table = pa.table({"id": [f"doc-{each}" for each in some], "text": list(map(text_of, some))})
        pq.write_table(table, folder / f"{start:09d}.parquet")
    return folder


def compare(texts: list[str], ways: list[str], folder: Path, rounds: int) -> None:
    """Print how fast the job, which is the first of the `ways`, is beside each other one."""
    inputs = write(folder / "speed", np.arange(len(texts)), texts.__getitem__, rows=1024)
    rates = in_turns({way: partial(measure, __file__, ["speed", way, inputs], "stock" in way) for way in ways}, rounds)
    for way in ways[1:]:
        print(f"The job against {way}: {rates['the job']['texts a second'] / rates[way]['texts a second']:.3f}x")


def update(texts: list[str], count: int, folder: Path) -> None:
    """Fill an output with random vectors under the real model's name, then change 1%, shuffle, and cut other shards."""
    from sentence_transformers.accelerated.encoding.chunk_encoder import ChunkEncoder

    model = st.SentenceTransformer(MODEL)
    real_encode = ChunkEncoder.encode
    rng = np.random.default_rng(0)

    def text_of(row: int, changed: bool = False) -> str:
        text = f"{texts[row % len(texts)]} {row}"
        return f"{text} again" if changed and row % 100 == 0 else text

    def time_job(inputs: Path, output: str) -> float:
        began = time.perf_counter()
        print(st.accelerated.encode_corpus(model, inputs, folder / output, "id"))
        return time.perf_counter() - began

    def random_encode(encoder: ChunkEncoder, chunk: list[str], *more: Any) -> np.ndarray:
        if len(chunk) == 1:  # the probe, by which the job knows the model
            return real_encode(encoder, chunk, *more)
        return np.random.rand(len(chunk), 384).astype(np.float32)

    sample = rng.choice(count, count // 50, replace=False)
    first = 50 * time_job(write(folder / "in", sample, text_of), "sample")
    with mock.patch.object(ChunkEncoder, "encode", random_encode):
        time_job(write(folder / "in", np.arange(count), text_of), "out")
    edited = write(folder / "in", rng.permutation(count), partial(text_of, changed=True), rows=77_777)
    second = time_job(edited, "out")
    print(f"First run, extrapolated from 2%: {first:.0f} s. Update: {second:.1f} s, or {second / first:.1%}.")


class Narrow(Constant):
    """A model that costs nothing, and whose vectors are short."""

    def forward(self, features: dict[str, torch.Tensor], **_: Any) -> dict[str, torch.Tensor]:
        return {**features, "sentence_embedding": torch.ones(len(features["input_ids"]), 32)}

    def get_embedding_dimension(self) -> int:
        return 32


def free_run(inputs: Path, output: Path) -> None:
    """Report the memory and the time of the job itself, with a model that costs nothing."""
    model = st.SentenceTransformer(modules=[Narrow()], device="cpu")
    began = time.perf_counter()
    loaded = peak_memory()
    st.accelerated.encode_corpus(model, inputs, output, "id", batch_size=512)
    report(MB=peak_memory(), **{"MB before the job": loaded}, seconds=time.perf_counter() - began)


def short_text(row: int, changed: bool) -> str:
    return f"Document {row} again" if changed and row % 100 == 0 else f"Document {row}"


def memory(count: int, folder: Path) -> None:
    for size in (count, 10 * count):
        for step, changed in (("first run", False), ("update", True)):
            write(folder / "in", np.arange(size), partial(short_text, changed=changed))
            in_turns({f"{size:,}, {step}": partial(measure, __file__, ["memory", folder / "in", folder / "free"])}, 1)
        shutil.rmtree(folder / "free")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parts = ["pool", "ray", "update", "memory"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--texts", type=int, default=16_384)
    parser.add_argument("--documents", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with gzip.open(args.data / "corpus.txt.gz", "rt", encoding="utf-8") as file:
        texts = list(dict.fromkeys(filter(None, map(str.strip, file))))  # the job would encode a repeated text once
    with tempfile.TemporaryDirectory() as name:
        if "pool" in args.only:
            compare(texts[: args.texts], ["the job", "the pool"], Path(name), args.rounds)
        if "ray" in args.only:
            compare(texts[: args.texts], ["the job", *(way for way in WAYS if "Ray" in way)], Path(name), args.rounds)
            for function in (stock_under_ray, ours_under_ray, ours):
                lines = [line for line in inspect.getsource(function).splitlines()[1:] if line.strip()]
                print(f"Lines of code in {function.__name__}: {len(lines)}")
        if "update" in args.only:
            update(texts, args.documents, Path(name))
        if "memory" in args.only:
            memory(args.documents, Path(name))


if __name__ == "__main__":
    if sys.argv[1:3] == ["--measure", "speed"]:
        timed(sys.argv[3], Path(sys.argv[4]))
    elif sys.argv[1:3] == ["--measure", "memory"]:
        free_run(Path(sys.argv[3]), Path(sys.argv[4]))
    else:
        main()
