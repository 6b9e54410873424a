"""Shrink a model, distil it, train it for int8 and export it, with a report after each stage.

accelerate launch examples/compress.py texts.txt beir/ output/small --layers 3

The evaluation folder has BEIR's files: corpus.jsonl, queries.jsonl and qrels.tsv. The first two may be gzipped.
"""

import argparse
import random
import re
from pathlib import Path
from typing import Any

from common import DEFAULT_MODEL, add_reading_arguments, make_parser, read_filled_records, reading_options, run_script
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.accelerated.compression import export_onnx, fake_quantize, shrink
from sentence_transformers.accelerated.digests import digest_tensors
from sentence_transformers.accelerated.readers import read_texts
from sentence_transformers.sentence_transformer.losses import LayerwiseDistillationLoss
from stage_report import IS_MAIN, RetrievalSet, StageReport
from torch import nn
from torch.utils.data import DataLoader, Dataset

WORD = re.compile(r"[^\W\d_]{4,}")


class RowsWithSwappedWords(Dataset):
    """Rows in which some words are swapped for random ones, anew at each use.

    The swaps show the student words that the texts lack, and that the teacher knows.
    """

    def __init__(self, rows: list[list[str]], vocabulary: list[str], mean_share: float) -> None:
        self._rows = rows
        self._mean_share = mean_share
        self._known_words = sorted(word for word in vocabulary if WORD.fullmatch(word))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> InputExample:
        row = self._rows[index]
        share = random.uniform(0, 2 * self._mean_share)
        distinct_words = dict.fromkeys(WORD.findall(" ".join(row).lower()))
        swaps = {word: random.choice(self._known_words) for word in distinct_words if random.random() < share}

        def swap(match: re.Match[str]) -> str:
            return swaps.get(match[0].lower(), match[0])

        return InputExample(texts=[WORD.sub(swap, text) for text in row])


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("texts", help="one text a line, or a table with the column text")
    parser.add_argument("evaluation", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--pairs", action="store_true", help="the columns are query and positive")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--layers", type=int, help="to keep")
    parser.add_argument("--intermediate-size", type=int, help="feed-forward units to keep in each layer")
    parser.add_argument("--heads", type=int, help="to keep in each layer")
    parser.add_argument("--hidden-size", type=int, help="dimensions to keep")
    parser.add_argument("--refit", action="store_true", help="make up for dropped heads and units by least squares")
    parser.add_argument("--hidden-weight", type=float, default=0.5)
    parser.add_argument("--score-weight", type=float, default=0)
    parser.add_argument("--batch-size", type=int, default=8, help="texts, or passages with their queries, per process")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--swapped", type=float, default=0, help="the mean share of words to swap for random ones")
    parser.add_argument("--int8-steps", type=int, default=60, help="of quantization-aware training")
    parser.add_argument("--resume", action="store_true", help="go on from each stage's newest checkpoint")
    add_reading_arguments(parser)
    args = parser.parse_args()
    if not (args.lr > 0 and args.epochs > 0 and args.int8_steps >= 0 and 0 <= args.swapped <= 1):
        parser.error("--lr and --epochs must be above 0, --int8-steps 0 or more, and --swapped from 0 to 1.")
    return args


def read_rows(args: argparse.Namespace) -> list[list[str]]:
    """Return the rows to distil on.

    A passage shares a row with its queries, so that the student learns the teacher's scores between them.
    """
    reading = reading_options(args)
    if not args.pairs:
        return [[text] for text in read_texts(args.texts, blank="skip", **reading)]
    by_passage: dict[str, list[str]] = {}
    for query, passage in read_filled_records(args.texts, ["query", "positive"], **reading):
        by_passage.setdefault(passage, [passage]).append(query)
    return list(by_passage.values())


def make_student(teacher: SentenceTransformer, rows: list[list[str]], args: argparse.Namespace) -> SentenceTransformer:
    """Prune a copy of the teacher on a sample of the rows, and turn off the copy's dropout."""
    sample = []
    for row in random.Random(0).sample(rows, min(len(rows), 300)):
        sample.extend(row[:2])
    student = shrink(
        teacher, sample, args.layers, args.intermediate_size, args.heads, args.hidden_size, refit=args.refit
    )
    for module in student.modules():
        if isinstance(module, nn.Dropout):  # the teacher has none to imitate
            module.p = 0
    return student


def train_stage(
    stage: str, loss: LayerwiseDistillationLoss, data: Dataset, args: argparse.Namespace, lr: float, **options: Any
) -> None:
    """Train the loss's student, and save it in a folder that is named after the stage."""
    student = loss.model
    checkpoints = "checkpoints"
    if stage != "distilled":
        # A later stage resumes only from the weights it began with. After more distilling, it starts anew.
        checkpoints += f"-{digest_tensors(student.parameters())[:12]}"
    student.fit(
        [(DataLoader(data, args.batch_size, shuffle=True), loss)],
        optimizer_params={"lr": lr},
        output_path=args.output / stage,
        checkpoint_path=args.output / stage / checkpoints,
        checkpoint_save_total_limit=1,
        resume_from_checkpoint=args.resume,
        **options,
    )


def train_for_int8(
    loss: LayerwiseDistillationLoss, data: Dataset, args: argparse.Namespace, frozen: dict[str, float]
) -> None:
    """Run quantization-aware training: the scales alone for a third of the steps, and then the weights too."""
    fake_quantize(loss.model)
    scale_steps = max(1, args.int8_steps // 3)
    rates = {"_scale": 3e-3, "*": 0}
    train_stage("scales", loss, data, args, 3e-3, learning_rates=rates, max_steps=scale_steps, warmup_steps=0)

    steps = max(1, args.int8_steps - scale_steps)
    lr = args.lr / 20
    rates = {"_scale": 1e-3, **frozen}
    train_stage("quantized", loss, data, args, lr, learning_rates=rates, max_steps=steps, warmup_steps=steps // 4)


def main() -> None:
    args = parse_arguments()
    rows = read_rows(args)
    report = StageReport(RetrievalSet(args.evaluation))
    teacher = SentenceTransformer(args.model)
    teacher.float()  # some models are stored in half precision
    data = RowsWithSwappedWords(rows, list(teacher.tokenizer.get_vocab()), args.swapped)

    student = make_student(teacher, rows, args)
    report.print_stage("teacher", teacher)
    report.print_stage("shrunk", student)

    # Training the word table would move only the words that occur, away from the rest.
    frozen = {} if args.hidden_size else {"word_embeddings": 0.0}
    # One loss serves all stages, since it holds the projections.
    loss = LayerwiseDistillationLoss(student, teacher, hidden_weight=args.hidden_weight, score_weight=args.score_weight)
    train_stage("distilled", loss, data, args, args.lr, learning_rates=frozen, epochs=args.epochs, warmup_steps=20)
    report.print_stage("distilled", student)
    report.print_stage("int8", student, "onnx-int8")

    train_for_int8(loss, data, args, frozen)
    report.print_stage("int8, trained for it", student, "onnx-int8")
    if IS_MAIN:
        print("Exported", export_onnx(student, args.output / "onnx", int8=True))


if __name__ == "__main__":
    run_script(main)
