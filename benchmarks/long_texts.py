"""The memory that one 6 MB document adds, of which the model reads 64 tokens. Linux only.

python benchmarks/long_texts.py data/ [--model NAME] [--stock]

Each case runs in a fork of one process. "More memory" is the rise of the peak over the same call on a short text; for
a pool, that of the parent and its worker together.
"""

import argparse
import gzip
import json
import os
import random
import re
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from common import MODEL

BYTES = 6_000_000
TOKENS = 64
TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}answer:"


def document(kind: str, data: Path) -> str:
    with gzip.open(data / "corpus.txt.gz", "rt", encoding="utf-8") as file:
        prose = file.read(BYTES // 10)
    draws = random.Random(0)
    parts = {
        "prose": lambda: prose,
        "no spaces": lambda: "".join(prose.split()),
        "CJK": lambda: "".join(chr(draws.randrange(0x4E00, 0x5E00)) for _ in range(BYTES // 30)),
        "one endless word": lambda: "".join(draws.choices("abcdefghijklmnopqrstuvwxyz", k=BYTES // 10)),
        "one repeated letter": lambda: "a" * (BYTES // 10),
        "mostly white space": lambda: "".join(word + " " * 60_000 for word in prose.split()[:10]),
    }
    part = parts[kind]()
    return part * (BYTES // len(part.encode()) + 1)


def memory(pid: int, field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def calls(model, reranker, folder: Path) -> dict[str, Callable[[str], object]]:
    from sentence_transformers import InputExample

    def left(text):
        model.tokenizer.truncation_side = "left"
        return model.encode(text)

    def chat(text):
        first = model[0]
        first.tokenizer.chat_template = TEMPLATE
        first.input_formatter.message_format = "flat"
        first.modality_config["message"] = {**first.modality_config["text"], "format": "flat"}
        return model.encode(text)

    def corpus(text):
        from sentence_transformers.accelerated import encode_corpus

        with (folder / "in.jsonl").open("w", encoding="utf-8") as file:
            json.dump({"id": 1, "text": text}, file, ensure_ascii=False)
        encode_corpus(model, folder / "in.jsonl", folder / f"out{len(text)}", "id", pool=model.pool)

    return {
        "encode": model.encode,
        "encode, in a list with a prompt": lambda text: model.encode([text, "A short text."], prompt="passage: "),
        "encode, left truncation": left,
        "encode, chat template": chat,
        "predict": lambda text: reranker.predict([("A question?", text)]),
        "training's collate": lambda text: model.smart_batching_collate([InputExample(texts=["A question?", text])]),
        "pool": lambda text: model.encode([text], pool=model.pool),
        "pool, into a file": lambda text: model.encode(
            [text], pool=model.pool, output_path=folder / f"{len(text)}.npy"
        ),
        "pool, corpus job": corpus,
    }


def measure(name: str, kind: str, model, reranker, data: Path) -> None:
    from sentence_transformers.accelerated.modeling.cpu.allocator import release_gaps

    pids = [os.getpid()]
    if name.startswith("pool"):
        model.pool = model.start_multi_process_pool(["cpu"])
        pids.append(model.pool["processes"][0].pid)
    with tempfile.TemporaryDirectory() as folder:
        call = calls(model, reranker, Path(folder))[name]
        text = document(kind, data)
        release_gaps()  # or the call would reuse the memory that making the document has freed
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        call("A short text. " * 100)
        before = sum(memory(pid, "VmHWM") for pid in pids)
        began = time.process_time()
        call(text)
        more = sum(memory(pid, "VmHWM") for pid in pids) - before
    print(
        f"{name:32} {kind:20} {more:6.0f} MB more, {time.process_time() - began:5.2f} s of the caller's CPU", flush=True
    )


def in_a_fork(work: Callable[[], None]) -> None:
    pid = os.fork()
    if pid == 0:
        try:
            work()
        except Exception:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if os.waitpid(pid, 0)[1]:
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--stock", action="store_true", help="measure stock's plain calls instead")
    args = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer, accelerated

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    model = SentenceTransformer(args.model, device="cpu")
    reranker = CrossEncoder(args.reranker, device="cpu")
    model.max_seq_length = reranker.max_seq_length = TOKENS
    if args.stock:
        accelerated.uninstall()
    names = [name for name in calls(model, reranker, Path()) if not (args.stock and name.startswith("pool"))]
    kinds = ["no spaces", "CJK", "one endless word", "one repeated letter", "mostly white space"]
    for name in names:
        for kind in ["prose", *(kinds if name in ("encode", "encode, left truncation", "predict", "pool") else [])]:
            if not (args.stock and name == "predict" and kind != "prose"):
                in_a_fork(partial(measure, name, kind, model, reranker, args.data))


if __name__ == "__main__":
    main()
