"""One run of `st-accelerated train`: score, mine, train and score again. Each stage is kept for a later run."""

from __future__ import annotations

import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate import Accelerator
from datasets import Dataset
from sentence_transformers import CrossEncoder, SentenceTransformer

from ..corpus.job import on_ranks, workers
from ..curves import draw_curves
from ..digests import digest_items
from ..distributed import launcher
from ..distributed.process_group import ProcessGroup
from ..jobs.arrow_files import refuse_inputs_in
from ..jobs.loading import load_model
from ..jobs.progress import alone
from ..mining.job import describe_models
from ..mining.teacher import described
from ..readers.options import DEFAULT_OPTIONS, ReadOptions
from ..readers.pairs.columns import NamedColumns
from ..readers.pairs.inputs import Pair, Pairs
from ..readers.pairs.passages import Passages
from ..readers.pairs.reading import Files
from ..storage.folder import Location
from ..utils.checks import checked_count
from ..utils.errors import CannotResumeError
from ..utils.fingerprint import lasting_digest
from ..utils.logging import logger
from . import earlier_formats as earlier
from .folder import CURVES, RunFolder, State
from .leaks import CleanPassages, EvaluationQueries, TrainingPairs, without_own_positive
from .recipe import Recipe
from .resume import RunSettings
from .retrieval import Task, beir, held_out, standard_error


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
        if 0 < abs(after - before) < noise:
            verdict += f" With {len(self.before):,} queries, a change this small may be chance."
        return f"nDCG@10 before: {before:.4f}, after: {after:.4f} ({after - before:+.4f}). {verdict}"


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
    columns: NamedColumns | None = None,
    reading: ReadOptions = DEFAULT_OPTIONS,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    show_progress_bar: bool = False,
    say: Callable[[str], object] = print,
) -> Outcome:
    """Train on the pairs in `data`, and save the model in `output`. The same call resumes."""
    with ExitStack() as stack:
        group, ranks = stack.enter_context(on_ranks(None))
        accelerator: Accelerator = stack.enter_context(launcher.accelerator_or_default(ranks))
        folder = RunFolder(output)
        if teacher is not None and not recipe.num_negatives:
            raise ValueError("A teacher scores the mined negatives, so --num-negatives cannot be 0.")
        if corpus is not None and not recipe.num_negatives:
            say("Left out: --corpus, which is only searched for negatives, and --num-negatives is 0.")
        run = _Run(folder, recipe, evaluation, group, ranks, accelerator, trust_remote_code, show_progress_bar, say)

        def open_inputs() -> None:
            corpora = corpus if isinstance(corpus, Files) else [corpus]
            refuse_inputs_in([folder.path], [model, teacher, evaluation, data, *corpora])
            folder.check()
            run.pairs = Pairs(data, reading, columns, [str(folder.path)])
            run.passages = Passages(corpus, reading, list(corpus_columns or ()), [str(folder.path)])

        alone(group, open_inputs)  # the other ranks get their texts from the main process
        run.load_models(model, teacher, max_seq_length)
        alone(group, partial(folder.claim, stack))
        run.task = alone(group, run.choose_task)
        run.state = alone(group, partial(run.begin, max_seq_length, overwrite))
        return run.finish()


