"""Tiny models with random weights, and texts for them. Nothing is downloaded."""

import random

import torch
import transformers
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

WORDS = [first + second + third for first in "bdfgklmn" for second in "aeiou" for third in "prst"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *"abcdefghijklmnopqrstuvwxyz0123456789.,:"]
VOCABULARY += [f"##{character}" for character in "abcdefghijklmnopqrstuvwxyz0123456789"]
WIDTH = 32
_COMMON = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
_SHAPE = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48, **_COMMON}


def _encoder(kind, dropout=0.0, **more):
    drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return kind(**{**_SHAPE, **drops, "initializer_range": 0.2, "max_position_embeddings": 130, **more})


# name: (configuration, padding side, pooling)
KINDS = {
    "bert": (_encoder(transformers.BertConfig), "right", "mean"),
    "dropout": (_encoder(transformers.BertConfig, 0.1), "right", "mean"),
    "roberta": (_encoder(transformers.RobertaConfig), "right", "cls"),
    "mpnet": (_encoder(transformers.MPNetConfig), "right", "mean"),
    "convbert": (_encoder(transformers.ConvBertConfig, embedding_size=WIDTH), "right", "mean"),
    "llama": (transformers.LlamaConfig(**_SHAPE, initializer_range=0.2), "left", "lasttoken"),
    "gpt2": (
        transformers.GPT2Config(
            n_embd=WIDTH,
            n_layer=2,
            n_head=2,
            resid_pdrop=0,
            embd_pdrop=0,
            attn_pdrop=0,
            initializer_range=0.2,
            **_COMMON,
        ),
        "left",
        "lasttoken",
    ),
}


def build(folder, kind):
    config, side, pooling = KINDS[kind]
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder / f"{kind}-base")
    names = ["input_ids", "attention_mask"]
    vocabulary = {token: number for number, token in enumerate(VOCABULARY)}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, padding_side=side, model_input_names=names)
    tokenizer.save_pretrained(folder / f"{kind}-base")
    first = modules.Transformer(str(folder / f"{kind}-base"), max_seq_length=128)
    model = SentenceTransformer(modules=[first, modules.Pooling(WIDTH, pooling)], device="cpu")
    model.save(str(folder / kind), create_model_card=False)


def load(folder, kind="bert"):
    return SentenceTransformer(str(folder / kind), device="cpu", local_files_only=True)


def texts(count, seed=0, longest=24):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(2, longest))) for _ in range(count)]


def examples(count, columns=2, label=lambda row: (row * 7 % 10) / 10, seed=0):
    """`columns` is a number, or a function of the row's."""
    width = columns if callable(columns) else lambda row: columns
    return [InputExample(texts=texts(width(row), seed * 100_000 + row), label=label(row)) for row in range(count)]


def by_formula():
    """A model that is the same on every machine and library version, for the files in `tests/stored`."""
    tokenizer = transformers.BertTokenizer(vocab={token: number for number, token in enumerate(VOCABULARY)})
    table = (torch.arange(len(VOCABULARY) * 4) * 37 % 64 / 32 - 1).reshape(-1, 4)
    return SentenceTransformer(modules=[modules.StaticEmbedding(tokenizer, table)], device="cpu")
