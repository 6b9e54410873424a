"""Deciding whether a run is new, goes on, or replaces the one in its folder."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sentence_transformers import CrossEncoder, SentenceTransformer

from ..encoding.api import streaming_call
from ..jobs.loading import default_prompt, load_model
from ..jobs.model_record import differences, record_of
from ..mining.similarity import Similarity
from ..mining.teacher import teacher_record
from ..readers.pairs.inputs import Pairs
from . import earlier_formats as earlier
from .folder import VERSION, RunFolder, State
from .leaks import EvaluationQueries
from .retrieval import Task

# The size of a micro-batch changes no result, and a run that ran out of memory goes on with a smaller one.
_FREE = ("mini_batch_size",)


@dataclass(frozen=True)
class RunSettings:
    """All that decides a run's result. A state has these keys:

    - `settings`, `prompts`, `model` and `teacher`: what the run was given.
    - `before`, `after`: the scores that it has so far.
    - `files`: what it has written into the folder.
    - `earlier`: for a run that an earlier format began, that `version`, whether it was `trained` to the end, and the
      evaluation queries that its rows `gave_away`.
    """

    values: dict[str, Any]
    model: SentenceTransformer
    stored_weights: str  # their digest, before half precision was widened
    was_half_precision: bool
    teacher: CrossEncoder | None
    task: Task
    pairs: Pairs
    trust_remote_code: bool

    def new_state(self, prompts: dict[str, str] | None = None) -> State:
        prompts = prompts or {role: default_prompt(self.model, role) for role in ("query", "document")}
        calls = {role: streaming_call(self.model, None, role, {"prompt": prompt}) for role, prompt in prompts.items()}
        return {
            "settings": dict(self.values),
            "prompts": prompts,
            "model": {role: record_of(call) for role, call in calls.items()},
            "similarity": Similarity(self.model).name,
            "teacher": None if self.teacher is None else teacher_record(self.teacher),
            "files": [],
        }

    def choose_state(self, folder: RunFolder, overwrite: bool) -> tuple[State, State | None]:
        """Return the state to go on with, and that of a run that it replaces, if there is one."""
        stored = folder.read_state()
        if stored is None:
            return self.new_state(), None
        if stored["version"] < VERSION:
            stored["files"] = sorted({*stored.get("files", ()), *earlier.files_of(folder)})
            changed, state = self._migrated(stored, folder)
        else:
            changed, state = self._changed(stored), stored
        if changed and not overwrite and "before" in stored:
            message = f"{folder.path} holds a run with another {', '.join(changed)}."
            if "data" in changed and stored["version"] < VERSION and self.pairs.has_labels:
                message += " An earlier release began it, which took wrong answers for positives."
            raise ValueError(f"{message} Name a new folder, or replace that run with --overwrite.")
        if changed or state is None or (overwrite and self._is_outdated(state)):
            return self.new_state(), stored
        if "earlier" in state and len(state["earlier"]["gave_away"]) == len(self.task.queries):
            raise ValueError(
                f"An earlier release trained the run in {folder.path} on every evaluation query, so no score of it "
                "can be true. Name a new folder, or replace that run with --overwrite."
            )
        if not folder.has_model:
            state.pop("after", None)
        if "earlier" in state:
            state["earlier"]["trained"] &= folder.has_model
            if self.was_half_precision and not state["earlier"]["trained"]:
                return self.new_state(), stored  # its checkpoints have lost most of their updates
        return state, None

    def _without_free(self, changed: list[str], version: int) -> list[str]:
        keeps_one_rate = version == 1 and self.values["embedding_learning_rate"] is None
        return [
            name for name in changed if name not in _FREE and not (keeps_one_rate and name == "embedding_learning_rate")
        ]

    def _changed(self, stored: State) -> list[str]:
        now = self.new_state(stored["prompts"] if "earlier" in stored else None)
        changed = [name for name, value in stored["settings"].items() if self.values.get(name) != value]
        changed = self._without_free(changed, stored.get("earlier", {}).get("version", VERSION))
        for role, record in now["model"].items():
            for found in differences(stored["model"][role], record, self.model):
                changed.append(f"{role} {found}" if found.startswith("prompt") else found)
        if stored["similarity"] != now["similarity"]:
            changed.append(f"similarity function (was {stored['similarity']}, now {now['similarity']})")
        teachers = stored["teacher"], now["teacher"]
        if teachers != (None, None) and (None in teachers or differences(*teachers, self.teacher)):
            changed.append("teacher")
        return list(dict.fromkeys(changed))

    def _migrated(self, stored: State, folder: RunFolder) -> tuple[list[str], State | None]:
        """Return what has changed, and the state of today's format if the run has training to keep."""
        version = stored["version"]
        if version == 1:  # which trained all weights at one rate, and goes on so
            stored["settings"]["embedding_learning_rate"] = stored["settings"]["learning_rate"]
        found = earlier.changed_settings(stored, self.values, self.stored_weights, self.teacher, self.task, self.pairs)
        changed = self._without_free(found, version)
        saved = folder.path if folder.has_model else folder.newest_checkpoint()
        if changed or saved is None:
            return changed, None
        if not earlier.has_same_modules(self.model, load_model(saved, self.trust_remote_code, device="cpu")):
            return ["model (same weights, but other modules, tokenizer, prompts or similarity function)"], None
        state = self.new_state(earlier.prompts_of(self.model))
        state["settings"]["embedding_learning_rate"] = stored["settings"]["embedding_learning_rate"]
        queries = EvaluationQueries(self.task, self.model, state["prompts"])
        gave_away = queries.given_away_by(earlier.trained_pairs(self.pairs.read(False), self.task))
        state["earlier"] = {"version": version, "trained": "after" in stored, "gave_away": sorted(gave_away)}
        return [], state | {"files": stored["files"]}

    def _is_outdated(self, state: State) -> bool:
        """Whether an earlier release began the run with one of its faults."""
        if "earlier" not in state:
            return False
        has_other_prompts = any(default_prompt(self.model, role) != each for role, each in state["prompts"].items())
        if earlier.missed_negatives(self.pairs):
            return True
        is_cosine = Similarity(self.model).ignores_length
        return bool(state["earlier"]["gave_away"]) or has_other_prompts or self.was_half_precision or not is_cosine
