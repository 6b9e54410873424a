"""Plain `encode` and `predict` skip the padding, give stock's results, and leave model and process as they were."""

import copy
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers import __version__ as VERSION
from sentence_transformers.accelerated import explain_speedups
from sentence_transformers.accelerated.encoding.streamed import chunks_for_streams
from sentence_transformers.accelerated.modeling import attention, optimize
from sentence_transformers.accelerated.modeling.architectures import MASKED_ATTENTION, PACKABLE
from sentence_transformers.accelerated.modeling.cpu import matmul
from sentence_transformers.accelerated.modeling.cpu.streams import open_streams
from sentence_transformers.accelerated.utils.fingerprint import fingerprint
from sentence_transformers.accelerated.utils.switches import MAX_BATCH_TOKENS, SPEEDUPS
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sparse_encoder import modules as sparse

from ..modeling.test_hooks import HOOKS, centred
from ..support import models
from ..support.models import WIDTH
from ..support.stock import assert_as_stock, unpatched

pytestmark = pytest.mark.usefixtures("speedups")
TEXTS = [*models.texts(40, longest=60), "bap [PAD] dap", "", "dap"]
PAIRS = list(zip(models.texts(43, seed=1, longest=6), TEXTS))
BIDIRECTIONAL = [("gemma3_text", {"use_bidirectional_attention": True}), ("qwen3", {"is_causal": False})]
PACKED = [*((name, {}) for name in sorted({*PACKABLE, "mpnet"})), *BIDIRECTIONAL]


def assert_packed_as_stock(run, model, call):
    assert explain_speedups(model).path == "packed", explain_speedups(model)
    run.reset_mock()
    assert_as_stock(call)
    assert run.call_count > 2


def with_lora(model):
    for module in model.modules():
        if isinstance(module, modules.Transformer):
            config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, r=2, lora_alpha=1)
            module.model.add_adapter(config)
    return model


@pytest.mark.parametrize(("name", "options"), PACKED)
def test_every_packed_architecture(zoo, tmp_path, speedups, monkeypatch, name, options):
    model = models.of_architecture(zoo, tmp_path, name, **options)
    assert_packed_as_stock(speedups, model, lambda: model.encode(TEXTS))
    assert_packed_as_stock(speedups, with_lora(model), lambda: model.encode(TEXTS))
    monkeypatch.setattr(attention, "_on_cpu", attention._padded_again)  # as on a GPU
    assert_packed_as_stock(speedups, model, lambda: model.encode(TEXTS))


@pytest.mark.parametrize("name", sorted(MASKED_ATTENTION - PACKABLE - {"mpnet"}))
def test_other_known_architectures_run_by_length(zoo, tmp_path, name):
    model = models.of_architecture(zoo, tmp_path, name, d_kv=8, d_ff=48, initializer_factor=0.5)
    assert explain_speedups(model) == ("grouped", f"its architecture, {name}, cannot be packed")
    assert_as_stock(lambda: model.encode(TEXTS))


@pytest.mark.parametrize("pooling", ["cls", "max", "weightedmean", "lasttoken", ("cls", "mean")])
@pytest.mark.parametrize(
    ("name", "side"), [("bert", "right"), ("mpnet", "right"), ("roberta", "left"), ("qwen3", "left")]
)
def test_every_pooling(zoo, tmp_path, speedups, name, side, pooling):
    model = models.of_architecture(zoo, tmp_path, name, pooling, side=side)
    assert_packed_as_stock(speedups, model, lambda: model.encode(TEXTS))
    model[1].include_prompt = False
    assert_packed_as_stock(speedups, model, lambda: model.encode(TEXTS, prompt="fat gas: "))


