"""Train a LoRA adapter on a Parquet file, and merge it into a model that loads without PEFT.

The file's columns are a query, its positive and optionally negatives. Run the command again to resume.

pip install ".[train]" peft
accelerate launch examples/train_lora.py pairs.parquet output/lora
"""

import argparse
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig, PeftModel
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import GatheredInBatchNegativesLoss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("output", type=Path, help="gets the folders adapter, checkpoints and merged")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch-size", type=int, default=16, help="per process")
    parser.add_argument("--epochs", type=float, default=1)
    args = parser.parse_args()

    model = SentenceTransformer(args.model)
    model.add_adapter(LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    model.fit(
        [(Dataset.from_parquet(args.data), GatheredInBatchNegativesLoss(model, include_hard_negatives=True))],
        batch_size=args.batch_size,
        epochs=args.epochs,
        warmup_steps=0,
        optimizer_params={"lr": 2e-4},
        output_path=args.output / "adapter",
        checkpoint_path=args.output / "checkpoints",
        resume_from_checkpoint=True,
    )

    merged = SentenceTransformer(args.model, device="cpu")
    PeftModel.from_pretrained(merged.transformers_model, args.output / "adapter").merge_and_unload()  # in place
    merged.save(str(args.output / "merged"))


if __name__ == "__main__":
    main()
