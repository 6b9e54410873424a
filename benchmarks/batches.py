"""Peak memory with huge batches: the in-batch loss alone, and a training step beside stock's cached loss.

python benchmarks/batches.py data/
"""

import argparse
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import scores
from common import MODEL, in_turns, measure, peak_memory, report

PAIRS = 65_536
WIDTH = 384
MINI_BATCH = 16


def loss_alone() -> None:
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.accelerated.modeling.features import Column
    from sentence_transformers.sentence_transformer import losses, modules

    model = SentenceTransformer(modules=[modules.Normalize()], device="cpu")
    columns = [Column(sentence_embedding=torch.randn(PAIRS, WIDTH, requires_grad=True)) for _ in range(2)]
    began = time.perf_counter()
    losses.GatheredInBatchNegativesLoss(model)(columns).backward()
    report(MB=peak_memory(), seconds=time.perf_counter() - began)


def one_step(data: Path, size: int, who: str) -> None:
    """One step of `fit` on questions and the first 64 tokens of their passages."""
    from sentence_transformers import InputExample, SentenceTransformer
    from sentence_transformers.sentence_transformer import losses
    from torch.utils.data import DataLoader

    model = SentenceTransformer(MODEL, device="cpu")
    model.max_seq_length = 64
    rows = scores.table(data / "retrieval/train.jsonl.gz")[::7][:size]
    kind = losses.CachedMultipleNegativesRankingLoss if who == "stock" else losses.GatheredInBatchNegativesLoss
    loader = DataLoader([InputExample(texts=[row["query"], row["positive"]]) for row in rows], size)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # stock's fit leaves a folder behind
        began = time.perf_counter()
        model.fit([(loader, kind(model, mini_batch_size=MINI_BATCH))], warmup_steps=0, show_progress_bar=False)
    report(MB=peak_memory(), seconds=time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    in_turns({f"{PAIRS} pairs of vectors": partial(measure, __file__, [])}, args.rounds)
    print(f"Their full matrix of logits would take {PAIRS**2 * 4 / 2**20:.0f} MB.")
    for who in ("ours", "stock"):
        runs = {
            f"{who}, batch {n}": partial(measure, __file__, [args.data, n, who], who == "stock") for n in (64, 1024)
        }
        small, large = in_turns(runs, args.rounds).values()
        print(f"{who}: {large['MB'] / small['MB']:.2f} times the memory for 16 times the batch")


if __name__ == "__main__":
    if sys.argv[1:] == ["--measure"]:
        loss_alone()
    elif sys.argv[1:2] == ["--measure"]:
        one_step(Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    else:
        main()
