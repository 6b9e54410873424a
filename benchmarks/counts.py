"""How often the host waits for a GPU, and what it asks of it, beside stock. These are counts, and no speeds.

python benchmarks/counts.py                                        # on CUDA
PYTHONPATH=tests/support/standin_site python benchmarks/counts.py  # on the tests' stand-in device

The model is a tiny BERT with dropout, in bf16. A step's figure is the difference between two runs' totals.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import gpu
import synthetic

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.counting import counted

SHAPE = synthetic.small(synthetic.SHAPES["MiniLM"])
BATCH = 16
TEXTS = 1024
NAMES = ("waits", "passes", "padding tokens", "padded attention")


def counts_of(work: Any, model: Any, texts: list[str]) -> dict[str, int]:
    real = int(model.preprocess(texts)["attention_mask"].sum())
    with counted(SHAPE.config["vocab_size"]) as counts:
        work()
    return {**counts, "padding tokens": counts["tokens"] - real}


def show(title: str, counts: dict[str, float]) -> None:
    print(f"{title:36}", ", ".join(f"{name} {counts.get(name, 0):.3g}" for name in NAMES), flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = synthetic.build(SHAPE, Path(folder), gpu.DEVICE)
    for way in ("stock", "Trainer", "fit"):
        totals = []
        for rows in (synthetic.rows(steps * BATCH, columns=2) for steps in (1, 2, 6)):  # the first run has the probes
            texts = [*rows["query"], *rows["positive"]]
            totals.append(counts_of(partial(gpu.train, way, model, rows, BATCH), model, texts))
        show(f"A step of {way}", {name: (totals[2].get(name, 0) - totals[1].get(name, 0)) / 4 for name in NAMES})
    texts = synthetic.corpus(TEXTS)
    model.bfloat16().encode(texts)
    for title, stock, options in (
        ("stock", True, {}),
        ("ours", False, {}),
        ("ours, batch_size=32", False, {"batch_size": 32}),
    ):
        with gpu.as_stock(stock):
            counts = counts_of(partial(model.encode, texts, **options), model, texts)
        show(f"32 texts, {title}", {name: count * 32 / len(texts) for name, count in counts.items()})


if __name__ == "__main__":
    main()
