"""Train on retrieval, NLI and labelled texts together, as a JSON file says. The model may be an encoder or a decoder.

accelerate launch examples/train_recipe.py examples/recipe.json data/ output/recipe
"""

import json
import random
from pathlib import Path
from typing import Any

from common import make_nli_rows, make_parser, make_retrieval_rows, read_filled_records, run_script
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.accelerated.labelled import rows_from_labels
from sentence_transformers.sentence_transformer.losses import HardNegativesLoss, InBatchPlusHardNegativesLoss
from torch.utils.data import DataLoader


def read_rows(folder: Path, kind: str, file: str, label: str = "label", **reading: Any) -> list[InputExample]:
    """Return the rows of one objective. `reading` holds options of `read_records`, such as `quoted`."""
    path = folder / file
    if kind == "retrieval":
        records = read_filled_records(path, ["query", "positive"], optional=["negative", "negatives"], **reading)
        return make_retrieval_rows(records)
    if kind == "nli":
        return make_nli_rows(read_filled_records(path, ["sentence1", "sentence2", label], split="train", **reading))
    if kind == "classes":
        labelled = list(read_filled_records(path, ["text", label], **reading))
        return rows_from_labels([text for text, _ in labelled], [name for _, name in labelled])
    raise ValueError(f"The kind {kind!r} is none of retrieval, nli and classes.")


def load_model(name: str, max_seq_length: int | None) -> SentenceTransformer:
    """Load a model. Upstream gives a bare encoder mean pooling, and a bare decoder last-token pooling."""
    model = SentenceTransformer(name)
    if max_seq_length:
        model.max_seq_length = max_seq_length
    if model.tokenizer.pad_token is None:
        model.tokenizer.pad_token = model.tokenizer.eos_token
    return model


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("data", type=Path, help="the folder that holds the config's files")
    parser.add_argument("output")
    parser.add_argument("--model", help="in place of the config's")
    parser.add_argument("--resume", action="store_true", help="go on from the newest checkpoint")
    args = parser.parse_args()
    config = json.loads(args.config.read_text(encoding="utf-8-sig"))
    model = load_model(args.model or config["model"], config.get("max_seq_length"))
    batch_size = config["batch_size"]
    held_out = config.get("validation_rows", 0)

    training = {}
    validation = {}
    for name, source in config["objectives"].items():
        rows = read_rows(args.data, **source)
        random.Random(0).shuffle(rows)
        # Among labelled texts, other rows are often of the same class, and so no negatives.
        make_loss = HardNegativesLoss if source["kind"] == "classes" else InBatchPlusHardNegativesLoss
        loss = make_loss(model, mini_batch_size=config.get("mini_batch_size"))
        training[name] = (DataLoader(rows[held_out:], batch_size=batch_size, shuffle=True), loss)
        if held_out:
            validation[name] = (DataLoader(rows[:held_out], batch_size=batch_size), loss)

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
    run_script(main)
