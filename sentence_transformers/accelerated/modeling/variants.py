"""Transformer modules whose network differs from what its configuration alone would build."""

from __future__ import annotations

from typing import Any

from sentence_transformers.sentence_transformer.modules import Transformer
from sentence_transformers.sparse_encoder.modules import MLMTransformer
from transformers import MODEL_MAPPING


class Variant(Transformer):
    """A Transformer with an altered network. Its settings and their format version are in the config under `key`."""

    key: str
    version = 1

    @staticmethod
    def alter(network: Any, settings: dict[str, Any]) -> None:
        """Change a newly built network, before its weights are loaded."""
        raise NotImplementedError

    @classmethod
    def adopt(cls, module: Transformer, **settings: Any) -> None:
        module.__class__ = cls
        setattr(module.model.config, cls.key, {"version": cls.version, **settings})

    def _load_model(self, path: str, task: str, config: Any, backend: str, is_peft_model: bool, **options: Any) -> Any:
        settings, plain, alter = getattr(config, self.key), MODEL_MAPPING[type(config)], self.alter
        if settings["version"] > self.version:
            raise ValueError(
                f"{path!r} has {self.key} in format {settings['version']}, and this release reads up to "
                f"{self.version}. Upgrade sentence-transformers-accelerated."
            )
        if backend != "torch" or is_peft_model:
            raise ValueError(f"{path!r} has {self.key}, and loads only with backend='torch' and without adapters.")

        def build(network: Any, *args: Any, **kwargs: Any) -> None:
            plain.__init__(network, *args, **kwargs)
            alter(network, settings)

        altered: Any = type(plain.__name__, (plain,), {"__init__": build, "__module__": plain.__module__})
        network = altered.from_pretrained(path, config=config, **options)
        network.__class__ = plain
        return network


def is_plain_transformer(module: Any) -> bool:
    """Whether the module tokenises and calls its network as upstream's `Transformer` does."""
    return type(module) in (Transformer, MLMTransformer) or isinstance(module, Variant)
