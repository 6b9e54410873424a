"""Pools, ranks, chunks and files give what a subclass's own methods give."""

import inspect

import dill
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from sentence_transformers import CrossEncoder, SentenceTransformer, quantize_embeddings
from sentence_transformers.sentence_transformer import modules

from ...support import models
from ...support.stock import AFTER_6_0, unpatched
from ..common import assert_close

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
    model = load(zoo)
    path = tmp_path / "x.npy"
    assert_close(chunks(model, iter(TEXTS)), expected)
    model.encode_multi_process(TEXTS, output_path=path)
    assert_close(np.load(path), expected)
    with pytest.raises(ValueError, match="other vectors"):
        models.load(zoo).encode_multi_process(TEXTS, output_path=path)
    ranges = np.stack([expected.min(axis=0), expected.max(axis=0)])
    ours = model.encode_multi_process(TEXTS, precision="int8", ranges=ranges)
    assert np.abs(ours.astype(int) - quantize_embeddings(expected, "int8", ranges=ranges)).max() <= 1


class Doubling:
    def encode(self, inputs, prompt=None, *, factor=2, **options):
        return factor * super().encode(inputs, prompt=prompt, **options)


class Mixed(Doubling, SentenceTransformer):
    def encode_query(self, inputs, **options):
        return 1 + super().encode_query(inputs, **options)


@pytest.mark.parametrize("kind", [Prefixing, Mixed])
@pytest.mark.parametrize("method", ["encode", "encode_query", "encode_document"])
@pytest.mark.quick_cases(2)
def test_a_file_holds_a_subclasss_last_step(zoo, kind, method, tmp_path):
    model = load(zoo, kind)
    model.prompts.update(query="dap ", document="fit ")
    encode = getattr(model, method)
    expected = getattr(model, method)(TEXTS)
    for _ in range(2):
        found = encode(iter(TEXTS), output_path=tmp_path / "x.npy", accelerator=Accelerator())
        assert isinstance(found, np.memmap)
        assert_close(np.load(tmp_path / "x.npy"), expected)


def test_a_subclasss_own_options_reach_it_and_belong_to_the_file(zoo, model, tmp_path):
    own = load(zoo, Mixed)
    path = tmp_path / "x.npy"
    found = own.encode(TEXTS, "bap ", factor=3, output_path=path, convert_to_tensor=True)
    assert_close(found.numpy(), 3 * model.encode(TEXTS, prompt="bap "))
    with pytest.raises(ValueError, match="other vectors"):
        own.encode(TEXTS, "bap ", output_path=path)


class Shortening(SentenceTransformer):
    def encode(self, inputs, **options):
        usual = self.max_seq_length
        self.max_seq_length = 4
        try:
            return super().encode(inputs, **options)
        finally:
            self.max_seq_length = usual


class WithSecondModel(SentenceTransformer):
    def encode(self, inputs, **options):
        return np.hstack([super().encode(inputs, **options), self.others[0].encode(inputs, **options)])


class Quiet(SentenceTransformer):
    def encode(self, inputs, **options):
        return 2 * super().encode(inputs, show_progress_bar=False, **options)


class Binary(SentenceTransformer):
    def encode(self, inputs, precision="ubinary", **options):
        return super().encode(inputs, precision=precision, **options)


@pytest.mark.parametrize("kind", [Shortening, WithSecondModel, Quiet, Binary])
@pytest.mark.quick_cases(1)
def test_workers_give_what_an_override_gives_alone(zoo, kind, tmp_path):
    model = load(zoo, kind)
    options = {"precision": "float32"}
    model.others = [models.load(zoo, "roberta")]
    expected = model.encode(TEXTS, **options)
    assert_close(np.array(model.encode(TEXTS, output_path=tmp_path / "x.npy", device=["cpu"], **options)), expected)
    assert_close(chunks(model, TEXTS, device=["cpu"], **options), expected)


def test_an_override_that_changes_the_model_on_ranks(two, zoo):
    for result in two.run(lambda: load(zoo, Shortening).encode_multi_process(TEXTS)):
        assert_close(result, load(zoo, Shortening).encode(TEXTS))


def test_an_override_gets_the_inputs_and_types_that_the_caller_chose(zoo, tmp_path):
    class OfRecords(SentenceTransformer):
        def encode(self, inputs, **options):
            return super().encode([each["body"] for each in inputs], **options).tanh()

    model = load(zoo, OfRecords)
    records = [{"body": text} for text in TEXTS]
    options = {"convert_to_tensor": True, "output_path": tmp_path / "x.npy", "accelerator": Accelerator()}
    for inputs in (iter(records), records):
        torch.testing.assert_close(model.encode(inputs, **options), model.encode(records, convert_to_tensor=True))


def test_a_wrapped_method_looks_and_pickles_like_the_users_and_uninstall_restores_it():
    def encode(self, inputs, factor=2, **options):
        return factor

    kind = type("Own", (SentenceTransformer,), {"encode": encode})
    assert inspect.getfullargspec(kind.encode) == inspect.getfullargspec(encode)
    assert dill.loads(dill.dumps(kind.encode))(None, [], 3) == 3
    with unpatched():
        assert kind.encode is encode and "encode" not in vars(Mixed)
    assert kind.encode is not encode


