"""How memory and time grow with the corpus, beside stock's pool.

    python benchmarks/scale.py

The model has MiniLM's tokenizer and 384 dimensions but only looks up and averages token vectors, so a million texts
take seconds and no activations hide the memory that the pipeline itself uses.
"""

import argparse
import os
import random
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial

import psutil
from common import MODEL, in_turns, measure, report

WORDS = ["river", "matrix", "slowly", "green", "the", "of", "orbit", "seven", "machine", "under", "bread", "signal"]


def texts(count: int) -> Iterator[str]:
    rng = random.Random(0)
    return (" ".join(rng.choices(WORDS, k=rng.randint(3, 30))) for _ in range(count))


def run_case(case: str, count: int) -> None:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    model = SentenceTransformer(MODEL, device="cpu")
    if case != "long":
        model = SentenceTransformer(modules=[StaticEmbedding(model.tokenizer, embedding_dim=384)], device="cpu")
    inputs = texts(count)
    if case == "memory":
        inputs = list(inputs)
    elif case == "long":
        inputs = [" ".join(inputs)]
    pool = model.start_multi_process_pool(["cpu", "cpu"])
    model.encode(list(texts(64)), pool=pool)
    processes = [psutil.Process(), *(psutil.Process(worker.pid) for worker in pool["processes"])]
    samples = [sum(each.memory_info().rss for each in processes)]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(sum(each.memory_info().rss for each in processes))

    watcher = threading.Thread(target=watch)
    watcher.start()
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        vectors = model.encode(inputs, pool=pool, **({"output_path": f"{folder}/x.npy"} if case == "file" else {}))
        seconds = time.perf_counter() - began
        time.sleep(0.05)
        done.set()
        watcher.join()
    model.stop_multi_process_pool(pool)
    report(
        seconds=seconds,
        peak_mb=max(samples) / 1e6,
        growth_mb=(max(samples) - samples[0]) / 1e6,
        result_mb=vectors.nbytes / 1e6,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=1)
    os.environ["OMP_NUM_THREADS"] = "1"
    run = partial(measure, __file__)
    contenders = {f"to a file, {count:,}": partial(run, ["file", count]) for count in (100_000, 1_000_000)}
    for who in ("ours", "stock"):
        contenders[f"in memory, 500,000, {who}"] = partial(run, ["memory", 500_000], who == "stock")
        contenders[f"a 10 MB text, {who}"] = partial(run, ["long", 102_000], who == "stock")
    medians = in_turns(contenders, parser.parse_args().rounds)
    small = medians["to a file, 100,000"]
    large = medians["to a file, 1,000,000"]
    print(
        "ten times the texts:",
        ", ".join(f"{large[key] / small[key]:.2f} times the {key}" for key in ("peak_mb", "seconds")),
    )
    for name, result in medians.items():
        if name.startswith("in memory"):
            print(f"{name}: memory grows by {result['growth_mb'] / result['result_mb']:.2f} times the result")


if __name__ == "__main__":
    run_case(sys.argv[2], int(sys.argv[3])) if sys.argv[1:2] == ["--measure"] else main()
