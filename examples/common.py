"""The flags, the reading of rows and the call of `fit` that the examples share."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.accelerated.readers import read_records
from torch import nn
from torch.utils.data import DataLoader

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
NLI_LABELS = ("entailment", "neutral", "contradiction")

# One row of a file. A cell of JSON or Parquet may be a text, a number, a list or None.
Record = list[Any]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def make_training_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the flags that `read_split` and `train_model` use."""
    parser = make_parser(description)
    parser.add_argument("data", help="CSV, TSV, JSON, JSON Lines or Parquet; gzipped or not")
    parser.add_argument("output", help="the folder for the model and its checkpoints")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--batch-size", type=int, default=16, help="per process")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--warmup-steps", type=int, default=20)
    parser.add_argument("--resume", action="store_true", help="go on from the newest checkpoint")
    add_reading_arguments(parser)
    return parser


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that settle how an ambiguous file is read."""
    parser.add_argument("--format", choices=["lines", "csv", "tsv", "jsonl", "json", "parquet"], help="or by its name")
    parser.add_argument("--encoding", help="default: UTF-8, or what a byte order mark says")
    parser.add_argument("--quoted", action=argparse.BooleanOptionalAction, help="whether quotes enclose fields")
    parser.add_argument("--no-header", dest="header", action="store_false", help="only the needed columns, in order")


def reading_options(args: argparse.Namespace) -> dict[str, object]:
    """Return the reading flags as keyword arguments of `read_records`."""
    return {"format": args.format, "encoding": args.encoding, "quoted": args.quoted, "header": args.header}


def is_empty(cell: object) -> bool:
    return cell is None or not str(cell).strip()


def read_filled_records(
    path: str | Path,
    columns: list[str],
    optional: Sequence[str] = (),
    *,
    split: str | None = None,
    blank: str = "skip",
    **reading: Any,
) -> Iterator[Record]:
    """Yield the records of a file, or of one split, and refuse an empty cell in `columns`.

    A record that names no split belongs to "train".
    """
    for *values, split_cell in read_records(path, columns, optional=[*optional, "split"], blank=blank, **reading):
        record_split = "train" if is_empty(split_cell) else str(split_cell).strip().lower()
        if split is not None and record_split != split:
            continue
        for column, cell in zip(columns, values):
            if is_empty(cell):
                raise ValueError(f"{path}: {column!r} is empty in {values!r:.120}. Fill it in, or remove the row.")
        yield values


def read_split(
    args: argparse.Namespace, columns: list[str], optional: Sequence[str] = (), split: str = "train"
) -> Iterator[Record]:
    """Yield the records of one split of the command line's file."""
    return read_filled_records(args.data, columns, optional, split=split, **reading_options(args))


def make_retrieval_rows(records: Iterable[Record]) -> list[InputExample]:
    """Make training rows from records of a query, a positive, one negative or None, and a list of negatives or None."""
    rows = []
    for query, positive, negative, negative_list in records:
        negatives = [negative]
        if isinstance(negative_list, list):
            negatives.extend(negative_list)
        elif not is_empty(negative_list):
            raise ValueError("The column 'negatives' must hold lists. Name a column of single texts 'negative'.")
        negatives = [text for text in negatives if not is_empty(text)]
        rows.append(InputExample(texts=[query, positive, *negatives]))
    return rows


def make_nli_rows(records: Iterable[Record]) -> list[InputExample]:
    """Make training rows from records of a premise, a hypothesis and a label.

    Each entailment becomes a positive, with the premise's contradictions as its hard negatives.
    """
    by_premise: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for premise, hypothesis, cell in records:
        label = str(cell).strip().lower()
        if label not in NLI_LABELS:
            raise ValueError(f"The label {cell!r} of {premise!r:.60} is none of {NLI_LABELS}.")
        by_premise[premise][label].append(hypothesis)
    rows = []
    for premise, hypotheses in by_premise.items():
        for positive in hypotheses["entailment"]:
            rows.append(InputExample(texts=[premise, positive, *hypotheses["contradiction"]]))
    return rows


def train_model(
    model: SentenceTransformer, rows: list[InputExample], loss: nn.Module, args: argparse.Namespace, **options: Any
) -> None:
    """Call `fit` as the command line says, with checkpoints. `options` are further arguments of `fit`."""
    model.fit(
        [(DataLoader(rows, batch_size=args.batch_size, shuffle=True), loss)],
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


def run_script(main: Callable[[], None]) -> None:
    """Run a script's main function, and report bad input in one line."""
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
