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

TEACHER, PASSAGES, QUERIES = "cross-encoder/ms-marco-MiniLM-L6-v2", 20_000, 100
RULES = {"num_negatives": 3, "range_max": 20, "absolute_margin": 0.0, "output_format": "triplet"}


def pairs_of(data: Path, count: int) -> Dataset:
    rows = random.Random(0).sample(scores.table(data / "retrieval/train.jsonl.gz"), count)
    return Dataset.from_list([{"query": row["query"], "positive": row["positive"]} for row in rows])


def timed(who: str, data: Path, folder: Path) -> None:
    pairs, model, teacher = pairs_of(data, QUERIES), st.SentenceTransformer(MODEL), st.CrossEncoder(TEACHER)
    with gzip.open(data / "corpus.txt.gz", "rt", encoding="utf-8") as file:
        corpus = list(dict.fromkeys(filter(None, map(str.strip, file))))[:PASSAGES]
    began = time.perf_counter()
    if who == "ours":
        rows = st.accelerated.mine_negatives(model, pairs, corpus, teacher=teacher, **RULES)
    else:
        rows = st.util.mine_hard_negatives(pairs, model, corpus=corpus, cross_encoder=teacher, verbose=False, **RULES)
    report(seconds=time.perf_counter() - began)
    (folder / who).write_text(json.dumps([*zip(rows["query"], rows["negative"])]))


def static_model() -> st.SentenceTransformer:
    return st.SentenceTransformer(modules=[StaticEmbedding(AutoTokenizer.from_pretrained(MODEL), embedding_dim=128)])


def memory(data: Path, corpus: Path) -> None:
    """The workers hold one window of texts at any size, so this process alone is measured."""
    model, began = static_model(), time.perf_counter()
    st.accelerated.mine_negatives(model, pairs_of(data, 2000), corpus, output=corpus.with_name(f"{corpus.name}-mined"))
    report(MB=peak_memory(), seconds=time.perf_counter() - began)


def of_file(kind: str, _: Path, pairs: Path) -> None:
    """Mine a file of pairs. The transformer reads 16 tokens of a text."""
    model = static_model() if kind == "static" else st.SentenceTransformer(MODEL)
    if kind != "static":
        model.max_seq_length = 16
    rows = st.accelerated.mine_negatives(model, pairs, output=pairs.with_name(f"{pairs.stem}-mined"))
    report(MB=peak_memory(), candidates=rows.report.candidates, rows=len(rows))


def compare_files(kind: str, data: Path, folder: Path, files: dict[str, Iterable[tuple[str, str]]]) -> None:
    runs = {}
    for number, (name, pairs) in enumerate(files.items()):
        with (path := folder / f"{kind}-{number}.jsonl").open("w", encoding="utf-8") as file:
            file.writelines(json.dumps({"query": query, "positive": positive}) + "\n" for query, positive in pairs)
        runs[name] = partial(measure, __file__, [kind, data, path])
    first, last = (each["MB"] for each in in_turns(runs, 1).values())
    print(f"{last - first:.0f} MB more")


def many_positives(data: Path, folder: Path) -> None:
    rows = pairs_of(data, 5000)
    words = " ".join(rows["positive"][:200]).split()
    rng = random.Random(0)
    passages = [" ".join(rng.choices(words, k=20)) for _ in range(5000)]
    usual = list(zip(rows["query"], passages[:4000]))
    more = [("a query with many answers", passage) for passage in passages[4000:]]
    compare_files("static", data, folder, {"4,000 pairs": usual, "and 1,000 of one query": usual + more})


def long_texts(data: Path, folder: Path) -> None:
    """Each positive has 100 kB, and comes back as a negative seven times on average."""
    rows = pairs_of(data, 500)
    words = " ".join(rows["positive"][:200]).split()

    def pairs(count: int) -> Iterator[tuple[str, str]]:
        rng = random.Random(0)
        return ((query, " ".join(rng.choices(words, k=20_000))[:100_000]) for query in rows["query"][:count])

    compare_files("transformer", data, folder, {f"{count // 10} MB of pairs": pairs(count) for count in (100, 500)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parts = ["speed", "memory", "positives", "long-texts"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, sides = Path(name), ("upstream", "ours")
        if "speed" in args.only:
            runs = {who: partial(measure, __file__, [who, args.data, folder], who != "ours") for who in sides}
            theirs, ours = (each["seconds"] for each in in_turns(runs, args.rounds).values())
            expected, found = ({*map(tuple, json.loads((folder / who).read_text()))} for who in sides)
            print(
                f"{theirs / ours:.2f} times as fast; {len(found & expected)} of {len(expected)} negatives are the same"
            )
        if "memory" in args.only:
            words = " ".join(pairs_of(args.data, 200)["positive"]).split()
            runs = {}
            for size in (100_000, 1_000_000):
                corpus = write(folder / str(size), np.arange(size), lambda _: " ".join(random.choices(words, k=20)))
                runs[f"{size:,} passages"] = partial(measure, __file__, ["memory", args.data, corpus])
            small, large = (each["MB"] for each in in_turns(runs, 1).values())
            print(f"{large / small:.2f} times the memory")
        if "positives" in args.only:
            many_positives(args.data, folder)
        if "long-texts" in args.only:
            long_texts(args.data, folder)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        part = sys.argv[2]
        run = memory if part == "memory" else partial(timed if part in ("upstream", "ours") else of_file, part)
        run(Path(sys.argv[3]), Path(sys.argv[4]))
    else:
        main()
