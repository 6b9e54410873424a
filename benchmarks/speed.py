"""The speed of `fit` and of the pool on CPUs, as ratios to stock sentence-transformers in the same run.

python benchmarks/speed.py fit train.jsonl.gz    # records with query, positive and negatives
python benchmarks/speed.py pool corpus.txt.gz    # one text a line
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from common import MODEL, in_turns, measure, report

GLOBAL_BATCH = 16


def time_fit(rows: list[list[str]], model_name: str) -> None:
    from sentence_transformers import InputExample, SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from torch.utils.data import DataLoader

    model, processes = SentenceTransformer(model_name, device="cpu"), int(os.environ.get("WORLD_SIZE", 1))
    loader = DataLoader([InputExample(texts=row) for row in rows], batch_size=GLOBAL_BATCH // processes)
    loss = MultipleNegativesRankingLoss(model, gather_across_devices=processes > 1)
    starts: list[float] = []
    loss.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
    model.fit([(loader, loss)], warmup_steps=0, show_progress_bar=False)
    assert len(starts) == len(rows) // GLOBAL_BATCH
    report(seconds=(time.perf_counter() - starts[1]) / (len(starts) - 1))  # a step, leaving out set-up and the first


def time_pool(texts: list[str], model_name: str, workers: int, batch_size: int) -> None:
    import numpy as np
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(model_name, device="cpu")
    began = time.perf_counter()
    pool = model.start_multi_process_pool(["cpu"] * workers)
    model.encode(texts[:workers], pool=pool)
    start = time.perf_counter() - began
    model.encode(texts[: 16 * workers], pool=pool)
    began = time.perf_counter()
    vectors = model.encode(texts, pool=pool, batch_size=batch_size)
    seconds = time.perf_counter() - began
    model.stop_multi_process_pool(pool)
    report(seconds=seconds, start=start, difference=float(np.abs(vectors[::20] - model.encode(texts[::20])).max()))


def main() -> None:
    from sentence_transformers.accelerated.launcher import usable_cores
    from sentence_transformers.accelerated.readers import read_records, read_texts

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=["fit", "pool"])
    parser.add_argument("data", type=os.path.abspath)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    args, cores = parser.parse_args(), usable_cores()
    run = partial(measure, os.path.abspath(__file__))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # stock's fit leaves a folder behind
        job = [args.work, "data.json", args.model]
        if args.work == "fit":
            rows = [[a, b, more[0]] for a, b, more in read_records(args.data, ["query", "positive", "negatives"])]
            Path("data.json").write_text(json.dumps(random.Random(0).sample(rows, 6 * GLOBAL_BATCH)))
            contenders = {
                f"{who}, {processes} process(es)": partial(run, job, who == "stock", processes)
                for who in ("stock", "ours")
                for processes in sorted({1, cores})
            }
        else:
            Path("data.json").write_text(json.dumps(list(read_texts(args.data))[:4000]))
            os.environ["OMP_NUM_THREADS"] = "1"  # without this, stock's workers fight over the cores
            contenders = {f"stock, batch {size}": partial(run, [*job, cores, size], True) for size in (32, 8, 2)}
            contenders["ours"] = partial(run, [*job, cores, 32])
        medians = in_turns(contenders, args.rounds)
    ours = min(result["seconds"] for name, result in medians.items() if name.startswith("ours"))
    for name, result in medians.items():
        if name.startswith("stock"):
            print(f"our best is {result['seconds'] / ours:.2f} times as fast as {name}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        work, data, name, *numbers = sys.argv[2:]
        {"fit": time_fit, "pool": time_pool}[work](json.loads(Path(data).read_text()), name, *map(int, numbers))
    else:
        main()
