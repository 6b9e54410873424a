"""The speed of unchanged scripts on CPUs: plain `encode`, `predict` and upstream's Trainer, with and without the patch.

python benchmarks/plain.py data/

A script is timed as it is written, with the default batch size and all cores in one process.
"""

import argparse
import gzip
import os
import random
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import plain_runs
import scores
from common import MODEL, show
from speed import BATCH, SIZES, Contenders, Encoding, race, run
from speed_runs import CORES

HERE: dict[str, Any] = {"script": os.path.abspath(plain_runs.__file__), "threads": CORES}
MODERNBERT = "answerdotai/ModernBERT-base"
PEERS = {"ctranslate2": "ctranslate2", "openvino": "openvino", "infinity_emb": "infinity-emb"}


def compare(title: str, contenders: Contenders, rounds: int) -> None:
    found = race(title, contenders, rounds)
    ours = found.pop("ours")
    for name, peer in found.items():
        speed = peer["seconds"] / ours["seconds"]
        memory = ours["MB"] / peer["MB"]
        print(f"against {name}: {speed:.2f} times as fast, in {memory:.2f} of the memory")


def inference(title: str, inputs: list[Any], rounds: int, **job: Any) -> None:
    contender = partial(Encoding(inputs).contender, **HERE, **job)
    compare(title, {"stock": contender(True, [32]), "ours": contender(False, [32])}, rounds)


def peers(texts: list[str], rounds: int) -> None:
    contender = partial(Encoding(texts).contender, **HERE)
    contenders = {"stock, best": contender(True, SIZES, run="encode"), "ours": contender(False, [32], run="encode")}
    for name, package in PEERS.items():
        if find_spec(name) is None:
            print(f"{name} is left out: pip install {package}")
        elif name == "infinity_emb":
            contenders[name] = [setting for size in SIZES[:3] for setting in contender(True, [size], run=name)]
        else:
            contenders[name] = contender(True, SIZES, run=name)
    compare("encode, against the peers' best batch sizes", contenders, rounds)


def splade(texts: list[str], rounds: int) -> None:
    run(True, run="make_splade", folder="splade", texts=texts[:64], **HERE)
    inference("SparseEncoder.encode", texts, rounds, run="sparse", model="splade")


def trainer(title: str, model: str, rows: list[list[str]], batch: int, rounds: int, processes: int = 1) -> None:
    job = {"run": "train", "model": model, "rows": rows, "batch": batch, "trainer": True}
    ways = {"stock": True, "ours": False}
    compare(title, {name: [partial(run, ways[name], processes, CORES // processes, **job)] for name in ways}, rounds)


def main() -> None:
    from sentence_transformers.accelerated.readers.records import read_texts

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).absolute())
    names = ["encode", "german", "query", "predict", "sparse", "trainer", "ddp", "modernbert", "modernbert-8", "peers"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    texts = list(read_texts(args.data / "corpus.txt.gz"))[:2000]
    rounds = args.rounds
    with gzip.open(args.data / "parallel/en-de-train.tsv.gz", "rt", encoding="utf-8") as lines:
        german = [line.strip().split("\t")[1] for line in lines][:2000]
    squad = random.Random(0).sample(scores.table(args.data / "retrieval/train-hard-negatives.jsonl.gz"), 256)
    triples = [[row["query"], row["positive"], row["negatives"][0]] for row in squad]
    questions = [row[0] for row in triples]
    parts = {
        "encode": partial(inference, "encode, mixed lengths", texts, rounds, run="encode"),
        "german": partial(inference, "encode, German sentences", german, rounds, run="encode"),
        "query": lambda: show("\none query", [run(False, run="queries", texts=questions, **HERE)]),
        "predict": partial(inference, "CrossEncoder.predict", [row[:2] for row in triples], rounds, run="predict"),
        "sparse": partial(splade, texts[:500], rounds),
        "trainer": partial(trainer, "Trainer", MODEL, triples[: 4 * BATCH], BATCH, rounds),
        "ddp": partial(trainer, "Trainer under DDP", MODEL, triples[: 4 * BATCH], BATCH, rounds, 2),
        "modernbert": partial(trainer, "Trainer, ModernBERT", MODERNBERT, triples[: 2 * BATCH], BATCH, rounds),
        "modernbert-8": partial(trainer, "Trainer, ModernBERT, batch 8", MODERNBERT, triples[:16], 8, rounds),
        "peers": partial(peers, texts, rounds),
    }
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in args.only:
            parts[name]()


if __name__ == "__main__":
    main()
