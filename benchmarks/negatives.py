"""nDCG@10 after the recipe of `st-accelerated train` and after stock's best, with the time that each takes.

python benchmarks/negatives.py data/ report
python benchmarks/negatives.py data/ parts
python benchmarks/negatives.py data/ tune --ours learning_rate=1e-4,epochs=2 --stock epochs=2

`tune` scores on validation queries alone. `report` scores on the others, as the median of three seeds, and so does
`parts`, which changes one default at a time. `report` also gives ours the half epochs that fit in stock's time.
"""

import argparse
import ast
import json
import math
import random
import statistics
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import scores
import sentence_transformers as st
import torch
from common import MODEL, Result, show
from datasets import Dataset, disable_progress_bars
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

TEACHER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PAIRS = 800
TOKENS = 64
Pair = tuple[str, str]
STOCK: dict[str, Any] = {  # the best of those tried, by the mean of SQuAD's and MedQuAD's validation scores
    "epochs": 1,
    "batch_size": 16,
    "learning_rate": 5e-5,
    "embedding_lr_factor": 20,
    "scale": 20,
    "negatives": 1,
    "relative_margin": 0.01,
    "dropout": False,
    "symmetric": True,
    "hardness": 5,
    "batch_sampler": "no_duplicates",
}
PARTS: dict[str, dict[str, Any]] = {
    "without mined negatives": {"num_negatives": 0},
    "without the filter": {"relative_margin": None},
    "without the hard term": {"hard_term": False},
    "without symmetry": {"symmetric": False},
    "with one learning rate": {"embedding_learning_rate": 5e-5},
    "with masking": {"false_negative_margin": 0.0},
    "with a teacher": {"teacher": True},
}


class Benchmark(NamedTuple):
    """A data set, divided for training and scoring."""

    training_pairs: list[Pair]
    scored_pairs: list[Pair]
    passages: list[str]  # among which the scored queries are searched for


class Contender(NamedTuple):
    """A way to train, and the options that differ from its defaults."""

    train: Callable[..., None] | None  # None leaves the model as it is
    options: dict[str, Any]


def hash_bucket(text: str, buckets: int) -> int:
    return zlib.crc32(text.encode()) % buckets


def load_squad(data: Path) -> Benchmark:
    folder = data / "retrieval" / "eval"
    passages = {row["_id"]: row["text"] for row in scores.table(folder / "corpus.jsonl.gz")}
    queries = {row["_id"]: row["text"] for row in scores.table(folder / "queries.jsonl")}
    scored = [(queries[row["query-id"]], passages[row["corpus-id"]]) for row in scores.table(folder / "qrels.tsv")]
    pairs = [(row["query"], row["positive"]) for row in scores.table(data / "retrieval/train.jsonl.gz")]
    return Benchmark(pairs, scored, list(dict.fromkeys(passages.values())))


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
    return Benchmark(pairs, scored, [answer for _, answer in scored])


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
    return Benchmark(pairs, scored, [texts[0] for texts in intents.values()])


SETS = {"SQuAD": load_squad, "MedQuAD": load_medquad, "Banking77": load_banking}


def ndcg(model: st.SentenceTransformer, scored: list[Pair], passages: list[str]) -> float:
    queries = [query for query, _ in scored]
    similarities = model.similarity(model.encode_query(queries), model.encode_document(passages))
    column_of = {passage: column for column, passage in enumerate(passages)}
    positive_columns = [column_of[passage] for _, passage in scored]
    positive_scores = similarities[range(len(scored)), positive_columns]
    ranks = (similarities >= positive_scores[:, None]).sum(dim=1).numpy()
    return float(np.where(ranks <= 10, 1 / np.log2(1 + ranks), 0).mean())


def train_ours(model: st.SentenceTransformer, rows: Dataset, seed: int, teacher: bool = False, **options: Any) -> None:
    from accelerate import Accelerator
    from sentence_transformers.accelerated.finetuning import Recipe
    from sentence_transformers.accelerated.finetuning.models import prepare_teacher
    from sentence_transformers.accelerated.finetuning.training import mine_rows, train_model

    recipe = Recipe(seed=seed, **options)
    cross_encoder = None
    if teacher:
        cross_encoder = st.CrossEncoder(TEACHER)
        prepare_teacher(cross_encoder, TOKENS)
    if recipe.num_negatives:
        rows = mine_rows(recipe, model, rows, cross_encoder)
    train_model(recipe, model, rows, Accelerator(), has_teacher=teacher, show_progress_bar=False)