@pytest.mark.parametrize(
    "options",
    [
        {"output_value": "token_embeddings"},
        pytest.param({"output_value": None}, marks=pytest.mark.skipif(VERSION == "6.0.0", reason="stock fails")),
        {"convert_to_tensor": True, "normalize_embeddings": True, "truncate_dim": 8},
        {"convert_to_numpy": False, "batch_size": 5, "device": "cpu"},
        {"output_value": "attention_mask", "convert_to_numpy": False},
        {"precision": "ubinary", "batch_size": 1},
        {"processing_kwargs": {"text": {"padding_side": "left"}}},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_every_output(zoo, kind, options):
    model = models.load(zoo, kind)
    assert_as_stock(lambda: model.encode(TEXTS, **options))


def test_every_kind_of_input(model, speedups):
    for inputs in (tuple(TEXTS), np.array(TEXTS), PAIRS, [{"text": text} for text in TEXTS]):
        assert_packed_as_stock(speedups, model, lambda inputs=inputs: model.encode(inputs))
    for inputs in ([], "bap", ["bap"]):
        assert_as_stock(lambda inputs=inputs: model.encode(inputs))


def test_hidden_states_reach_a_layer_pooling(zoo, speedups):
    model = models.load(zoo, "roberta")
    model[0].config.output_hidden_states = True
    model.insert(1, modules.WeightedLayerPooling(WIDTH, num_hidden_layers=2, layer_start=0))
    assert_packed_as_stock(speedups, model, lambda: model.encode(TEXTS))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("name", ["bert", "mpnet", "modernbert"])
def test_onednn_gets_few_shapes_on_any_processor(zoo, tmp_path, speedups, monkeypatch, name):
    for module in (matmul, optimize):
        monkeypatch.setattr(module, "prefers_onednn", lambda: True)
    dense = models.of_architecture(zoo, tmp_path / "dense", name, "cls")
    cross, splade = models.cross_encoder(zoo, tmp_path / "cross", name), models.splade(zoo, tmp_path / "splade", name)
    assert_packed_as_stock(speedups, cross, lambda: cross.predict(PAIRS))
    assert_packed_as_stock(speedups, splade, lambda: splade.encode(TEXTS))
    dense[0].config.output_hidden_states = True
    assert_packed_as_stock(speedups, dense, lambda: dense.encode(TEXTS, output_value="token_embeddings"))
    counts = [sum(call.args[-1]) for call in speedups.call_args_list]
    assert all(count % 32 == 0 or 288 < count <= 300 for count in counts)


@pytest.mark.parametrize("seed", range(20))
def test_the_streams_chunks_hold_each_row_once_and_outgrow_no_batch_of_stocks(seed):
    draw = np.random.default_rng(seed)
    lengths = draw.integers(1, draw.choice([3, 200, 20_000]), draw.integers(1, 400)).tolist()
    batch_size = int(draw.integers(1, 65))
    chunks = chunks_for_streams(lengths, batch_size)
    assert sorted(row for chunk in chunks for row in chunk) == list(range(len(lengths)))
    assert all(len(chunk) * max(lengths[row] for row in chunk) <= batch_size * max(lengths) for chunk in chunks)


def test_texts_of_one_token(zoo, tmp_path, speedups):
    model = models.of_architecture(zoo, tmp_path, "qwen3")
    model[0].processing_kwargs = {"text": {"add_special_tokens": False}}
    assert_packed_as_stock(speedups, model, lambda: model.encode(["bap", "dap dar", "gas"] * 20, batch_size=1))
    assert_as_stock(lambda: model.encode(["bap", "", "dap dar"]))
    assert_as_stock(lambda: model.encode([*["bap dap " * 100] * 3, "", " "]))  # the last two get a chunk of their own


@pytest.mark.parametrize("change", [lambda model: model, with_lora], ids=["plain", "LoRA"])
@pytest.mark.parametrize("query_side", ["another network", "the same network", "static"])
def test_the_routes_of_a_router(zoo, speedups, query_side, change):
    documents = list(change(models.load(zoo)))
    queries = {
        "another network": lambda: list(change(models.load(zoo, "mpnet"))),
        "the same network": lambda: [documents[0], modules.Pooling(WIDTH, "cls")],
        "static": lambda: list(models.by_formula()),
    }[query_side]()
    model = SentenceTransformer(modules=[modules.Router.for_query_document(queries, documents), modules.Normalize()])
    assert_packed_as_stock(speedups, model, lambda: model.encode_document(TEXTS))
    assert_as_stock(lambda: model.encode_query(TEXTS))


def test_a_peft_wrapper(model, speedups):
    config = peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False, r=2, lora_alpha=1)
    model[0].model = peft.get_peft_model(model[0].model, config)
    assert_packed_as_stock(speedups, model, lambda: model.encode(TEXTS))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("bert", "albert", "distilbert", "electra", "xlm-roberta", "mpnet", "qwen3")),
        ("bert", {"num_labels": 3}),
        ("modernbert", {"classifier_pooling": "mean"}),
        ("llama", {"side": "left"}),
    ],
)
def test_cross_encoders(zoo, tmp_path, speedups, name, options):
    model = models.cross_encoder(zoo, tmp_path, name, **options)
    assert_packed_as_stock(speedups, model, lambda: model.predict(PAIRS, activation_fn=torch.nn.Identity()))
    assert_as_stock(lambda: model.predict(PAIRS, apply_softmax=True, convert_to_tensor=True))
    if model.num_labels == 1:
        assert_packed_as_stock(speedups, model, lambda: model.rank("bap", TEXTS[:40]))


