import numpy as np
import pytest
from accelerate import Accelerator
from sentence_transformers import SentenceTransformer, quantize_embeddings
from sentence_transformers.sentence_transformer import modules

from ..support import models
from ..support.ranks import logged
from .test_pool import assert_close

TEXTS = models.texts(300, longest=8)


class Prefixing(SentenceTransformer):
    calls = 0

    def encode(self, inputs, **options):
        self.calls += 1
        return 2 * super().encode([f"bap {text}" for text in inputs], **options)


def load(zoo, kind=Prefixing):
    return kind(str(zoo / "bert"), device="cpu")


def chunks(model, *arguments, **options):
    return np.concatenate([vectors for _, vectors in model.encode_chunks(*arguments, **options)])


@pytest.fixture
def expected(model):
    return 2 * model.encode([f"bap {text}" for text in TEXTS])


def test_a_subclass_encodes_once_in_the_parent_and_the_workers_do_the_work(zoo, expected):
    model = load(zoo)
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    with model.start_multi_process_pool(["cpu"] * 2) as pool:
        assert_close(model.encode_multi_process(TEXTS, pool), expected)
        assert_close(model.encode(TEXTS, pool=pool), expected)
        assert_close(model.encode_document(TEXTS, pool=pool), expected)
    assert_close(model.encode_multi_process(iter(TEXTS)), expected)
    assert (model.calls, passes) == (4, [])


def test_chunks_and_files_hold_what_a_subclass_returns(zoo, expected, tmp_path):
    model, path = load(zoo), tmp_path / "x.npy"
    assert_close(chunks(model, iter(TEXTS)), expected)
    model.encode_multi_process(TEXTS, output_path=path)
    assert_close(np.load(path), expected)
    with pytest.raises(ValueError, match="other vectors"):
        models.load(zoo).encode_multi_process(TEXTS, output_path=path)
    ranges = np.stack([expected.min(axis=0), expected.max(axis=0)])
    ours = model.encode_multi_process(TEXTS, precision="int8", ranges=ranges)
    assert np.abs(ours.astype(int) - quantize_embeddings(expected, "int8", ranges=ranges)).max() <= 1


def test_a_file_written_from_within_a_subclass_comes_with_a_warning(zoo, expected, tmp_path):
    with logged() as messages:
        assert_close(np.array(load(zoo).encode(TEXTS, output_path=tmp_path / "x.npy")), expected)
    assert "encode_multi_process(output_path" in messages[0]


def test_a_subclass_on_ranks(two, zoo, expected, tmp_path):
    def encode():
        model, accelerator = load(zoo), Accelerator()
        on_disk = model.encode_multi_process(TEXTS, accelerator=accelerator, output_path=tmp_path / "x.npy")
        return np.array(on_disk), model.encode_multi_process(TEXTS), chunks(model, TEXTS)

    for results in two.run(encode):
        for result in results:
            assert_close(result, expected)


def test_an_instance_attribute_counts_as_a_subclass(model, expected):
    plain = model.encode
    model.encode = lambda texts, **options: 2 * plain([f"bap {text}" for text in texts], **options)
    assert_close(model.encode_multi_process(TEXTS), expected)
    assert_close(chunks(model, TEXTS), expected)


class Delegating(SentenceTransformer):
    def encode(self, inputs, **options):
        return 2 * self.encode_multi_process([f"bap {text}" for text in inputs], self.pool)


class Forwarding(SentenceTransformer):
    def encode(self, inputs, **options):
        return 2 * self.encode_multi_process([f"bap {text}" for text in inputs], **options)


class DelegatingOnce(Prefixing):
    def encode(self, inputs, pool=None, **options):
        return super().encode(inputs, pool=pool, **options) if pool else self.encode_multi_process(inputs, self.pool)


@pytest.mark.parametrize("kind", [Delegating, Forwarding, DelegatingOnce])
def test_an_encode_that_is_built_on_encode_multi_process_has_its_effect_once(zoo, expected, kind):
    model = load(zoo, kind)
    with model.start_multi_process_pool(["cpu"]) as model.pool:
        assert_close(model.encode(TEXTS), expected)
        assert_close(chunks(model, TEXTS, model.pool), expected)


def test_workers_run_a_subclasss_inference(zoo, expected):
    class Inferring(SentenceTransformer):
        def _inference(self, inputs, **options):
            return 2 * super()._inference([f"bap {text}" for text in inputs], **options)

    assert_close(load(zoo, Inferring).encode_multi_process(TEXTS), expected)


def test_a_result_that_is_no_matrix_is_refused_in_chunks(model):
    model.encode = lambda texts, **options: {"dense": texts}
    assert model.encode_multi_process(["bap"]) == {"dense": ["bap"]}
    with pytest.raises(ValueError, match="one vector a text"):
        chunks(model, TEXTS)


@pytest.mark.parametrize("prompts", [{}, {"query": "bap ", "document": "dap "}, {"passage": "fat ", "corpus": "gas "}])
def test_chunks_get_the_prompt_and_route_of_queries_and_documents(zoo, prompts):
    router = modules.Router.for_query_document(list(models.load(zoo)), list(models.load(zoo, "roberta")))
    model = SentenceTransformer(modules=[router], device="cpu")
    model.prompts, texts = prompts, TEXTS[:9]
    with model.start_multi_process_pool(["cpu"]) as pool:
        for options in ({}, {"prompt": "lop "}):
            assert_close(chunks(model, texts, pool, encode_as="query", **options), model.encode_query(texts, **options))
            documents = model.encode_document(texts, **options)
            assert_close(chunks(model, texts, pool, encode_as="document", **options), documents)
        assert_close(chunks(model, texts, pool, task="query"), model.encode(texts, task="query"))


def test_chunks_go_through_a_subclasss_encode_document(zoo, expected):
    class Documents(SentenceTransformer):
        def encode_document(self, inputs, **options):
            return 2 * super().encode_document(inputs, prompt="bap ", **options)

    assert_close(chunks(load(zoo, Documents), TEXTS, encode_as="document"), expected)


@pytest.mark.parametrize("options", [{"encode_as": "passage"}, {"encode_as": "query", "task": "document"}])
def test_a_bad_encode_as_is_named(model, options):
    with pytest.raises(ValueError, match="encode_as"):
        model.encode_chunks(TEXTS, **options)
