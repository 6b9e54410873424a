"""When checkpoints are written and removed, and whether one fits the run that resumes from it."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from sentence_transformers import SentenceTransformer

from ...data.scheduler import MultiTaskScheduler
from ...digests import digest_tensors
from ...distributed.process_group import ProcessGroup
from ...utils.errors import CannotResumeError
from ...utils.fingerprint import differing_parts, format1_vocabulary_digest, stored_fingerprint, vocabulary_digest
from ...utils.io import file_lock, require_writable
from ...utils.logging import logger
from ..backends.base import Backend
from ..fit.arguments import FitArguments, Objective, trained_prompts
from ..fit.evaluation import Evaluation
from ..fit.metrics import MetricsLogger, RunningMetrics
from ..fit.recovery import Rollback
from ..step.train_step import Updater
from ..step.weights import Weights
from . import format as checkpoint_format
from .best_model import join_own_save
from .format import PART_KEYS
from .origin import (
    another_model_error,
    another_run_error,
    check_same,
    continues_run,
    note_start,
    origin_digest,
    structure_of,
)

_ARCHITECTURE = ("model_type", "num_attention_heads", "hidden_act")  # what the parameters' shapes do not show
_LENGTHS = ("max_seq_length", "query_length", "document_length")


class ResumableParts(NamedTuple):
    """The parts of the training loop that have `state_dict` and `load_state_dict`, beside the back end."""

    scheduler: MultiTaskScheduler
    updater: Updater
    rollback: Rollback
    evaluation: Evaluation
    metrics: RunningMetrics
    metrics_logger: MetricsLogger


class Checkpoints:
    """Saves and restores checkpoints. Only the main process touches files, so no shared file system is needed."""

    def __init__(self, args: FitArguments, model: SentenceTransformer, group: ProcessGroup, cleanup: ExitStack) -> None:
        """Lock the folder until `cleanup`, and read the checkpoint to resume from, if any."""
        self._args, self._model, self._group = args, model, group
        self._folder = args.checkpoint_path
        self._run_fingerprint: dict[str, Any] = {}
        self._origin: str | None = None
        self._first_settings: dict[str, Any] | None = None
        self._stored: dict[str, Any] | None = None
        self._last_step = 0
        if self._folder is not None and group.is_main:
            require_writable(self._folder, "checkpoint_path")
            busy = RuntimeError(
                f"Another job is using the checkpoint_path {str(self._folder)!r}. Wait for it, or choose another."
            )
            cleanup.enter_context(file_lock(self._folder / ".lock", busy, required=False))
        self._resumed = self._chosen() if args.uses_checkpoints and group.is_main else None
        if self._resumed is not None:
            self._stored = checkpoint_format.read_state(self._resumed)
        self.resumes = group.broadcast_object(lambda: self._stored is not None)
        self.scales_samplers = group.broadcast_object(lambda: not self._stored or self._stored["scales_samplers"])
        self.uses_saved_prompts = group.broadcast_object(lambda: not self._stored or self._stored["uses_saved_prompts"])

    def check_fits(self, weights: Weights, objectives: list[Objective], scheduler: MultiTaskScheduler) -> None:
        """Refuse a checkpoint of another run, before anything is changed. Then go to its place in the data."""
        if self._args.uses_checkpoints and self._group.is_main:
            miners = dict.fromkeys(miner for each in objectives for miner in each.traits.miners)
            # These keys are part of the stored format, as well as the words of the error message.
            self._run_fingerprint = {
                "trained parameters": {name: list(tensor.shape) for name, tensor in weights.changing().items()},
                "frozen weights": weights.frozen_digest(),
                **structure_of(self._model),
                "architecture": [str(getattr(self._model.config, name, "")) for name in _ARCHITECTURE],
                "losses": [type(loss).__name__ for loss in weights.losses],
                "optimizer": getattr(self._args.optimizer_class, "__name__", "custom"),
                "data length": [loader.size for loader in scheduler.loaders],
                "order or names of objectives": [each.name for each in objectives if each.is_named],
                "prompts": [list(pair) for pair in trained_prompts(objectives, self._args).items() if pair[1]],
                "teacher": [teacher.digest for each in objectives for teacher in each.traits.teachers],
                "mining corpus": [miner.data_digest for miner in miners],
            }
            self._run_fingerprint["roles"] = [[each or "" for each in objective.roles[:2]] for objective in objectives]
            self._origin = origin_digest(self._model)
            self._first_settings = _settings(stored_fingerprint(self._model))
            if self._resumed is not None and self._stored is not None:
                self._check(self._resumed, self._stored, weights)
                self._origin = self._stored["pretrained"]
                self._first_settings = self._stored["first_settings"]
            note_start(self._model, self._origin)
        if self.resumes:
            stored = self._stored or {}
            position = self._group.broadcast_object(lambda: stored["parts"][PART_KEYS["scheduler"]])
            scheduler.load_state_dict(position, self._args.resume_on_other_rows)
        if names := self._group.broadcast_object(lambda: self._stored and self._stored["parameters"]):
            weights.add_trainable(names["trained"])
            weights.require_gradients(names["requiring_gradients"])

    def _chosen(self) -> Path | None:
        wanted = self._args.resume_from_checkpoint
        if wanted is True:
            assert self._folder is not None
            return checkpoint_format.newest_intact(self._folder)
        if isinstance(wanted, Path):
            checkpoint_format.verify(wanted)
        if self._folder is None or (isinstance(wanted, Path) and wanted.parent.samefile(self._folder)):
            return wanted or None
        if checkpoint_format.folders_in(self._folder):
            raise FileExistsError(
                f"The checkpoint_path {str(self._folder)!r} holds an earlier run's checkpoints, which this run would "
                "replace. To continue that run, pass resume_from_checkpoint=True. To start anew, choose another "
                "checkpoint_path or delete them."
            )
        return wanted or None

    def _check(self, folder: Path, state: dict[str, Any], weights: Weights) -> None:
        expected = dict(self._run_fingerprint)
        identity = state["identity"]
        if state["fingerprint"] is None:  # format 1
            expected["frozen weights"] = digest_tensors(weights.frozen())
            expected["vocabulary"] = format1_vocabulary_digest(self._model)
        elif "roles" not in identity:  # format 2
            expected["frozen weights"] = weights.frozen_digest(as_stored=True)
        check_same(identity, expected, folder)
        if not self._has_same_origin(folder, state, weights):
            raise another_model_error(folder)
        if state["fingerprint"] is not None:
            self._check_settings(folder, state)
        elif expected["vocabulary"] != self._run_fingerprint["vocabulary"]:
            self._check_words(folder)

    def _has_same_origin(self, folder: Path, state: dict[str, Any], weights: Weights) -> bool:
        """Whether the model is the one that the run began with, or one that the run has made of it."""
        reached = {name.removeprefix("model."): value for name, value in state["backend"]["weights"].items()}
        if self._origin in (state["pretrained"], origin_digest(self._model, reached)):
            return True
        if continues_run(self._model, state["pretrained"], folder):
            return True
        if state["pretrained"] is not None:
            return False
        if all(state.get(key) in (now, None) for key, now in _format2_origin(self._model, weights).items()):
            state["pretrained"] = self._origin if "origin" in state else None
            return True
        return False

    def _check_settings(self, folder: Path, state: dict[str, Any]) -> None:
        """Refuse other settings, but for lengths: a script may choose new ones, or else gets the checkpoint's."""
        then, now = _settings(state["fingerprint"]), _settings(stored_fingerprint(self._model))
        first = state["first_settings"] or then
        changed = differing_parts(then, now)
        if others := [name for name in changed if name not in _LENGTHS]:
            raise CannotResumeError(
                f"Cannot resume from {str(folder)!r}: the model's {' and '.join(others)} changed since it was written. "
                "Run the script as it was. If a callback made the change, load the model from the checkpoint."
            )
        for name in changed:
            if now[name] == first[name]:  # a callback had changed it; the ranks copy it from the main process
                setattr(self._model if name == "max_seq_length" else self._model[0], name, then[name])
            else:
                logger.warning(f"The model's {name} changed since {str(folder)!r} was written. The new one counts.")

    def _check_words(self, folder: Path) -> None:
        """Compare the vocabulary with the saved model's. Format 1 has no hash of a word tokenizer's word order."""
        saved = SentenceTransformer(str(folder), device="cpu", trust_remote_code=self._model.trust_remote_code)
        if vocabulary_digest(saved) != self._run_fingerprint["vocabulary"]:
            raise another_run_error(folder, "vocabulary")

    def restore(self, backend: Backend, parts: ResumableParts) -> None:
        """Load the checkpoint to resume from, if any, into these parts. They are also what `save` stores."""
        self._backend, self._parts = backend, parts
        stored, self._stored = self._stored or {}, None
        if self.resumes:
            states = self._group.broadcast_object(lambda: stored["parts"])
            for name, part in parts._asdict().items():
                if part is not parts.scheduler:  # which `check_fits` has restored
                    part.load_state_dict(states[PART_KEYS[name]])
            backend.load_state_dict(stored.get("backend", {}))  # only the main process holds these three
            parts.evaluation.early_stopping.copies = stored.get("best_weights", {})
            parts.rollback.copies.update(stored.get("rollback_copies", {}))
            self._last_step = parts.scheduler.step

    def is_due(self, step: int) -> bool:
        every = self._args.checkpoint_save_steps
        return every > 0 and step % every == 0

    def save(self, step: int) -> None:
        if self._folder is None or step == self._last_step:
            return
        self._last_step = step
        weights = self._backend.weights
        state = {
            "identity": self._run_fingerprint,
            "pretrained": self._origin,
            "first_settings": self._first_settings,
            "uses_saved_prompts": self.uses_saved_prompts,
            "scales_samplers": self.scales_samplers,
            "parameters": {"trained": list(weights.trainable), "requiring_gradients": weights.requiring_gradients()},
            "parts": {PART_KEYS[name]: part.state_dict() for name, part in self._parts._asdict().items()},
            "backend": self._backend.state_dict(),
            "rollback_copies": self._parts.rollback.copies,
            "best_weights": self._parts.evaluation.early_stopping.copies,
        }
        with self._backend.whole_model():
            self._group.broadcast_object(weights.require_finite)
            join_own_save(self._model, self._group)
            self._group.broadcast_object(lambda: self._write(step, state))

    def _write(self, step: int, state: dict[str, Any]) -> None:
        assert self._folder is not None
        state["fingerprint"] = stored_fingerprint(self._model)
        checkpoint_format.write(self._folder, step, self._model.save, state)
        if limit := self._args.checkpoint_save_total_limit:
            checkpoint_format.keep_newest(self._folder, limit)


def _settings(fingerprint: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fingerprint.items() if name not in ("weights", "weight order")}


def _format2_origin(model: SentenceTransformer, weights: Weights) -> dict[str, str]:
    """Hash the starting model as formats 1 and 2 did, where that hash holds no newly initialised head."""
    digests = {"origin": digest_tensors(list(model.parameters())[:1])}
    network: Any = model.transformers_model
    is_backbone = network is not None and getattr(network, "base_model", None) is network
    if is_backbone and not hasattr(network, "peft_config"):
        pretrained = set(map(id, network.parameters()))
        trained = [p for name, p in weights.trainable.items() if id(p) in pretrained and ".pooler." not in name]
        digests["trained_origin"] = digest_tensors(trained)
    return digests
