"""The training stage of a run: its rows, its loss, and `fit` with checkpoints."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from accelerate import Accelerator
from datasets import Dataset

from ...distributed import launcher
from ...mining.rows import MiningReport
from ...retrieval.similarity import Similarity
from ...utils.errors import CannotResumeError
from ...utils.logging import logger
from ...utils.stored_format import Content
from ..budget import is_worth_checkpoints
from ..data.training_data import TrainingPairs, tidy_pairs
from ..preparation import Run
from ..run import earlier_formats
from ..run.folder import RunFolder
from ..run.state import FIRST_WITH_RECORDS
from ..selection.selector import run_with_all_ranks
from .batches import Neighbours, order_rows
from .defaults import choose_settings
from .fit_call import Lesson, train_model
from .lessons import build_dense_loss, build_reranker_loss, write_graded_pairs, write_labelled_pairs
from .negatives import NegativeMiner, write_rows
from .scale import ScoreScale

_STEPS_BETWEEN_CHECKPOINTS = (30, 500)  # the fewest and the most
_KEPT_CHECKPOINTS = 2


class TrainingStage:
    """Mines and writes the rows when it is made, unless an earlier call has. All ranks use it together."""

    def __init__(self, run: Run, accelerator: Accelerator) -> None:
        self._run = run
        self._accelerator = accelerator
        self._model = run.models.model
        self.pairs_without_negatives = 0  # which a reranker is not trained on
        has_teacher = run.models.teacher is not None
        rows = self._restore_earlier_rows() if run.state.earlier is not None else self._build_rows()
        learns_scores = (has_teacher or run.has_teacher_scores) and not run.models.is_reranker
        scale = None if run.models.is_reranker else run.state.scale
        self.settings = choose_settings(run.recipe, self._model, rows, scale, learns_scores, run.state.epochs_in_time)
        if run.state.has_earlier_recipe:
            self.settings = earlier_formats.keep_schedule(self.settings, run.recipe, scale)
        # A checkpoint of an earlier release knows its rows with their scores.
        keeps_scores = self.settings.teacher is not None or run.state.earlier is not None
        unused = {"untitled"} if keeps_scores else {"untitled", "scores"}
        self.rows = rows.select_columns([name for name in rows.column_names if name not in unused])

    def _measure_scale(self, rows: Dataset) -> None:
        run = self._run
        retriever = run.models.retriever
        if run.state.scale is None and retriever is not None:
            measure = partial(ScoreScale.measure, retriever, rows, run.retriever_prompts)
            run.state.scale = run_with_all_ranks(run.context, retriever, measure)

    def _restore_earlier_rows(self) -> Dataset:
        run = self._run
        path = run.context.run_on_main(partial(earlier_formats.restore_rows, run.folder, run.num_negatives != 0))
        rows = Dataset.from_file(str(path))
        self._measure_scale(rows)
        return rows

    def _build_rows(self) -> Dataset:
        run = self._run
        folder = run.folder
        has_rows = run.context.group.broadcast_object(self._has_stored_rows)
        if not has_rows:
            self._measure_scale(Dataset.from_file(str(folder.pairs)))
            if run.num_negatives == 0:
                run.state.mining = run.context.run_on_main(self._write_unmined_rows)
            else:
                run.state.mining = self._mine().as_dict()
            run.save_state()
        if run.is_graded:
            run.context.run_on_main(partial(write_graded_pairs, folder.rows, folder.labelled_rows))
        elif run.models.is_reranker:
            write = partial(write_labelled_pairs, folder.rows, folder.labelled_rows, run.recipe.negatives_per_row)
            self.pairs_without_negatives = run.context.run_on_main(write)
            if self.pairs_without_negatives:
                run.say(f"Left out {self.pairs_without_negatives:,} pairs that have no negative.")
        else:
            return Dataset.from_file(str(folder.rows))
        return Dataset.from_file(str(folder.labelled_rows))

    def _has_stored_rows(self) -> bool:
        folder = self._run.folder
        has_neighbours = self._run.num_negatives is not None or folder.neighbours.exists()
        return self._run.state.mining is not None and folder.rows.exists() and has_neighbours

    def _write_unmined_rows(self) -> Content:
        """Write the pairs as the rows. Return the counts that stand in for those of mining."""
        folder = self._run.folder
        pairs = TrainingPairs(folder.pairs).read(with_negatives=True)
        if not self._run.state.skips_mining:
            write_rows(folder, pairs)
            return {}
        kept, dropped = tidy_pairs(pairs)
        write_rows(folder, kept)
        return {"dropped": dict(dropped)}

    def _mine(self) -> MiningReport:
        run = self._run
        assert run.state.scale is not None
        corpus = None if run.splitter is None else run.splitter.corpus
        margin = run.recipe.relative_margin
        miner = NegativeMiner(
            run.folder, run.models, run.retriever_prompts, run.num_negatives, margin, run.state.scale.baseline
        )
        report = miner.run(run.context, corpus)
        if corpus is not None and corpus.left_out:
            run.say(f"Left out {corpus.left_out:,} passages of the corpus that are a held-out query.")
        found = report.queries - report.short_queries
        run.say(f"Mined hard negatives for {found:,} of {report.queries:,} queries.")
        for helper in (run.models.teacher, run.models.retriever):
            if helper is not None and helper is not self._model:
                helper.cpu()
        self._model.to(launcher.device_of(self._accelerator))
        return report

    def train(self, **options: Any) -> None:
        """Train the model, or go on from its last checkpoint. `options` go to `fit`."""
        run = self._run
        folder = run.folder
        checkpoints = run.context.group.broadcast_object(folder.list_checkpoints)
        if checkpoints or is_worth_checkpoints(run.recipe):
            fewest, most = _STEPS_BETWEEN_CHECKPOINTS
            options.update(
                checkpoint_path=folder.checkpoints,
                checkpoint_save_steps=min(max(self.settings.steps_per_epoch // 10, fewest), most),
                checkpoint_save_total_limit=_KEPT_CHECKPOINTS,
                resume_from_checkpoint=len(checkpoints) > 0,
            )
        options.update(output_path=folder.trained, show_progress_bar=run.context.shows_progress)
        with _rewording_advice_of_fit(folder):
            train_model(run.recipe, self.settings, self._model, self._build_lesson(), self._accelerator, **options)

    def _build_lesson(self) -> Lesson:
        run = self._run
        state = run.state
        if run.models.is_reranker:
            return Lesson(self.rows, build_reranker_loss(self._model, self.rows, run.is_graded), state.prompts)
        assert state.scale is not None
        began_by_cosine = state.earlier is not None and state.earlier.version < FIRST_WITH_RECORDS
        by_cosine = began_by_cosine or Similarity(self._model).ignores_length
        typical_length = None if by_cosine else state.scale.typical_length
        loss = build_dense_loss(run.recipe, self.settings, self._model, run.is_graded, typical_length)
        order = run.context.run_on_main(self._order_rows) if run.num_negatives is None else None
        return Lesson(self.rows, loss, state.prompts, order)

    def _order_rows(self) -> np.ndarray:
        neighbours = Neighbours.load(self._run.folder.neighbours)
        return order_rows(neighbours, math.ceil(self.settings.epochs), self._run.recipe.seed)


@contextmanager
def _rewording_advice_of_fit(folder: RunFolder) -> Iterator[None]:
    """Replace the advice of `fit` about its own arguments, which the user of `fine_tune` does not have."""
    logger.addFilter(_reword_stop_message)
    try:
        yield
    except CannotResumeError as error:
        cause, _, _ = str(error).partition(". ")
        raise ValueError(f"{cause}. Delete {folder.checkpoints} to train from the start.") from error
    except FloatingPointError as error:
        cause, _, _ = str(error).partition(". ")
        raise FloatingPointError(f"{cause}. Run it again with a lower `learning_rate` and `overwrite`.") from error
    finally:
        logger.removeFilter(_reword_stop_message)


def _reword_stop_message(record: logging.LogRecord) -> bool:
    step = getattr(record, "stopped_after_step", None)
    if step is not None:
        record.msg = f"Stopped after step {step}. Run the same command to resume."
    return True
