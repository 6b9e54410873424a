import copy
import json
import logging
import random
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator
from peft import LoraConfig
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.utils.fingerprint import differing_parts, fingerprint, stored_fingerprint
from sentence_transformers.accelerated.utils.model_settings import describe
from sentence_transformers.sentence_transformer import losses as L
from sentence_transformers.sentence_transformer import modules
from tokenizers import normalizers
from torch.utils.data import DataLoader

from ..support import models
from ..support.ranks import logged
from ..support.reference import SGD

TEXTS = models.texts(600)


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self._factor = 1.0
        self.words = {"bap", "dap"}
        self.dims_to_drop = 1
        self.function = partial(torch.mul, other=1)
        self.table = np.zeros((3, 3))
        self.graph = torch.eye(3).to_sparse()
        self.logger = logging.getLogger("mine")
        self.library = torch
        self.tree = {"children": []}
        self.tree["children"].append({"parent": self.tree})

    def forward(self, features):
        return {**features, "sentence_embedding": features["sentence_embedding"] * self._factor}


def swap_layers(model):
    layers = model.transformers_model.encoder.layer
    first, second = (layer.output.dense.weight for layer in layers)
    first.data, second.data = second.data, first.data


CHANGES = {
    "a weight": lambda model: next(model.parameters()).data[7].neg_(),
    "swapped weights": swap_layers,
    "max_seq_length": lambda model: setattr(model, "max_seq_length", 4),
    "add_eos_token": lambda model: setattr(model.tokenizer, "add_eos_token", True),
    "an added token": lambda model: model.tokenizer.add_tokens(["bapdap"]),
    "the normalizer": lambda model: setattr(model.tokenizer.backend_tokenizer, "normalizer", normalizers.Strip()),
    "split_special_tokens": lambda model: setattr(model.tokenizer, "split_special_tokens", True),
    "a chat template": lambda model: setattr(model.tokenizer, "chat_template", "{{ messages }}"),
    "processing_kwargs": lambda model: model[0].processing_kwargs.update(text={"max_length": 3}),
    "the configuration": lambda model: setattr(model[0].config, "is_causal", True),
    "pooling": lambda model: setattr(model[1], "include_prompt", False),
    "an attribute of the user's module": lambda model: setattr(model[2], "_factor", 2.0),
    "a set in the user's module": lambda model: model[2].words.add("gas"),
    "an attribute named like dropout": lambda model: setattr(model[2], "dims_to_drop", 8),
    "a function's argument": lambda model: setattr(model[2], "function", partial(torch.mul, other=2)),
    "an array": lambda model: model[2].table.fill(1),
    "a sparse tensor": lambda model: setattr(model[2], "graph", 2 * model[2].graph),
    "an unsaved buffer": lambda model: model[0].model.embeddings.position_ids.zero_(),
    "a hook": lambda model: model[0].register_forward_hook(lambda *_: None),
    "a replaced method": lambda model: setattr(model, "preprocess", lambda texts: texts),
    "another module": lambda model: model.append(modules.Normalize()),
}
NO_CHANGES = {
    "encoding": lambda model: model.encode(["bap", "dap " * 200], prompt="gas"),
    "hidden states once": lambda model: model[0].model(torch.ones(1, 3).long(), output_hidden_states=True),
    "training mode": lambda model: model.train(),
    "freezing": lambda model: model.requires_grad_(False),
    "dropout": lambda model: setattr(model[0].model.embeddings.dropout, "p", 0.5),
    "activation checkpointing": lambda model: model[0].model.gradient_checkpointing_enable(),
    "prompts, which each call resolves": lambda model: model.prompts.update(query="bap"),
    "a counter on the model": lambda model: setattr(model, "calls", 1),
    "a wrapper of encode": lambda model: setattr(model, "encode", lambda texts: texts),
    "the unused pooler": lambda model: model[0].model.pooler.dense.reset_parameters(),
}


@pytest.mark.parametrize("name", [*CHANGES, *NO_CHANGES])
def test_the_fingerprint_follows_what_decides_a_vector_and_nothing_else(model, name):
    before = fingerprint(model.append(Scaled()))
    (CHANGES | NO_CHANGES)[name](model)
    assert (fingerprint(model) != before) == (name in CHANGES)


def test_rotary_frequencies_count(zoo):
    model = models.load(zoo, "llama")
    before = fingerprint(model)
    model[0].model.rotary_emb.inv_freq.div_(4)
    assert fingerprint(model) != before


