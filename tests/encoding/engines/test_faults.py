"""A pool copes with odd input, dying workers, interrupts and a model that changes."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from sentence_transformers.accelerated.modeling.tokenizing.preprocessing import shorten_inputs

from ...support import models
from ...support.stock import unpatched
from ..common import TEXTS, assert_close

POISON = "lop lop lop lop lop"


def on_poison(model, action):
    """Call `action` in the process that meets the text POISON."""
    wanted = model.preprocess([POISON])["input_ids"][0]

    def hook(_, call):
        if any(torch.equal(row[row != 0], wanted) for row in call[0]["input_ids"]):
            action()

    return model.register_forward_pre_hook(hook)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def columns():
    import datasets
    import pandas
    import pyarrow

    yield from (tuple(TEXTS), np.array(TEXTS), np.array(TEXTS, dtype=object), iter(TEXTS), (text for text in TEXTS))
    yield pandas.Series(TEXTS, index=range(len(TEXTS), 0, -1))
    yield datasets.Dataset.from_dict({"text": TEXTS})["text"]
    yield pyarrow.array(TEXTS)


def test_every_kind_of_input(model):
    with model.start_multi_process_pool() as pool:
        for column in columns():
            assert_close(model.encode_document(column, pool=pool), model.encode(TEXTS))


def test_input_without_an_order_of_texts_is_refused(model):
    import pandas

    for data, message in ((set(TEXTS), "no order"), (pandas.DataFrame({"text": TEXTS}), "one column")):
        with pytest.raises(TypeError, match=message):
            model.encode_multi_process(data)


@pytest.mark.parametrize("empty", [list, lambda: iter(())])
def test_no_texts(model, empty):
    assert_close(model.encode_multi_process(empty()), np.zeros((0, models.WIDTH), np.float32))
    assert_close(model.encode_multi_process(empty(), precision="ubinary", truncate_dim=16), np.zeros((0, 2), np.uint8))


@pytest.mark.parametrize("bad", [None, float("nan"), b"bytes", "\ud800"])
def test_a_bad_text_is_named_and_the_pool_stays_usable(model, bad):
    with model.start_multi_process_pool() as pool:
        with pytest.raises(ValueError, match="row 70"):
            model.encode_multi_process([*TEXTS[:70], bad, *TEXTS], pool)
        assert_close(model.encode_multi_process(TEXTS, pool), model.encode(TEXTS))


def test_threads_on_one_pool_each_get_their_own(model):
    requests = [models.texts(3, seed) for seed in range(200)]
    with model.start_multi_process_pool(["cpu"] * 2) as pool, ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda texts: model.encode(texts, pool=pool), requests))
    assert_close(np.concatenate(results), model.encode([text for texts in requests for text in texts]))


def test_ctrl_c_leaves_the_pool_usable_and_the_next_call_gets_its_own(model):
    expected = model.encode(TEXTS)
    parent = os.getpid()

    def interrupt():  # as a terminal does: the worker gets the signal too
        for pid in (os.getpid(), parent):
            os.kill(pid, signal.SIGINT)
        time.sleep(0.3)

    on_poison(model, interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with model.start_multi_process_pool(["cpu"] * 2) as pool:
            pids = [process.pid for process in pool["processes"]]
            with pytest.raises(KeyboardInterrupt):
                model.encode([POISON, *models.texts(300, seed=1, longest=4)], pool=pool)
            assert_close(model.encode(TEXTS, pool=pool), expected)
            assert [process.pid for process in pool["processes"] if process.is_alive()] == pids
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_killed_worker_is_replaced_and_its_chunk_redone(model, tmp_path):
    expected = model.encode([*TEXTS, POISON])

    def die_once():
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            die()

    on_poison(model, die_once)
    with model.start_multi_process_pool(["cpu"] * 2) as pool:
        os.kill(pool["processes"][0].pid, signal.SIGKILL)
        assert_close(model.encode([*TEXTS, POISON], pool=pool), expected)
    assert (tmp_path / "died").exists()


def test_a_text_that_keeps_killing_workers_is_named(model):
    expected = model.encode(TEXTS)
    on_poison(model, die)
    with model.start_multi_process_pool(["cpu"] * 2) as pool:
        with pytest.raises(RuntimeError, match=f"row 40 keeps killing workers .'{POISON}'"):
            model.encode([*TEXTS[:40], POISON, *TEXTS], pool=pool)
        assert_close(model.encode(TEXTS, pool=pool), expected)


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_batch_that_runs_out_of_memory_is_halved(zoo, kind):
    model = models.load(zoo, kind)
    expected = model.encode(TEXTS)
    # A real failure of the allocator, in every pass of more than 3 rows.
    model.register_forward_pre_hook(lambda _, call: torch.empty(1 << 60) if len(call[0]["input_ids"]) > 3 else None)
    assert_close(model.encode_multi_process(TEXTS), expected)


def test_an_error_in_a_worker_arrives_with_its_traceback(model):
    on_poison(model, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        model.encode_multi_process([POISON, *TEXTS])
    assert "in hook" in str(caught.value.__cause__)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_huge_text_is_cut_before_tokenising_and_keeps_its_vector(model, side):
    model.tokenizer.truncation_side = side
    words = " ".join(models.texts(3000))
    texts = [words, " " * 40_000 + words + " " * 40_000, "a" * 50_000 + " " + words, "bap"]
    with unpatched():
        expected = model.encode(texts)
    assert_close(model.encode_multi_process(texts), expected)
    huge = words * 70
    assert len(huge) > 10_000_000
    assert len(shorten_inputs(model[0], [huge], None, {})[0]) < 20_000
    assert_close(model.encode_multi_process([huge]), model.encode([words]))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: next(model.parameters()).data.neg_(),
        lambda model: setattr(model, "max_seq_length", 6),
        lambda model: setattr(model[1], "pooling_mode", "max"),
    ],
)
def test_workers_follow_changes_to_the_model(model, change):
    with model.start_multi_process_pool() as pool:
        before = model.encode(TEXTS, pool=pool)
        pids = [process.pid for process in pool["processes"]]
        model.encode(TEXTS)
        model.encode(TEXTS, pool=pool)
        assert [process.pid for process in pool["processes"]] == pids
        change(model)
        after = model.encode(TEXTS, pool=pool)
        assert_close(after, model.encode(TEXTS))
    assert np.abs(after - before).max() > 0.01


def test_a_dropped_pool_leaves_no_process_or_thread(model):
    threads = threading.active_count()
    children = set(psutil.Process().children())
    model.encode(TEXTS, pool=model.start_multi_process_pool())
    assert set(psutil.Process().children()) <= children
    assert threading.active_count() <= threads


# No `__main__` guard, a module defined in the script, and few file descriptors.
SCRIPT = """
import os, resource, sys, time
import numpy as np, psutil, torch
from sentence_transformers import SentenceTransformer
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

