"""What training achieves: our recipe beside stock's Trainer, and three kinds of negatives. Each round is a new seed.

python benchmarks/quality.py recipe data/
python benchmarks/quality.py negatives data/
"""

import argparse
import itertools
import json
import random
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import scores
import torch
from common import MODEL, in_turns, measure, report
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from torch.utils.data import DataLoader

BATCH = 16
LR = 5e-5
WARMUP_STEPS = 5
MAX_TOKENS = 128
WAYS = {"recipe": ["stock", "ours", "ours-alike"], "negatives": ["random", "bm25", "mined"]}
Sets = dict[str, list[list[str]]]


def training_rows(data: Path, steps: int) -> Sets:
    """For each data set, the rows of so many steps."""
    from sentence_transformers.accelerated.labelled import rows_from_labels

    squad, banking = map(
        scores.table, [data / "retrieval/train-hard-negatives.jsonl.gz", data / "banking77/train.csv.gz"]
    )
    nli = {
        (r["sentence1"], r["label"]): r["sentence2"]
        for r in scores.table(data / "AllNLI.tsv.gz")
        if r["split"] == "train"
    }
    premises = [text for text, label in nli if label == "entailment" and (text, "contradiction") in nli]
    classes = rows_from_labels([row["text"] for row in banking], [row["category"] for row in banking], negatives=7)
    sets = {
        "retrieval": [[row["query"], row["positive"], row["negatives"][0]] for row in squad],
        "nli": [[text, nli[text, "entailment"], nli[text, "contradiction"]] for text in premises],
        "banking": [row.texts for row in classes],
    }
    return {name: random.Random(0).sample(rows, steps * BATCH) for name, rows in sets.items()}


def with_stock_trainer(model: SentenceTransformer, sets: Sets, seed: int) -> None:
    from datasets import Dataset
    from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments

    data = {
        name: Dataset.from_list([{f"text{n}": t for n, t in enumerate(row)} for row in rows])
        for name, rows in sets.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        settings = SentenceTransformerTrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            learning_rate=LR,
            warmup_steps=WARMUP_STEPS,
            weight_decay=0.01,
            save_strategy="no",
            report_to="none",
            seed=seed,
        )
        SentenceTransformerTrainer(model, settings, data, loss=losses.MultipleNegativesRankingLoss(model)).train()


def with_fit(model: SentenceTransformer, sets: Sets, loss_of: dict[str, Any]) -> None:
    rows = {name: [InputExample(texts=row) for row in sets[name]] for name in loss_of}
    objectives = {name: (DataLoader(rows[name], BATCH, shuffle=True), loss) for name, loss in loss_of.items()}
    model.fit(objectives, objective_sampling="proportional", warmup_steps=WARMUP_STEPS, optimizer_params={"lr": LR})


def with_negatives(model: SentenceTransformer, rows: list[list[str]], kind: str, data: Path) -> None:
    """The same triplet loss for all three kinds. BM25's negatives are in the rows; the others come from the corpus."""
    pairs = scores.table(data / "retrieval/train.jsonl.gz")
    corpus = sorted({row["positive"] for row in pairs})
    if kind == "bm25":
        with_fit(model, {kind: rows}, {kind: GivenTriplets(model)})
    else:
        loss = losses.MinedTripletLoss(model, corpus, samples=32 if kind == "mined" else 0)
        with_fit(model, {kind: [row[:2] for row in rows]}, {kind: loss})


class GivenTriplets(torch.nn.Module):
    def __init__(self, model: SentenceTransformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, columns: list[Any], labels: Any) -> torch.Tensor:
        query, positive, negative = (self.model(column)["sentence_embedding"] for column in columns)
        return torch.nn.functional.softplus((query - positive).norm(dim=1) - (query - negative).norm(dim=1)).mean()


def train_and_score(way: str, model_name: str, data: Path, sets: Sets, seed: int) -> None:
    torch.manual_seed(seed)
    model = SentenceTransformer(model_name)
    full_length = model.max_seq_length
    model.max_seq_length = MAX_TOKENS
    if way == "stock":
        with_stock_trainer(model, sets, seed)
    elif way == "ours":
        both = losses.InBatchPlusHardNegativesLoss(model)
        with_fit(model, sets, {"retrieval": both, "nli": both, "banking": losses.HardNegativesLoss(model)})
    elif way == "ours-alike":  # the loss that stock is given
        with_fit(
            model, sets, dict.fromkeys(sets, losses.GatheredInBatchNegativesLoss(model, include_hard_negatives=True))
        )
    elif way != "before":
        with_negatives(model, sets["retrieval"], way, data)
    model.max_seq_length = min(full_length, 256)
    encode = partial(model.encode, batch_size=8) if way == "stock" else model.encode_multi_process
    found = {"nDCG@10": scores.ndcg_at_10(encode, data, model.similarity)}
    if way not in WAYS["negatives"]:
        found |= {
            "STS": scores.sts_spearman(encode, data, model.similarity),
            "Banking77": scores.banking_accuracy(encode, data, model.similarity),
        }
    report(**found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparison", choices=WAYS)
    parser.add_argument("--only", nargs="+", choices=[way for ways in WAYS.values() for way in ways])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=20, help="for each data set")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(training_rows(args.data, args.steps), file)
        file.flush()

        def contender(way: str) -> Any:
            seeds = itertools.count()
            return lambda: measure(__file__, [way, args.model, args.data, file.name, next(seeds)], way == "stock")

        if not args.only:
            in_turns({"before": contender("before")}, 1)
        in_turns({way: contender(way) for way in args.only or WAYS[args.comparison]}, args.rounds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        way, name, data, rows, seed = sys.argv[2:]
        train_and_score(way, name, Path(data), json.loads(Path(rows).read_text()), int(seed))
    else:
        main()
