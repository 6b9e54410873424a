"""Train a translation dual encoder with Performer attention from random weights. Files hold `text<TAB>translation`.

accelerate launch --use_deepspeed --zero_stage 2 examples/train_dual_encoder.py train.tsv test.tsv output/dual
"""

import argparse
import os
import tempfile
from itertools import chain

import numpy as np
import tokenizers
import torch
import transformers
from common import add_reading_arguments, make_parser, read_filled_records, run_script
from safetensors.torch import save_file
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.accelerated.performer import use_performer_attention
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.losses import GatheredInBatchNegativesLoss
from torch.utils.data import DataLoader


def read_pairs(path: str, args: argparse.Namespace) -> list[list[str]]:
    columns = ["first text", "second text"]
    records = read_filled_records(
        path, columns, format=args.format, encoding=args.encoding, quoted=args.quoted, header=False
    )
    pairs = list(records)
    if not pairs:
        raise ValueError(f"{path} must have lines of two texts with a tab between them.")
    return pairs


def all_texts(pairs: list[list[str]]) -> list[str]:
    """Return each text followed by its translation."""
    return list(chain.from_iterable(pairs))


def train_tokenizer(texts: list[str], size: int) -> transformers.PreTrainedTokenizerBase:
    """Learn a BPE tokenizer, whose merges come out the same in every process, which WordPiece's do not."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, special_tokens=["[PAD]", "[UNK]"], show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]", unk_token="[UNK]")


def make_model(texts: list[str], args: argparse.Namespace) -> SentenceTransformer:
    """Build a small BERT with random weights, Performer attention and a tokenizer for these texts."""
    torch.manual_seed(0)
    tokenizer = train_tokenizer(texts, args.vocabulary)
    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=args.layers,
        hidden_size=args.width,
        intermediate_size=2 * args.width,
        num_attention_heads=args.width // 32,
    )
    with tempfile.TemporaryDirectory() as folder:
        # Once the ranks have joined, the network's own `save_pretrained` writes on the main process only.
        save_file(transformers.BertModel(config).state_dict(), f"{folder}/model.safetensors")
        config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        model = SentenceTransformer(modules=[modules.Transformer(folder), modules.Pooling(args.width)])
    return use_performer_attention(model, features=64, redraw_steps=50)


def describe_accuracy(vectors: np.ndarray) -> str:
    """Say how often a text's nearest neighbour in the other language is its translation."""
    scores = vectors[::2] @ vectors[1::2].T
    expected = np.arange(len(scores))
    from_first = np.mean(scores.argmax(axis=1) == expected)
    from_second = np.mean(scores.argmax(axis=0) == expected)
    return f"{from_first:.1%} from the first language, {from_second:.1%} from the second"


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("output")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--vocabulary", type=int, default=4000)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--resume", action="store_true", help="go on from the newest checkpoint")
    add_reading_arguments(parser)
    parser.set_defaults(format="tsv")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    training_pairs = read_pairs(args.train, args)
    test_pairs = read_pairs(args.test, args)
    test_texts = all_texts(test_pairs)
    model = make_model(all_texts(training_pairs), args)
    before = model.encode_multi_process(test_texts, normalize_embeddings=True)

    loader = DataLoader([InputExample(texts=pair) for pair in training_pairs], args.batch_size, shuffle=True)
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
    after = model.encode_multi_process(test_texts, normalize_embeddings=True)

    if os.environ.get("RANK", "0") == "0":
        loaded = SentenceTransformer(args.output)
        with loaded.start_multi_process_pool([str(loaded.device)]) as pool:
            reloaded = loaded.encode(test_texts, pool=pool, normalize_embeddings=True)
        print(f"Translations found among {len(test_pairs)}")
        print(f"  before: {describe_accuracy(before)}")
        print(f"  after:  {describe_accuracy(after)}")
        print(f"Reloaded and run in a pool, its vectors differ by {np.abs(reloaded - after).max():.1g} at most.")


if __name__ == "__main__":
    run_script(main)