def train_stock(model: st.SentenceTransformer, rows: Dataset, seed: int, **options: Any) -> None:
    given = argparse.Namespace(**{**STOCK, **options})
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout) and not given.dropout:
            module.p = 0.0
    st.accelerated.uninstall()
    if given.negatives:
        rows = st.util.mine_hard_negatives(
            rows,
            model,
            num_negatives=given.negatives,
            relative_margin=given.relative_margin,
            range_max=100,
            output_format="n-tuple",
            verbose=False,
        )
    terms: dict[str, Any] = {}
    if given.symmetric:
        terms.update(directions=("query_to_doc", "doc_to_query"), partition_mode="per_direction")
    if given.hardness:
        terms.update(hardness_mode="hard_negatives", hardness_strength=given.hardness)
    loss = MultipleNegativesRankingLoss(model, given.scale, **terms)
    model.model_card_data.generate_widget_examples = False
    with tempfile.TemporaryDirectory() as folder:
        arguments = st.SentenceTransformerTrainingArguments(
            folder,
            num_train_epochs=given.epochs,
            per_device_train_batch_size=given.batch_size,
            learning_rate=given.learning_rate,
            learning_rate_mapping={"word_embeddings": given.learning_rate * given.embedding_lr_factor},
            warmup_steps=0.1,
            batch_sampler=given.batch_sampler,
            save_strategy="no",
            report_to="none",
            seed=seed,
        )
        st.SentenceTransformerTrainer(model, arguments, rows, loss=loss).train()
    st.accelerated.install()


def run_trial(contender: Contender, benchmark: Benchmark, seed: int, on_validation: bool) -> Result:
    """Train on a sample of the pairs, and score on the validation half of the scored queries or on the other."""
    sample = random.Random(seed).sample(benchmark.training_pairs, PAIRS)
    rows = Dataset.from_list([{"query": query, "positive": positive} for query, positive in sample])
    model = st.SentenceTransformer(MODEL)
    model.max_seq_length = TOKENS
    began = time.perf_counter()
    if contender.train is not None:
        contender.train(model, rows, seed, **contender.options)
    seconds = time.perf_counter() - began
    half = 1 if on_validation else 0
    scored = [(query, positive) for query, positive in benchmark.scored_pairs if hash_bucket(query, 2) == half]
    return {"nDCG@10": ndcg(model, scored, benchmark.passages), "seconds": seconds}


def epochs_in_stocks_time(results: dict[str, list[Result]]) -> float:
    """Return the epochs, in halves, that ours can afford in stock's time. Mining is counted anew for each."""
    stock_seconds = statistics.median(result["seconds"] for result in results["stock"])
    our_seconds = statistics.median(result["seconds"] for result in results["ours"])
    return math.floor(2 * stock_seconds / our_seconds) / 2


def compare(title: str, benchmark: Benchmark, contenders: dict[str, Contender], on_validation: bool) -> None:
    seeds = [100] if on_validation else [0, 1, 2]
    results = defaultdict[str, list[Result]](list)
    for seed in seeds:
        for name, contender in contenders.items():
            if contender.train is None and name in results:  # its score does not depend on the seed
                continue
            result = run_trial(contender, benchmark, seed, on_validation)
            results[name].append(result)
            show(f"  seed {seed}, {name}", [result])
    if "untrained" in contenders:
        epochs = epochs_in_stocks_time(results)
        if epochs != 1:
            contender = Contender(train_ours, {"epochs": epochs})
            trials = [run_trial(contender, benchmark, seed, on_validation) for seed in seeds]
            results[f"ours, {epochs:g} epochs"] = trials
    for name, trials in results.items():
        show(f"{title}: {name}", trials)


def parse_settings(text: str) -> dict[str, Any]:
    """Parse "name=value,name=value", with Python's literals as values."""
    settings = {}
    for assignment in text.split(","):
        if assignment:
            name, value = assignment.split("=")
            settings[name] = ast.literal_eval(value)
    return settings


def choose_contenders(args: argparse.Namespace) -> dict[str, Contender]:
    contenders = {}
    for options in args.ours:
        contenders[f"ours {json.dumps(options)}"] = Contender(train_ours, options)
    for options in args.stock:
        contenders[f"stock {json.dumps(options)}"] = Contender(train_stock, options)
    if contenders:
        return contenders
    if args.mode == "parts":
        return {name: Contender(train_ours, options) for name, options in PARTS.items()}
    return {"untrained": Contender(None, {}), "stock": Contender(train_stock, {}), "ours": Contender(train_ours, {})}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="with a clone of MedQuAD in it")
    parser.add_argument("mode", choices=["tune", "report", "parts"])
    parser.add_argument("--sets", nargs="+", choices=list(SETS), default=list(SETS))
    for flag in ("--ours", "--stock"):
        parser.add_argument(flag, nargs="+", type=parse_settings, default=[], help="each is name=value,name=value")
    args = parser.parse_args()
    disable_progress_bars()
    contenders = choose_contenders(args)
    for title in args.sets:
        load_benchmark = SETS[title]
        compare(title, load_benchmark(args.data), contenders, on_validation=args.mode == "tune")


if __name__ == "__main__":
    main()
