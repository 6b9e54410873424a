"""`mine_negatives` beside upstream's `mine_hard_negatives` with a teacher, and what makes its memory grow.

python benchmarks/mining.py data/
python benchmarks/mining.py data/ --only memory positives long-texts
"""

import argparse
import gzip
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import scores
import sentence_transformers as st
from common import MODEL, in_turns, measure, peak_memory, report
from corpus import write
from datasets import Dataset
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from transformers import AutoTokenizer

TEACHER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PASSAGES = 20_000
QUERIES = 100
RULES = {"num_negatives": 3, "range_max": 20, "absolute_margin": 0.0, "output_format": "triplet"}


def sample_pairs(data: Path, count: int) -> Dataset:
    rows = random.Random(0).sample(scores.table(data / "retrieval/train.jsonl.gz"), count)
    return Dataset.from_list([{"query": row["query"], "positive": row["positive"]} for row in rows])


def read_passages(data: Path) -> list[str]:
    """Return the first distinct lines of the corpus that are not blank."""
    with gzip.open(data / "corpus.txt.gz", "rt", encoding="utf-8") as file:
        distinct = dict.fromkeys(line.strip() for line in file if line.strip())
    return list(distinct)[:PASSAGES]


def static_model() -> st.SentenceTransformer:
    return st.SentenceTransformer(modules=[StaticEmbedding(AutoTokenizer.from_pretrained(MODEL), embedding_dim=128)])


def measure_speed(contender: str, data: Path, folder: Path) -> None:
    """Mine with a teacher, and write the negatives to a file in `folder` that has the contender's name."""
    pairs = sample_pairs(data, QUERIES)
    corpus = read_passages(data)
    model = st.SentenceTransformer(MODEL)
    teacher = st.CrossEncoder(TEACHER)
    began = time.perf_counter()
    if contender == "ours":
        rows = st.accelerated.mine_negatives(model, pairs, corpus, teacher=teacher, **RULES)
    else:
        rows = st.util.mine_hard_negatives(pairs, model, corpus=corpus, cross_encoder=teacher, verbose=False, **RULES)
    report(seconds=time.perf_counter() - began)
    (folder / contender).write_text(json.dumps(list(zip(rows["query"], rows["negative"]))))


def measure_corpus_memory(data: Path, corpus: Path) -> None:
    """Mine in a corpus. The workers hold one window of texts at any size, so this process alone is measured."""
    model = static_model()
    output = corpus.with_name(f"{corpus.name}-mined")
    began = time.perf_counter()
    st.accelerated.mine_negatives(model, sample_pairs(data, 2000), corpus, output=output)
    report(MB=peak_memory(), seconds=time.perf_counter() - began)


def measure_pairs_memory(model_kind: str, pairs: Path) -> None:
    """Mine a file of pairs. The transformer reads 16 tokens of a text."""
    if model_kind == "static":
        model = static_model()
    else:
        model = st.SentenceTransformer(MODEL)
        model.max_seq_length = 16
    rows = st.accelerated.mine_negatives(model, pairs, output=pairs.with_name(f"{pairs.stem}-mined"))
    report(MB=peak_memory(), candidates=rows.report.candidates, rows=len(rows))


def run_measurement(name: str, data: Path, path: Path) -> None:
    """Do the work of a process that `measure` has started."""
    if name in ("upstream", "ours"):
        measure_speed(name, data, path)
    elif name == "memory":
        measure_corpus_memory(data, path)
    else:
        measure_pairs_memory(name, path)


def compare_speed(data: Path, folder: Path, rounds: int) -> None:
    runs = {
        "upstream": partial(measure, __file__, ["upstream", data, folder], stock=True),
        "ours": partial(measure, __file__, ["ours", data, folder]),
    }
    results = in_turns(runs, rounds)
    speedup = results["upstream"]["seconds"] / results["ours"]["seconds"]
    expected = {tuple(row) for row in json.loads((folder / "upstream").read_text())}
    found = {tuple(row) for row in json.loads((folder / "ours").read_text())}
    print(f"{speedup:.2f} times as fast; {len(found & expected)} of {len(expected)} negatives are the same")


def compare_corpus_sizes(data: Path, folder: Path) -> None:
    words = " ".join(sample_pairs(data, 200)["positive"]).split()
    runs = {}
    for size in (100_000, 1_000_000):
        corpus = write(folder / str(size), np.arange(size), lambda _: " ".join(random.choices(words, k=20)))
        runs[f"{size:,} passages"] = partial(measure, __file__, ["memory", data, corpus])
    small, large = in_turns(runs, 1).values()
    print(f"{large['MB'] / small['MB']:.2f} times the memory")


def compare_pair_files(model_kind: str, data: Path, folder: Path, files: dict[str, Iterable[tuple[str, str]]]) -> None:
    """Write two files of pairs, mine each, and print how much more memory the second takes."""
    runs = {}
    for number, (name, pairs) in enumerate(files.items()):
        path = folder / f"{model_kind}-{number}.jsonl"
        with path.open("w", encoding="utf-8") as file:
            for query, positive in pairs:
                file.write(json.dumps({"query": query, "positive": positive}) + "\n")
        runs[name] = partial(measure, __file__, [model_kind, data, path])
    first, second = in_turns(runs, 1).values()
    print(f"{second['MB'] - first['MB']:.0f} MB more")


def compare_many_positives(data: Path, folder: Path) -> None:
    rows = sample_pairs(data, 5000)
    words = " ".join(rows["positive"][:200]).split()
    generator = random.Random(0)
    passages = [" ".join(generator.choices(words, k=20)) for _ in range(5000)]
    usual = list(zip(rows["query"], passages[:4000]))
    more = [("a query with many answers", passage) for passage in passages[4000:]]
    compare_pair_files("static", data, folder, {"4,000 pairs": usual, "and 1,000 of one query": usual + more})


def compare_long_texts(data: Path, folder: Path) -> None:
    """Each positive has 100 kB, and comes back as a negative seven times on average."""
    rows = sample_pairs(data, 500)
    words = " ".join(rows["positive"][:200]).split()

    def long_pairs(count: int) -> Iterator[tuple[str, str]]:
        generator = random.Random(0)
        for query in rows["query"][:count]:
            yield query, " ".join(generator.choices(words, k=20_000))[:100_000]

    files = {"10 MB of pairs": long_pairs(100), "50 MB of pairs": long_pairs(500)}
    compare_pair_files("transformer", data, folder, files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parts = ["speed", "memory", "positives", "long-texts"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "speed" in args.only:
            compare_speed(args.data, folder, args.rounds)
        if "memory" in args.only:
            compare_corpus_sizes(args.data, folder)
        if "positives" in args.only:
            compare_many_positives(args.data, folder)
        if "long-texts" in args.only:
            compare_long_texts(args.data, folder)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        run_measurement(sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
    else:
        main()
