"""When in-process `encode` and `predict` take stock's path, and that they leave model and process as they were."""

import copy
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated import explain_speedups
from sentence_transformers.accelerated.modeling import optimize
from sentence_transformers.accelerated.modeling.cpu.batch_threads import open_batch_threads
from sentence_transformers.accelerated.modeling.packing import attention
from sentence_transformers.accelerated.utils.fingerprint import fingerprint
from sentence_transformers.accelerated.utils.switches import MAX_BATCH_TOKENS, SPEEDUPS
from sentence_transformers.sentence_transformer import modules

from ..modeling.test_hooks import HOOKS, centred
from ..support import models
from ..support.models import WIDTH
from ..support.stock import assert_as_stock, unpatched
from .test_in_process import PAIRS, TEXTS

pytestmark = pytest.mark.usefixtures("speedups")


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
    head = modules.Dense(WIDTH, 8, activation_function=activation)
    model.append(head)
    return head


def scripted(owner, name="dense"):
    setattr(owner, name, torch.jit.script(getattr(owner, name)))


def wrap_preprocess(model):
    preprocess = model[0].preprocess
    model[0].preprocess = lambda *args, **kwargs: preprocess(*args, **kwargs)


def ask_for_attentions(model):
    model[0].model.set_attn_implementation("eager")
    model[0].config.output_attentions = True


OWN = {
    **HOOKS,
    **{f"own {name}": subclassed(name) for name in ("forward", "preprocess", "__call__")},
    "pre-hook on the model": lambda model: model.register_forward_pre_hook(lambda *_: None),
    "own layer": lambda model: setattr(model[0].model.encoder.layer[0].output.dense, "__class__", Centred),
    "own tokenising": wrap_preprocess,
    "output_attentions": ask_for_attentions,
    "TorchScript layer": lambda model: scripted(model[0].model.encoder.layer[0].output),
    "TorchScript head": lambda model: scripted(dense(model), "linear"),
    "quantised head": lambda model: torch.ao.quantization.quantize_dynamic(dense(model), inplace=True),
    "batch norm": lambda model: dense(model, torch.nn.BatchNorm1d(8, track_running_stats=False)),
    "softmax over rows": lambda model: dense(model, torch.nn.Softmax(dim=0)),
    "own activation": lambda model: dense(model, lambda rows: rows - rows.mean(dim=0)),
    "left padding": lambda model: setattr(model.tokenizer, "padding_side", "left"),
}


@pytest.mark.parametrize("change", OWN)
@pytest.mark.quick_cases(5)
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
    model = SentenceTransformer(modules=[router])
    mixed = [{key: t} for t in TEXTS for key in ("query", "document")]
    assert_as_stock(lambda: model.encode(mixed, batch_size=1))
    reranker = models.cross_encoder(zoo, tmp_path)
    hooked = torch.nn.Sigmoid()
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
    of = attention.AttentionPattern.of
    monkeypatch.setattr(
        attention.AttentionPattern, "of", lambda causal, window, *more: of(causal, window and window + 1, *more)
    )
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
    before = state()
    random_state = torch.get_rng_state()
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
    with open_batch_threads(model.device) as streams, ThreadPoolExecutor(1) as new_thread:
        assert streams is None or list(streams.map(lambda _: torch.get_num_threads(), [0, 1])) == [1, 1]
        assert new_thread.submit(torch.get_num_threads).result() == 2


def test_autocast_reaches_every_micro_batch(model):
    exact = model.encode(TEXTS)
    with torch.autocast("cpu", torch.bfloat16):
        errors = np.abs(model.encode(TEXTS) - exact).max(axis=1)
    assert 1e-4 < errors.min() <= errors.max() < 0.2
