"""When checkpoints are written and removed, and whether one fits the run that resumes from it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from sentence_transformers import SentenceTransformer
from torch import Tensor

from ...data.scheduler import MultiTaskScheduler
from ...distributed.process_group import ProcessGroup
from ...utils.fingerprint import differing_parts, format1_vocabulary_digest, stored_fingerprint, vocabulary_digest
from ...utils.hashing import digest_tensors
from ...utils.io import file_lock, require_writable
from ...utils.logging import logger
from ..arguments import FitArguments, Objective, trained_prompts
from ..backends.base import Backend
from ..evaluation import Evaluation
from ..metrics import MetricsLogger, RunningMetrics
from ..recovery import Rollback
from ..step import Updater
from ..weights import Weights
from . import format as checkpoint_format
from .format import PART_KEYS

_ARCHITECTURE = ("model_type", "num_attention_heads", "hidden_act")  # what the parameters' shapes do not show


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
        self._origin: dict[str, str] = {}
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

    def check_fits(self, weights: Weights, objectives: list[Objective], scheduler: MultiTaskScheduler) -> None:
        """Refuse a checkpoint of another run, before anything is changed. Then freeze and unfreeze as that run did."""
        if self._args.uses_checkpoints and self._group.is_main:
            miners = dict.fromkeys(miner for each in objectives for miner in each.traits.miners)
            # These keys are part of the stored format, as well as the words of the error message.
            self._run_fingerprint = {
                "trained parameters": {name: list(tensor.shape) for name, tensor in weights.changing().items()},
                "frozen weights": weights.frozen_digest(),
                "modules": [[type(each).__name__, str(getattr(each, "pooling_mode", ""))] for each in self._model],
                "vocabulary": vocabulary_digest(self._model),
                "architecture": [str(getattr(self._model.config, name, "")) for name in _ARCHITECTURE],
                "losses": [type(loss).__name__ for loss in weights.losses],
                "optimizer": getattr(self._args.optimizer_class, "__name__", "custom"),
                "data length": [loader.size for loader in scheduler.loaders],
                "order or names of objectives": [each.name for each in objectives if each.is_named],
                "prompts": [list(pair) for pair in trained_prompts(objectives, self._args).items() if pair[1]],
                "teacher": [teacher.digest for each in objectives for teacher in each.traits.teachers],
                "mining corpus": [miner.data_digest for miner in miners],
            }
            self._origin = self._digests(dict(self._model.named_parameters("model")), weights)
            if self._resumed is not None and self._stored is not None:
                self._check(self._resumed, self._stored, weights)
                self._origin = {key: self._stored[key] for key in self._origin}
        if names := self._group.broadcast_object(lambda: self._stored and self._stored["parameters"]):
            weights.add_trainable(names["trained"])
            weights.require_gradients(names["requiring_gradients"])

    def _digests(self, tensors: Mapping[str, Tensor], weights: Weights) -> dict[str, str]:
        """Hash the pretrained weights that identify the starting model. New layers differ in each run anyway."""
        network, named = self._model.transformers_model, dict(self._model.named_parameters("model"))
        pretrained = set() if network is None or hasattr(network, "peft_config") else set(map(id, network.parameters()))
        trained = [name for name, p in weights.trainable.items() if id(p) in pretrained and ".pooler." not in name]
        parts = {"origin": list(named)[:1], "trained_origin": trained}
        return {key: digest_tensors(tensors[name] for name in names if name in tensors) for key, names in parts.items()}

    def _chosen(self) -> Path | None:
        wanted = self._args.resume_from_checkpoint
        if isinstance(wanted, Path):
            checkpoint_format.verify(wanted)
            return wanted
        assert self._folder is not None
        if wanted:
            return checkpoint_format.newest_intact(self._folder)
        if checkpoint_format.folders_in(self._folder):
            logger.warning(
                f"{str(self._folder)!r} holds checkpoints, and this run starts anew and may replace them. "
                "To continue from them, pass resume_from_checkpoint=True."
            )
        return None

    def _check(self, folder: Path, state: dict[str, Any], weights: Weights) -> None:
        expected = self._run_fingerprint
        if state["fingerprint"] is None:  # format 1
            expected = expected | {
                "frozen weights": digest_tensors(weights.frozen()),
                "vocabulary": format1_vocabulary_digest(self._model),
            }
        for name, now in expected.items():
            if (then := state["identity"][name]) != now:
                detail = f" (then {then}, now {now})" if len(str(now)) < 200 else ""
                raise _another_run(folder, name, detail)
        if differing := {key: now for key, now in self._origin.items() if state[key] not in (now, None)}:
            reached = self._digests(state["backend"]["weights"], weights)  # the model may be the checkpoint's own
            if any(now != reached[key] for key, now in differing.items()):
                logger.warning(
                    f"The run in {str(folder)!r} began from other weights than this model's, and replaces them."
                )
        if state["fingerprint"] is not None:
            trained = ("weights", "weight order")
            then = {name: value for name, value in state["fingerprint"].items() if name not in trained}
            if changed := differing_parts(then, stored_fingerprint(self._model)):
                logger.warning(f"The model's {' and '.join(changed)} changed since {str(folder)!r} was written.")
        elif expected["vocabulary"] != self._run_fingerprint["vocabulary"]:
            self._check_words(folder)

    def _check_words(self, folder: Path) -> None:
        """Compare the vocabulary with the saved model's. Format 1 has no hash of a word tokenizer's word order."""
        saved = SentenceTransformer(str(folder), device="cpu", trust_remote_code=self._model.trust_remote_code)
        if vocabulary_digest(saved) != self._run_fingerprint["vocabulary"]:
            raise _another_run(folder, "vocabulary")

    def restore(self, backend: Backend, parts: ResumableParts) -> None:
        """Load the checkpoint to resume from, if any, into these parts. They are also what `save` stores."""
        self._backend, self._parts = backend, parts
        stored, self._stored = self._stored or {}, None
        if self.resumes:
            states = self._group.broadcast_object(lambda: stored["parts"])
            for name, part in parts._asdict().items():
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
            **self._origin,
            "scales_samplers": self.scales_samplers,
            "parameters": {"trained": list(weights.trainable), "requiring_gradients": weights.requiring_gradients()},
            "parts": {PART_KEYS[name]: part.state_dict() for name, part in self._parts._asdict().items()},
            "backend": self._backend.state_dict(),
            "rollback_copies": self._parts.rollback.copies,
            "best_weights": self._parts.evaluation.early_stopping.copies,
        }
        with self._backend.whole_model():
            self._group.broadcast_object(lambda: self._write(step, state))

    def _write(self, step: int, state: dict[str, Any]) -> None:
        assert self._folder is not None
        self._backend.weights.require_finite()
        state["fingerprint"] = stored_fingerprint(self._model)
        checkpoint_format.write(self._folder, step, self._model.save, state)
        if limit := self._args.checkpoint_save_total_limit:
            checkpoint_format.keep_newest(self._folder, limit)


def _another_run(folder: Path, name: str, detail: str = "") -> ValueError:
    remedy = (
        "Run the script as it was, or load the checkpoint with SentenceTransformer(path) and train on from its weights "
        "with a new checkpoint_path."
    )
    if name == "vocabulary":
        remedy += " If the words came from a set, whose order varies, resume with the model loaded from the checkpoint."
    return ValueError(f"Cannot resume from {str(folder)!r}: the run differs in its {name}{detail}. {remedy}")