def test_a_cross_encoder_that_runs_by_length(zoo, tmp_path):
    model = models.cross_encoder(zoo, tmp_path, "deberta-v2")
    assert explain_speedups(model).path == "grouped"
    assert_as_stock(lambda: model.predict(PAIRS))


@pytest.mark.parametrize(
    ("name", "options"), [("roberta", {"side": "left"}), ("gpt2", {"side": "left"}), ("qwen3", {"pad_token_id": 4})]
)
def test_a_head_that_reads_padding_keeps_it_though_it_began_at_zero(zoo, tmp_path, name, options):
    model = models.cross_encoder(zoo, tmp_path, name, **options)
    trained = copy.deepcopy(model.state_dict())
    for key, weight in model.named_parameters():
        weight.data *= not any(part in key for part in ("classifier", "score"))
    assert explain_speedups(model).path == "stock"
    model.load_state_dict(trained)
    assert_as_stock(lambda: model.predict(PAIRS))


def test_a_language_model_as_reranker(zoo, tmp_path, speedups):
    path = models.save_architecture(zoo, tmp_path, "qwen3", transformers.AutoModelForCausalLM, "left")
    model = CrossEncoder(modules=[modules.Transformer(path, transformer_task="text-generation"), LogitScore(7, 8)])
    assert_packed_as_stock(speedups, model, lambda: model.predict(PAIRS))


@pytest.mark.parametrize(("name", "strategy"), [("bert", "max"), ("distilbert", "max"), ("modernbert", "max")])
def test_splade(zoo, tmp_path, speedups, name, strategy):
    model = models.splade(zoo, tmp_path, name, strategy)
    for options in ({}, {"max_active_dims": 5}, {"convert_to_sparse_tensor": False, "convert_to_tensor": False}):
        assert_packed_as_stock(speedups, model, lambda options=options: model.encode(TEXTS, **options))


def test_other_sparse_encoders(zoo, tmp_path, model, speedups):
    summed = models.splade(zoo, tmp_path, strategy="sum")
    assert_packed_as_stock(speedups, summed, lambda: summed.encode(TEXTS).to_dense() / 60)  # as a mean over tokens
    documents = list(models.splade(zoo, tmp_path))
    router = modules.Router.for_query_document([sparse.SparseStaticEmbedding(documents[0].tokenizer)], documents)
    free = SparseEncoder(modules=[router])
    assert_packed_as_stock(speedups, free, lambda: [free.encode_query(TEXTS), free.encode_document(TEXTS)])
    csr = SparseEncoder(modules=[*model, sparse.SparseAutoEncoder(WIDTH, 64, k=8, k_aux=8)])
    assert_packed_as_stock(speedups, csr, lambda: csr.encode(TEXTS))


