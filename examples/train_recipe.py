"""Train on retrieval, NLI and labelled texts together, as a JSON file says. The model may be an encoder or a decoder.

accelerate launch examples/train_recipe.py examples/recipe.json data/ output/recipe
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

from common import filled_records, nli_rows, retrieval_rows, run
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.accelerated.labelled import rows_from_labels
from sentence_transformers.sentence_transformer.losses import HardNegativesLoss, InBatchPlusHardNegativesLoss
from torch.utils.data import DataLoader


def rows_of(folder: Path, kind: str, file: str, label: str = "label", **reading: Any) -> list[InputExample]:
    """The rows of one objective. `reading` holds options of `read_records`, such as `quoted`."""
    path = folder / file
    if kind == "retrieval":
        return retrieval_rows(filled_records(path, ["query", "positive"], "negative", "negatives", **reading))
    if kind == "nli":
        return nli_rows(filled_records(path, ["sentence1", "sentence2", label], split="train", **reading))
    if kind == "classes":
        labelled = list(filled_records(path, ["text", label], **reading))
        return rows_from_labels([text for text, _ in labelled], [name for _, name in labelled])
    raise ValueError(f"The kind {kind!r} is none of retrieval, nli and classes.")


def load_model(name: str, max_seq_length: int | None) -> SentenceTransformer:
    """Upstream gives a plain encoder mean pooling, and a plain decoder last-token pooling."""
    model = SentenceTransformer(name)
    model.max_seq_length = max_seq_length or model.max_seq_length
    if model.tokenizer.pad_token is None:
        model.tokenizer.pad_token = model.tokenizer.eos_token
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("data", type=Path, help="the folder that holds the config's files")
    parser.add_argument("output")
    parser.add_argument("--model", help="in place of the config's")
    parser.add_argument("--resume", action="store_true", help="go on from the newest checkpoint")
    args = parser.parse_args()
    config = json.loads(args.config.read_text(encoding="utf-8-sig"))
    model = load_model(args.model or config["model"], config.get("max_seq_length"))
    size, held_out = config["batch_size"], config.get("validation_rows", 0)
    training: dict[str, Any] = {}
    validation: dict[str, Any] = {}
    for name, source in config["objectives"].items():
        rows = rows_of(args.data, **source)
        random.Random(0).shuffle(rows)
        # Among labelled texts, other rows are often of the same class, and so no negatives.
        make_loss = HardNegativesLoss if source["kind"] == "classes" else InBatchPlusHardNegativesLoss
        loss = make_loss(model, mini_batch_size=config.get("mini_batch_size"))
        training[name] = (DataLoader(rows[held_out:], batch_size=size, shuffle=True), loss)
        if held_out:
            validation[name] = (DataLoader(rows[:held_out], batch_size=size), loss)
    model.fit(
        training,
        validation_objectives=validation,
        output_path=args.output,
        checkpoint_path=f"{args.output}/checkpoints",
        resume_from_checkpoint=args.resume,
        callback=lambda loss, epoch, steps: print(f"Validation loss after step {steps}: {loss:.4f}"),
        **config.get("fit", {}),
    )


if __name__ == "__main__":
    run(main)