def test_a_file_holds_a_cross_encoders_last_step(zoo, tmp_path):
    class Negated(CrossEncoder):
        def predict(self, pairs, **options):
            return -super().predict(pairs, **options)

    unmodified = models.cross_encoder(zoo, tmp_path / "model")
    pairs = list(zip(TEXTS, TEXTS[::-1]))
    Negated(str(tmp_path / "model"), device="cpu").predict(pairs=pairs, output_path=tmp_path / "x.npy")
    assert_close(np.load(tmp_path / "x.npy"), -unmodified.predict(pairs))


class Naming(SentenceTransformer):
    def encode(self, inputs, output_path=None, **options):
        return 2 * super().encode(inputs, output_path=output_path, **options)


def test_a_file_that_would_lack_the_last_step_is_refused(zoo, model, tmp_path):
    inherited = model.encode
    model.encode = lambda texts, **options: 2 * inherited(texts, **options)
    for own in (model, load(zoo, Naming)):
        with pytest.raises(ValueError, match="own encode: the file would lack"):
            own.encode(TEXTS, output_path=tmp_path / "x.npy")
    assert not list(tmp_path.iterdir())


def test_a_subclass_may_have_an_output_path_of_its_own(zoo, model, tmp_path):
    class Saving(SentenceTransformer):
        def encode(self, inputs, **options):
            path = options.pop("output_path")
            np.savetxt(path, super().encode(inputs, **options))

    load(zoo, Saving).encode(TEXTS[:3], output_path=tmp_path / "x.txt")
    np.testing.assert_allclose(np.loadtxt(tmp_path / "x.txt"), model.encode(TEXTS[:3]), atol=1e-6)


def test_a_last_step_over_all_texts_is_not_taken_window_by_window(zoo, tmp_path):
    class Centring(SentenceTransformer):
        def encode(self, inputs, **options):
            vectors = super().encode(inputs, **options)
            return vectors - vectors.mean(axis=0)

    model = load(zoo, Centring)
    options = {"accelerator": Accelerator()}
    assert_close(
        np.array(model.encode(TEXTS[:9], output_path=tmp_path / "few.npy", **options)), model.encode(TEXTS[:9])
    )
    with pytest.raises(ValueError, match="depends on the other texts"):
        model.encode(TEXTS, output_path=tmp_path / "x.npy", **options)
    with pytest.raises(ValueError, match="depends on the other texts"):
        chunks(model, TEXTS, **options)


@pytest.mark.parametrize("name", ["is_singular_input", "get_model_kwargs", "supports", "preprocess", "eval", "forward"])
def test_a_method_gets_the_calls_that_stock_makes(model, speedups, name):
    def method(self, *args, **options):
        self.calls = [*self.calls, repr((args, options))]
        return getattr(SentenceTransformer, name)(self, *args, **options)

    model.__class__ = type("Own", (SentenceTransformer,), {name: method, "calls": ()})
    with unpatched():
        model.encode(TEXTS[:40])
    expected = model.calls
    model.calls = ()
    model.encode(TEXTS[:40])
    assert model.calls == expected != ()


def test_an_engine_gives_own_preprocessing_stocks_batches_and_arguments(zoo, model):
    class ByNumber(SentenceTransformer):
        def preprocess(self, inputs, prompt):
            assert len(inputs) <= 32
            return super().preprocess([TEXTS[row] for row in inputs], prompt=prompt)

        def is_singular_input(self, inputs):
            return isinstance(inputs, int)

    assert_close(load(zoo, ByNumber).encode(range(300), accelerator=Accelerator()), model.encode(TEXTS))


def test_a_call_that_needs_a_pool_starts_and_stops_it_through_the_subclass(zoo, model, tmp_path):
    calls = []

    class Noting(SentenceTransformer):
        def start_multi_process_pool(self, target_devices=None):
            calls.append(target_devices)
            return super().start_multi_process_pool(target_devices)

        def stop_multi_process_pool(self, pool):
            calls.append("stop")
            super().stop_multi_process_pool(pool)

    found = load(zoo, Noting).encode(TEXTS, device=["cpu"], output_path=tmp_path / "x.npy")
    assert_close(np.array(found), model.encode(TEXTS))
    assert calls == [["cpu"], "stop"]


def test_a_subclass_on_ranks(two, zoo, expected, tmp_path):
    def encode():
        model = load(zoo)
        accelerator = Accelerator()
        on_disk = model.encode_multi_process(TEXTS, accelerator=accelerator, output_path=tmp_path / "x.npy")
        return np.array(on_disk), model.encode_multi_process(TEXTS), chunks(model, TEXTS)

    for results in two.run(encode):
        for result in results:
            assert_close(result, expected)


def test_an_instance_attribute_counts_as_a_subclass(model, expected):
    inherited = model.encode
    model.encode = lambda texts, **options: 2 * inherited([f"bap {text}" for text in texts], **options)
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
@pytest.mark.quick_cases(1)
def test_an_encode_that_is_built_on_encode_multi_process_has_its_effect_once(zoo, expected, kind):
    model = load(zoo, kind)
    with model.start_multi_process_pool(["cpu"]) as model.pool:
        assert_close(model.encode(TEXTS), expected)
        assert_close(chunks(model, TEXTS, model.pool), expected)


@AFTER_6_0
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
    model.prompts = prompts
    texts = TEXTS[:9]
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
