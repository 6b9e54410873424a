"""nDCG@10 after `st-accelerated train` and after stock's tuned recipe, with the time that each takes.

python benchmarks/finetuning.py data/ report results.jsonl --models MiniLM e5 --sets Docstrings Banking77 SNLI
python benchmarks/finetuning.py data/ tune tuning.jsonl --ours learning_rate=5e-5 num_negatives=0 --stock scale=50

`tune` scores on validation queries alone, and `report` on the others. Texts keep their natural lengths. Each trial has
one core to itself, and all cores work at a time. Trials that the results file has are not run again.
"""

import argparse
import ast
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import scores
import sentence_transformers as st
import torch
from common import MODEL, show
from datasets import Dataset, disable_progress_bars
from pair_sets import SETS, Pair
from sentence_transformers.accelerated.finetuning import Recipe, fine_tune
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

MODELS = {
    "MiniLM": (MODEL, {}),
    "e5": ("intfloat/e5-small-v2", {"query": "query: ", "document": "passage: "}),
}
TEACHER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PAIRS = 500
STOCK: dict[str, Any] = {  # the best of those tried on validation queries
    "epochs": 1,
    "batch_size": 16,
    "learning_rate": 5e-5,
    "embedding_lr_factor": 20,
    "scale": 20,
    "momentum": 0.9,
    "warmup": 0.1,
    "scheduler": "linear",
    "negatives": 1,
    "relative_margin": 0.01,
    "dropout": False,
    "symmetric": True,
    "hardness": 5,
    "batch_sampler": "no_duplicates",
}
STOCK_FOR_SHORT_TEXTS = {"learning_rate": 1e-4, "hardness": 0}
SHORT_SETS = ("Docstrings", "Banking77", "SNLI")
ONE_EPOCH = {"select": "last", "epochs": 1, "learning_rate": 5e-5, "temperature": 0.05, "num_negatives": 1}
REPORTED = ["stock", "half the time", "equal time", "one epoch", "mismatched", "30 pairs"]


@dataclass(frozen=True)
class Case:
    """What the trials that are compared with one another share."""

    data_set: str
    model: str
    seed: int
    on_validation: bool


def load_model(name: str) -> st.SentenceTransformer:
    path, prompts = MODELS[name]
    model = st.SentenceTransformer(path)
    model.prompts.update(prompts)
    return model


def ndcg(model: st.SentenceTransformer, scored: list[Pair]) -> float:
    """Search for each query among the passages of all of them."""
    column_of = {passage: column for column, passage in enumerate(dict.fromkeys(passage for _, passage in scored))}
    queries = model.encode_query([query for query, _ in scored])
    similarities = model.similarity(queries, model.encode_document(list(column_of)))
    positive_scores = similarities[range(len(scored)), [column_of[passage] for _, passage in scored]]
    ranks = (similarities >= positive_scores[:, None]).sum(dim=1).numpy()
    return float(np.where(ranks <= 10, 1 / np.log2(1 + ranks), 0).mean())


def train_ours(model: st.SentenceTransformer, pairs: list[Pair], seed: int, **options: Any) -> dict[str, float]:
    """Run the whole command. Its test set is one made-up query, since stock's time has no test in it either."""
    teacher = TEACHER if options.pop("teacher", False) else None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "corpus.jsonl").write_text(json.dumps({"_id": "d", "text": "The answer of the test."}))
        (folder / "queries.jsonl").write_text(json.dumps({"_id": "q", "text": "The query of the test?"}))
        (folder / "qrels.tsv").write_text("q\td\t1")
        recipe = Recipe(seed=seed, **options)
        result = fine_tune(model, pairs, folder / "out", recipe, evaluation=folder, teacher=teacher, say=str)
    return {"share": result.choice.share, "step": result.choice.step, "last step": result.choice.last_step}


def train_stock(model: st.SentenceTransformer, pairs: list[Pair], seed: int, **options: Any) -> None:
    given = argparse.Namespace(**{**STOCK, **options})
    rows = Dataset.from_list([{"query": query, "positive": positive} for query, positive in pairs])
    prompts = {"query": model.prompts["query"], "document": model.prompts["document"]}
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout) and not given.dropout:
            module.p = 0.0
    st.accelerated.uninstall()
    if given.negatives:
        rows = st.util.mine_hard_negatives(
            rows,
            model,
            num_negatives=given.negatives,
            relative_margin=given.relative_margin,
            range_max=100,
            output_format="n-tuple",
            verbose=False,
            query_prompt=prompts["query"] or None,
            corpus_prompt=prompts["document"] or None,
        )
    terms: dict[str, Any] = {}
    if given.symmetric:
        terms.update(directions=("query_to_doc", "doc_to_query"), partition_mode="per_direction")
    if given.hardness:
        terms.update(hardness_mode="hard_negatives", hardness_strength=given.hardness)
    loss = MultipleNegativesRankingLoss(model, given.scale, **terms)
    model.model_card_data.generate_widget_examples = False
    with tempfile.TemporaryDirectory() as folder:
        arguments = st.SentenceTransformerTrainingArguments(
            folder,
            num_train_epochs=given.epochs,
            per_device_train_batch_size=given.batch_size,
            learning_rate=given.learning_rate,
            learning_rate_mapping={"word_embeddings": given.learning_rate * given.embedding_lr_factor},
            adam_beta1=given.momentum,
            warmup_steps=given.warmup,
            lr_scheduler_type=given.scheduler,
            batch_sampler=given.batch_sampler,
            save_strategy="no",
            report_to="none",
            seed=seed,
            prompts={name: prompts["query" if name == "query" else "document"] for name in rows.column_names},
        )
        st.SentenceTransformerTrainer(model, arguments, rows, loss=loss).train()
        model.save(folder)
    st.accelerated.install()


