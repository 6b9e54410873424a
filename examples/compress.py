"""Shrink a model, distil it, train it for int8 and export it, with a report after each stage.

accelerate launch examples/compress.py texts.txt evaluation/ output/small --layers 3

The evaluation folder has BEIR's files: corpus.jsonl, queries.jsonl and qrels.tsv. The first two may be gzipped.
"""

import argparse
import os
import random
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from common import add_reading_arguments, filled_records, reading_options, run
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.accelerated.compression import export_onnx, fake_quantize, shrink
from sentence_transformers.accelerated.digests import digest_tensors
from sentence_transformers.accelerated.readers import read_records, read_texts
from sentence_transformers.sentence_transformer.losses import LayerwiseDistillationLoss
from torch import nn
from torch.utils.data import DataLoader, Dataset

IS_MAIN = os.environ.get("RANK", "0") == "0"
WORD = re.compile(r"[^\W\d_]{4,}")


class Rows(Dataset):
    """Swapping words for random ones shows the student the words that the texts lack. The teacher knows them."""

    def __init__(self, rows: list[list[str]], vocabulary: list[str], swapped: float) -> None:
        self._rows, self._swapped, self._words = rows, swapped, sorted(filter(WORD.fullmatch, vocabulary))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> InputExample:
        row, share = self._rows[index], random.uniform(0, 2 * self._swapped)
        words = dict.fromkeys(WORD.findall(" ".join(row).lower()))
        swaps = {word: random.choice(self._words) for word in words if random.random() < share}
        return InputExample(texts=[WORD.sub(lambda found: swaps.get(found[0].lower(), found[0]), text) for text in row])


