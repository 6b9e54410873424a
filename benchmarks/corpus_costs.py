"""What the corpus job costs on awkward input: a missing bucket, one row group, many shards, and long documents.

python benchmarks/corpus_costs.py

The store is a small server of this script on the loopback address. Only `document` needs a real model.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import sentence_transformers as st
from common import MODEL, in_turns, measure, peak_memory, report
from corpus import Narrow
from sentence_transformers.accelerated.corpus import encode_corpus

MEGABYTE = 1e6


class Store(BaseHTTPRequestHandler):
    """As much of S3 as reading takes: a subfolder is a bucket. It counts the bytes that it sends."""

    protocol_version = "HTTP/1.1"
    folder = Path()
    sent = 0

    def log_message(self, *_: object) -> None:
        pass

    def answer(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.folder / self.path.partition("?")[0].lstrip("/")
        status = 404
        body = b"<Error><Code>NoSuchBucket</Code><Message>No such bucket</Message></Error>"
        size = len(body)
        if path.is_file():
            status = 200
            size = path.stat().st_size
            if self.command == "GET":
                asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", f"bytes=0-{size}"))
                first, last = map(int, asked.groups())
                with path.open("rb") as file:
                    file.seek(first)
                    body = file.read(last + 1 - first)
                status = 206
                size = len(body)
                Store.sent += size
        self.send_response(status)
        self.send_header("Content-Length", str(size))
        self.send_header("ETag", '"same"')
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = answer


@contextmanager
def store(folder: Path) -> Iterator[dict[str, str]]:
    """Yield the `storage_options` of a store that serves the folder."""
    Store.folder = folder
    for name in [name for name in os.environ if "proxy" in name.lower()]:
        os.environ.pop(name)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"key": "none", "secret": "none", "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()


def free_model() -> st.SentenceTransformer:
    return st.SentenceTransformer(modules=[Narrow()], device="cpu")


def write(path: Path, ids: list[int] | list[str], texts: list[str], **options: Any) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    records = ({"id": each, "text": text} for each, text in zip(ids, texts))
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"id": ids, "text": texts}), path, **options)
        return path
    with path.open("w", encoding="utf-8") as file:
        if path.suffix == ".json":
            json.dump(list(records), file)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(record) + "\n" for record in records)
        else:
            file.write("id,text\n")
            file.writelines(f"{record['id']},{record['text']}\n" for record in records)
    return path


def missing_bucket(folder: Path) -> None:
    path = write(folder / "a.jsonl", [0], ["a text"])
    with store(folder) as options:
        began = time.perf_counter()
        try:
            encode_corpus(free_model(), path, "s3://absent/vectors", storage_options=options)
        except OSError as error:
            print(f"A missing bucket, after {time.perf_counter() - began:.1f} s: {error}")


def one_row_group(folder: Path, megabytes: int) -> None:
    random = np.random.default_rng(0)
    rows = int(megabytes * MEGABYTE / 1100)
    ids = [random.bytes(50).hex() for _ in range(rows)]
    texts = [random.bytes(500).hex() for _ in range(rows)]
    size = write(folder / "bucket" / "a.parquet", ids, texts, row_group_size=rows).stat().st_size
    with store(folder) as options:
        for name, passes in (("first run", 2), ("run without changes", 1)):
            Store.sent = 0
            encode_corpus(free_model(), "s3://bucket/a.parquet", folder / "out", "id", storage_options=options)
            fetched = f"{Store.sent / MEGABYTE:.0f} MB fetched, {Store.sent / size / passes:.2f}x its size a pass"
            print(f"One row group of {size / MEGABYTE:.0f} MB, {name}: {fetched}")


def many_shards(folder: Path, rounds: int, count: int = 400) -> None:
    model = free_model()
    texts = [f"Document {row}" for row in range(count)]
    with model.start_multi_process_pool(["cpu"]) as pool:

        def update(name: str) -> dict[str, float]:
            began = time.process_time()
            encode_corpus(model, folder / name, folder / f"{name}-out", "id", pool=pool)
            return {"CPU seconds": time.process_time() - began}

        for suffix in ("parquet", "jsonl"):
            one = f"1 {suffix} shard"
            many = f"{count} {suffix} shards"
            write(folder / one / f"all.{suffix}", list(range(count)), texts)
            for row, text in enumerate(texts):
                write(folder / many / f"{row}.{suffix}", [row], [text])
            for name in (one, many):
                update(name)
            found = in_turns({name: partial(update, name) for name in (one, many)}, rounds)
            print(f"An update with nothing to encode: {found[many]['CPU seconds'] / found[one]['CPU seconds']:.1f}x")


def peak_of_job(kind: str, inputs: str) -> None:
    """Report the peak of this process and of its worker."""
    model = free_model() if kind == "free" else st.SentenceTransformer(MODEL, device="cpu")
    model.max_seq_length = 64
    with tempfile.TemporaryDirectory() as output, model.start_multi_process_pool(["cpu"]) as pool:
        encode_corpus(model, inputs, output, "id", pool=pool)
        status = Path(f"/proc/{pool['processes'][0].pid}/status").read_text()
    report(**{"MB, main": peak_memory(), "MB, worker": int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024})


def long_document(folder: Path) -> None:
    texts = [f"Document {row} is short." for row in range(100)]
    long = " ".join(f"word{number % 5000}" for number in range(700_000))[: int(6 * MEGABYTE)]
    for name, last in (("short documents", "Short."), ("with one of 6 MB", long)):
        path = write(folder / "a.jsonl", list(range(101)), [*texts, last])
        in_turns({name: partial(measure, __file__, ["real", path])}, 1)


def wide_rows(folder: Path, megabytes: int) -> None:
    for suffix in ("jsonl", "json", "csv", "parquet"):
        for size in (megabytes, 4 * megabytes):
            texts = [f"{row:9d} " + "word " * 49_998 for row in range(4 * size)]
            path = write(folder / f"a.{suffix}", list(range(len(texts))), texts, write_batch_size=16)
            in_turns({f"{suffix}, {size} MB, 250 kB a row": partial(measure, __file__, ["free", path])}, 1)
            path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = ["document", "wide", "bucket", "group", "shards"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--megabytes", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    parts = {
        "document": long_document,
        "wide": partial(wide_rows, megabytes=args.megabytes),
        "bucket": missing_bucket,
        "group": partial(one_row_group, megabytes=args.megabytes),
        "shards": partial(many_shards, rounds=args.rounds),
    }
    for name, part in parts.items():
        if name in args.only:
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        peak_of_job(*sys.argv[2:])
    else:
        main()