class Doubling(torch.nn.Module):
    def forward(self, features):
        return {**features, "sentence_embedding": 2 * features["sentence_embedding"]}

model = SentenceTransformer(sys.argv[1]).append(Doubling())
texts = [f"bap {number}" for number in range(600)]
pools = []
for fork in "10":
    os.environ["SENTENCE_TRANSFORMERS_ACCELERATED_FORK"] = fork
    pools.append(model.start_multi_process_pool(["cpu"]))
    np.testing.assert_allclose(model.encode(texts, pool=pools[-1], chunk_size=2), model.encode(texts), atol=1e-5)
assert not any(parameter.is_shared() for parameter in model.parameters())
pids = [pool["processes"][0].pid for pool in pools]
for process in map(psutil.Process, [os.getpid(), *pids]):
    assert not process.net_connections("inet")
    assert not any(each.path.startswith("/dev/shm/torch") for each in process.memory_maps())
print(*pids, flush=True)
time.sleep(120)
"""


@pytest.mark.slow
def test_forked_and_new_workers_serve_a_bare_script_and_end_with_it(zoo, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, tmp_path / "script.py", zoo / "bert"], stdout=subprocess.PIPE) as parent:
        workers = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        parent.kill()
    assert len(workers) == 2
    _, left = psutil.wait_procs(workers, timeout=3)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in left)


def test_workers_keep_no_default_that_the_model_has_dropped(zoo):
    model = models.load(zoo, "gpt2")
    model.prompts["query"] = "bap "
    model.default_prompt_name = "query"
    model.truncate_dim = 8
    with model.start_multi_process_pool() as pool:
        assert_close(model.encode(TEXTS, pool=pool), model.encode(TEXTS))
        model.default_prompt_name = model.truncate_dim = None
        assert_close(model.encode(TEXTS, pool=pool), model.encode(TEXTS))
