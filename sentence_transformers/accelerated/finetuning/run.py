"""One run of `st-accelerated train`: score, mine, train and score again. Each stage is kept for a later run."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa
from accelerate import Accelerator
from datasets import Dataset
from sentence_transformers import CrossEncoder

from ..corpus.job import loaded, on_ranks, workers
from ..corpus.progress import alone
from ..corpus.storage import Folder, Location
from ..curves import draw_curves
from ..distributed import launcher
from ..mining.inputs import Files, Pair, Pairs, Passages, Reading
from ..mining.teacher import described
from ..utils.checks import checked_count
from ..utils.fingerprint import lasting_digest
from ..utils.hashing import digest_items
from ..utils.io import file_lock, require_writable
from .recipe import Recipe
from .retrieval import beir, held_out, standard_error

FORMAT, VERSION = "sentence-transformers-accelerated training run", 2
_WORK, _STATE = ".work", "run.json"
_PAIRS = pa.schema({"query": pa.string(), "positive": pa.string(), "negatives": pa.list_(pa.string())})
_AS_READ = Reading()


@dataclass(frozen=True)
class Outcome:
    """Each evaluation query's nDCG@10."""

    before: list[float]
    after: list[float]

    def __str__(self) -> str:
        before, after = fmean(self.before), fmean(self.after)
        noise = 2 * standard_error([new - old for old, new in zip(self.before, self.after)])
        if round(after, 4) < round(before, 4):
            verdict = "The model got WORSE: keep the one you had, or try more pairs or a lower --learning-rate "
            verdict += "and --embedding-learning-rate."
        else:
            verdict = "The model got better." if round(after, 4) > round(before, 4) else "The score did not change."
        doubt = f" With {len(self.before):,} queries, a change this small may be chance." * (
            0 < abs(after - before) < noise
        )
        return f"nDCG@10 before: {before:.4f}, after: {after:.4f} ({after - before:+.4f}). {verdict}{doubt}"


