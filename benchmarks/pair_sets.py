"""The data sets on which fine-tuning is compared: pairs to train on, and queries to score that are apart from them."""

import random
import sys
import zlib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import scores

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from sample_data import read_summaries

Pair = tuple[str, str]


class Benchmark(NamedTuple):
    """A data set, divided for training and scoring."""

    training_pairs: list[Pair]
    scored_pairs: list[Pair]

    def scored_half(self, on_validation: bool) -> list[Pair]:
        """Return the queries that settings are chosen on, or else those that are reported."""
        return [pair for pair in self.scored_pairs if hash_bucket(pair[0], 2) == int(on_validation)]


def hash_bucket(text: str, buckets: int) -> int:
    return zlib.crc32(text.encode()) % buckets


def load_squad(data: Path) -> Benchmark:
    folder = data / "retrieval" / "eval"
    passages = {row["_id"]: row["text"] for row in scores.table(folder / "corpus.jsonl.gz")}
    queries = {row["_id"]: row["text"] for row in scores.table(folder / "queries.jsonl")}
    scored = [(queries[row["query-id"]], passages[row["corpus-id"]]) for row in scores.table(folder / "qrels.tsv")]
    pairs = [(row["query"], row["positive"]) for row in scores.table(data / "retrieval/train.jsonl.gz")]
    return Benchmark(pairs, scored)


def load_medquad(data: Path) -> Benchmark:
    """A tenth of the topics is scored, and none of those is trained on."""
    pairs = []
    scored = []
    seen = set()
    for path in sorted((data / "MedQuAD").glob("*/*.xml")):
        root = ElementTree.parse(path).getroot()
        topic = root.findtext("Focus") or path.name
        is_scored = hash_bucket(topic.lower(), 10) == 0
        for element in root.iter("QAPair"):
            question = " ".join(element.findtext("Question", "").split())
            answer = " ".join(element.findtext("Answer", "").split())
            if not question or not answer or question in seen or answer in seen:
                continue
            seen.update([question, answer])
            if is_scored:
                scored.append((question, answer))
            else:
                pairs.append((question, answer))
    return Benchmark(pairs, scored)


def load_banking(data: Path) -> Benchmark:
    """A positive is another question of the same intent, so most of a query's neighbours are false negatives."""
    intents = defaultdict[str, list[str]](list)
    for row in scores.table(data / "banking77/train.csv.gz"):
        intents[row["category"]].append(row["text"])
    pairs = []
    for texts in intents.values():
        random.Random(0).shuffle(texts)
        pairs.extend(zip(texts[1::2], texts[2::2]))  # the first text is the intent's passage
    scored = [(row["text"], intents[row["category"]][0]) for row in scores.table(data / "banking77/test.csv")]
    return Benchmark(pairs, scored)


def load_docstrings(data: Path) -> Benchmark:
    """A query is the name of a function in Python's standard library, and its passage the docstring's first line."""
    pairs = read_summaries().items()
    is_scored = {name: hash_bucket(f"s{name}", 5) < 2 for name, _ in pairs}
    return Benchmark([pair for pair in pairs if not is_scored[pair[0]]], [pair for pair in pairs if is_scored[pair[0]]])


def load_nli(data: Path) -> Benchmark:
    """A query is a premise, and its passage a sentence that follows from it."""
    rows = scores.table(data / "AllNLI.tsv.gz")
    pairs = {row["sentence1"]: row["sentence2"] for row in rows if row["label"] == "entailment"}.items()
    is_scored = {premise: hash_bucket(f"s{premise}", 5) == 0 for premise, _ in pairs}
    return Benchmark([pair for pair in pairs if not is_scored[pair[0]]], [pair for pair in pairs if is_scored[pair[0]]])


SETS = {
    "Docstrings": load_docstrings,
    "Banking77": load_banking,
    "SNLI": load_nli,
    "MedQuAD": load_medquad,
    "SQuAD": load_squad,
}