@dataclass
class _Run:
    folder: RunFolder
    recipe: Recipe
    evaluation: Location | None
    group: ProcessGroup
    ranks: Accelerator | None  # under a launcher
    accelerator: Accelerator
    trust_remote_code: bool
    show: bool
    say: Callable[[str], object]

    def __post_init__(self) -> None:
        self.pairs: Pairs  # only on the main process, like the next two
        self.passages: Passages
        self.corpus: CleanPassages | None = None
        self.task: Task
        self.state: State
        self.notes: list[str] = []
        self.training_pairs = TrainingPairs(self.folder.pairs)

    def load_models(self, model: Any, teacher: Any, max_seq_length: int | None) -> None:
        self.model = load_model(model, self.trust_remote_code, device="cpu")
        self.recipe.check(self.model)
        if max_seq_length is not None:
            _limit_length(self.model, max_seq_length)
        self.stored_weights = lasting_digest(self.model)
        self.was_half_precision = _widen(self.model)
        self.teacher = None
        if teacher is not None:
            teacher = load_model(teacher, self.trust_remote_code, CrossEncoder, device="cpu")
            self.teacher = self.recipe.prepared(teacher, max_seq_length)
            described(self.teacher)  # which checks it

    def choose_task(self) -> Task:
        if self.evaluation is not None:
            return beir(Path(self.evaluation).expanduser())
        return held_out(partial(self.pairs.read, with_negatives=True)).stored_in(self.folder.held_out)

    def begin(self, max_seq_length: int | None, overwrite: bool) -> State:
        """Compare the settings with those of the folder's run, and write the pairs to train on."""
        values = asdict(self.recipe) | {"max_seq_length": max_seq_length, "evaluation": self.task.digest()}
        values |= {"query ids": self.task.ids_digest(), "corpus": digest_items(self.passages)}
        values["data"] = digest_items(self.pairs.read(with_negatives=True))
        models = self.model, self.stored_weights, self.was_half_precision, self.teacher
        settings = RunSettings(values, *models, self.task, self.pairs, self.trust_remote_code)
        state, replaced = settings.choose_state(self.folder, overwrite)
        self.notes = describe_models(self.model, self.teacher, state["prompts"])
        if self.was_half_precision and "earlier" in state:
            self.notes.append("An earlier release trained this run in half precision. --overwrite trains it in fp32.")
        elif self.was_half_precision:
            self.notes.append("The model is stored in half precision. It is scored, trained and saved in fp32.")
        if "after" not in state and "earlier" not in state:
            self._write_training_pairs(state)
            if replaced is not None:
                self.folder.remove_run(replaced)
            self.folder.write_state(state)
        return state

    def _write_training_pairs(self, state: State) -> None:
        queries = EvaluationQueries(self.task, self.model, state["prompts"])
        counts = Counter[str]()

        def pairs() -> Iterator[Pair]:
            for pair in queries.clean(self.pairs.read(with_negatives=True), counts):
                yield pair if self.recipe.num_negatives else without_own_positive(pair, counts)
            if not counts["kept"]:
                advice = "Give other pairs, or a higher --max-seq-length if the queries begin alike."
                raise ValueError(f"No pair is left to train on. {self._describe_leaks(counts)} {advice}")

        self.training_pairs.write(pairs())
        self.corpus = CleanPassages(self.passages, queries)
        self.notes = [*self.pairs.notes(), *self.passages.notes(), *self.notes]
        self.notes.append(f"Training on {counts['kept']:,} pairs. {self._describe_leaks(counts)}")
        if counts["positive negatives"]:
            self.notes.append(
                f"Dropped {counts['positive negatives']:,} given negatives that are a positive or the query."
            )

    def _describe_leaks(self, counts: Counter[str]) -> str:
        if self.evaluation is None:
            text = (
                f"Held out {counts['asked']:,} pairs, and left out {counts['disguised']:,} more that have a held-out "
            )
            text += "query in another form or as their positive."
        else:
            text = f"Left out {counts['asked'] + counts['disguised']:,} pairs that have a query of --eval."
        if counts["negatives"]:
            text += f" Left out {counts['negatives']:,} negatives that are such a query."
        return text

    def finish(self) -> Outcome:
        state, began = self.state, self.state.get("earlier", {})
        if began.get("version") == 1 and self.recipe.embedding_learning_rate is None:
            self.say("An earlier release began this run, so it keeps one learning rate for all weights.")
        if began.get("gave_away"):
            self.task = self.task.without(began["gave_away"])
            self.say(
                f"An earlier release trained this run on {len(began['gave_away']):,} evaluation queries, so only the "
                f"other {len(self.task.queries):,} are scored. With --overwrite it is trained anew without them."
            )
        if "after" not in state:
            for note in self.notes if self.group.is_main else ():
                self.say(note)
            source = "held-out queries" if self.evaluation is None else f"queries of {os.fspath(self.evaluation)}"
            before = fmean(self._score("before", self.model))
            self.say(f"nDCG@10 before training, on {len(self.task.queries):,} {source}: {before:.4f}")
            if began.get("trained"):
                trained = load_model(self.folder.path, self.trust_remote_code, device="cpu")
                _widen(trained)
            else:
                trained = self._train(self._rows())
            self._score("after", trained)
        return Outcome(state["before"], state["after"])

    def _score(self, stage: str, model: SentenceTransformer) -> list[float]:
        state = self.state
        if stage not in state:
            self._require_shared(self.folder.work / "run.json")
            with workers(model, None, None, "torch", self.ranks) as pool:
                options = {"accelerator": self.ranks, "show_progress_bar": False}
                state[stage] = self.task.scores(model, pool, state["prompts"], **options)
            self.group.broadcast_object(partial(self.folder.write_state, state))
        return state[stage]

    def _require_shared(self, path: Path) -> None:
        if not path.exists():
            raise RuntimeError(f"The ranks must share the folder {self.folder.path}.")

    def _rows(self) -> Dataset:
        if "earlier" in self.state:
            path = alone(self.group, partial(earlier.rows_file, self.folder, bool(self.recipe.num_negatives)))
            return Dataset.from_file(str(path))
        if not self.recipe.num_negatives:
            return Dataset.from_file(str(self.training_pairs.path)).select_columns(list(Pair._fields))
        prompts = self.state["prompts"]
        options: dict[str, Any] = {"query_prompt": prompts["query"], "corpus_prompt": prompts["document"]}
        options |= {"output": self.folder.work / "mined", "overwrite": True, "say": lambda _: None}
        options |= {"accelerator": self.ranks, "show_progress_bar": self.show}
        rows = self.recipe.mine(self.model, self.training_pairs, self.teacher, self.corpus, **options)
        if self.corpus is not None and self.corpus.left_out:
            self.say(f"Left out {self.corpus.left_out:,} passages of the corpus that are an evaluation query.")
        self.say(f"Mined {rows.report}")
        if self.teacher is not None:
            self.teacher.cpu()
        return rows

    def _train(self, rows: Dataset) -> SentenceTransformer:
        folder, state = self.folder, self.state
        recipe = replace(self.recipe, embedding_learning_rate=state["settings"]["embedding_learning_rate"])
        options: dict[str, Any] = {"output_path": folder.draft, "show_progress_bar": self.show}
        options |= {"checkpoint_path": folder.checkpoints, "checkpoint_save_total_limit": 2}
        options["checkpoint_save_steps"] = min(500, max(10, recipe.steps(len(rows)) // 10))
        options["resume_from_checkpoint"] = self.group.broadcast_object(folder.newest_checkpoint) is not None
        options |= {"prompts": state["prompts"], "by_cosine": "earlier" in state}
        with _in_the_commands_words(folder):
            recipe.fit(self.model, rows, self.teacher is not None, self.accelerator, **options)

        def publish() -> tuple[list[str], list[str]]:
            draw_curves(folder.draft, folder.draft / CURVES)
            return folder.publish(state), state["files"]

        taken, state["files"] = alone(self.group, publish)
        for name in taken:
            self.say(f"{folder.path / name} is not from this run, and stays. The run's own is in {folder.draft}.")
        return self.model


@contextmanager
def _in_the_commands_words(folder: RunFolder) -> Iterator[None]:
    """Replace the advice of `fit` about its arguments, which the command's user never sees."""

    def reword(record: logging.LogRecord) -> bool:
        step = getattr(record, "stopped_after_step", None)
        if step is not None:
            record.msg = f"Stopped after step {step}. Run the same command to resume."
        return True

    logger.addFilter(reword)
    try:
        yield
    except CannotResumeError as error:
        cause = str(error).partition(". ")[0]
        raise ValueError(f"{cause}. Delete {folder.checkpoints} to train from the start.") from error
    finally:
        logger.removeFilter(reword)


def _widen(model: SentenceTransformer) -> bool:
    """Convert a model in half precision to fp32, as training would, so that both of its scores are of one kind."""
    half = [each for each in model.parameters() if each.dtype in (torch.float16, torch.bfloat16)]
    if not half or not all(each.requires_grad for each in half):
        return False
    model.float()
    return True


def _limit_length(model: Any, tokens: int) -> None:
    most = getattr(getattr(model[0], "config", None), "max_position_embeddings", math.inf)
    padding = getattr(getattr(getattr(model[0], "model", None), "embeddings", None), "padding_idx", None)
    most -= 0 if padding is None else padding + 1  # RoBERTa's positions begin after it
    if checked_count("max_seq_length", tokens, least=3) > most:
        raise ValueError(f"--max-seq-length is {tokens}, but the model has {most} positions.")
    model.max_seq_length = tokens
