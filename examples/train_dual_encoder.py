"""Train a translation dual encoder with Performer attention from random weights. Files hold `text<TAB>translation`.

accelerate launch --use_deepspeed --zero_stage 2 examples/train_dual_encoder.py train.tsv test.tsv output/dual
"""

import argparse
import os
import tempfile

import numpy as np
import tokenizers
import torch
import transformers
from common import add_reading_arguments, filled_records, reading_options, run
from safetensors.torch import save_file
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.accelerated.performer import use_performer_attention
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.losses import GatheredInBatchNegativesLoss
from torch.utils.data import DataLoader


def pairs_in(path: str, args: argparse.Namespace) -> list[list[str]]:
    pairs = list(filled_records(path, ["first text", "second text"], **reading_options(args) | {"header": False}))
    if not pairs:
        raise ValueError(f"{path} must have lines of two texts with a tab between them.")
    return pairs


def new_tokenizer(texts: list[str], size: int) -> transformers.PreTrainedTokenizerBase:
    """Byte-pair merges come out the same in every process, which WordPiece's do not."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, special_tokens=["[PAD]", "[UNK]"], show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]", unk_token="[UNK]")


def new_model(texts: list[str], args: argparse.Namespace) -> SentenceTransformer:
    torch.manual_seed(0)
    tokenizer = new_tokenizer(texts, args.vocabulary)
    shape = {"hidden_size": args.width, "intermediate_size": 2 * args.width, "num_attention_heads": args.width // 32}
    config = transformers.BertConfig(vocab_size=len(tokenizer), num_hidden_layers=args.layers, **shape)
    with tempfile.TemporaryDirectory() as folder:
        # Once the ranks have joined, the network's own `save_pretrained` writes on the main process only.
        save_file(transformers.BertModel(config).state_dict(), f"{folder}/model.safetensors")
        config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        model = SentenceTransformer(modules=[modules.Transformer(folder), modules.Pooling(args.width)])
    return use_performer_attention(model, features=64, redraw_steps=50)


def accuracy(model: SentenceTransformer, pairs: list[list[str]]) -> tuple[str, np.ndarray]:
    """How often a text's nearest neighbour in the other language is its translation."""
    vectors = model.encode_multi_process([text for pair in pairs for text in pair], normalize_embeddings=True)
    scores = vectors[::2] @ vectors[1::2].T
    forth, back = (np.mean(scores.argmax(axis=axis) == np.arange(len(pairs))) for axis in (1, 0))
    return f"{forth:.1%} from the first language, {back:.1%} from the second", vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("train", "test", "output"):
        parser.add_argument(name)
    for name, default in {"width": 128, "layers": 2, "vocabulary": 4000, "batch-size": 64, "epochs": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--resume", action="store_true", help="go on from the newest checkpoint")
    add_reading_arguments(parser)
    parser.set_defaults(format="tsv")
    args = parser.parse_args()
    training, test = pairs_in(args.train, args), pairs_in(args.test, args)
    model = new_model([text for pair in training for text in pair], args)
    before, _ = accuracy(model, test)
    loader = DataLoader([InputExample(texts=pair) for pair in training], args.batch_size, shuffle=True)
    model.fit(
        [(loader, GatheredInBatchNegativesLoss(model, temperature=0.1, symmetric=True))],
        epochs=args.epochs,
        warmup_steps=len(loader) // 4,
        optimizer_params={"lr": args.lr},
        output_path=args.output,
        checkpoint_path=f"{args.output}/checkpoints",
        checkpoint_save_total_limit=2,
        resume_from_checkpoint=args.resume,
    )
    after, vectors = accuracy(model, test)
    if os.environ.get("RANK", "0") == "0":
        loaded = SentenceTransformer(args.output)
        with loaded.start_multi_process_pool([str(loaded.device)]) as pool:
            again = loaded.encode([text for pair in test for text in pair], pool=pool, normalize_embeddings=True)
        print(f"Translations found among {len(test)}\n  before: {before}\n  after:  {after}")
        print(f"Reloaded and run in a pool, its vectors differ by {np.abs(again - vectors).max():.1g} at most.")


if __name__ == "__main__":
    run(main)
