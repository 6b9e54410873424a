"""Teach a model to find a function's documentation from its name, then embed all the documentation.

The text is the docstrings of the standard library and of installed packages. `make demo` runs this on 2 processes.
"""

import argparse
import ast
import json
import random
import sysconfig
import warnings
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
import torch
from accelerate import Accelerator
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.accelerated import encode_corpus
from sentence_transformers.sentence_transformer.losses import InBatchPlusHardNegativesLoss
from torch.utils.data import DataLoader

PACKAGES = ("numpy", "scipy", "sklearn", "sympy", "networkx")  # they come with sentence-transformers and torch


class Entry(NamedTuple):
    file: str
    name: str
    summary: str


def entries() -> Iterator[Entry]:
    library, installed = Path(sysconfig.get_path("stdlib")), Path(np.__file__).parents[1]
    files = chain(library.glob("*.py"), *((installed / package).rglob("*.py") for package in PACKAGES))
    for file in sorted(file for file in files if "tests" not in file.parts):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):
            continue
        for node in tree.body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
                summary = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
                if 30 <= len(summary) <= 300:
                    yield Entry(f"{file.parent.name}/{file.name}", node.name, summary)


def training_rows(known: list[Entry], limit: int) -> list[InputExample]:
    """A row's hard negative is the summary of another name in the same file, if there is one."""
    rng, rows = random.Random(0), []
    for entry in rng.sample(known, min(limit, len(known))):
        neighbours = [other.summary for other in known if other.file == entry.file and other is not entry]
        rows.append(InputExample(texts=[entry.name, entry.summary, *rng.sample(neighbours, min(1, len(neighbours)))]))
    return rows


def ndcg_at_10(model: SentenceTransformer, queries: np.ndarray, corpus: np.ndarray) -> float:
    """Query i belongs to row i of the corpus."""
    scores = model.similarity(queries, corpus).numpy()
    ranks = (scores > scores.diagonal()[:, None]).sum(axis=1)
    return float(np.mean(np.where(ranks < 10, 1 / np.log2(ranks + 2), 0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--output", type=Path, default=Path("output/demo"))
    parser.add_argument("--rows", type=int, default=4000, help="how many rows to train on")
    args = parser.parse_args()
    accelerator = Accelerator()
    torch.manual_seed(0)

    by_summary = {entry.summary: entry for entry in entries()}
    unique = list({entry.name: entry for entry in by_summary.values()}.values())
    held_out = [entry for entry in unique if zlib.crc32(entry.file.encode()) % 6 == 0]  # whole files
    known = [entry for entry in unique if zlib.crc32(entry.file.encode()) % 6 != 0]
    corpus, queries = [entry.summary for entry in held_out + known], [entry.name for entry in held_out]
    accelerator.print(f"{len(corpus)} docstrings; {len(queries)} names from files that training never sees")

    model = SentenceTransformer(args.model)
    normalize = model.similarity_fn_name == "cosine"  # the other similarities depend on a vector's length
    options = {"accelerator": accelerator, "normalize_embeddings": normalize, "show_progress_bar": True}
    before = ndcg_at_10(model, model.encode(queries, **options), model.encode(corpus, **options))
    accelerator.print(f"nDCG@10 before training: {before:.3f}")

    model.fit(
        [
            (
                DataLoader(training_rows(known, args.rows), batch_size=32, shuffle=True),
                InBatchPlusHardNegativesLoss(model),
            )
        ],
        warmup_steps=5,
        optimizer_params={"lr": 5e-5},
        output_path=args.output / "model",
        accelerator=accelerator,
    )

    documents = [{"id": entry.name, "text": entry.summary} for entry in unique]
    if accelerator.is_main_process:
        (shards := args.output / "corpus").mkdir(exist_ok=True)
        for number in range(4):
            (shards / f"{number}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in documents[number::4]))
    accelerator.wait_for_everyone()
    # The vectors of an earlier run belong to its model, so they are overwritten.
    report = encode_corpus(model, args.output / "corpus", args.output / "vectors", "id", overwrite=True, **options)
    table = pq.read_table(args.output / "vectors")
    by_name = dict(zip(table["id"].to_pylist(), table["embedding"].to_numpy()))
    vectors = np.stack([by_name[entry.name] for entry in held_out + known])
    after = ndcg_at_10(model, model.encode(queries, **options), vectors)
    accelerator.print(f"nDCG@10 after training:  {after:.3f} (before: {before:.3f})")
    accelerator.print(f"{args.output / 'vectors'}: {report}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