def fine_tune(
    model: Any,
    data: Any,
    output: Location,
    recipe: Recipe,
    *,
    evaluation: Location | None = None,
    corpus: Any = None,
    corpus_columns: Sequence[str] | None = None,
    teacher: Any = None,
    max_seq_length: int | None = None,
    columns: tuple[str | None, str | None] = (None, None),
    reading: Reading = _AS_READ,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    show: bool = False,
    say: Callable[[str], object] = print,
) -> Outcome:
    """Train on the pairs in `data`, and save the model in `output`. The same call resumes."""
    with ExitStack() as stack:
        group, ranks = stack.enter_context(on_ranks(None))
        accelerator: Accelerator = stack.enter_context(launcher.accelerator_or_default(ranks))
        if "://" in os.fspath(output):
            raise ValueError(f"The output must be a local or mounted folder, got {os.fspath(output)}.")
        if teacher is not None and not recipe.num_negatives:
            raise ValueError("A teacher scores the mined negatives, so --num-negatives cannot be 0.")
        folder = Path(output).expanduser().absolute()
        work = Folder(folder / _WORK)
        for given in (model, data, teacher, evaluation, *(corpus if isinstance(corpus, Files) else [corpus])):
            if isinstance(given, str | os.PathLike) and _is_within(Path(given).expanduser(), folder):
                raise ValueError(f"{os.fspath(given)} is in the output folder. Name another output.")
        alone(group, partial(_claim, folder, stack))
        read = partial(Pairs(data, reading, *columns).read, with_negatives=True)
        task = alone(group, lambda: held_out(read) if evaluation is None else beir(Path(evaluation).expanduser()))
        student = loaded(model, trust_remote_code, device="cpu")
        recipe.learning_rates(student, steps=1)  # refuses before the mining what training would refuse
        if max_seq_length is not None:
            _limit_length(student, max_seq_length)
        if teacher is not None:
            teacher = recipe.prepared(loaded(teacher, trust_remote_code, CrossEncoder, device="cpu"), max_seq_length)

        def begin() -> dict[str, Any]:
            left_out = set(task.queries if evaluation is None else ())
            settings = asdict(recipe) | {"max_seq_length": max_seq_length, "model": lasting_digest(student)}
            settings |= {"teacher": teacher and digest_items([described(teacher)]), "evaluation": task.digest()}
            settings["data"] = digest_items(read())
            settings["corpus"] = digest_items(Passages(corpus, reading, list(corpus_columns or ())))
            state = _state(folder, settings, overwrite)
            _write_pairs(work, (pair for pair in read() if pair.query not in left_out))
            return state

        def scored(stage: str) -> list[float]:
            if stage not in state:
                with workers(student, None, None, "torch", ranks) as pool:
                    state[stage] = task.scores(student, pool, accelerator=ranks, show_progress_bar=False)
                group.broadcast_object(lambda: work.write_json(_STATE, state))
            return state[stage]

        state = alone(group, begin)
        if state["version"] == 1 and recipe.embedding_learning_rate is None:
            say("An earlier release began this run, so it keeps one learning rate for all weights.")
        recipe = replace(recipe, embedding_learning_rate=state["settings"]["embedding_learning_rate"])
        if "after" not in state:
            source = "held-out queries" if evaluation is None else f"queries of {os.fspath(evaluation)}"
            say(f"nDCG@10 before training, on {len(task.queries):,} {source}: {fmean(scored('before')):.4f}")
            if not os.path.exists(work.path("pairs.arrow")):
                raise RuntimeError(f"The ranks must share the folder {folder}.")
            rows = Dataset.from_file(work.path("pairs.arrow"))
            options: dict[str, Any] = {"output": work.path("mined"), "accelerator": ranks, **asdict(reading)}
            rows = recipe.mine(
                student, rows, teacher, corpus, corpus_columns=corpus_columns, show_progress_bar=show, **options
            )
            if recipe.num_negatives:
                say(f"Mined {rows.report}")
            if has_teacher := teacher is not None:
                teacher.cpu()
            steps = recipe.steps(len(rows))
            saving = {"checkpoint_path": work.path("checkpoints"), "checkpoint_save_total_limit": 2}
            saving |= {"checkpoint_save_steps": min(500, max(10, steps // 10)), "resume_from_checkpoint": True}
            present = group.broadcast_object(partial(os.listdir, folder))
            recipe.fit(student, rows, has_teacher, accelerator, output_path=folder, show_progress_bar=show, **saving)
            group.broadcast_object(partial(draw_curves, folder, folder / "curves.png"))
            state["written"] = sorted({*state.get("written", ()), *({*os.listdir(folder)} - {*present})})
            group.broadcast_object(lambda: work.write_json(_STATE, state))
        return Outcome(state["before"], scored("after"))


def _is_within(path: Path, folder: Path) -> bool:
    return path.exists() and path.resolve().is_relative_to(folder.resolve())


def _claim(folder: Path, stack: ExitStack) -> None:
    if not (folder / _WORK).is_dir() and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise FileExistsError(f"The output {folder} holds other files. Name a new folder.")
    if any(folder.glob("[!.]*")) and not (folder / _WORK / _STATE).exists():
        raise FileExistsError(f"The output {folder} is not from this command. Name a new folder.")
    require_writable(folder / _WORK, "OUTPUT")
    stack.enter_context(
        file_lock(folder / _WORK / "lock", RuntimeError(f"Another job is training into {folder}."), False)
    )


def _limit_length(model: Any, tokens: int) -> None:
    most = getattr(getattr(model[0], "config", None), "max_position_embeddings", math.inf)
    padding = getattr(getattr(getattr(model[0], "model", None), "embeddings", None), "padding_idx", None)
    most -= 0 if padding is None else padding + 1  # RoBERTa's positions begin after it
    if checked_count("max_seq_length", tokens, least=3) > most:
        raise ValueError(f"max_seq_length is {tokens}, but the model has {most} positions.")
    model.max_seq_length = tokens


def _state(folder: Path, settings: dict[str, Any], overwrite: bool) -> dict[str, Any]:
    """Return what an earlier run with these settings has found."""
    work = Folder(folder / _WORK)
    if (state := work.read_json(_STATE)) is not None:
        if state["version"] > VERSION:
            raise ValueError(f"{folder} has format {state['version']}. Upgrade sentence-transformers-accelerated.")
        if state["version"] == 1:  # which trained all weights at one rate, and goes on so
            state["settings"]["embedding_learning_rate"] = state["settings"]["learning_rate"]
        unsaid = ["embedding_learning_rate"] * (state["version"] == 1 and settings["embedding_learning_rate"] is None)
        # The size of a micro-batch changes no result, and a run that ran out of memory goes on with a smaller one.
        changed = [name for name, value in state["settings"].items() if settings.get(name) != value]
        if not (changed := [name for name in changed if name not in ("mini_batch_size", *unsaid)]):
            return state if (folder / "modules.json").exists() else {key: state[key] for key in state if key != "after"}
        if not overwrite and "before" in state:
            raise ValueError(
                f"{folder} holds a run with another {', '.join(changed)}. Name a new folder, or replace that run with "
                "--overwrite."
            )
        stale = ["checkpoints", *(["mined"] if {"model", "max_seq_length"} & {*changed} else [])]
        work.write_json(_STATE, {key: value for key, value in state.items() if key not in ("before", "after")})
        written = (path for path in folder.iterdir() if path.name in state.get("written", ()))
        for path in (*written, *(folder / _WORK / name for name in stale)):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    work.write_json(_STATE, state := {"format": FORMAT, "version": VERSION, "settings": settings})
    return state


def _write_pairs(work: Folder, pairs: Iterable[Pair]) -> None:
    rest = iter(pairs)
    with work.writing("pairs.arrow") as file, pa.ipc.new_stream(file, _PAIRS) as stream:
        while some := list(islice(rest, 4096)):
            stream.write(pa.table(list(map(list, zip(*some))), schema=_PAIRS))
