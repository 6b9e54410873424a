"""The stages of one call of `fine_tune`: score, mine, train, select, score again and publish."""

from __future__ import annotations

import gc
import shutil
import time
from contextlib import nullcontext
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

import numpy as np
from accelerate import Accelerator
from sentence_transformers.base.model import BaseModel
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from ..curves import draw_curves, read_curves
from ..distributed import launcher
from ..jobs.context import open_job
from ..jobs.options import JobOptions
from ..training.fit.metrics import METRICS
from ..utils.io import flush_tree, write_json
from ..utils.stored_format import Content
from .budget import estimate_saving_seconds
from .models import convert_half_to_fp32, load_saved_weights
from .options import FineTuningOptions
from .preparation import Run, RunPreparation
from .result import FineTuningResult
from .run.folder import CARD, CURVES, REPORT
from .run.report import build_card, build_report
from .selection.blending import WeightBlender
from .selection.decision import FEWEST_TO_VALIDATE, Choice, is_clearly_worse, suspect_few_pairs
from .selection.reported_scores import DenseScorer, GradedScorer, ReportedScorer, RerankerScorer, SizeScores
from .selection.selector import Selector
from .selection.validation import DenseValidation, GradedValidation, RerankerValidation, Validation
from .tracking import list_log_files, tracking
from .training.lora import adapting_with_lora
from .training.stage import TrainingStage

_USUAL_MEASUREMENTS = 3  # after the last step: of its weights, and of blends until one is worse
_LEAST_TRAINING_SECONDS = 1e-3  # which gives one step


def run_job(options: FineTuningOptions) -> FineTuningResult:
    """Fine-tune on the launcher's ranks, or else in this process."""
    job_options = JobOptions(trust_remote_code=options.trust_remote_code, show_progress_bar=options.show_progress_bar)
    with open_job(job_options) as context, launcher.accelerator_or_default(context.accelerator) as accelerator:
        unset_hf_deepspeed_config()  # or ZeRO 3 would shard each model as it is loaded, and none could be scored
        run = RunPreparation(context, options, launcher.device_of(accelerator)).prepare()
        if run.state.after is None:
            FineTuningJob(run, accelerator).run()
        elif isinstance(options.model, BaseModel):
            load_saved_weights(options.model, options.output, options.trust_remote_code)
        if run.state.choice is not None:  # also after a kill at the very end
            gc.collect()  # Windows cannot delete a file that a `Dataset` still maps
            context.group.sync()
            context.run_on_main(run.folder.remove_work)
        return read_result(run)


def read_result(run: Run) -> FineTuningResult:
    state = run.state
    assert state.before is not None and state.after is not None
    by_size = {}
    for size, before in state.before_by_size.items():
        by_size[int(size)] = FineTuningResult(before, state.after_by_size[size], state.metric)
    return FineTuningResult(state.before, state.after, state.metric, by_size, state.choice)


