"""What shrinking, distilling and int8 keep of a model's quality, and how much faster they make it.

python benchmarks/compression.py full data/        # all-MiniLM-L12-v2 through examples/compress.py
python benchmarks/compression.py quick data/       # all-MiniLM-L6-v2 cut to 3 layers, one pass over 4,000 texts
python benchmarks/compression.py importance data/  # measured importance against a random choice
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import scores
import torch
from common import MODEL, in_turns
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.compression import pruning, shrink
from sentence_transformers.accelerated.distributed.launcher import usable_cores
from sentence_transformers.accelerated.readers.records import read_texts

LARGE = "sentence-transformers/all-MiniLM-L12-v2"
FULL = (
    f"--model {LARGE} --layers 11 --heads 7 --intermediate-size 512 --refit "
    "--pairs --batch-size 4 --swapped 0.2 --epochs 7"
)


def training_pairs(data: Path) -> list[dict[str, str]]:
    held_out = {row["text"] for file in (data / "retrieval/eval").glob("*.jsonl*") for row in scores.table(file)}
    return [row for row in scores.table(data / "retrieval/train.jsonl.gz") if held_out.isdisjoint(row.values())]


def pipeline(records: list[dict[str, str]], data: Path, output: Path, options: str) -> None:
    (output / "texts.jsonl").write_text("\n".join(map(json.dumps, records)))
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local_addr=127.0.0.1",
        f"--nproc_per_node={usable_cores()}",
    ]
    example = [
        Path(__file__).parents[1] / "examples/compress.py",
        output / "texts.jsonl",
        data / "retrieval/eval",
        output,
    ]
    began = time.perf_counter()
    subprocess.run([sys.executable, *launcher, *example, *options.split()], check=True)
    print(f"All stages and reports took {(time.perf_counter() - began) / 60:.1f} minutes.")


def compare_pools(data: Path, output: Path, rounds: int) -> None:
    texts = list(read_texts(data / "corpus.txt.gz"))[:1000]
    teacher, student = (SentenceTransformer(name, device="cpu") for name in (LARGE, str(output / "quantized")))
    ways = {
        "teacher": (teacher, "torch"),
        "teacher, onnx": (teacher, "onnx"),
        "student": (student, output / "onnx/model.onnx"),
    }
    with ExitStack() as stack:
        pools = {
            name: stack.enter_context(model.start_multi_process_pool(runtime=way))
            for name, (model, way) in ways.items()
        }

        def timed(name: str) -> dict[str, float]:
            began = time.perf_counter()
            ways[name][0].encode(texts, pool=pools[name])
            return {"seconds": time.perf_counter() - began}

        found = in_turns({name: lambda name=name: timed(name) for name in ways}, rounds)
    for name in ("teacher", "teacher, onnx"):
        print(f"The student is {found[name]['seconds'] / found['student']['seconds']:.2f} times as fast as the {name}.")


def compare_choices(texts: list[str], rounds: int) -> None:
    """The mean cosine to the whole model's vectors, on other texts than those that importance was measured on."""
    model = SentenceTransformer(MODEL)
    sample = texts[:100]
    held_out = texts[100:300]
    expected = model.encode_multi_process(held_out)

    def likeness(**sizes: int) -> dict[str, float]:
        return {
            "cosine": float((shrink(model, sample, **sizes).encode_multi_process(held_out) * expected).sum(1).mean())
        }

    def at_random(**sizes: int) -> dict[str, float]:
        with mock.patch.object(
            pruning, "top_indices", lambda scores, count: torch.randperm(len(scores))[:count].sort().values
        ):
            return likeness(**sizes)

    torch.manual_seed(0)
    for sizes in ({"heads": 6}, {"intermediate_size": 768}):
        in_turns({f"{sizes}, measured": lambda sizes=sizes: likeness(**sizes)}, 1)
        in_turns({f"{sizes}, random": lambda sizes=sizes: at_random(**sizes)}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=["full", "quick", "importance"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, help="keep the models here")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    pairs = training_pairs(args.data)
    with tempfile.TemporaryDirectory() as folder:
        output = args.output or Path(folder)
        os.makedirs(output, exist_ok=True)
        if args.work == "full":
            pipeline(pairs, args.data, output, FULL)
            compare_pools(args.data, output, args.rounds)
        elif args.work == "quick":
            passages, queries = (sorted({row[key] for row in pairs}) for key in ("positive", "query"))
            texts = passages + random.Random(0).sample(queries, 4000 - len(passages))
            pipeline([{"text": text} for text in texts], args.data, output, "--layers 3 --lr 2e-4")
        else:
            texts = random.Random(0).sample(sorted({text for row in pairs for text in row.values()}), 4000)
            compare_choices(texts, args.rounds)


if __name__ == "__main__":
    main()
