"""The arguments, rows and call of `fit` that the training examples share."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.accelerated.readers import read_records
from torch import nn
from torch.utils.data import DataLoader

NLI_LABELS = ("entailment", "neutral", "contradiction")


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="CSV, TSV, JSON, JSON Lines or Parquet; gzipped or not")
    parser.add_argument("output", help="the folder for the model and its checkpoints")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch-size", type=int, default=16, help="per process")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--warmup-steps", type=int, default=20)
    parser.add_argument("--resume", action="store_true", help="go on from the newest checkpoint")
    add_reading_arguments(parser)
    return parser


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=["lines", "csv", "tsv", "jsonl", "json", "parquet"], help="or by its name")
    parser.add_argument("--encoding", help="default: UTF-8, or what a byte order mark says")
    parser.add_argument("--quoted", action=argparse.BooleanOptionalAction, help="whether quotes enclose fields")
    parser.add_argument("--no-header", dest="header", action="store_false", help="only the needed columns, in order")


def reading_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"format": args.format, "encoding": args.encoding, "quoted": args.quoted, "header": args.header}


def is_empty(cell: Any) -> bool:
    return cell is None or not str(cell).strip()


def filled_records(
    path: str | Path, columns: list[str], *optional: str, split: str | None = None, **reading: Any
) -> Iterator[list[Any]]:
    """The records of a file or of one split, with no empty cell in `columns`. Those without a split are "train"."""
    found = read_records(path, columns, optional=[*optional, "split"], **{"blank": "skip", **reading})
    for *values, name in found:
        if split in (None, "train" if is_empty(name) else str(name).strip().lower()):
            for column, cell in zip(columns, values):
                if is_empty(cell):
                    raise ValueError(f"{path}: {column!r} is empty in {values!r:.120}. Fill it in, or remove the row.")
            yield values


def records(args: argparse.Namespace, columns: list[str], *optional: str, split: str = "train") -> Iterator[list[Any]]:
    """The records of one split of the command line's file."""
    return filled_records(args.data, columns, *optional, split=split, **reading_options(args))


def retrieval_rows(found: Iterable[list[Any]]) -> list[InputExample]:
    """From records of query, positive, negative (a text or None) and negatives (a list or None)."""
    rows = []
    for query, positive, one, many in found:
        if not is_empty(many) and not isinstance(many, list):
            raise ValueError("The column 'negatives' must hold lists. Name a column of single texts 'negative'.")
        negatives = [text for text in [one, *(many or [])] if not is_empty(text)]
        rows.append(InputExample(texts=[query, positive, *negatives]))
    return rows


def nli_rows(found: Iterable[list[Any]]) -> list[InputExample]:
    """From records of premise, hypothesis and label. Entailments are positives, contradictions hard negatives."""
    premises: dict[str, dict[str, list[str]]] = defaultdict(lambda: {label: [] for label in NLI_LABELS})
    for premise, hypothesis, label in found:
        if (name := str(label).strip().lower()) not in NLI_LABELS:
            raise ValueError(f"The label {label!r} of {premise!r:.60} is none of {NLI_LABELS}.")
        premises[premise][name].append(hypothesis)
    return [
        InputExample(texts=[premise, positive, *hypotheses["contradiction"]])
        for premise, hypotheses in premises.items()
        for positive in hypotheses["entailment"]
    ]


def train(
    model: SentenceTransformer,
    rows: list[InputExample],
    loss: nn.Module,
    args: argparse.Namespace,
    evaluator: Any = None,
    **options: Any,
) -> None:
    model.fit(
        [(DataLoader(rows, batch_size=args.batch_size, shuffle=True), loss)],
        evaluator=evaluator,
        epochs=args.epochs,
        warmup_steps=args.warmup_steps,
        optimizer_params={"lr": args.lr},
        output_path=args.output,
        checkpoint_path=f"{args.output}/checkpoints",
        checkpoint_save_total_limit=2,
        resume_from_checkpoint=args.resume,
        callback=lambda score, epoch, steps: print(f"Score after step {steps}: {score:.4f}"),
        **options,
    )


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