class FineTuningJob:
    """Runs the stages that an unfinished run has left, on one rank."""

    def __init__(self, run: Run, accelerator: Accelerator) -> None:
        self._run = run
        self._accelerator = accelerator
        self._model = run.models.model
        self._state = run.state
        self._own_prompts = dict(self._model.prompts)
        self._scorer = self._choose_scorer()
        self._validation: Validation | None = None  # on the main process alone
        self._stage: TrainingStage | None = None

    def run(self) -> None:
        run = self._run
        before = self._score_start()
        if self._state.earlier is not None and self._state.earlier.trained:
            self._score_earlier_model()
            return
        validation_size = run.context.run_on_main(self._open_validation)
        if run.recipe.select == "best" and validation_size < FEWEST_TO_VALIDATE:
            self._finish(Choice(0.0, 0, 0, self._suspect_without_training(validation_size)), before)
            return

        self._stage = TrainingStage(run, self._accelerator)
        rank = run.recipe.lora
        with nullcontext() if rank is None else adapting_with_lora(self._model, rank, run.recipe.seed):
            if run.recipe.select == "best":
                choice, after = self._train_and_select(before)
            else:
                last_step = self._train(seconds_to_select=0)
                choice, after = Choice(1.0, last_step, last_step), self._scorer.score(self._model)
        self._finish(choice, after)

    def _choose_scorer(self) -> ReportedScorer:
        run = self._run
        assert run.test_set is not None
        if run.graded_test_pairs:
            return GradedScorer(run.context, GradedValidation(run.graded_test_pairs, run.state.prompts, run.sizes))
        search = DenseScorer(run.context, run.test_set, run.retriever_prompts, run.sizes)
        return RerankerScorer(search, run.models.retriever) if run.models.is_reranker else search

    def _score_start(self) -> SizeScores:
        run = self._run
        state = self._state
        if state.before is None:
            began = time.monotonic()
            state.before, *smaller = self._scorer.score(self._model)
            state.before_by_size = dict(zip(map(str, run.sizes[1:]), smaller))
            state.scoring_seconds = time.monotonic() - began
            run.save_state()
        if run.is_test_held_out:
            source = "held-out pairs" if run.graded_test_pairs else "held-out queries"
        else:
            source = "queries of the test set"
        run.say(f"{state.metric} before training, on {len(state.before):,} {source}: {fmean(state.before):.4f}")
        return [state.before, *state.before_by_size.values()]

    def _score_earlier_model(self) -> None:
        """Give true scores to a run that format 1 or 2 has finished. Its files stay as they are."""
        model = self._run.context.load_model(self._run.folder.path)
        convert_half_to_fp32(model)
        (self._state.after,) = self._scorer.score(model)
        load_saved_weights(self._model, self._run.folder.path, self._run.options.trust_remote_code)
        self._run.save_state()

    def _open_validation(self) -> int:
        """Return how many validation queries or graded pairs there are."""
        run = self._run
        if run.splitter is None or not run.splitter.validation_pairs:
            return 0
        pairs = run.splitter.validation_pairs
        if run.is_graded:
            self._validation = GradedValidation(pairs, run.state.prompts, run.sizes)
        elif run.models.is_reranker:
            retriever = run.models.retriever
            assert retriever is not None
            retriever.to(launcher.device_of(self._accelerator))
            self._validation = RerankerValidation(pairs, retriever, run.retriever_prompts)
        else:
            limits_sharpness = not run.state.has_earlier_recipe  # whose stored scores were taken without a limit
            self._validation = DenseValidation(pairs, run.state.prompts, run.sizes, limits_sharpness)
        return self._validation.size

    def _suspect_without_training(self, validation_size: int) -> str:
        def count_queries() -> int:
            assert self._run.splitter is not None
            return len({pair.query for pair in self._run.splitter.validation_pairs})

        if self._run.context.run_on_main(count_queries) < 2 * FEWEST_TO_VALIDATE:
            return suspect_few_pairs(validation_size)
        return (
            "Hardly any validation query can be ranked. The pairs may be mismatched, all have the same positive, or "
            "have their query as their positive. Check which columns are read."
        )

    def _train_and_select(self, before: SizeScores) -> tuple[Choice, SizeScores]:
        """Leave the model with the weights that validation chooses, unless the test shows them to be worse."""
        run = self._run
        assert self._stage is not None
        settings = self._stage.settings
        selector = Selector(run.context, self._model, self._validation)
        blender = WeightBlender(self._model, has_new_adapter=run.recipe.lora is not None)
        last_step = self._train(
            seconds_to_select=_USUAL_MEASUREMENTS * selector.seconds_a_measurement,
            evaluator=selector.evaluate,
            evaluation_steps=settings.validation_steps,
            early_stopping_patience=settings.patience,
            save_best_model=False,
        )
        gains = run.context.run_on_main(lambda: read_curves(run.folder.trained)["evaluator/score"])
        was_cut_short = run.recipe.max_minutes is not None and last_step < settings.steps_per_epoch
        choice = selector.choose(blender, gains, was_cut_short)
        if choice.kept_start:
            return choice, before

        after = self._scorer.score(self._model)
        if not is_clearly_worse(np.mean(before, axis=0), np.mean(after, axis=0)):
            return choice, after
        blender.apply(0.0)
        suspicion = (
            f"The trained model gained on validation, but fell to {np.mean(after):.4f} from {np.mean(before):.4f} on "
            "the test. The pairs may teach another task than the test's."
        )
        return replace(choice, share=0.0, suspicion=suspicion), before

    def _train(self, seconds_to_select: float, **options: Any) -> int:
        """Train within the time that the later stages leave, and return the last step."""
        run = self._run
        state = self._state
        assert self._stage is not None
        seconds = run.seconds_left()
        is_trained = state.last_step is not None and run.context.run_on_main(run.folder.list_checkpoints)
        if is_trained:  # `fit` then only loads its last checkpoint
            options["max_steps"] = state.last_step
        elif seconds is not None:
            saving_seconds = estimate_saving_seconds(self._model, run.recipe)
            seconds -= seconds_to_select + state.scoring_seconds + saving_seconds
            options["max_minutes"] = max(seconds, _LEAST_TRAINING_SECONDS) / 60
        with tracking(self._accelerator, run.options.report_to, run.folder.tracker_logs, self._describe_settings()):
            self._stage.train(**options)
        state.last_step = run.context.run_on_main(lambda: max(read_curves(run.folder.trained)["train/lr"]))
        run.save_state()
        return state.last_step

    def _finish(self, choice: Choice, after: SizeScores) -> None:
        """Publish the model with its report. The run counts as finished only once all its files are in place."""
        run = self._run
        if choice.kept_start:
            choice = self._restore_prompts(choice)
        finished = replace(self._state, choice=choice, after=after[0])
        finished.after_by_size = dict(zip(self._state.before_by_size, after[1:]))
        taken_names = run.context.run_on_main(lambda: self._publish(read_result(replace(run, state=finished))))
        for name in taken_names:
            run.say(
                f"{run.folder.path / name} is not from this run, and stays. The run's own is in {run.folder.draft}."
            )
        self._state.choice = choice
        self._state.after = finished.after
        self._state.after_by_size = finished.after_by_size
        run.save_state()

    def _restore_prompts(self, choice: Choice) -> Choice:
        """Leave the starting model no prompts but its own and the user's, and say if it differs by those."""
        options = self._run.options
        prompts = options.recipe.given_prompts
        self._model.prompts = {**self._own_prompts, **prompts}
        if not prompts and options.max_seq_length is None:
            return choice
        note = "The output has the prompts and the length that you gave, with which both scores were taken."
        return replace(choice, suspicion=f"{choice.suspicion} {note}")

    def _publish(self, result: FineTuningResult) -> list[str]:
        folder = self._run.folder
        draft = folder.draft
        shutil.rmtree(draft, ignore_errors=True)
        self._model.save(str(draft), create_model_card=False)
        if self._stage is not None:
            shutil.copyfile(folder.trained / METRICS, draft / METRICS)
            draw_curves(draft, draft / CURVES)
        report = build_report(result, self._run.is_test_held_out, self._count_rows(), self._describe_settings())
        write_json(draft / REPORT, report)
        (draft / CARD).write_text(build_card(self._model, result, report), encoding="utf-8")
        flush_tree(draft)
        self._state.files += list_log_files(folder.tracker_logs, folder.path)
        return folder.publish_model(self._state)

    def _count_rows(self) -> Content:
        splitter = self._run.splitter
        if splitter is None:  # an earlier release has prepared the rows
            assert self._stage is not None
            return {"training": len(self._stage.rows)}
        counts = splitter.inputs.pairs.counts()
        mining = self._state.mining or {}
        dropped = {**+counts.dropped, **mining.get("dropped", {})}
        if self._stage is not None and self._stage.pairs_without_negatives:
            dropped["pairs without a negative"] = self._stage.pairs_without_negatives
        return {"read": counts.rows, "pairs": counts.pairs, **splitter.counts, "dropped": dropped}

    def _describe_settings(self) -> Content:
        """Return the recipe, with the values that were chosen for what it left open."""
        settings = {**asdict(self._run.recipe), "max_seq_length": self._model.max_seq_length}
        if not isinstance(settings["max_seq_length"], int):  # a static model's is infinite
            settings["max_seq_length"] = None
        settings.update(query_prompt=self._state.prompts["query"], document_prompt=self._state.prompts["document"])
        if self._stage is not None:
            chosen = asdict(self._stage.settings)
            teacher = chosen.pop("teacher")
            settings.update(chosen, num_negatives=self._run.num_negatives, **(teacher._asdict() if teacher else {}))
        return settings
