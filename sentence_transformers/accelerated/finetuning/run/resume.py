"""Deciding whether a run is new, resumes the one in its folder, or replaces it."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import NamedTuple

from sentence_transformers import SentenceTransformer
from sentence_transformers.base.model import BaseModel

from ...digests import digest_items
from ...encoding.api import create_windowed_call
from ...jobs.context import JobContext
from ...jobs.model_record import compare_records, record_model
from ...mining.teacher import record_teacher
from ...readers.pairs.pair_reader import PairReader
from ...retrieval.retrieval_set import RetrievalSet
from ...retrieval.similarity import Similarity
from ...utils.stored_format import Content
from ..data.inputs import RunInputs, digest_pairs
from ..data.leaks import LeakFinder
from ..models import RunModels, choose_prompts
from ..options import FineTuningOptions
from . import earlier_formats
from .folder import RunFolder
from .state import FIRST_WITH_RECORDS, FIRST_WITH_SELECTION, RUN_FORMAT, EarlierStart, RunState

_ADVICE = "Name a new folder, or replace that run with `overwrite`."
# A message names a setting as its argument, except for these, which `st-accelerated train` has no flag for.
_SETTING_WORDS = {"hard_term": "loss", "symmetric": "loss", "dropout": "dropout setting", "query ids": "`evaluation`"}

# These change no result, or only by rounding. A run that ran out of memory goes on with others.
_FREE_SETTINGS = ("mini_batch_size", "mini_batch_num_tokens", "mixed_precision")


class RunPlan(NamedTuple):
    """The state to go on with, and what must be deleted first."""

    state: RunState
    replaced_files: list[str] | None = None  # of the stored run, if that is replaced


class _StoredRun(NamedTuple):
    """The run in the folder, compared with the one that is asked for."""

    files: list[str]
    changes: list[str]  # in words for a message
    state: RunState | None  # None if a run of an earlier format has no training to keep


@dataclass(frozen=True)
class RunPlanner:
    """Holds all that decides a run's result, and compares it with what the folder has stored."""

    context: JobContext
    folder: RunFolder
    options: FineTuningOptions
    models: RunModels
    retrieval_set: RetrievalSet
    inputs: RunInputs

    def plan(self) -> RunPlan:
        """Choose the state to go on with. Without `overwrite`, refuse a stored run that differs and has begun."""
        overwrite = self.options.overwrite
        content = self.folder.read_state()
        if content is None:
            return RunPlan(self._new_state())
        if content["version"] < FIRST_WITH_RECORDS:
            stored = self._open_earlier_format(content)
        else:
            stored = self._open_with_records(content)
        if stored.changes and not overwrite and content.get("before") is not None:
            raise ValueError(self._describe_changes(stored.changes, content["version"]))

        state = stored.state
        if stored.changes or state is None or not self._can_go_on(state):
            return RunPlan(self._new_state(), stored.files)
        if state.earlier is not None:
            self._check_can_be_scored(state.earlier)
        return RunPlan(state)

    def _can_go_on(self, state: RunState) -> bool:
        """Whether a run with the same settings has a result or work that is worth keeping."""
        earlier = state.earlier
        if earlier is None:
            return state.after is None or self.folder.has_model
        if self.options.overwrite:  # today's recipe trains it otherwise
            return False
        if self.folder.has_model and (earlier.trained or state.after is not None):
            return True
        state.after = None
        earlier.trained = False
        has_lost_updates = self.models.was_half_precision and earlier.version < FIRST_WITH_RECORDS
        return len(self.folder.list_checkpoints()) > 0 and not has_lost_updates

    @cached_property
    def _data_digests(self) -> Content:
        return {
            "evaluation": self.retrieval_set.digest(),
            "query ids": self.retrieval_set.digest_query_ids(),
            "corpus": digest_items(self.inputs.passages),
            "data": digest_pairs(self.inputs.pairs.read(with_negatives=True)),
        }

    def _collect_settings(self, is_earlier: bool) -> Content:
        recipe = earlier_formats.fill_defaults(self.options.recipe) if is_earlier else self.options.recipe
        settings = {**asdict(recipe), "matryoshka": list(recipe.matryoshka)}
        for name in ("query_prompt", "document_prompt"):  # which the model's records have
            del settings[name]
        return {**settings, "max_seq_length": self.options.max_seq_length, **self._data_digests}

    def _new_state(self, earlier_prompts: dict[str, str] | None = None) -> RunState:
        """Return the state of a run that begins now, or of one that an earlier release began with these prompts."""
        models = self.models
        prompts = choose_prompts(models.model, self.options.recipe)
        if earlier_prompts is not None:
            prompts = earlier_prompts | self.options.recipe.given_prompts
        state = RunState(
            settings=self._collect_settings(is_earlier=earlier_prompts is not None),
            prompts=prompts,
            model={"pair": record_teacher(models.model)}
            if models.is_reranker
            else _record_roles(models.model, prompts),
            similarity=None if models.is_reranker else Similarity(models.model).name,
            teacher=None if models.teacher is None else record_teacher(models.teacher),
        )
        if models.is_reranker and models.retriever is not None:
            state.retriever = _record_roles(models.retriever, choose_prompts(models.retriever))["query"]
        if self.inputs.pairs.is_graded and self.inputs.evaluation is None:
            state.metric = "Spearman"
        return state

    def _open_with_records(self, content: Content) -> _StoredRun:
        stored = RunState.from_json(content)
        if content["version"] < FIRST_WITH_SELECTION and stored.earlier is None:
            stored.earlier = EarlierStart(content["version"], trained=False, gave_away=[])
        if stored.earlier is None:
            first_version = RUN_FORMAT.version
            wanted = self._new_state()
        else:
            first_version = stored.earlier.version
            wanted = self._new_state(stored.prompts)
        changes = self._compare_settings(stored.settings, wanted.settings, first_version)
        changes += self._compare_models(stored, wanted)
        return _StoredRun(stored.files, changes, stored)

    def _open_earlier_format(self, content: Content) -> _StoredRun:
        """Compare a run of format 1 or 2, and give it a state of today's format if it has training to keep."""
        files = sorted({*content.get("files", ()), *earlier_formats.list_run_files(self.folder)})
        pairs = self.inputs.pairs
        if self.models.is_reranker or not isinstance(pairs, PairReader):
            return _StoredRun(files, ["model" if self.models.is_reranker else "`data`"], None)
        wanted_settings = earlier_formats.translate_settings(
            self._collect_settings(is_earlier=True), content["settings"], self.models, self.retrieval_set, pairs
        )
        changes = self._compare_settings(content["settings"], wanted_settings, content["version"])
        saved_models = [self.folder.path] if self.folder.has_model else self.folder.list_checkpoints()
        if changes or not saved_models:
            return _StoredRun(files, changes, None)
        if not earlier_formats.have_same_modules(self.models.model, self.context.load_model(saved_models[-1])):
            change = "model (same weights, but other modules, tokenizer, prompts or similarity function)"
            return _StoredRun(files, [change], None)

        prompts = earlier_formats.read_prompts(self.models.model)
        state = self._new_state(prompts)
        if state.prompts != prompts:
            return _StoredRun(files, ["prompt"], None)
        state.settings["embedding_learning_rate"] = content["settings"]["embedding_learning_rate"]
        state.files = files
        state.has_earlier_recipe = True
        leak_finder = LeakFinder(self.retrieval_set, self.models.model, state.prompts)
        gave_away = leak_finder.find_given_away(earlier_formats.read_trained_pairs(pairs, self.retrieval_set))
        state.earlier = EarlierStart(content["version"], trained="after" in content, gave_away=sorted(gave_away))
        return _StoredRun(files, [], state)

    @staticmethod
    def _compare_settings(stored: Content, wanted: Content, first_version: int) -> list[str]:
        ignored = set(_FREE_SETTINGS)
        if first_version == 1 and wanted["embedding_learning_rate"] is None:  # the run keeps its one rate
            ignored.add("embedding_learning_rate")
        changes = []
        for name, value in stored.items():
            if name not in ignored and wanted.get(name) != value:
                changes.append(_SETTING_WORDS.get(name, f"`{name}`"))
        return changes

    def _compare_models(self, stored: RunState, wanted: RunState) -> list[str]:
        if stored.model.keys() != wanted.model.keys():
            return ["model"]
        changes = []
        for role, record in wanted.model.items():
            for change in compare_records(stored.model[role], record, self.models.model):
                changes.append(f"{role} {change}" if change.startswith("prompt") else change)
        if stored.similarity != wanted.similarity:
            changes.append(f"similarity function (was {stored.similarity}, now {wanted.similarity})")
        if not _is_same_model(stored.teacher, wanted.teacher, self.models.teacher):
            changes.append("`teacher`")
        if not _is_same_model(stored.retriever, wanted.retriever, self.models.retriever):
            changes.append("`retriever`")
        return changes

    def _describe_changes(self, changes: list[str], version: int) -> str:
        distinct = dict.fromkeys(changes)
        message = f"{self.folder.path} holds a run with another {', '.join(distinct)}."
        if "`data`" in distinct and version < FIRST_WITH_RECORDS and self.inputs.pairs.has_labels:
            message += " An earlier release began it, which took wrong answers for positives."
        return f"{message} {_ADVICE}"

    def _check_can_be_scored(self, earlier: EarlierStart) -> None:
        if len(earlier.gave_away) == len(self.retrieval_set.queries):
            raise ValueError(
                f"An earlier release trained the run in {self.folder.path} on every evaluation query, so no score of "
                f"it can be true. {_ADVICE}"
            )


def _record_roles(model: SentenceTransformer, prompts: dict[str, str]) -> dict[str, Content]:
    return {
        role: record_model(create_windowed_call(model, None, role, {"prompt": text})) for role, text in prompts.items()
    }


def _is_same_model(stored: Content | None, wanted: Content | None, model: BaseModel | None) -> bool:
    if stored is None or wanted is None:
        return stored == wanted
    return not compare_records(stored, wanted, model)


def is_earlier_run(content: Content | None) -> bool:
    """Whether the run with this stored state began in a format that selected nothing."""
    return content is not None and (content["version"] < FIRST_WITH_SELECTION or content.get("earlier") is not None)