def test_a_pooler_that_gives_the_vector_counts(zoo):
    output = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
    first = modules.Transformer(str(zoo / "bert-base"), modality_config=output, module_output_name="sentence_embedding")
    model = SentenceTransformer(modules=[first])
    before = fingerprint(model)
    first.model.pooler.dense.reset_parameters()
    assert fingerprint(model)["weights"] != before["weights"]


def test_the_choice_of_adapters_counts(model):
    model.add_adapter(LoraConfig(r=2, init_lora_weights=False))
    before = fingerprint(model)
    model.disable_adapters()
    assert fingerprint(model) != before
    model.enable_adapters()
    assert fingerprint(model) == before


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_copy_and_a_saved_model_have_the_same_fingerprint(zoo, tmp_path, kind):
    model = models.load(zoo, kind)
    stored = json.loads(json.dumps(stored_fingerprint(model)))
    model.save(str(tmp_path), create_model_card=False)
    for same in (model, copy.deepcopy(model), SentenceTransformer(str(tmp_path))):
        assert stored_fingerprint(same) == stored
        assert fingerprint(same) == fingerprint(model)


def test_after_an_upgrade_only_the_lasting_parts_are_compared(model):
    now = stored_fingerprint(model)
    assert differing_parts(now | {"tokenizer": "x"}, now) == ["tokenizer"]
    assert differing_parts(now | {"tokenizer": "x", "libraries": "older"}, now) == []
    assert differing_parts(now | {"weights": "x", "libraries": "older"}, now) == ["weights"]


def test_the_order_of_a_set_or_a_dict_does_not_show_but_that_of_a_list_does():
    draws = random.Random(0)
    for _ in range(50):
        words = draws.sample(models.WORDS, 20)
        other = words[::-1]
        assert repr(describe([set(words), {w: {w} for w in words}])) == repr(
            describe([set(other), {w: {w} for w in other}])
        )
        assert describe({"vocab": words}) != describe({"vocab": other})


def test_a_running_pool_follows_the_tokenizer(model):
    with model.start_multi_process_pool(["cpu"]) as pool:
        before = model.encode(TEXTS[:20], pool=pool)
        model.tokenizer.eos_token = "[MASK]"
        model.tokenizer.add_eos_token = True
        expected = model.encode(TEXTS[:20])
        assert abs(expected - before).max() > 0.01
        np.testing.assert_allclose(model.encode(TEXTS[:20], pool=pool), expected, atol=1e-5)


@pytest.fixture(scope="module")
def masked_lm(zoo):
    transformers.BertForMaskedLM.from_pretrained(zoo / "bert-base").save_pretrained(zoo / "masked-lm")
    transformers.AutoTokenizer.from_pretrained(zoo / "bert-base").save_pretrained(zoo / "masked-lm")

    def load():
        torch.seed()
        return SentenceTransformer(str(zoo / "masked-lm"), device="cpu")

    return load


def test_a_file_resumes_with_a_newly_drawn_pooler_on_any_ranks(two, masked_lm, tmp_path):
    def encode(texts):
        return np.array(masked_lm().encode_multi_process(texts, output_path=tmp_path / "x.npy", chunk_size=64))

    with pytest.raises(ValueError, match="row 500"):
        encode(iter([*TEXTS[:500], None]))
    for vectors in two.run(lambda: encode(iter(TEXTS))):
        np.testing.assert_allclose(vectors, masked_lm().encode(TEXTS), atol=1e-5)


def test_a_file_is_refused_for_a_tokenizer_that_only_some_texts_would_show(model, tmp_path):
    def encode():
        model.encode(TEXTS[:8], output_path=tmp_path / "x.npy", accelerator=Accelerator())

    encode()
    model.tokenizer.split_special_tokens = True
    with pytest.raises(ValueError, match=r"model \(tokenizer\)"):
        encode()


def test_a_checkpoint_resumes_with_a_newly_drawn_frozen_pooler(masked_lm, tmp_path):
    def train(epochs, length=128):
        model = masked_lm()
        model.max_seq_length = length
        objectives = [(DataLoader(models.examples(8), 4), L.CosineSimilarityLoss(model))]
        options = {"checkpoint_path": tmp_path, "resume_from_checkpoint": True, "learning_rates": {"pooler": 0}}
        with logged() as messages:
            model.fit(objectives, epochs=epochs, **options, **SGD)
        return messages

    train(1)
    assert train(2) == []
    assert "max_seq_length changed" in train(3, length=8)[0]
