import random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings, strategies
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.modeling import tokenizing
from sentence_transformers.accelerated.modeling.token_arrays import token_arrays
from sentence_transformers.accelerated.modeling.tokenizing import shortened, tokenize
from sentence_transformers.sentence_transformer import modules
from tokenizers.pre_tokenizers import ByteLevel

from ..encoding.test_pool import assert_close
from ..support import models

WITH_EMPTY = ["a", "bap dar", "", "b", ""]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Decoders whose byte-level tokenizers add no special tokens."""
    folder = tmp_path_factory.mktemp("bare")
    vocabulary = {token: number for number, token in enumerate([*sorted(ByteLevel.alphabet()), "ba", "<|endoftext|>"])}
    shape = {"vocab_size": len(vocabulary), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape.update(bos_token_id=None, eos_token_id=None, initializer_range=0.2)
    kinds = {
        "qwen2": (transformers.Qwen2Config(**shape, num_key_value_heads=2, intermediate_size=16), "Qwen2Tokenizer"),
        "gpt2": (transformers.GPT2Config(**shape), "GPT2Tokenizer"),
    }
    for kind, (config, tokenizer) in kinds.items():
        torch.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(folder / kind)
        tokenizer = getattr(transformers, tokenizer)(vocab=vocabulary, merges=[("b", "a")], pad_token="<|endoftext|>")
        tokenizer.save_pretrained(folder / kind)
    return folder


def decoder(folder, kind, side="right"):
    first = modules.Transformer(str(folder / kind), max_seq_length=33)
    first.tokenizer.padding_side = side
    return SentenceTransformer(modules=[first, modules.Pooling(16, ("mean", "cls", "lasttoken"))], device="cpu")


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_empty_texts_alone_give_their_rows_of_stocks_padded_batch(bare, kind, side):
    model = decoder(bare, kind, side)
    assert model.preprocess([""])["input_ids"].shape == (1, 0)
    expected = model.encode(WITH_EMPTY)
    assert_close(model(tokenize(model, ["", ""]))["sentence_embedding"].detach().numpy(), expected[[2, 4]])
    with model.start_multi_process_pool(["cpu"] * 2) as pool:
        for chunk_size in (None, 1, 2, 5):
            assert_close(model.encode(WITH_EMPTY, pool=pool, chunk_size=chunk_size), expected)
        assert_close(model.encode(WITH_EMPTY, pool=pool, batch_size=1)[[2, 4]], expected[[2, 4]])
        assert len(model.encode([""], pool=pool, output_value="token_embeddings")[0]) == 0


def test_a_rank_whose_share_is_an_empty_text(two, bare):
    for result in two.run(lambda: decoder(bare, "qwen2").encode_multi_process(["a", ""], chunk_size=1)):
        assert_close(result, decoder(bare, "qwen2").encode(["a", ""]))


def words(count, seed):
    return " ".join(random.Random(seed).choices(models.WORDS, k=count))


def assert_stocks_tokens(model, texts, **options):
    ours, stock = tokenize(model, texts, **options), model.preprocess(texts, **options)
    assert ours.keys() == stock.keys()
    for key, value in stock.items():
        np.testing.assert_array_equal(ours[key], value)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["bert", "qwen2"])
def test_long_pairs_are_cut_and_keep_stocks_tokens(model, bare, monkeypatch, kind, side):
    model = model if kind == "bert" else decoder(bare, kind)  # both leave an odd number of tokens for the pair
    model.tokenizer.truncation_side = side
    model.max_seq_length = 128 if kind == "bert" else 127
    for name, value in {"_LONG": 512, "_COUNTED_AT_ONCE": 1024, "_OVERLAP": 128}.items():
        monkeypatch.setattr(tokenizing, name, value)  # stock, the reference, needs gigabytes for two longer texts
    unit = 100 if kind == "bert" else 30  # words for about 100 tokens
    long, longer, short = words(10 * unit, 0), words(14 * unit, 1), words(5 * unit, 3)
    sparse = words(8 * unit, 2).replace(" ", " " * 3)
    cut = [("bap", longer), [longer, "bap"], (long, longer), (longer, long), (sparse, long), (longer, short)]
    for pair in (*cut, (long, long), (long, long + " bap"), (long + " bap", long)):
        assert_stocks_tokens(model, [pair])
    for pair in ((long, long), (long, "dap " * 9 + long), (short, long)):
        assert_stocks_tokens(model, [pair], prompt="dap " * 9)
    for pair, pieces in zip(cut, shortened(model, cut, None, {})):
        assert len("".join(pieces)) < len("".join(pair))


def test_a_huge_text_in_a_pair_is_never_tokenised_whole(model):
    huge = words(1000, 0) * 10_000
    assert len(shortened(model, [("bap", huge)], None, {})[0][1]) < 5000


def test_a_router_cuts_by_the_branch_that_gets_the_text(zoo):
    query, document = (list(models.load(zoo)) for _ in range(2))
    query[0].tokenizer.truncation_side = "left"
    model = SentenceTransformer(modules=[modules.Router.for_query_document(query, document)], device="cpu")
    long = words(9000, 0)
    for texts, extra in (([long], {"task": "query"}), ([long], {}), ([{"query": long}], {})):
        assert_stocks_tokens(model, texts, **extra)
        assert len(str(shortened(model, texts, None, extra))) < 20_000


def test_a_subclass_preprocesses_the_whole_text_and_needs_no_prompt_argument(zoo):
    class Ending(SentenceTransformer):
        def preprocess(self, texts):
            return super().preprocess([text[-100:] for text in texts])

    assert_stocks_tokens(Ending(str(zoo / "bert"), device="cpu"), [words(9000, 0)])


def test_a_tokenizer_without_a_length_limit(model):
    model.max_seq_length = int(1e30)
    assert_stocks_tokens(model, [words(9000, 0)])


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_token_arrays_are_stocks_features(zoo, kind):
    model = models.load(zoo, kind)
    model[0].query_length = 5
    if kind == "bert":
        model.tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    pieces = strategies.sampled_from(["bap", "DOR", " ", "\n", "[PAD]", "[SEP]", "é", "漢", ".", "kit " * 70])
    text = strategies.lists(pieces, max_size=6).map("".join)
    options = strategies.sampled_from([{}, {"prompt": "bap: "}, {"task": "query"}, {"prompt": "d", "max_length": 9}])

    @settings(max_examples=30, deadline=None, derandomize=True)
    @given(strategies.lists(text, min_size=16, max_size=20), options)
    def check(texts, options):
        found, expected = token_arrays(model, texts, options), model.preprocess(texts, **options)
        assert list(found) == list(expected)
        for key, value in expected.items():
            assert torch.equal(found[key], value) if torch.is_tensor(value) else found[key] == value

    check()
    model[0].processing_kwargs = {"text": {"add_special_tokens": False}}
    assert token_arrays(model, models.texts(20), {}) is None
