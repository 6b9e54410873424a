"""How many texts a pool's parent handles for each second of its own CPU time, when the model costs nothing.

python benchmarks/parent.py

The workers answer with 768 constant numbers a text. The peer is stock's pool with the same model.
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import sentence_transformers as st
import synthetic
import torch
from common import in_turns, measure, report
from sentence_transformers.sentence_transformer.modules import InputModule

WIDTH = 768


class Constant(InputModule):
    max_seq_length = 256

    def preprocess(self, inputs: list[str], **_: Any) -> dict[str, torch.Tensor]:
        return {"input_ids": torch.zeros(len(inputs), 1)}

    def forward(self, features: dict[str, torch.Tensor], **_: Any) -> dict[str, torch.Tensor]:
        return {**features, "sentence_embedding": torch.ones(len(features["input_ids"]), WIDTH)}

    def get_embedding_dimension(self) -> int:
        return WIDTH

    def save(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError


def rate(count: int, way: str) -> None:
    model = st.SentenceTransformer(modules=[Constant()], device="cpu")
    some = synthetic.corpus(20_000)
    texts = [f"{some[row % len(some)]} {row}" for row in range(count)]
    pool = model.start_multi_process_pool(["cpu"] * 2)
    model.encode(texts[:1000], pool=pool)
    with tempfile.TemporaryDirectory() as folder:
        options = {"output_path": Path(folder, "vectors.npy")} if way == "file" else {}
        began = time.process_time()
        if way == "chunks":
            done = sum(len(vectors) for _, vectors in model.encode_chunks(texts, pool, batch_size=512))
        else:
            done = len(model.encode(texts, pool=pool, batch_size=512, **options))
        report(**{"thousand texts a CPU second": done / (time.process_time() - began) / 1000})
    model.stop_multi_process_pool(pool)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--texts", type=int, default=500_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    ways = {"stock": "array", "ours": "array", "ours, to a file": "file", "ours, encode_chunks": "chunks"}
    runs = {name: partial(measure, __file__, [args.texts, way], name == "stock") for name, way in ways.items()}
    in_turns(runs, args.rounds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        rate(int(sys.argv[2]), sys.argv[3])
    else:
        main()
