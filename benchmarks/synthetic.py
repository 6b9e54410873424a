"""Models with random weights at the shapes of well-known ones, and texts with the lengths of retrieval data."""

import random
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules


class Shape(NamedTuple):
    kind: str
    config: dict[str, Any]
    max_length: int
    batch: int  # rows in training
    texts: int  # to encode


def _sizes(words: int, width: int, layers: int, heads: int, inner: int) -> dict[str, int]:
    names = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    return dict(zip(names, (words, width, layers, heads, inner)))


_GROUPED = {"num_key_value_heads": 8, "head_dim": 128}
SHAPES = {
    "MiniLM": Shape("bert", _sizes(30522, 384, 6, 12, 1536), 256, 128, 60_000),
    "ModernBERT-base": Shape("modernbert", _sizes(50368, 768, 22, 12, 1152), 512, 64, 30_000),
    "Qwen3-0.6B": Shape("qwen3", _sizes(151669, 1024, 28, 16, 3072) | _GROUPED, 512, 16, 10_000),
}
_SYLLABLES = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]
_WORDS = [a + b + c for c in ("", *_SYLLABLES[:4]) for b in _SYLLABLES for a in _SYLLABLES]
_ODDS = list(accumulate(1 / rank for rank in range(10, 10 + len(_WORDS))))


def small(shape: Shape) -> Shape:
    """The same architecture, in a size for a quick test."""
    config = (
        shape.config
        | _sizes(25000, 32, 2, 4, 32)
        | ({"num_key_value_heads": 2, "head_dim": 8} if shape.kind == "qwen3" else {})
    )
    return Shape(shape.kind, config, 96, 4, 100)


def build(shape: Shape, folder: Path, device: str) -> SentenceTransformer:
    """BERT keeps its dropout of 0.1. Qwen3 is padded on the left and pooled by its last token."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    decoder = shape.kind == "qwen3"
    vocabulary = {token: number for number, token in enumerate([*special, *_WORDS, "##s", "##ing", "."])}
    names = ["input_ids", "attention_mask"]
    side = "left" if decoder else "right"
    transformers.BertTokenizer(vocab=vocabulary, padding_side=side, model_input_names=names).save_pretrained(folder)
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3}
    torch.manual_seed(0)
    with torch.device(device if device == "cuda" else "cpu"):  # a CPU takes long to draw so many weights
        network = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(shape.kind, **shape.config, **ids)
        )
    network.save_pretrained(folder)
    first = modules.Transformer(str(folder), max_seq_length=shape.max_length)
    pooling = modules.Pooling(shape.config["hidden_size"], "lasttoken" if decoder else "mean")
    return SentenceTransformer(modules=[first, pooling, modules.Normalize()], device=device)


def _text(draws: random.Random, median_words: int) -> str:
    words = draws.choices(_WORDS, cum_weights=_ODDS, k=max(1, round(median_words * draws.lognormvariate(0, 0.4))))
    return " ".join(f"{word}ing" if place % 6 == 5 else word for place, word in enumerate(words)) + "."


def rows(count: int, columns: int = 3) -> Dataset:
    """Queries of about 13 tokens, and passages of about 155."""
    draws = random.Random(0)
    names = ("query", "positive", "negative")[:columns]
    return Dataset.from_dict(
        {name: [_text(draws, 8 if name == "query" else 120) for _ in range(count)] for name in names}
    )


def corpus(count: int) -> list[str]:
    """Distinct sentences of about 15 tokens, with a passage as every eighth text."""
    draws = random.Random(1)
    return list(dict.fromkeys(_text(draws, 10 if number % 8 else 120) for number in range(count)))
