"""Kill a 2-process run at random moments, resume it, and compare its weights with an undisturbed run's.

    python benchmarks/faults.py --kills 50

The run has dropout, shuffling, accumulation, two objectives, an evaluator and a checkpoint at every second step, so
many kills land in a save. Ranks are forked from this process, which spares each its imports.
"""

import argparse
import multiprocessing
import os
import random
import socket
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from common import MODEL
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
from torch.utils.data import DataLoader

FORK = multiprocessing.get_context("fork")


def rows(count: int, seed: int) -> list[InputExample]:
    rng = random.Random(seed)
    words = (__doc__ or "").split()
    pairs = ([" ".join(rng.choices(words, k=rng.randint(3, 20))) for _ in range(2)] for _ in range(count))
    return [InputExample(texts=pair, label=rng.randrange(3)) for pair in pairs]


def train(rank: int, port: int, base: Path, folder: Path, first: bool, began: Any) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, OMP_NUM_THREADS="1")
    os.dup2(os.open(folder / f"log{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    # Only the run that starts from nothing is seeded. One that resumes must get everything from its checkpoint.
    torch.manual_seed(0) if first else torch.seed()
    model = SentenceTransformer(str(base), local_files_only=True)
    objectives = [
        (DataLoader(rows(50, 1), batch_size=4, shuffle=True), losses.GatheredInBatchNegativesLoss(model)),
        (DataLoader(rows(60, 2), batch_size=4, shuffle=True), losses.SoftmaxLoss(model, 64, 3)),
    ]
    began.set()
    model.fit(
        objectives,
        EmbeddingSimilarityEvaluator.from_input_examples(rows(20, 3)),
        epochs=2,
        warmup_steps=3,
        optimizer_params={"lr": 1e-3},
        evaluation_steps=3,
        output_path=folder / "best",
        checkpoint_path=folder / "checkpoints",
        checkpoint_save_steps=2,
        checkpoint_save_total_limit=1,
        resume_from_checkpoint=True,
        show_progress_bar=False,
        accelerator=accelerator,
    )
    (folder / f"last{rank}").write_bytes(b"".join(weight.detach().numpy().tobytes() for weight in model.parameters()))


def launch(base: Path, folder: Path, kill_after: float | None = None) -> float | None:
    """Returns the seconds that training took, or None if it was killed."""
    folder.mkdir(exist_ok=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    first = not list(folder.glob("checkpoints/checkpoint-*"))
    began = FORK.Event()
    ranks = [FORK.Process(target=train, args=(rank, port, base, folder, first, began)) for rank in range(2)]
    for process in ranks:
        process.start()
    began.wait(60)
    start = time.perf_counter()
    ranks[0].join(kill_after)
    killed = ranks[0].is_alive()
    for process in ranks:
        process.kill() if killed else None
        process.join()
    if not killed and any(process.exitcode for process in ranks):
        raise RuntimeError((folder / "log0").read_text())
    return None if killed else time.perf_counter() - start


def results(folder: Path) -> list[bytes]:
    return [(folder / name).read_bytes() for name in ("best/model.safetensors", "last0", "last1")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    kills = parser.parse_args().kills
    rng = random.Random(0)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        base = Path(name, "base")
        shape = transformers.BertConfig(
            hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=128
        )
        transformers.BertModel(shape).save_pretrained(base)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(base)
        seconds = launch(base, Path(name, "undisturbed"))
        expected = results(Path(name, "undisturbed"))
        runs = identical = in_a_save = attempts = 0
        while runs < kills:
            attempts += 1
            folder = Path(name, f"run{attempts}")
            if launch(base, folder, rng.uniform(0, seconds or 0)) is None:
                drafts = [*folder.glob("checkpoints/.checkpoint-*"), *folder.glob("best/.model-draft")]
                if drafts:
                    in_a_save += 1
                launch(base, folder)
                runs += 1
                if results(folder) == expected:
                    identical += 1
    print(
        f"{identical} of {runs} killed runs ended with identical weights; {in_a_save} of the kills came during a save"
    )
    raise SystemExit(identical != runs)


if __name__ == "__main__":
    main()
