"""The settings of fine-tuning. `training/defaults.py` fills in those that are left open."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..utils.checks import checked_count, checked_number, checked_real, require

_CHOICES = {"select": ("best", "last"), "mixed_precision": ("auto", "no", "bf16", "fp16")}
_OPTIONAL_NUMBERS = ("epochs", "learning_rate", "temperature", "teacher_temperature", "max_minutes")
_OPTIONAL_COUNTS = ("negatives_per_row", "mini_batch_size", "mini_batch_num_tokens", "lora")


@dataclass(frozen=True)
class Recipe:
    """How `fine_tune` mines, trains and selects. A run stores these fields, and resumes only with the same values.

    Attributes:
        epochs: The most times that each pair is trained on. It may be a fraction. None lets validation decide.
        batch_size: The rows of all processes together.
        learning_rate: The peak rate of all weights but the token embeddings. None chooses it by the model.
        temperature: Divides the similarities in the loss. None chooses it by the spread of the model's scores.
        num_negatives: How many negatives to mine for each query. 0 mines none. None puts similar pairs into one batch,
            where each one's positive is a hard negative of the others, or mines nothing if there are under 4,000 pairs
            and no corpus.
        negatives_per_row: How many of a row's negatives are drawn at each use. None chooses it by the kind of training.
        relative_margin: A mined negative scores below the positive, by this share of the positive's lead over a random
            passage. None filters nothing.
        false_negative_margin: The loss's margin for leaving out likely false negatives. None leaves out none.
        teacher_weight: The weight of the loss on a teacher's scores. None chooses it.
        teacher_temperature: Divides the teacher's scores. None chooses it by their range.
        hard_term: Add a loss over each query's own positive and negatives to the in-batch loss.
        symmetric: Also let each positive find its query.
        dropout: Keep the model's dropout. The result then depends on the number of processes.
        mini_batch_size: Save memory by gradient caching, with so many rows in one pass.
        seed: For the order of the rows.
        embedding_learning_rate: The rate of a transformer's token embeddings. None chooses it by the number of steps.
        mini_batch_num_tokens: Save memory by gradient caching, with so many tokens in one pass.
        select: "best" chooses among the checkpoints, their blends with the starting model, and that model itself.
            "last" validates nothing, trains for `epochs` or else one, and keeps the result whatever it scores.
        max_minutes: Fit the whole call into this time. The result then depends on the machine's speed.
        query_prompt: Goes before each query, and is saved with the model. None is the model's own.
        document_prompt: The same for passages.
        matryoshka: Also train and score the first so many dimensions of each vector, for each of these numbers.
        lora: Train LoRA adapters of this rank in place of the transformer's weights, and save them merged.
        mixed_precision: "auto" is bf16 on a GPU that has it, fp16 on another GPU, and fp32 on a CPU.
    """

    epochs: float | None = None
    batch_size: int = 32
    learning_rate: float | None = None
    temperature: float | None = None
    num_negatives: int | None = None
    negatives_per_row: int | None = None
    relative_margin: float | None = 0.05
    false_negative_margin: float | None = None
    teacher_weight: float | None = None
    teacher_temperature: float | None = None
    hard_term: bool = True
    symmetric: bool = True
    dropout: bool = False
    mini_batch_size: int | None = None
    seed: int = 0
    embedding_learning_rate: float | None = None
    mini_batch_num_tokens: int | None = None
    select: Literal["best", "last"] = "best"
    max_minutes: float | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None
    matryoshka: Sequence[int] = ()
    lora: int | None = None
    mixed_precision: Literal["auto", "no", "bf16", "fp16"] = "auto"

    def __post_init__(self) -> None:
        self._check_numbers()
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, got {getattr(self, name)!r}.")
        for name in ("query_prompt", "document_prompt"):
            if not isinstance(getattr(self, name), str | None):
                raise ValueError(f"{name} must be a text, such as 'query: ', got {getattr(self, name)!r}.")
        if isinstance(self.matryoshka, str | int):
            raise ValueError(f"matryoshka must be a list of sizes, such as [384, 128], got {self.matryoshka!r}.")
        sizes = {checked_count("matryoshka", size) for size in self.matryoshka or ()}
        object.__setattr__(self, "matryoshka", tuple(sorted(sizes, reverse=True)))
        if self.lora is not None:
            require("lora", "peft")
            if self.embedding_learning_rate:
                raise ValueError("With `lora` the token embeddings are frozen. Leave out `embedding_learning_rate`.")

    @property
    def given_prompts(self) -> dict[str, str]:
        """The prompts that replace the model's own, by role."""
        prompts = {"query": self.query_prompt, "document": self.document_prompt}
        return {role: prompt for role, prompt in prompts.items() if prompt is not None}

    def _check_numbers(self) -> None:
        checked_count("batch_size", self.batch_size)
        checked_count("seed", self.seed, least=0)
        checked_real("relative_margin", self.relative_margin)
        checked_real("false_negative_margin", self.false_negative_margin)
        given = {name: value for name, value in vars(self).items() if value is not None}
        for name, value in given.items():
            if name in _OPTIONAL_NUMBERS:
                checked_number(name, value)
            elif name in _OPTIONAL_COUNTS:
                checked_count(name, value)
            elif name in ("teacher_weight", "embedding_learning_rate"):
                checked_number(name, value, may_be_zero=True)
            elif name == "num_negatives":
                checked_count(name, value, least=0)
