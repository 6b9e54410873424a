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
    """A public function or class, with the first paragraph of its docstring."""

    file: str
    name: str
    summary: str


def list_source_files() -> list[Path]:
    files = list(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    site_packages = Path(np.__file__).parents[1]
    for package in PACKAGES:
        files.extend((site_packages / package).rglob("*.py"))
    return sorted(file for file in files if "tests" not in file.parts)


def read_entries(file: Path) -> Iterator[Entry]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            docstring = ast.get_docstring(node) or ""
            first_paragraph = docstring.split("\n\n")[0]
            summary = " ".join(first_paragraph.split())
            if 30 <= len(summary) <= 300:
                yield Entry(f"{file.parent.name}/{file.name}", node.name, summary)


def read_distinct_entries() -> list[Entry]:
    """Return entries of which no two have the same summary or the same name."""
    by_summary = {}
    for file in list_source_files():
        for entry in read_entries(file):
            by_summary[entry.summary] = entry
    by_name = {entry.name: entry for entry in by_summary.values()}
    return list(by_name.values())


def is_held_out(entry: Entry) -> bool:
    """Hold out a sixth of the files, each of them whole."""
    return zlib.crc32(entry.file.encode()) % 6 == 0


def make_training_rows(known: list[Entry], limit: int) -> list[InputExample]:
    """Pair names with summaries. A row's hard negative is another summary of the same file, if there is one."""
    rng = random.Random(0)
    rows = []
    for entry in rng.sample(known, min(limit, len(known))):
        texts = [entry.name, entry.summary]
        neighbours = [other.summary for other in known if other.file == entry.file and other is not entry]
        if neighbours:
            texts.append(rng.choice(neighbours))
        rows.append(InputExample(texts=texts))
    return rows


def write_shards(entries: list[Entry], folder: Path, count: int = 4) -> None:
    folder.mkdir(exist_ok=True)
    lines = [json.dumps({"id": entry.name, "text": entry.summary}) + "\n" for entry in entries]
    for number in range(count):
        (folder / f"{number}.jsonl").write_text("".join(lines[number::count]))


def read_vectors(folder: Path, entries: list[Entry]) -> np.ndarray:
    """Return the corpus job's vectors in the order of `entries`."""
    table = pq.read_table(folder)
    by_name = dict(zip(table["id"].to_pylist(), table["embedding"].to_numpy()))
    return np.stack([by_name[entry.name] for entry in entries])


def ndcg_at_10(model: SentenceTransformer, queries: np.ndarray, corpus: np.ndarray) -> float:
    """Return the mean nDCG@10, where the one answer to query i is row i of the corpus."""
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

    entries = read_distinct_entries()
    held_out = [entry for entry in entries if is_held_out(entry)]
    known = [entry for entry in entries if not is_held_out(entry)]
    queries = [entry.name for entry in held_out]
    corpus = [entry.summary for entry in held_out + known]
    accelerator.print(f"{len(corpus)} docstrings; {len(queries)} names from files that training never sees")

    model = SentenceTransformer(args.model)
    normalize = model.similarity_fn_name == "cosine"  # the other similarities depend on a vector's length
    options = {"accelerator": accelerator, "normalize_embeddings": normalize, "show_progress_bar": True}
    before = ndcg_at_10(model, model.encode(queries, **options), model.encode(corpus, **options))
    accelerator.print(f"nDCG@10 before training: {before:.3f}")

    loader = DataLoader(make_training_rows(known, args.rows), batch_size=32, shuffle=True)
    model.fit(
        [(loader, InBatchPlusHardNegativesLoss(model))],
        warmup_steps=5,
        optimizer_params={"lr": 5e-5},
        output_path=args.output / "model",
        accelerator=accelerator,
    )

    if accelerator.is_main_process:
        write_shards(entries, args.output / "corpus")
    accelerator.wait_for_everyone()
    # The vectors of an earlier run belong to its model, so they are overwritten.
    report = encode_corpus(model, args.output / "corpus", args.output / "vectors", "id", overwrite=True, **options)
    vectors = read_vectors(args.output / "vectors", held_out + known)
    after = ndcg_at_10(model, model.encode(queries, **options), vectors)
    accelerator.print(f"nDCG@10 after training:  {after:.3f} (before: {before:.3f})")
    accelerator.print(f"{args.output / 'vectors'}: {report}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
