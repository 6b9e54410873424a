"""How far the weights of several ranks are from those of one process, for stock's Trainer and for ours.

python benchmarks/exactness.py data/

Each figure is the largest difference of any weight from stock's Trainer on one process with the same global batch.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import scores
import sentence_transformers as st
import torch
from common import MODEL, measure, report
from datasets import Dataset
from sentence_transformers.sentence_transformer import losses

GLOBAL_BATCH = 16
SIZES = (48, 43)
LOSSES = {
    "MultipleNegativesRankingLoss with gathering": (
        losses.MultipleNegativesRankingLoss,
        {"gather_across_devices": True},
    ),
    "The same without gathering": (losses.MultipleNegativesRankingLoss, {}),
    "CoSENTLoss": (losses.CoSENTLoss, {}),
}


def train_all(who: str, ranks: int, data: Path, name: str, folder: Path) -> None:
    kind = st.accelerated.SentenceTransformerTrainer if who == "ours" else st.SentenceTransformerTrainer
    pairs = [row for row in scores.table(data / "stsbenchmark.tsv.gz") if row["split"] == "train"]
    differences = {}
    for (title, (loss, options)), size in itertools.product(LOSSES.items(), SIZES):
        rows = [
            {"a": row["sentence1"], "b": row["sentence2"], "score": float(row["score"]) / 5} for row in pairs[:size]
        ]
        dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model = st.SentenceTransformer(name, device="cpu", config_kwargs=dropouts)
        arguments = st.SentenceTransformerTrainingArguments(
            str(folder),
            per_device_train_batch_size=GLOBAL_BATCH // ranks,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=0.01,
            max_grad_norm=0,
            lr_scheduler_type="constant",
            save_strategy="no",
            use_cpu=True,
            ddp_find_unused_parameters=True,  # stock needs this for BERT's pooler
        )
        kind(model, arguments, Dataset.from_list(rows), loss=loss(model, **options)).train()
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        saved = folder / f"{title}{size}.pt"
        if who == "reference":
            torch.save(weights, saved)
        differences[f"{title}, {size} rows"] = float((weights - torch.load(saved)).abs().max())
    report(**differences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--model", default=MODEL, help="a BERT-like model")
    parser.add_argument("--ranks", type=int, choices=[2, 4, 8], default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _, stock, ours = (
            measure(__file__, [who, ranks, args.data, args.model, folder], who != "ours", ranks)
            for who, ranks in (("reference", 1), ("stock", args.ranks), ("ours", args.ranks))
        )
    for case in stock:
        print(f"{case:55} stock {stock[case]:.1e}, ours {ours[case]:.1e}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        train_all(sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]), sys.argv[5], Path(sys.argv[6]))
    else:
        main()
