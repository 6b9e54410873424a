"""The speed of `fit` and of the pool on CPUs, as ratios to the peers in the same run.

python benchmarks/speed.py data/ --chart speed.png

The contenders take turns. The first round tries each one's settings, and the later rounds repeat its best.
"""

import argparse
import json
import os
import random
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import scores
import speed_runs
from common import MODEL, Result, measure, show
from speed_runs import CORES

BATCH = 16
SIZES = [32, 8, 4, 2, 1]
OTHERS = {
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "XLM-RoBERTa": "FacebookAI/xlm-roberta-base",
    "SmolLM2 (decoder)": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
RUNS = os.path.abspath(speed_runs.__file__)
Ratios = dict[str, float]
Contenders = dict[str, list[Callable[[], Result]]]


def run(stock: bool, processes: int = 1, threads: int = 1, script: str = RUNS, **job: Any) -> Result:
    Path("job.json").write_text(json.dumps(job))
    with mock.patch.dict(os.environ, OMP_NUM_THREADS=str(threads)):
        return measure(script, ["job.json"], stock, processes)


def race(title: str, contenders: Contenders, rounds: int) -> dict[str, Result]:
    print(f"\n{title}", flush=True)
    tried = {name: [(setting(), setting) for setting in settings] for name, settings in contenders.items()}
    best = {name: min(each, key=lambda pair: pair[0]["seconds"]) for name, each in tried.items()}
    for name, each in tried.items():
        for result, _ in each:
            if result is not best[name][0]:
                show(f"({name}, slower setting)", [result])
    later = [{name: setting() for name, (_, setting) in best.items()} for _ in range(rounds - 1)]
    return {name: show(name, [best[name][0], *(each[name] for each in later)]) for name in contenders}


def training(model: str, rows: list[list[Any]], stock: bool, batch: int = BATCH, **job: Any) -> list[Any]:
    """As one process on all cores, and as a process a core."""

    def setting(processes: int) -> Result:
        result = run(stock, processes, CORES // processes, run="train", model=model, rows=rows, batch=batch, **job)
        return {**result, "processes": processes}

    return [partial(setting, processes) for processes in sorted({1, CORES})]


def fit_ratio(
    title: str, model: str, rows: list[list[Any]], rounds: int, batch: int = BATCH, trainer: bool = True
) -> Ratios:
    contenders = {"stock fit": training(model, rows, True, batch), "ours": training(model, rows, False, batch)}
    contenders |= {"stock Trainer": training(model, rows, True, batch, trainer=True)} if trainer else {}
    found = race(title, contenders, rounds)
    ours = found.pop("ours")
    peer = min(found.values(), key=lambda result: result["seconds"])
    print(f"{peer['seconds'] / ours['seconds']:.2f} times as fast, in {ours['MB'] / peer['MB']:.2f} of the memory")
    return {title: peer["seconds"] / ours["seconds"]}


def scaling(rows: list[list[str]], rounds: int) -> Ratios:
    """Each rank makes as many steps as the single one. Two runs that exchange nothing show what the machine allows."""

    def ranks(count: int) -> Result:
        return run(False, count, run="train", model=MODEL, rows=rows * count, batch=count * BATCH)

    def side_by_side() -> Result:
        Path("job.json").write_text(json.dumps({"run": "train", "model": MODEL, "rows": rows, "batch": BATCH}))
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"), ThreadPoolExecutor(2) as threads:
            return max(threads.map(partial(measure, RUNS), [["job.json"]] * 2), key=lambda result: result["seconds"])

    settings: Contenders = {"1 rank": [partial(ranks, 1)], "2 ranks": [partial(ranks, 2)], "2 runs": [side_by_side]}
    one, two, apart = (
        each["seconds"] for each in race(f"fit, {BATCH} rows a one-thread rank", settings, rounds).values()
    )
    print(
        f"Rows a second against 1 rank: 2 ranks {2 * one / two:.2f} times, 2 separate runs {2 * one / apart:.2f} times"
    )
    return {}


class Encoding:
    """Compares each result with the first one's vectors, and keeps the batch size that a contender has found best."""

    def __init__(self, texts: list[str]) -> None:
        self._texts = texts
        self._expected = np.empty(0)

    def contender(self, stock: bool, sizes: list[int], **job: Any) -> list[Callable[[], Result]]:
        sizes = list(sizes)

        def setting() -> Result:
            result = run(stock, texts=self._texts, sizes=sizes, **job)
            sizes[:] = [int(result["batch"])]
            vectors = np.atleast_2d(np.load("last.npy"))
            self._expected = self._expected if len(self._expected) else vectors
            cosine = (scores.unit(vectors) * scores.unit(self._expected)).sum(axis=1).mean()
            return {**result, "difference": float(np.abs(vectors - self._expected).max()), "cosine": float(cosine)}

        return [setting]


def pool_ratios(texts: list[str], data: Path, rounds: int) -> Ratios:
    encoding = Encoding(texts)
    runtimes = ("torch", "onnx", "onnx-int8")
    pool = partial(encoding.contender, run="pool", model=MODEL)
    contenders = {"stock, defaults": pool(True, [32]), "stock, best": pool(True, SIZES, big_chunks=True)}
    if find_spec("fastembed"):
        contenders["fastembed"] = encoding.contender(True, SIZES, run="fastembed")
    else:
        print("fastembed is left out: pip install fastembed")
    contenders |= {runtime: pool(False, [32], runtime=runtime) for runtime in runtimes}
    limits: list[float] = []

    def limit() -> Result:
        result = run(True, run="limit", model=MODEL, texts=texts)
        limits.append(result["seconds"])
        return result

    found = {name: each["seconds"] for name, each in race("pool", {**contenders, "limit": [limit]}, rounds).items()}
    for runtime in runtimes:
        peers = ", ".join(
            f"{found[name] / found[runtime]:.2f} times {name}" for name in contenders if name not in runtimes
        )
        print(f"{runtime}: {peers}; {min(limits) / found[runtime]:.0%} of the fp32 limit")
    exact, int8 = (
        run(False, run="retrieval", model=MODEL, data=str(data), runtime=name)["nDCG"] for name in runtimes[1:]
    )
    print(f"nDCG@10 is {exact:.4f} in fp32 and {int8:.4f} in int8: {int8 / exact:.1%}")
    return {f"pool, {runtime}": found["stock, best"] / found[runtime] for runtime in runtimes}


def pool_ratio(title: str, model: str, texts: list[str], rounds: int, sizes: list[int]) -> Ratios:
    pool = partial(Encoding(texts).contender, run="pool", model=model)
    found = race(
        title, {"stock": pool(True, sizes, big_chunks=True), "ours": pool(False, [32], runtime="torch")}, rounds
    )
    ratio = found["stock"]["seconds"] / found["ours"]["seconds"]
    print(f"{ratio:.2f} times as fast")
    return {title: ratio}


def parts_of(data: Path, rounds: int) -> dict[str, list[Callable[[], Ratios]]]:
    from sentence_transformers.accelerated.readers.records import read_texts

    draw = random.Random(0)
    squad = draw.sample(scores.table(data / "retrieval/train-hard-negatives.jsonl.gz"), 4 * BATCH)
    triples = [[row["query"], row["positive"], row["negatives"][0]] for row in squad]
    sts = draw.sample(
        [row for row in scores.table(data / "stsbenchmark.tsv.gz") if row["split"] == "train"], 32 * BATCH
    )
    pairs = [[row["sentence1"], row["sentence2"], float(row["score"]) / 5] for row in sts]
    nli = [row for row in scores.table(data / "AllNLI.tsv.gz") if row["split"] == "train"]
    short = [[row["sentence1"], row["sentence2"], float(row["label"] == "entailment")] for row in nli]
    short = [row for row in short if all(8 <= len(text.split()) <= 11 for text in row[:2])][: 32 * BATCH]
    texts = list(read_texts(data / "corpus.txt.gz"))[:4000]
    words = [
        word for word in speed_runs.load(MODEL).tokenizer.convert_ids_to_tokens(range(2000, 9000)) if word.isalpha()
    ]
    uniform = [" ".join(draw.choices(words, k=62)) for _ in range(1024)]  # 64 tokens each
    uniform_pairs = [[uniform[row], uniform[-row - 1], 0.5] for row in range(6 * BATCH)]
    return {
        "fit": [
            partial(fit_ratio, "fit, query, passage and negative", MODEL, triples, rounds),
            partial(fit_ratio, "fit, STS pairs", MODEL, pairs, rounds),
            partial(fit_ratio, "fit, short pairs of about one length", MODEL, short, rounds),
        ],
        "ranks": [partial(scaling, triples, rounds)],
        "pool": [partial(pool_ratios, texts, data, rounds)],
        "mpnet": [partial(pool_ratio, "pool, mpnet", OTHERS["mpnet"], texts[:600], rounds, SIZES[:4])],
        "uniform": [
            partial(fit_ratio, "fit, uniform length", MODEL, uniform_pairs, rounds, trainer=False),
            partial(pool_ratio, "pool, uniform length", MODEL, uniform, rounds, SIZES[:4]),
        ],
        "others": [
            *(
                partial(fit_ratio, f"fit, {name}", OTHERS[name], pairs[: 4 * BATCH], 1, trainer=False)
                for name in OTHERS
            ),
            *(partial(pool_ratio, f"pool, {name}", OTHERS[name], texts[:400], 1, SIZES[1:4]) for name in [*OTHERS][1:]),
        ],
    }


def draw_chart(ratios: Ratios, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.add_subplot(xlabel="times as fast as stock at its best settings")
    names = sorted(ratios, key=lambda name: name.startswith("pool"))[::-1]
    axes.bar_label(axes.barh(names, [ratios[name] for name in names], color="#4477aa"), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=os.path.abspath)
    parser.add_argument("--only", nargs="+", choices=["fit", "ranks", "pool", "mpnet", "uniform", "others"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=os.path.abspath)
    args = parser.parse_args()
    ratios = {}
    parts = parts_of(Path(args.data), args.rounds)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # stock's fit leaves a folder behind
        for part in args.only or parts:
            for comparison in parts[part]:
                ratios |= comparison()
    if args.chart:
        draw_chart(ratios, Path(args.chart))


if __name__ == "__main__":
    main()
