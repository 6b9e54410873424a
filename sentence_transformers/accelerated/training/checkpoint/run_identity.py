"""What makes a run of `fit` this run and no other, and whether a checkpoint belongs to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from sentence_transformers import SentenceTransformer

from ...data.loader import Loader
from ...digests import digest_tensors
from ...utils.errors import CannotResumeError
from ...utils.fingerprint import differing_parts, format1_vocabulary_digest, stored_fingerprint, vocabulary_digest
from ...utils.logging import logger
from ..fit.arguments import FitArguments
from ..fit.prompts import prompts_to_save
from ..step.master_weights import parameter_ids
from ..step.objective import Objective
from ..step.weights import Weights
from .fit_state import FitState
from .origin import another_model_error, another_run_error, check_same, continues_run, describe_structure, digest_origin

_ARCHITECTURE = ("model_type", "num_attention_heads", "hidden_act")  # what the parameters' shapes do not show
_LENGTHS = ("max_seq_length", "query_length", "document_length")


class RunIdentity:
    """The facts that each checkpoint of a run stores, so that no other run resumes from it."""

    def __init__(
        self, weights: Weights, objectives: Sequence[Objective], loaders: Sequence[Loader], args: FitArguments
    ) -> None:
        self._weights = weights
        self._model = weights.model
        self.description = _describe_run(weights, objectives, loaders, args)
        self.origin: str | None = digest_origin(self._model)
        self.first_settings: dict[str, object] | None = _without_weights(stored_fingerprint(self._model))

    def continue_from(self, folder: Path, state: FitState) -> None:
        """Refuse a checkpoint of another run. Otherwise take over what it says of the run's beginning."""
        is_format_1 = state["fingerprint"] is None
        expected = dict(self.description)
        if is_format_1:
            expected["frozen weights"] = digest_tensors(self._weights.frozen_parameters())
            expected["vocabulary"] = format1_vocabulary_digest(self._model)
        elif "roles" not in state["identity"]:  # format 2
            expected["frozen weights"] = self._weights.frozen_digest(as_stored=True)
        check_same(state["identity"], expected, folder)
        self.origin = self._check_origin(folder, state)
        if state["fingerprint"] is not None:
            self._check_settings(folder, _without_weights(state["fingerprint"]), state["first_settings"])
        elif expected["vocabulary"] != self.description["vocabulary"]:
            self._check_word_order(folder)
        self.first_settings = state["first_settings"]

    def _check_origin(self, folder: Path, state: FitState) -> str | None:
        """Refuse a model that the run neither began with nor has made. Return the run's origin, if that is known."""
        stored_origin = state["pretrained"]
        reached = {name.removeprefix("model."): value for name, value in state["backend"]["weights"].items()}
        if self.origin in (stored_origin, digest_origin(self._model, reached)):
            return stored_origin
        if continues_run(self._model, stored_origin, folder):
            return stored_origin
        if stored_origin is None and self._matches_format_2_origin(state):
            return self.origin if "origin" in state else None
        raise another_model_error(folder)

    def _matches_format_2_origin(self, state: FitState) -> bool:
        """Hash the starting model as formats 1 and 2 did, where that hash holds no newly initialised head."""
        first_parameter = list(self._model.parameters())[:1]
        if state.get("origin") not in (None, digest_tensors(first_parameter)):
            return False
        network = self._model.transformers_model
        is_backbone = network is not None and getattr(network, "base_model", None) is network
        if not is_backbone or hasattr(network, "peft_config"):
            return True
        pretrained = parameter_ids(network)
        trained = [
            parameter
            for name, parameter in self._weights.trainable.items()
            if id(parameter) in pretrained and ".pooler." not in name
        ]
        return state.get("trained_origin") in (None, digest_tensors(trained))

    def _check_settings(self, folder: Path, then: dict[str, object], first: dict[str, object] | None) -> None:
        """Refuse other settings, but for lengths: a script may choose new ones, or else gets the checkpoint's."""
        now = _without_weights(stored_fingerprint(self._model))
        first = first or then
        changed = differing_parts(then, now)
        refused = [name for name in changed if name not in _LENGTHS]
        if refused:
            raise CannotResumeError(
                f"Cannot resume from {str(folder)!r}: the model's {' and '.join(refused)} changed since it was "
                "written. Run the script as it was. If a callback made the change, load the model from the checkpoint."
            )
        for name in changed:
            if now[name] == first[name]:  # a callback had changed it; the ranks copy it from the main process
                owner = self._model if name == "max_seq_length" else self._model[0]
                setattr(owner, name, then[name])
            else:
                logger.warning(f"The model's {name} changed since {str(folder)!r} was written. The new one counts.")

    def _check_word_order(self, folder: Path) -> None:
        """Compare the vocabulary with the saved model's. Format 1 has no hash of a word tokenizer's word order."""
        saved = SentenceTransformer(str(folder), device="cpu", trust_remote_code=self._model.trust_remote_code)
        if vocabulary_digest(saved) != self.description["vocabulary"]:
            raise another_run_error(folder, "vocabulary")


def _describe_run(
    weights: Weights, objectives: Sequence[Objective], loaders: Sequence[Loader], args: FitArguments
) -> dict[str, object]:
    """Describe what must not differ at a resume. The keys are stored, and are the words of the error message."""
    miners = dict.fromkeys(miner for objective in objectives for miner in objective.traits.miners)
    teachers = [teacher for objective in objectives for teacher in objective.traits.teachers]
    return {
        "trained parameters": {name: list(tensor.shape) for name, tensor in weights.changing_tensors().items()},
        "frozen weights": weights.frozen_digest(),
        **describe_structure(weights.model),
        "architecture": [str(getattr(weights.model.config, name, "")) for name in _ARCHITECTURE],
        "losses": [type(loss).__name__ for loss in weights.losses],
        "optimizer": args.optimizer_name,
        "data length": [loader.size for loader in loaders],
        "order or names of objectives": [objective.name for objective in objectives if objective.is_named],
        "prompts": [[name, prompt] for name, prompt in prompts_to_save(objectives, args).items() if prompt],
        "teacher": [teacher.digest for teacher in teachers],
        "mining corpus": [miner.data_digest for miner in miners],
        "roles": [[each.roles.query_prompt or "", each.roles.document_prompt or ""] for each in objectives],
    }


def _without_weights(fingerprint: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in fingerprint.items() if name not in ("weights", "weight order")}