def choose_training(name: str, case: Case, pairs: list[Pair], stock_seconds: float) -> Callable[..., Any] | None:
    """Return the function that trains a model for the trial of this name."""
    ours = partial(train_ours, pairs=pairs, seed=case.seed)
    contender, _, settings = name.partition(" ")
    if contender == "stock":
        tuned = STOCK_FOR_SHORT_TEXTS if case.data_set in SHORT_SETS else {}
        return partial(train_stock, pairs=pairs, seed=case.seed, **tuned | parse_settings(settings))
    if contender == "ours":
        return partial(ours, **parse_settings(settings))
    mismatched = [(query, passage) for (query, _), (_, passage) in zip(pairs, pairs[1:] + pairs[:1])]
    return {
        "untrained": None,
        "half the time": partial(ours, max_minutes=stock_seconds / 120),
        "equal time": partial(ours, max_minutes=stock_seconds / 60),
        "one epoch": partial(ours, **ONE_EPOCH),
        "mismatched": partial(ours, pairs=mismatched),
        "30 pairs": partial(ours, pairs=pairs[:30]),
    }[name]


def read_trials(path: Path) -> list[dict[str, Any]]:
    return scores.table(path) if path.exists() else []


@cache
def warm_up(model: str) -> None:
    """Let both contenders import their modules and compile their kernels before they are timed."""
    pairs = [(f"query {number}", f"passage {number}") for number in range(12)]
    train_stock(load_model(model), pairs, 0, negatives=0)
    train_ours(load_model(model), pairs, 0, select="last")


def run_case(args: argparse.Namespace, work: tuple[Case, list[str]]) -> None:
    """Run a case's trials in turn, and add each to the results file."""
    case, names = work
    disable_progress_bars()
    benchmark = SETS[case.data_set](args.data)
    pairs = random.Random(case.seed).sample(benchmark.training_pairs, PAIRS)
    for name in names:
        done = {trial["name"]: trial for trial in read_trials(args.results) if trial["case"] == asdict(case)}
        if name in done:
            continue
        train = choose_training(name, case, pairs, done["stock"]["figures"]["seconds"] if "stock" in done else 0)
        model = load_model(case.model)
        figures = {}
        if train is not None:
            warm_up(case.model)
            began = time.perf_counter()
            figures.update(train(model) or {}, seconds=time.perf_counter() - began)
        is_the_start = figures.get("share") == 0 and has_same_weights(model, load_model(case.model))
        if not is_the_start:
            figures["nDCG@10"] = ndcg(model, benchmark.scored_half(case.on_validation))
        if name in ("untrained", "equal time") and not is_the_start and not case.on_validation:
            figures["STS"] = scores.sts_spearman(model.encode_query, args.data)
        with args.results.open("a") as file:
            print(json.dumps({"case": asdict(case), "name": name, "figures": figures}), file=file)


def has_same_weights(first: st.SentenceTransformer, second: st.SentenceTransformer) -> bool:
    return all(map(torch.equal, first.parameters(), second.parameters()))


def take_core(free_cores: Any) -> None:
    os.sched_setaffinity(0, [free_cores.get()])
    torch.set_num_threads(1)


def summarize(trials: list[dict[str, Any]]) -> None:
    """Print the median and the range over the seeds. A model that is the starting one has that one's scores."""
    groups = defaultdict[tuple[str, str], dict[str, list[Any]]](lambda: defaultdict(list))
    for trial in trials:
        groups[trial["case"]["model"], trial["case"]["data_set"]][trial["name"]].append(trial["figures"])
    for (model, data_set), by_name in sorted(groups.items()):
        start = by_name["untrained"][0]
        for name, all_figures in by_name.items():
            inherited = start if name == "equal time" else {"nDCG@10": start["nDCG@10"]}
            show(f"{model}, {data_set}, {name} ({len(all_figures)})", [inherited | figures for figures in all_figures])


def parse_settings(text: str) -> dict[str, Any]:
    """Parse "name=value,name=value", with Python's literals as values."""
    settings = {}
    for assignment in text.split(","):
        if assignment:
            name, value = assignment.split("=")
            settings[name] = ast.literal_eval(value)
    return settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="with a clone of MedQuAD in it")
    parser.add_argument("mode", choices=["tune", "report"])
    parser.add_argument("results", type=Path, help="a .jsonl file")
    parser.add_argument("--sets", nargs="+", choices=list(SETS), default=list(SETS))
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--only", nargs="+", choices=REPORTED, default=REPORTED, help="of the trials of `report`")
    for flag in ("--ours", "--stock"):
        parser.add_argument(flag, nargs="+", default=[], help="for `tune`; each is name=value,name=value")
    args = parser.parse_args()

    tunes = args.mode == "tune"
    seeds = args.seeds or ([100] if tunes else [3, 4, 5])
    tuned = [*(f"stock {settings}" for settings in args.stock), *(f"ours {settings}" for settings in args.ours)]
    work = []
    for seed in seeds:
        names = ["untrained"] if seed == seeds[0] else []
        names += tuned if tunes else args.only
        work += [(Case(data_set, model, seed, tunes), names) for model in args.models for data_set in args.sets]

    os.environ["OMP_NUM_THREADS"] = "1"
    processes = multiprocessing.get_context("spawn")
    free_cores = processes.Queue()
    cores = os.sched_getaffinity(0)
    for core in cores:
        free_cores.put(core)
    with ProcessPoolExecutor(len(cores), processes, take_core, (free_cores,)) as pool:
        list(pool.map(partial(run_case, args), work))
    summarize([trial for trial in read_trials(args.results) if trial["case"]["on_validation"] == tunes])


if __name__ == "__main__":
    main()
