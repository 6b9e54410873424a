"""What comes before the first score: opening the inputs, loading the models, and planning the run in its folder."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from functools import partial

import torch

from ..jobs.context import JobContext
from ..jobs.input_checks import refuse_inputs_in
from ..jobs.loading import describe_model
from ..mining.job import describe_models
from ..readers.pairs.input_shards import FilePaths
from ..readers.pairs.pair_reader import Pair
from ..retrieval.retrieval_set import RetrievalSet
from .data.holding_out import read_pairs_of, shrink_held_out
from .data.inputs import RunInputs, open_inputs
from .data.splitting import DataSplitter
from .models import RunModels, choose_prompts, list_smaller_sizes, load_run_models
from .options import FineTuningOptions
from .planning import WorkPlanner
from .recipe import Recipe
from .run import earlier_formats
from .run.folder import RunFolder
from .run.resume import RunPlanner, is_earlier_run
from .run.state import FIRST_WITH_RECORDS, RunState
from .training.defaults import choose_num_negatives

_MOST_TEST_PAIRS_A_QUERY = 20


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
    num_negatives: int | None  # to mine for each query; None finds them in the order of the rows
    splitter: DataSplitter | None  # on the main process of a run that has yet to train

    @property
    def sizes(self) -> list[int | None]:
        """The numbers of dimensions that are scored. None stands for all."""
        return [None, *list_smaller_sizes(self.recipe, self.models.model)]

    @property
    def retriever_prompts(self) -> dict[str, str]:
        """The prompts of the dense model that searches, which is the trained one unless that is a reranker."""
        return choose_prompts(self.models.retriever) if self.models.is_reranker else self.state.prompts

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
    _is_graded: bool
    _has_teacher_scores: bool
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
        self._is_graded, self._has_teacher_scores, is_test_held_out = context.run_on_main(self._open_inputs)
        searches = not (self._is_graded and is_test_held_out)
        self._models = load_run_models(context, options, self._is_graded, searches)
        self._check_teacher_scores()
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
            is_graded=self._is_graded,
            has_teacher_scores=self._has_teacher_scores,
            num_negatives=self._choose_num_negatives(recipe, state.skips_mining),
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

    def _check_teacher_scores(self) -> None:
        is_learnt = self._has_teacher_scores and self._models.teacher is None and not self._models.is_reranker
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
            self._plan_work(state, test_set)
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

    def _plan_work(self, state: RunState, test_set: RetrievalSet) -> None:
        """Note in the state how much of the data is used, and whether it is mined."""
        planner = WorkPlanner(self._options.recipe, self._models, self._inputs, test_set, self._context.group.size)
        num_negatives = self._choose_num_negatives(self._options.recipe)
        plan = planner.plan(num_negatives, partial(_count_seconds_left, self._options))
        state.shares, state.epochs_in_time, state.skips_mining = plan

    def _choose_num_negatives(self, recipe: Recipe, skips_mining: bool = False) -> int | None:
        if skips_mining:
            return 0
        models = self._models
        has_teacher = models.teacher is not None
        return choose_num_negatives(recipe, models.is_reranker, has_teacher, self._has_teacher_scores, self._is_graded)

    def _split_data(self, state: RunState, test_set: RetrievalSet) -> None:
        inputs = self._inputs
        mines = self._choose_num_negatives(self._options.recipe, state.skips_mining) != 0
        self._splitter = DataSplitter(inputs, self._folder, self._models.model, state.prompts, state.shares)
        self._splitter.split(test_set, validates=self._options.recipe.select == "best", checks_negatives=not mines)
        self._notes = inputs.pairs.notes()
        if mines:
            self._notes += inputs.passages.notes()
        elif self._options.corpus is not None:
            self._notes.append("Left out: `corpus`, which is only searched for negatives, and this run mines none.")
        if state.skips_mining:
            cause = "so few pairs" if state.shares.pairs == 1 else "so little time"
            self._notes.append(f"Mining nothing: with {cause}, the negatives of a random batch serve as well.")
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
            if state.earlier is None or state.earlier.version >= FIRST_WITH_RECORDS:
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