class Centred(torch.nn.Linear):
    def forward(self, states):
        return super().forward(states if states.shape[1] < 40 else centred(states))  # which no probe text shows


def subclassed(name):
    def change(model):
        def method(self, *args, **kwargs):
            return getattr(SentenceTransformer, name)(self, *args, **kwargs)

        model.__class__ = type("Own", (SentenceTransformer,), {name: method})

    return change


def dense(model, activation=None):
    model.append(head := modules.Dense(WIDTH, 8, activation_function=activation))
    return head


def scripted(owner, name="dense"):
    setattr(owner, name, torch.jit.script(getattr(owner, name)))


OWN = {
    **HOOKS,
    **{f"own {name}": subclassed(name) for name in ("forward", "preprocess", "__call__")},
    "pre-hook on the model": lambda model: model.register_forward_pre_hook(lambda *_: None),
    "own layer": lambda model: setattr(model[0].model.encoder.layer[0].output.dense, "__class__", Centred),
    "own tokenising": lambda model: setattr(model[0], "preprocess", lambda *a, f=model[0].preprocess, **k: f(*a, **k)),
    "output_attentions": lambda model: [
        model[0].model.set_attn_implementation("eager"),
        setattr(model[0].config, "output_attentions", True),
    ],
    "TorchScript layer": lambda model: scripted(model[0].model.encoder.layer[0].output),
    "TorchScript head": lambda model: scripted(dense(model), "linear"),
    "quantised head": lambda model: torch.ao.quantization.quantize_dynamic(dense(model), inplace=True),
    "batch norm": lambda model: dense(model, torch.nn.BatchNorm1d(8, track_running_stats=False)),
    "softmax over rows": lambda model: dense(model, torch.nn.Softmax(dim=0)),
    "own activation": lambda model: dense(model, lambda rows: rows - rows.mean(dim=0)),
    "left padding": lambda model: setattr(model.tokenizer, "padding_side", "left"),
}


@pytest.mark.parametrize("change", OWN)
def test_a_change_after_the_first_call_leads_to_stocks_path(model, speedups, change):
    model.encode(TEXTS)
    OWN[change](model)
    speedups.reset_mock()
    found = model.encode(TEXTS)
    assert explain_speedups(model).path == "stock"
    assert not speedups.called
    with unpatched():
        assert np.array_equal(found, model.encode(TEXTS))


def test_inputs_and_activations_that_need_stocks_batches(zoo, tmp_path):
    router = modules.Router.for_query_document(list(models.load(zoo, "mpnet")), list(models.load(zoo)))
    model, mixed = SentenceTransformer(modules=[router]), [{key: t} for t in TEXTS for key in ("query", "document")]
    assert_as_stock(lambda: model.encode(mixed, batch_size=1))
    reranker, hooked = models.cross_encoder(zoo, tmp_path), torch.nn.Sigmoid()
    hooked.register_forward_hook(lambda _, __, scores: scores - scores.mean())
    assert_as_stock(lambda: reranker.predict(PAIRS, activation_fn=hooked))


def test_a_subclasss_finalizer_runs_once(model):
    ended = []
    own = type("Own", (SentenceTransformer,), {"__del__": lambda _: ended.append(1)})(modules=list(model))
    own.encode(TEXTS)
    gc.collect()
    assert ended == []
    del own
    gc.collect()
    assert ended == [1]


def test_a_profiler_sees_the_work(model):
    model.encode(TEXTS)
    with torch.profiler.profile() as profile:
        model.encode(TEXTS)
    assert any("linear" in event.key for event in profile.key_averages())


def test_a_window_that_reaches_too_far_fails_the_probe(zoo, tmp_path, monkeypatch):
    of = attention.Pattern.of
    monkeypatch.setattr(attention.Pattern, "of", lambda causal, window, *more: of(causal, window and window + 1, *more))
    for name in ("modernbert", "gemma3_text", "mistral"):
        model = models.of_architecture(zoo, tmp_path / name, name, sliding_window=64)
        assert explain_speedups(model).path == "grouped"


