"""What comes before the first score: opening the inputs, loading the models, and planning the run in its folder."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import torch

from ..jobs.context import JobContext
from ..jobs.input_checks import refuse_inputs_in
from ..jobs.loading import describe_model
from ..mining.job import describe_models
from ..readers.pairs.input_shards import FilePaths
from ..readers.pairs.pair_reader import Pair
from ..retrieval.retrieval_set import RetrievalSet
from .budget import Costs, Shares, Speed, choose_shares, estimate_saving_seconds
from .data.holding_out import read_pairs_of, shrink_held_out
from .data.inputs import RunInputs, open_inputs
from .data.splitting import DataSplitter
from .models import RunModels, list_smaller_sizes, load_run_models
from .options import FineTuningOptions
from .recipe import Recipe
from .run import earlier_formats
from .run.folder import RunFolder
from .run.resume import RunPlanner, is_earlier_run
from .run.state import RunState
from .selection.reported_scores import RERANKED_PASSAGES
from .training.defaults import choose_num_negatives

_MOST_TEST_PAIRS_A_QUERY = 20
# In forward passes over the same texts.
_COST_OF_TRAINING = 3.0
_COST_OF_VALIDATION = 0.5


@dataclass(frozen=True)
class Run:
    """A run as every rank knows it, once it is prepared."""

    context: JobContext
    options: FineTuningOptions
    recipe: Recipe  # the one that was given, or what that stood for when an earlier release began the run
    folder: RunFolder
    models: RunModels
    state: RunState
    test_set: RetrievalSet | None  # a finished run has none
    graded_test_pairs: list[Pair]
    is_test_held_out: bool
    is_graded: bool
    has_teacher_scores: bool  # in the data
    splitter: DataSplitter | None  # on the main process of a run that has yet to train

    @property
    def sizes(self) -> list[int | None]:
        """The numbers of dimensions that are scored. None stands for all."""
        return [None, *list_smaller_sizes(self.recipe, self.models.model)]

    def say(self, line: str) -> None:
        if self.context.group.is_main:
            self.options.say(line)

    def save_state(self) -> None:
        self.context.group.broadcast_object(partial(self.folder.write_run, self.state))

    def seconds_left(self) -> float | None:
        return _count_seconds_left(self.options)


def _count_seconds_left(options: FineTuningOptions) -> float | None:
    minutes = options.recipe.max_minutes
    return None if minutes is None else options.started_at + 60 * minutes - time.time()


class RunPreparation:
    """Prepares a run on one rank. The main process reads the input and writes the work folder."""

    _models: RunModels
    _inputs: RunInputs  # on the main process alone, like `_splitter` and `_notes`

    def __init__(self, context: JobContext, options: FineTuningOptions, device: torch.device) -> None:
        self._context = context
        self._options = options
        self._device = device
        self._folder = RunFolder(options.output)
        self._splitter: DataSplitter | None = None
        self._notes: list[str] = []

    def prepare(self) -> Run:
        context = self._context
        options = self._options
        is_graded, has_teacher_scores, is_test_held_out = context.run_on_main(self._open_inputs)
        self._models = load_run_models(context, options, is_graded, searches=not (is_graded and is_test_held_out))
        self._check_teacher_scores(has_teacher_scores)
        self._models.model.to(self._device)
        state, test_set, graded_test_pairs = context.run_on_main(self._begin_run)
        self._folder.check_is_shared()

        recipe = options.recipe
        if state.earlier is not None:
            embedding_rate = state.settings["embedding_learning_rate"]
            recipe = replace(earlier_formats.fill_defaults(recipe), embedding_learning_rate=embedding_rate)
        for note in self._notes:
            options.say(note)
        return Run(
            context=context,
            options=options,
            recipe=recipe,
            folder=self._folder,
            models=self._models,
            state=state,
            test_set=test_set,
            graded_test_pairs=graded_test_pairs,
            is_test_held_out=is_test_held_out,
            is_graded=is_graded,
            has_teacher_scores=has_teacher_scores,
            splitter=self._splitter,
        )

    def _open_inputs(self) -> tuple[bool, bool, bool]:
        """Check the output and the input files, so that a mistake shows before any model is loaded."""
        options = self._options
        corpora = options.corpus if isinstance(options.corpus, FilePaths) else [options.corpus]
        given = [options.model, options.teacher, options.retriever, options.evaluation, options.data, *corpora]
        refuse_inputs_in([self._folder.path], given)
        self._folder.check_is_ours()
        goes_on_without_scores = is_earlier_run(self._folder.read_state()) and not options.overwrite
        self._inputs = open_inputs(options, self._folder.path, with_scores=not goes_on_without_scores)
        pairs = self._inputs.pairs
        return pairs.is_graded, pairs.has_teacher_scores, self._inputs.evaluation is None

    def _check_teacher_scores(self, has_teacher_scores: bool) -> None:
        is_learnt = has_teacher_scores and self._models.teacher is None and not self._models.is_reranker
        if is_learnt and self._options.recipe.num_negatives:
            raise ValueError(
                "The data has a teacher's scores, which mined negatives would lack. Leave out `num_negatives`, name a "
                "`teacher`, or set `score_column` to ''."
            )

    def _begin_run(self) -> tuple[RunState, RetrievalSet | None, list[Pair]]:
        """Compare this run with the one in the folder, and write the texts that its stages read."""
        self._context.enter(self._folder.lock())
        test_set = self._inputs.read_test_set()
        planner = RunPlanner(self._context, self._folder, self._options, self._models, test_set, self._inputs)
        state, replaced_files = planner.plan()
        if state.after is not None:
            return state, None, []

        if state.before is None and state.earlier is None:
            state.shares = self._choose_shares(test_set)
        test_set = shrink_held_out(test_set, state.shares.test)
        if self._inputs.evaluation is None:
            test_set = test_set.store_passages(self._folder.held_out)
        graded_pairs = []
        if state.metric == "Spearman":
            graded_pairs = read_pairs_of(test_set.queries, self._inputs.pairs.read(False), _MOST_TEST_PAIRS_A_QUERY)
        if state.earlier is not None:
            return state, self._adopt_earlier_start(state, test_set), []

        self._split_data(state, test_set)
        if replaced_files is not None:
            self._folder.remove_run(replaced_files)
        self._folder.write_run(state)
        return state, test_set, graded_pairs

    @property
    def _num_negatives(self) -> int | None:
        pairs = self._inputs.pairs
        has_teacher = self._models.teacher is not None
        return choose_num_negatives(
            self._options.recipe, self._models.is_reranker, has_teacher, pairs.has_teacher_scores, pairs.is_graded
        )

    def _split_data(self, state: RunState, test_set: RetrievalSet) -> None:
        inputs = self._inputs
        mines = self._num_negatives != 0
        self._splitter = DataSplitter(inputs, self._folder, self._models.model, state.prompts, state.shares)
        self._splitter.split(test_set, validates=self._options.recipe.select == "best", checks_negatives=not mines)
        self._notes = inputs.pairs.notes()
        if mines:
            self._notes += inputs.passages.notes()
        elif self._options.corpus is not None:
            self._notes.append("Left out: `corpus`, which is only searched for negatives, and this run mines none.")
        if inputs.pairs.has_teacher_scores and (self._models.is_reranker or self._models.teacher is not None):
            reason = "a reranker learns from its labels" if self._models.is_reranker else "`teacher` gives its own"
            self._notes.append(f"Left out: the data's scores, since {reason}.")
        if mines and state.shares.corpus < 1:
            self._notes.append(f"Searching {state.shares.corpus:.0%} of the corpus, to keep within `max_minutes`.")
        self._notes += [*self._describe_models(state), *self._splitter.notes]

    def _describe_models(self, state: RunState) -> list[str]:
        models = self._models
        if not models.is_reranker:
            lines = describe_models(models.model, models.teacher, state.prompts)
        else:
            roles = {"Model": models.model, "Retriever": models.retriever, "Teacher": models.teacher}
            lines = [f"{role}: {describe_model(model)}." for role, model in roles.items() if model is not None]
        if models.was_half_precision:
            if state.earlier is None or state.earlier.version >= 3:
                lines.append("The model is stored in half precision. It is scored, trained and saved in fp32.")
            else:
                lines.append("An earlier release trained this run in half precision. `overwrite` trains it in fp32.")
        return lines

    def _adopt_earlier_start(self, state: RunState, test_set: RetrievalSet) -> RetrievalSet:
        """Say how a run that an earlier release began differs. Return the queries that it did not train on."""
        earlier = state.earlier
        assert earlier is not None
        if not earlier.trained:
            self._notes.append("An earlier release began this run, so it keeps its recipe and its last weights.")
        if earlier.version == 1 and self._options.recipe.embedding_learning_rate is None:
            self._notes.append("An earlier release began this run, so it keeps one learning rate for all weights.")
        if earlier.gave_away:
            test_set = test_set.without_queries(earlier.gave_away)
            self._notes.append(
                f"An earlier release trained this run on {len(earlier.gave_away):,} evaluation queries, so only the "
                f"other {len(test_set.queries):,} are scored. With `overwrite` it is trained anew without them."
            )
        self._notes += self._describe_models(state)
        return test_set

    def _choose_shares(self, test_set: RetrievalSet) -> Shares:
        """Measure the model's speed, and estimate from it how much of the data fits into `max_minutes`."""
        if self._options.recipe.max_minutes is None:
            return Shares()
        inputs = self._inputs
        model = self._models.model
        speed = Speed.measure(model, inputs.pairs.read(with_negatives=False), self._context.group.size)
        pair_seconds = [speed.estimate_seconds(pair[:2]) for pair in inputs.pairs.read(with_negatives=False)]
        if inputs.pairs.is_graded and inputs.evaluation is None:
            scoring = len(test_set.queries) * fmean(pair_seconds)
        else:
            scoring = speed.estimate_seconds(test_set.queries)
            scoring += speed.estimate_seconds(text for _, text in test_set.read_passages())
            if self._models.is_reranker:
                scoring += RERANKED_PASSAGES * len(test_set.queries) * fmean(pair_seconds)
        corpus = speed.estimate_seconds(inputs.passages) if self._num_negatives != 0 else 0.0
        saving = estimate_saving_seconds(model, self._options.recipe)
        costs = Costs(scoring, sum(pair_seconds) * self._count_passes(), corpus, saving)
        return choose_shares(
            _count_seconds_left(self._options) or 0, costs, len(pair_seconds), inputs.evaluation is None
        )

    def _count_passes(self) -> float:
        """Return what mining, one epoch and validation cost, in forward passes over the pairs."""
        mined = self._num_negatives
        passes = _COST_OF_VALIDATION if mined == 0 else 1 + _COST_OF_VALIDATION
        if self._models.teacher is not None and mined:
            passes += 1 + mined
        trained_negatives = mined or 0
        if not self._models.is_reranker:
            trained_negatives = min(trained_negatives, self._options.recipe.negatives_per_row or trained_negatives)
        return passes + _COST_OF_TRAINING * (1 + trained_negatives)
