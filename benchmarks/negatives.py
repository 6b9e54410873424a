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
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import scores
import sentence_transformers as st
import torch
from common import MODEL, show
from datasets import Dataset, disable_progress_bars
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

TEACHER, PAIRS, TOKENS = "cross-encoder/ms-marco-MiniLM-L6-v2", 800, 64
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


def _part(text: str, parts: int) -> int:
    return zlib.crc32(text.encode()) % parts


def squad(data: Path) -> tuple[list[Pair], list[Pair], list[str]]:
    """Return pairs to train on, pairs to score, and the passages among which those are searched."""
    folder = data / "retrieval" / "eval"
    passages = {row["_id"]: row["text"] for row in scores.table(folder / "corpus.jsonl.gz")}
    queries = {row["_id"]: row["text"] for row in scores.table(folder / "queries.jsonl")}
    scored = [(queries[row["query-id"]], passages[row["corpus-id"]]) for row in scores.table(folder / "qrels.tsv")]
    pairs = [(row["query"], row["positive"]) for row in scores.table(data / "retrieval/train.jsonl.gz")]
    return pairs, scored, list(dict.fromkeys(passages.values()))


def medquad(data: Path) -> tuple[list[Pair], list[Pair], list[str]]:
    """A tenth of the topics is scored, and none of those is trained on."""
    pairs, scored, seen = [], [], set()
    for path in sorted((data / "MedQuAD").glob("*/*.xml")):
        root = ElementTree.parse(path).getroot()
        for each in root.iter("QAPair"):
            pair = " ".join(each.findtext("Question", "").split()), " ".join(each.findtext("Answer", "").split())
            if all(pair) and not seen & {*pair}:
                seen |= {*pair}
                (pairs if _part((root.findtext("Focus") or path.name).lower(), 10) else scored).append(pair)
    return pairs, scored, [answer for _, answer in scored]


def banking(data: Path) -> tuple[list[Pair], list[Pair], list[str]]:
    """A positive is another question of the same intent, so most of a query's neighbours are false negatives."""
    intents = defaultdict[str, list[str]](list)
    for row in scores.table(data / "banking77/train.csv.gz"):
        intents[row["category"]].append(row["text"])
    for texts in intents.values():
        random.Random(0).shuffle(texts)
    pairs = [pair for texts in intents.values() for pair in zip(texts[1::2], texts[2::2])]
    scored = [(row["text"], intents[row["category"]][0]) for row in scores.table(data / "banking77/test.csv")]
    return pairs, scored, [texts[0] for texts in intents.values()]


SETS = {"SQuAD": squad, "MedQuAD": medquad, "Banking77": banking}


def ndcg(model: st.SentenceTransformer, scored: list[Pair], passages: list[str]) -> float:
    found = model.similarity(model.encode_query([query for query, _ in scored]), model.encode_document(passages))
    place = {passage: number for number, passage in enumerate(passages)}
    right = found[range(len(scored)), [place[passage] for _, passage in scored]]
    ranks = (found >= right[:, None]).sum(dim=1).numpy()
    return float(np.where(ranks <= 10, 1 / np.log2(1 + ranks), 0).mean())


def ours(model: st.SentenceTransformer, rows: Dataset, seed: int, teacher: bool = False, **options: Any) -> None:
    from accelerate import Accelerator
    from sentence_transformers.accelerated.finetuning import Recipe
    from sentence_transformers.accelerated.finetuning.models import prepare_teacher
    from sentence_transformers.accelerated.finetuning.training import mine_rows, train_model

    recipe = replace(Recipe(), seed=seed, **options)
    cross_encoder = None
    if teacher:
        cross_encoder = st.CrossEncoder(TEACHER)
        prepare_teacher(cross_encoder, TOKENS)
    if recipe.num_negatives:
        rows = mine_rows(recipe, model, rows, cross_encoder)
    train_model(recipe, model, rows, Accelerator(), has_teacher=teacher, show_progress_bar=False)


def stock(model: st.SentenceTransformer, rows: Dataset, seed: int, **options: Any) -> None:
    given = argparse.Namespace(**STOCK | options)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout) and not given.dropout:
            module.p = 0.0
    st.accelerated.uninstall()
    if given.negatives:
        mining = {"num_negatives": given.negatives, "relative_margin": given.relative_margin, "range_max": 100}
        rows = st.util.mine_hard_negatives(rows, model, output_format="n-tuple", verbose=False, **mining)
    terms: dict[str, Any] = {}
    if given.symmetric:
        terms |= {"directions": ("query_to_doc", "doc_to_query"), "partition_mode": "per_direction"}
    if given.hardness:
        terms |= {"hardness_mode": "hard_negatives", "hardness_strength": given.hardness}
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


def trial(way: Any, options: dict[str, Any], data: tuple[Any, ...], seed: int, validation: bool) -> dict[str, float]:
    pairs, scored, passages = data
    rows = Dataset.from_list([{"query": a, "positive": b} for a, b in random.Random(seed).sample(pairs, PAIRS)])
    model = st.SentenceTransformer(MODEL)
    model.max_seq_length, began = TOKENS, time.perf_counter()
    if way is not None:
        way(model, rows, seed, **options)
    seconds = time.perf_counter() - began
    scored = [pair for pair in scored if _part(pair[0], 2) == validation]
    return {"nDCG@10": ndcg(model, scored, passages), "seconds": seconds}


def in_the_same_time(found: dict[str, list[dict[str, float]]]) -> float:
    """Return the epochs, in halves, that ours can afford in stock's time. Mining is counted anew for each."""
    theirs, own = (statistics.median(each["seconds"] for each in found[name]) for name in ("stock", "ours"))
    return math.floor(2 * theirs / own) / 2


def settings(text: str) -> dict[str, Any]:
    return {key: ast.literal_eval(value) for key, value in (each.split("=") for each in text.split(",") if each)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="with a clone of MedQuAD in it")
    parser.add_argument("mode", choices=["tune", "report", "parts"])
    parser.add_argument("--sets", nargs="+", choices=list(SETS), default=list(SETS))
    for name in ("--ours", "--stock"):
        parser.add_argument(name, nargs="+", type=settings, default=[], help="each is name=value,name=value")
    args = parser.parse_args()
    disable_progress_bars()
    tuning = args.mode == "tune"
    seeds = [100] if tuning else [0, 1, 2]
    runs: dict[str, tuple[Any, dict[str, Any]]] = {
        f"{way.__name__} {json.dumps(each)}": (way, each) for way in (ours, stock) for each in vars(args)[way.__name__]
    }
    if not runs and args.mode == "parts":
        runs = {name: (ours, each) for name, each in PARTS.items()}
    elif not runs:
        runs = {"untrained": (None, {}), "stock": (stock, {}), "ours": (ours, {})}
    for title in args.sets:
        data, found = SETS[title](args.data), defaultdict[str, list[dict[str, float]]](list)
        for seed in seeds:
            for name, (way, options) in runs.items():
                if way is not None or name not in found:
                    found[name].append(trial(way, options, data, seed, validation=tuning))
                    show(f"  seed {seed}, {name}", found[name][-1:])
        if "untrained" in runs and (epochs := in_the_same_time(found)) != 1:
            found[f"ours, {epochs:g} epochs"] = [trial(ours, {"epochs": epochs}, data, seed, tuning) for seed in seeds]
        for name, results in found.items():
            show(f"{title}: {name}", results)


if __name__ == "__main__":
    main()