class Report:
    def __init__(self, folder: Path) -> None:
        files = [next(folder.glob(f"{name}.jsonl*"), folder / f"{name}.jsonl") for name in ("corpus", "queries")]
        self._passages, queries = ({str(key): text for key, text in read_records(f, ["_id", "text"])} for f in files)
        self._gains: dict[str, dict[str, float]] = {}
        for query, passage, gain in filled_records(folder / "qrels.tsv", ["query-id", "corpus-id", "score"]):
            if float(gain) > 0:
                if query not in queries:
                    raise ValueError(f"qrels.tsv names the query {query!r}, which {files[1].name} lacks.")
                self._gains.setdefault(query, {})[passage] = float(gain)
        if not any(passage in self._passages for gains in self._gains.values() for passage in gains):
            raise ValueError(f"qrels.tsv gives no passage of {files[0].name} a score above 0.")
        self._texts = [*(queries[query] for query in self._gains), *self._passages.values()]
        self._first: tuple[float, float] | None = None

    def _ndcg(self, model: SentenceTransformer, vectors: np.ndarray) -> float:
        """As in BEIR, a passage with the query's own id does not compete, unless it is relevant."""
        ids, discounts, values = list(self._passages), 1 / np.log2(np.arange(2, 12)), []
        for query, (own_id, gains) in zip(vectors, self._gains.items()):
            scores = model.similarity(query, vectors[len(self._gains) :])[0].numpy()
            best = (ids[at] for at in np.argsort(-scores)[:11])
            found = [gains.get(name, 0) for name in best if name != own_id or name in gains][:10]
            ideal = sorted(gains.values(), reverse=True)[:10]
            values.append(discounts[: len(found)] @ found / (discounts[: len(ideal)] @ ideal))
        return float(np.mean(values))

    def add(self, stage: str, model: SentenceTransformer, runtime: str = "torch") -> None:
        with model.start_multi_process_pool(runtime=runtime) as pool:
            model.encode_multi_process(self._texts[:16], pool)
            began = time.perf_counter()
            vectors = model.encode_multi_process(self._texts, pool)
            speed = len(self._texts) / (time.perf_counter() - began)
        if not IS_MAIN:
            return
        with tempfile.TemporaryDirectory() as folder:
            if runtime == "torch":
                model.save(folder, create_model_card=False)
            else:
                export_onnx(model, folder, int8=True)
            size = sum(file.stat().st_size for file in Path(folder).rglob("model*"))
        score, count = self._ndcg(model, vectors), sum(parameter.numel() for parameter in model.parameters())
        self._first = self._first or (speed, score)
        print(
            f"{stage:22} {count / 1e6:5.1f}M parameters {size / 1e6:6.1f} MB {speed:6.0f} texts/s "
            f"({speed / self._first[0]:.2f} times)  nDCG@10 {score:.4f} ({score / (self._first[1] or np.nan):.1%})",
            flush=True,
        )


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", help="one text a line, or a table with the column text")
    parser.add_argument("evaluation", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--pairs", action="store_true", help="the columns are query and positive")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    for size in ("layers", "intermediate-size", "heads", "hidden-size"):
        parser.add_argument(f"--{size}", type=int)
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


def rows_in(path: str, pairs: bool, **reading: Any) -> list[list[str]]:
    """A passage shares a row with its queries, so that the student learns the teacher's scores between them."""
    if not pairs:
        return [[text] for text in read_texts(path, blank="skip", **reading)]
    by_passage: dict[str, list[str]] = {}
    for query, passage in filled_records(path, ["query", "positive"], **reading):
        by_passage.setdefault(passage, [passage]).append(query)
    return list(by_passage.values())


def main() -> None:
    args = arguments()
    rows = rows_in(args.texts, args.pairs, **reading_options(args))
    report = Report(args.evaluation)
    teacher = SentenceTransformer(args.model)
    teacher.float()  # some models are stored in half precision
    data = Rows(rows, list(teacher.tokenizer.get_vocab()), args.swapped)

    def distil(stage: str, loss: Any, lr: float, rates: dict[str, float], **length: Any) -> None:
        loader = DataLoader(data, args.batch_size, shuffle=True)
        # A later stage resumes only from the weights it began with. After more distilling, it starts anew.
        origin = "" if stage == "distilled" else f"-{digest_tensors(loss.model.parameters())[:12]}"
        loss.model.fit(
            [(loader, loss)],
            optimizer_params={"lr": lr},
            learning_rates=rates,
            output_path=args.output / stage,
            checkpoint_path=args.output / stage / f"checkpoints{origin}",
            checkpoint_save_total_limit=1,
            resume_from_checkpoint=args.resume,
            **length,
        )

    # Training the word table would move only the words that occur, away from the rest.
    frozen = {} if args.hidden_size else {"word_embeddings": 0.0}
    sample = [text for row in random.Random(0).sample(rows, min(len(rows), 300)) for text in row[:2]]
    student = shrink(
        teacher, sample, args.layers, args.intermediate_size, args.heads, args.hidden_size, refit=args.refit
    )
    for module in student.modules():
        if isinstance(module, nn.Dropout):  # the teacher has none to imitate
            module.p = 0
    report.add("teacher", teacher)
    report.add("shrunk", student)
    # One loss for all stages, since it holds the projections.
    loss = LayerwiseDistillationLoss(student, teacher, hidden_weight=args.hidden_weight, score_weight=args.score_weight)
    distil("distilled", loss, args.lr, frozen, epochs=args.epochs, warmup_steps=20)
    report.add("distilled", student)
    report.add("int8", student, "onnx-int8")
    trained, first = fake_quantize(student), max(1, args.int8_steps // 3)
    distil("scales", loss, 3e-3, {"_scale": 3e-3, "*": 0}, max_steps=first, warmup_steps=0)
    rest = max(1, args.int8_steps - first)
    distil("quantized", loss, args.lr / 20, {"_scale": 1e-3, **frozen}, max_steps=rest, warmup_steps=rest // 4)
    report.add("int8, trained for it", trained, "onnx-int8")
    if IS_MAIN:
        print("Exported", export_onnx(trained, args.output / "onnx", int8=True))


if __name__ == "__main__":
    run(main)
