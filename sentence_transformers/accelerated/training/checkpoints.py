"""When checkpoints are written and removed, and whether one fits the run that resumes from it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer
from torch import Tensor

from .. import identity as format1
from ..collectives import Team
from ..digests import digest_tensors
from ..files import require_writable
from ..fingerprint import differing_parts, stored_fingerprint, vocabulary_digest
from ..lock import file_lock
from ..log import logger
from ..losses import MinedTripletLoss
from . import checkpoint_files
from .arguments import Settings
from .backends.base import Backend
from .course import Course
from .objectives import Objective
from .scope import teachers_in
from .weights import Weights

_ARCHITECTURE = ("model_type", "num_attention_heads", "hidden_act")  # what the parameters' shapes do not show


class Checkpoints:
    """Only the main process touches the files, so the ranks need no shared file system."""

    def __init__(self, settings: Settings, model: SentenceTransformer, team: Team, cleanup: ExitStack) -> None:
        """Lock the folder until `cleanup`, and read the checkpoint to resume from, if any."""
        self._settings, self._model, self._team = settings, model, team
        self._folder = settings.checkpoint_path
        self._identity: dict[str, Any] = {}
        self._origin: dict[str, str] = {}
        self._stored: dict[str, Any] | None = None
        self._last_step = 0
        if self._folder is not None and team.is_main:
            require_writable(self._folder, "checkpoint_path")
            busy = RuntimeError(
                f"Another job is using the checkpoint_path {str(self._folder)!r}. Wait for it, or choose another."
            )
            cleanup.enter_context(file_lock(self._folder / ".lock", busy, required=False))
        self._resumed = self._chosen() if settings.uses_checkpoints and team.is_main else None
        if self._resumed is not None:
            self._stored = checkpoint_files.read_state(self._resumed)
        self.resumes = team.from_main(lambda: self._stored is not None)
        self.scales_samplers = team.from_main(lambda: self._stored is None or bool(self._stored.get("scales_samplers")))

    def check_fits(self, weights: Weights, objectives: list[Objective], course: Course) -> None:
        """Refuse a checkpoint of another run, before anything is changed. Then freeze and unfreeze as that run did."""
        if self._settings.uses_checkpoints and self._team.is_main:
            self._identity = {
                "trained parameters": {name: list(tensor.shape) for name, tensor in weights.changing().items()},
                "frozen weights": weights.frozen_digest(),
                "modules": [
                    [type(module).__name__, str(getattr(module, "pooling_mode", ""))] for module in self._model
                ],
                "vocabulary": vocabulary_digest(self._model),
                "architecture": [str(getattr(self._model.config, name, "")) for name in _ARCHITECTURE],
                "losses": [type(loss).__name__ for loss in weights.losses],
                "optimizer": getattr(self._settings.optimizer_class, "__name__", "custom"),
                "data length": [feed.identity for feed in course.feeds],
                "order or names of objectives": [each.name for each in objectives if each.is_named],
                "prompts": [[each.name, each.prompt] for each in objectives if each.prompt],
                "teacher": [teacher.digest for teacher in teachers_in(weights.losses)],
                "mining corpus": [
                    part.data_digest for part in weights.root.modules() if isinstance(part, MinedTripletLoss)
                ],
            }
            self._origin = self._digests(dict(self._model.named_parameters("model")), weights)
            if self._resumed is not None and self._stored is not None:
                self._check(self._resumed, self._stored, weights)
                self._origin = {key: self._stored[key] for key in self._origin if key in self._stored}
        if (names := self._team.from_main(lambda: (self._stored or {}).get("parameters"))) is not None:
            weights.add_trainable(names["trained"])
            weights.require_gradients(names["requiring_gradients"])

    def _digests(self, tensors: Mapping[str, Tensor], weights: Weights) -> dict[str, str]:
        """Of what tells one starting model from another, and not of new layers, which each run draws anew."""
        network, named = self._model.transformers_model, dict(self._model.named_parameters("model"))
        pretrained = set() if network is None or hasattr(network, "peft_config") else set(map(id, network.parameters()))
        trained = [name for name, p in weights.trainable.items() if id(p) in pretrained and ".pooler." not in name]
        parts = {"origin": list(named)[:1], "trained_origin": trained}
        return {key: digest_tensors(tensors[name] for name in names if name in tensors) for key, names in parts.items()}

    def _chosen(self) -> Path | None:
        wanted = self._settings.resume_from_checkpoint
        if isinstance(wanted, Path):
            checkpoint_files.verify(wanted)
            return wanted
        assert self._folder is not None
        if wanted:
            return checkpoint_files.newest_intact(self._folder)
        if checkpoint_files.folders_in(self._folder):
            logger.warning(
                f"{str(self._folder)!r} holds checkpoints, and this run starts anew and may replace them. "
                "To continue from them, pass resume_from_checkpoint=True."
            )
        return None

    def _check(self, folder: Path, state: dict[str, Any], weights: Weights) -> None:
        identity = self._identity
        if "fingerprint" not in state:  # format 1
            identity = identity | {
                "frozen weights": digest_tensors(weights.frozen()),
                "vocabulary": format1.vocabulary_digest(self._model),
            }
        for name, now in identity.items():
            if (then := state["identity"].get(name, [])) != now:
                detail = f" (then {then}, now {now})" if len(str(now)) < 200 else ""
                raise _another_run(folder, name, detail)
        # Checkpoints of version 0.1 have no "trained_origin".
        if differing := {key: now for key, now in self._origin.items() if now != state.get(key, now)}:
            reached = self._digests(state["backend"]["weights"], weights)  # the model may be the checkpoint's own
            if any(now != reached[key] for key, now in differing.items()):
                logger.warning(
                    f"The run in {str(folder)!r} began from other weights than this model's, and replaces them."
                )
        if "fingerprint" in state:
            trained = ("weights", "weight order")
            then = {name: value for name, value in state["fingerprint"].items() if name not in trained}
            if changed := differing_parts(then, stored_fingerprint(self._model)):
                logger.warning(f"The model's {' and '.join(changed)} changed since {str(folder)!r} was written.")
        elif identity["vocabulary"] != self._identity["vocabulary"]:
            self._check_words(folder)

    def _check_words(self, folder: Path) -> None:
        """Format 1 has no hash of a word tokenizer, whose order may come from a set. The saved model has the words."""
        saved = SentenceTransformer(str(folder), device="cpu", trust_remote_code=self._model.trust_remote_code)
        if vocabulary_digest(saved) != self._identity["vocabulary"]:
            raise _another_run(folder, "vocabulary")

    def track(self, backend: Backend, rollback_copies: dict[str, Any], **parts: Any) -> None:
        """Name the run's parts that have `state_dict` and `load_state_dict`, and restore all from what was found."""
        self._backend, self._rollback_copies, self._parts = backend, rollback_copies, parts
        stored, self._stored = self._stored or {}, None
        if (states := self._team.from_main(lambda: stored.get("parts"))) is not None:
            for name, part in parts.items():
                if name in states:
                    part.load_state_dict(states[name])
            backend.load_state_dict(stored.get("backend", {}))
            rollback_copies.update(stored.get("rollback_copies", {}))
            self._last_step = parts["course"].step

    def is_due(self, step: int) -> bool:
        every = self._settings.checkpoint_save_steps
        return every > 0 and step % every == 0

    def save(self, step: int) -> None:
        if self._folder is None or step == self._last_step:
            return
        self._last_step = step
        weights = self._backend.weights
        state = {
            "identity": self._identity,
            **self._origin,
            "scales_samplers": self.scales_samplers,
            "parameters": {"trained": list(weights.trainable), "requiring_gradients": weights.requiring_gradients()},
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
            "backend": self._backend.state_dict(),
            "rollback_copies": self._rollback_copies,
        }
        with self._backend.whole_model():
            self._team.from_main(lambda: self._write(step, state))

    def _write(self, step: int, state: dict[str, Any]) -> None:
        assert self._folder is not None
        self._backend.weights.require_finite()
        state["fingerprint"] = stored_fingerprint(self._model)
        checkpoint_files.write(self._folder, step, self._model.save, state)
        if limit := self._settings.checkpoint_save_total_limit:
            checkpoint_files.keep_newest(self._folder, limit)


def _another_run(folder: Path, name: str, detail: str = "") -> ValueError:
    remedy = (
        "Run the script as it was, or load the checkpoint with SentenceTransformer(path) and train on from its weights "
        "with a new checkpoint_path."
    )
    if name == "vocabulary":
        remedy += " If the words came from a set, whose order varies, resume with the model loaded from the checkpoint."
    return ValueError(f"Cannot resume from {str(folder)!r}: the run differs in its {name}{detail}. {remedy}")
