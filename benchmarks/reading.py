"""What reading data costs a rank as ranks are added, and how long a resume late in a large data set takes.

python benchmarks/reading.py data/

A tiny model trains on 32 rows a rank. A rank's time for data is the CPU time of the calls that take a global batch
and make the local one, in whichever thread. The peer is the same rows as `InputExample`s, which the main process reads.
"""

import argparse
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import scores
import sentence_transformers as st
import torch
import torch.distributed as dist
import transformers
from common import MODEL, in_turns, measure, report
from datasets import Dataset, concatenate_datasets, load_from_disk
from sentence_transformers.accelerated.data.dataset_loader import DatasetLoader
from sentence_transformers.accelerated.data.scheduler import MultiTaskScheduler
from sentence_transformers.accelerated.training.step.local_batch import LocalBatcher
from sentence_transformers.sentence_transformer import losses, modules
from torch.utils.data import DataLoader

BATCH = 32
STEPS = 100
LARGE = 10_000_000
WAYS = ("fit, Dataset", "Trainer, Dataset", "fit, InputExamples")
QUIET = {"warmup_steps": 0, "show_progress_bar": False}


class Meter:
    """Adds up the CPU time of some methods."""

    def __init__(self, *methods: tuple[type, str]) -> None:
        self.seconds = 0.0
        self._inside = threading.local()
        for owner, name in methods:
            setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            if getattr(self._inside, "call", False):
                return method(*args, **kwargs)
            self._inside.call = True
            began = time.thread_time()
            try:
                return method(*args, **kwargs)
            finally:
                self._inside.call = False
                self.seconds += time.thread_time() - began

        return timed


def read(folder: Path) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # so that the calling thread does the tokenizer's work
    taking = (MultiTaskScheduler, "next_step"), (transformers.Trainer, "get_batch_samples")
    meter = Meter(*taking, (LocalBatcher, "local_batch"), (LocalBatcher, "_tokenize_own_part"))
    found = {}
    for way in WAYS:
        model = st.SentenceTransformer(str(folder / "model"))
        rows = load_from_disk(folder / "rows")
        loss = losses.MultipleNegativesRankingLoss(model)
        meter.seconds = 0.0
        if way.startswith("Trainer"):
            options = {"per_device_train_batch_size": BATCH, "max_steps": STEPS, "save_strategy": "no", "use_cpu": True}
            arguments = st.SentenceTransformerTrainingArguments(str(folder / "run"), **options)
            st.accelerated.SentenceTransformerTrainer(model, arguments, rows, loss=loss).train()
        else:
            if way.endswith("InputExamples"):
                rows = DataLoader([st.InputExample(texts=list(row.values())) for row in rows], BATCH, shuffle=True)
            model.fit([(rows, loss)], batch_size=BATCH, max_steps=STEPS, **QUIET)
        slowest = torch.tensor(1000 * meter.seconds / STEPS)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        found[way] = float(slowest)
    report(**found)


def resume(folder: Path) -> None:
    """Move a checkpoint's position to the last rows, since training up to there would take hours."""
    rows = load_from_disk(folder / "rows").map(lambda row: {"positive": row["positive"][:100]})  # 2 GB in all
    concatenate_datasets([rows] * -(-LARGE // len(rows))).take(LARGE).save_to_disk(folder / "large")
    start_pass = DatasetLoader.start_pass
    options = {"checkpoint_path": folder / "checkpoints", **QUIET}
    DatasetLoader.start_pass = lambda loader: loader._go_to(0, LARGE - 10 * BATCH)
    seconds: list[float] = []
    for steps in (1, 2):
        model = st.SentenceTransformer(str(folder / "model"))
        began = time.perf_counter()
        loss = losses.MultipleNegativesRankingLoss(model)
        loss.register_forward_pre_hook(lambda *_, began=began: seconds.append(time.perf_counter() - began))
        model.fit([(load_from_disk(folder / "large"), loss)], max_steps=steps, resume_from_checkpoint=True, **options)
        DatasetLoader.start_pass = start_pass
    print(f"From opening {LARGE:,} rows to the first step of a resume near their end: {seconds[-1]:.1f} s")


def prepare(data: Path, folder: Path) -> None:
    pairs = [
        {"query": row["query"], "positive": row["positive"]} for row in scores.table(data / "retrieval/train.jsonl.gz")
    ]
    Dataset.from_list(pairs * -(-8 * BATCH * STEPS // len(pairs))).save_to_disk(folder / "rows")
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(**shape)).save_pretrained(folder / "base")
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "base")
    parts = [modules.Transformer(str(folder / "base"), max_seq_length=128), modules.Pooling(8)]
    st.SentenceTransformer(modules=parts).save(str(folder / "model"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare(args.data, folder)
        print("Milliseconds a step, on the rank that spends most")
        runs = {f"{ranks} ranks": partial(measure, __file__, [folder], processes=ranks) for ranks in (2, 8)}
        few, many = in_turns(runs, args.rounds).values()
        print("8 ranks against 2:", "; ".join(f"{way} {many[way] / few[way]:.2f}x" for way in WAYS))
        resume(folder)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        read(Path(sys.argv[2]))
    else:
        main()
