"""The speed of `fit` and of encoding on one GPU, as ratios to stock in the same run.

python benchmarks/gpu.py data/ --model sentence-transformers/all-MiniLM-L6-v2

The contenders take turns in one process, with the patch put on and taken off. Each is warmed up first.
"""

import argparse
import gc
import io
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scores
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from common import MODEL, Result, in_turns
from sentence_transformers import InputExample, SentenceTransformer, accelerated
from sentence_transformers.accelerated.data.readers import read_texts
from sentence_transformers.sentence_transformer import losses
from torch.utils.data import DataLoader

WARM_STEPS, STEPS = 5, 20
SIZES = [32, 128, 512, 2048]


@contextmanager
def as_stock(stock: bool = True) -> Iterator[None]:
    if stock:
        accelerated.uninstall()
    try:
        yield
    finally:
        accelerated.install()


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def train(name: str, rows: list[InputExample], batch: int, amp: bool, stock: bool) -> Result:
    """Whole steps, from one call of the loss to a later one. The device is waited for at those two only."""
    AcceleratorState._reset_state(reset_partial_state=True)
    gc.collect()
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model, starts, last = SentenceTransformer(name, device="cuda"), [], WARM_STEPS + STEPS
    loss = (losses.MultipleNegativesRankingLoss if len(rows[0].texts) > 2 else losses.CosineSimilarityLoss)(model)
    loss.register_forward_pre_hook(lambda *_: starts.append(now() if len(starts) in (WARM_STEPS, last) else 0))
    loader = DataLoader(random.Random(0).choices(rows, k=(last + 1) * batch), batch)
    with as_stock(stock), redirect_stdout(io.StringIO()):
        model.fit([(loader, loss)], warmup_steps=0, use_amp=amp, show_progress_bar=False)
    AcceleratorState._reset_state(reset_partial_state=True)
    peak = torch.cuda.max_memory_allocated() - held
    return {"ms": 1000 * (starts[last] - starts[WARM_STEPS]) / STEPS, "MB": peak / 1e6}


def compare_training(name: str, data: Path, rounds: int) -> None:
    pairs, draw = scores.table(data / "retrieval/train.jsonl.gz"), random.Random(0)
    triples = [InputExample(texts=[row["query"], row["positive"], draw.choice(pairs)["positive"]]) for row in pairs]
    sts = [row for row in scores.table(data / "stsbenchmark.tsv.gz") if row["split"] == "train"]
    scored = [InputExample(texts=[row["sentence1"], row["sentence2"]], label=float(row["score"]) / 5) for row in sts]
    for title, rows, batch, amp in (
        ("triples", triples, 32, True),
        ("triples", triples, 256, True),
        ("triples", triples, 64, False),
        ("STS pairs", scored, 32, True),
        ("STS pairs", scored, 512, True),
    ):
        print(f"\nfit on {title}, batch {batch}, {'fp16' if amp else 'fp32'}", flush=True)
        ways = {way: partial(train, name, rows, batch, amp, way == "stock") for way in ("stock", "ours")}
        stock, ours = in_turns(ways, rounds).values()
        print(f"{stock['ms'] / ours['ms']:.2f} times as fast, in {ours['MB'] / stock['MB']:.2f} of the memory")


def compare_encoding(name: str, data: Path, rounds: int, dtype: torch.dtype) -> None:
    texts = list(dict.fromkeys(read_texts(data / "corpus.txt.gz")))  # we would encode a repeated text only once
    model = SentenceTransformer(name, device="cuda", model_kwargs={"dtype": dtype})
    expected = model.encode(texts, batch_size=512)

    def timed(stock: bool, size: int, part: slice = slice(None), **options: Any) -> Result:
        with as_stock(stock):
            began = now()
            vectors = model.encode(texts[part], batch_size=size, **options)
            seconds = now() - began
        return {"seconds": seconds, "batch": size, "difference": float(np.abs(vectors - expected[part]).max())}

    with ExitStack() as stack:
        with as_stock():
            sent = SentenceTransformer(name, device="cuda", model_kwargs={"dtype": dtype})  # its pool moves the model
            stack.callback(sent.stop_multi_process_pool, theirs := sent.start_multi_process_pool(["cuda:0"]))
        pool = stack.enter_context(model.start_multi_process_pool(["cuda:0"]))
        ways: dict[str, Callable[..., Result]] = {
            "stock encode": partial(timed, True),
            "stock pool": partial(timed, True, pool=theirs, chunk_size=len(texts)),
            "our pool": partial(timed, False, pool=pool),
            "our rank": lambda *given: timed(False, *given, accelerator=Accelerator()),
        }
        contenders = {}
        for way, run in ways.items():
            run(SIZES[-1], slice(None, None, 8))
            best = min(SIZES[1:], key=lambda size, run=run: run(size, slice(None, None, 2))["seconds"])
            contenders |= {f"{way}, default": partial(run, SIZES[0]), f"{way}, best": partial(run, best)}
        print(f"\n{len(texts)} texts in {dtype}", flush=True)
        found = {way: result["seconds"] for way, result in in_turns(contenders, rounds).items()}
    for setting in ("default", "best"):
        stock = min(found[f"stock {way}, {setting}"] for way in ("encode", "pool"))
        ratios = (f"{way} {stock / found[f'our {way}, {setting}']:.2f}" for way in ("pool", "rank"))
        print(f"At the {setting} batch size, as multiples of stock's faster way:", ", ".join(ratios), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--model", default=MODEL, help="a name, or a folder's absolute path")
    parser.add_argument("--only", nargs="+", choices=["fit", "fp16", "fp32"], default=["fit", "fp16", "fp32"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if torch.cuda.device_count() != 1:
        parser.error("This needs exactly one CUDA device. Choose one with CUDA_VISIBLE_DEVICES.")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # stock's fit leaves a folder behind
        for part in args.only:
            if part == "fit":
                compare_training(args.model, args.data, args.rounds)
            else:
                compare_encoding(args.model, args.data, args.rounds, torch.half if part == "fp16" else torch.float)


if __name__ == "__main__":
    main()
