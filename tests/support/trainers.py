"""Running stock's Trainer in this process, and ours on ranks, with the same global batch."""

import tempfile
from contextlib import nullcontext

import sentence_transformers as st
import torch
from datasets import Dataset
from sentence_transformers.accelerated import SentenceTransformerTrainer
from sentence_transformers.accelerated.distributed.launcher import world_size
from sentence_transformers.accelerated.utils.compat.distributed import preserving_accelerate_state

from .accelerators import fresh_state
from .ranks import rank
from .reference import LR, assert_same_training, weights
from .stock import unpatched

PLAIN = {"optim": "sgd", "learning_rate": LR, "max_grad_norm": 0, "lr_scheduler_type": "constant", "use_cpu": True}
QUIET = {"num_train_epochs": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}


def dataset_of(rows, labelled=True):
    columns = {f"text{place}": list(texts) for place, texts in enumerate(zip(*(row.texts for row in rows)))}
    labels = [torch.as_tensor(row.label).tolist() for row in rows]
    return Dataset.from_dict(columns | ({"label": labels} if labelled else {}))


def run(build, kind=SentenceTransformerTrainer, batch=8, folder=None, resume=None, **options):
    """`build` gives the Trainer's own arguments. Returns the weights before and after, and the log."""
    stock = not issubclass(kind, SentenceTransformerTrainer)
    on_gpu = options.get("use_cpu") is False
    kept = preserving_accelerate_state() if world_size() == 1 else nullcontext()
    with tempfile.TemporaryDirectory() as scratch, unpatched() if stock else nullcontext(), kept, fresh_state(on_gpu):
        torch.manual_seed(rank())  # new layers start differently on each rank
        given = build()
        losses = given["loss"].values() if isinstance(given["loss"], dict) else [given["loss"]]
        parts = [given["model"], *losses] if "model" in given else [torch.nn.Linear(1, 1)]
        sizes = {f"per_device_{use}_batch_size": batch // world_size() for use in ("train", "eval")}
        arguments = st.SentenceTransformerTrainingArguments(folder or scratch, **PLAIN | QUIET | sizes | options)
        before = weights(*parts)
        (trainer := kind(args=arguments, **given)).train(resume_from_checkpoint=resume)
        return before, weights(*parts), trainer.state.log_history


def compare(ranks, build, **options):
    """Assert that our Trainer reaches stock's weights, and return both logs."""
    before, after, expected = run(build, st.SentenceTransformerTrainer, **options)
    results = ranks.run(lambda: run(build, **options))
    assert_same_training([found for _, found, _ in results], (before, after))
    return results[0][2], expected
