"""Transformer modules whose network differs from what its configuration alone would build."""

from __future__ import annotations

from typing import Any, ClassVar

from sentence_transformers.sentence_transformer.modules import Transformer
from sentence_transformers.sparse_encoder.modules import MLMTransformer
from transformers import MODEL_MAPPING, PretrainedConfig, PreTrainedModel

from ..utils.stored_format import StoredFormat


class Variant(Transformer):
    """A Transformer whose network is altered after it is built, as by pruning.

    The network's config stores the variant's settings and their format version under `key`.
    """

    key: ClassVar[str]
    stored_format: ClassVar[StoredFormat]

    @staticmethod
    def alter(network: PreTrainedModel, settings: dict[str, int]) -> None:
        """Change a newly built network, before its weights are loaded."""
        raise NotImplementedError

    @classmethod
    def adopt(cls, module: Transformer, **settings: int) -> None:
        """Turn the module into this variant in place, and record the settings in its config."""
        module.__class__ = cls
        setattr(module.model.config, cls.key, {"version": cls.stored_format.version, **settings})

    def _load_model(
        self, path: str, task: str, config: PretrainedConfig, backend: str, is_peft_model: bool, **options: Any
    ) -> PreTrainedModel:
        stored = getattr(config, self.key)
        settings = self.stored_format.migrate(stored, stored["version"], f"The {self.key} entry of {path!r}")
        if backend != "torch" or is_peft_model:
            raise ValueError(f"{path!r} has {self.key}, and loads only with backend='torch' and without adapters.")
        stock_class = MODEL_MAPPING[type(config)]
        alter = self.alter  # the class below must not keep this module alive

        def build_and_alter(network: PreTrainedModel, *args: object, **kwargs: object) -> None:
            stock_class.__init__(network, *args, **kwargs)
            alter(network, settings)

        # `from_pretrained` builds the network and loads its weights in one call, so a subclass alters it in between.
        attributes = {"__init__": build_and_alter, "__module__": stock_class.__module__}
        altered_class: type[PreTrainedModel] = type(stock_class.__name__, (stock_class,), attributes)
        network = altered_class.from_pretrained(path, config=config, **options)
        network.__class__ = stock_class
        return network


def is_standard_transformer(module: object) -> bool:
    """Whether the module tokenises and calls its network as upstream's `Transformer` does."""
    return type(module) in (Transformer, MLMTransformer) or isinstance(module, Variant)