def test_new_weights_count_at_once(model):
    model.encode(TEXTS)
    for weight in model.parameters():
        weight.data.mul_(0.9)
    assert_as_stock(lambda: model.encode(TEXTS))


def test_the_switch_turns_off_the_speedups_alone(model, speedups, monkeypatch):
    monkeypatch.setenv(SPEEDUPS, "0")
    found = model.encode(TEXTS)
    assert str(explain_speedups(model)) == f"stock: {SPEEDUPS} turns the speed-ups off"
    assert np.concatenate([part for _, part in model.encode_chunks(TEXTS)]) == pytest.approx(found, abs=1e-5)
    assert (optimize.optimize(model).packs, speedups.called) == (False, False)
    with unpatched():
        assert np.array_equal(found, model.encode(TEXTS))


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_the_probe_runs_once_and_never_for_one_query(zoo, kind):
    model = models.load(zoo, kind)
    with mock.patch.object(optimize, "padding_of", wraps=optimize.padding_of) as probe:
        model.encode(TEXTS[0])
        model.encode(TEXTS[:1])
        assert probe.call_count == 0
        for _ in range(3):
            model.encode(TEXTS)
        assert probe.call_count == 1


def test_the_token_budget(model, speedups, monkeypatch):
    def largest(**options):
        speedups.reset_mock()
        model.encode(TEXTS, **options)
        return max(sum(call.args[-1]) for call in speedups.call_args_list)

    assert 70 < largest(max_batch_tokens=100) <= 100 < largest()
    monkeypatch.setenv(MAX_BATCH_TOKENS, "80")
    assert largest() <= 80 < largest(max_batch_tokens=200)
    for bad in (0, "9", 1.5):
        with pytest.raises(ValueError, match="max_batch_tokens"):
            model.encode(TEXTS, max_batch_tokens=bad)
    monkeypatch.setenv(MAX_BATCH_TOKENS, "many")
    with pytest.raises(ValueError, match=MAX_BATCH_TOKENS):
        model.encode(TEXTS)


def test_the_model_is_left_as_it_was(model, tmp_path):
    def state():
        return fingerprint(model), [(sorted(vars(each)), each.training) for each in model.modules()]

    with unpatched():
        expected = model.encode(TEXTS)
    before, random_state = state(), torch.get_rng_state()
    model.train().encode(TEXTS)
    assert state() == before
    assert torch.equal(torch.get_rng_state(), random_state)
    model.save(str(tmp_path), create_model_card=False)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), SentenceTransformer(str(tmp_path))):
        assert other.encode(TEXTS) == pytest.approx(expected, abs=1e-5)
    model[0].model.compile(backend="eager")
    assert explain_speedups(model) == ("stock", "it is compiled")
    assert model.encode(TEXTS[:4]) == pytest.approx(expected[:4], abs=1e-5)


def test_threads_share_a_model(model):
    with unpatched():
        expected = model.encode(TEXTS)
    with ThreadPoolExecutor(4) as threads:
        for start, found in enumerate(threads.map(lambda start: model.encode(TEXTS[start:]), range(16))):
            assert found == pytest.approx(expected[start:], abs=1e-5)


def test_the_process_keeps_its_threads_and_allocator(model):
    threads = threading.active_count()
    with mock.patch("sentence_transformers.accelerated.modeling.cpu.allocator.ctypes") as c_library:
        model.encode(TEXTS)
    assert (c_library.mock_calls, threading.active_count(), torch.get_num_threads()) == ([], threads, 2)
    with open_streams(model.device) as streams, ThreadPoolExecutor(1) as new_thread:
        assert streams is None or list(streams.map(lambda _: torch.get_num_threads(), [0, 1])) == [1, 1]
        assert new_thread.submit(torch.get_num_threads).result() == 2


def test_autocast_reaches_every_micro_batch(model):
    exact = model.encode(TEXTS)
    with torch.autocast("cpu", torch.bfloat16):
        errors = np.abs(model.encode(TEXTS) - exact).max(axis=1)
    assert 1e-4 < errors.min() <= errors.max() < 0.2
