"""How many more rows a second each of our Trainers trains on 2 ranks than on 1, with one thread a rank.

python benchmarks/trainers.py data/

A row is a query, its passage and a hard negative. Each rank has the same number of rows in a step, so two ranks have
twice the global batch. The first step is not timed. It is a whole one, so that the process has all its memory by then.
As a control, two one-rank runs that exchange nothing train side by side. They show what a second core gives.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import kinds
import scores
from common import Result, measure, report
from datasets import Dataset
from sentence_transformers.cross_encoder.losses import LambdaLoss
from sentence_transformers.multi_vector_encoder.losses import MultiVectorMultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import TrainerCallback

ROWS_A_RANK = 16
LOSSES = {
    "SentenceTransformer": MultipleNegativesRankingLoss,
    "CrossEncoder": LambdaLoss,
    "SparseEncoder": kinds.splade_loss,
    "MultiVectorEncoder": MultiVectorMultipleNegativesRankingLoss,
}


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.perf_counter())


def make_dataset(kind: str, rows: list[dict[str, Any]]) -> Dataset:
    if kind == "CrossEncoder":
        lists = [{"query": row["query"], "documents": [row["positive"], row["negatives"][0]]} for row in rows]
        return Dataset.from_list([{**row, "labels": [1, 0]} for row in lists])
    return Dataset.from_list(
        [{"query": row["query"], "positive": row["positive"], "negative": row["negatives"][0]} for row in rows]
    )


def train_each(data: Path, steps: int, chosen: list[str]) -> None:
    """Both rank counts time the same rows, so one rank takes twice the steps."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    timed_rows = 2 * ROWS_A_RANK * steps
    table = scores.table(data / "retrieval/train-hard-negatives.jsonl.gz")
    drawn = random.Random(0).sample(table, timed_rows + 2 * ROWS_A_RANK)
    table = drawn[timed_rows : timed_rows + ranks * ROWS_A_RANK] + drawn[:timed_rows]
    rates = {}
    for kind in chosen:
        model = kinds.load(kind)
        trainer = kinds.trainer_class(kind, ours=True)
        clock = StepClock()
        with tempfile.TemporaryDirectory() as folder:
            options = {"per_device_train_batch_size": ROWS_A_RANK, "num_train_epochs": 1, "save_strategy": "no"}
            arguments = trainer.training_args_class(folder, use_cpu=True, batch_sampler=batches_in_order, **options)
            trainer(model, arguments, make_dataset(kind, table), loss=LOSSES[kind](model), callbacks=[clock]).train()
        assert len(clock.ends) == 1 + 2 * steps // ranks
        rates[kind] = timed_rows / (clock.ends[-1] - clock.ends[0])
    report(**rates)


def batches_in_order(dataset: Dataset, batch_size: int, **_: Any) -> list[list[int]]:
    return [list(range(start, start + batch_size)) for start in range(0, len(dataset), batch_size)]


def run_round(job: list[object]) -> dict[str, Result]:
    one_rank = measure(__file__, job)
    two_ranks = measure(__file__, job, processes=2)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: measure(__file__, job), range(2))
    separate = {kind: first[kind] + second[kind] for kind in first}
    return {"1 rank": one_rank, "2 ranks": two_ranks, "2 separate runs": separate}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", nargs="+", choices=LOSSES, default=list(LOSSES))
    parser.add_argument("--steps", type=int, default=3, help="that are timed on 2 ranks")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    job = [args.data, args.steps, *args.only]
    rounds = [run_round(job) for _ in range(args.rounds)]
    for kind in args.only:
        alone = statistics.median(rates["1 rank"][kind] for rates in rounds)
        print(f"{kind}: {alone:.2f} rows a second on 1 rank")
        for name in ("2 ranks", "2 separate runs"):
            ratios = [rates[name][kind] / rates["1 rank"][kind] for rates in rounds]
            print(f"  {name:16} {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times that")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        train_each(Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
    else:
        main()
