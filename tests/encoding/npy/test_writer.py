"""`output_path` writes a standard file, resumes it after any fault, and never mixes two calls in it."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from sentence_transformers.accelerated.encoding.npy.file import EmbeddingFile

from ...support import models
from ...support.ranks import rank
from ..common import assert_close, record_batch_sizes

STORED = Path(__file__).parents[2] / "stored"
TEXTS = models.texts(2000, longest=10)  # windows begin at rows 0, 256, 768 and 1792


def stopping_at(row, action=lambda: 1 / 0):
    yield from TEXTS[:row]
    action()


def interrupt(model, path, row=1000, **options):
    with pytest.raises(ZeroDivisionError):
        model.encode_multi_process(stopping_at(row), output_path=path, **options)
    assert not path.exists()


def rows_encoded_to_finish(model, path):
    rows = record_batch_sizes(model)
    model.encode_multi_process(TEXTS, output_path=path, accelerator=Accelerator())
    return sum(rows) - 1  # the record's probe


def assert_as_uninterrupted(zoo, path):
    models.load(zoo).encode_multi_process(TEXTS, output_path=path.with_name("whole.npy"))
    assert path.read_bytes() == path.with_name("whole.npy").read_bytes()


@pytest.mark.parametrize("count", [2000, 256, 0])
@pytest.mark.parametrize("wrap", [list, iter])
@pytest.mark.quick_cases(2)
def test_a_standard_file_in_input_order(model, path, wrap, count):
    vectors = model.encode_multi_process(wrap(TEXTS[:count]), output_path=path)
    assert isinstance(vectors, np.memmap)
    assert_close(np.load(path), model.encode(TEXTS)[:count])
    assert sorted(os.listdir(path.parent)) == ["x.npy", "x.npy.json"]


def test_a_finished_file_is_returned_without_work(model, path):
    model.encode_multi_process(iter(TEXTS), output_path=path)
    assert rows_encoded_to_finish(model, path) == 0


def test_an_unfinished_file_does_not_load_and_is_resumed(zoo, model, path):
    interrupt(model, path)
    with pytest.raises(ValueError, match="pickle"):
        np.load(f"{path}.partial")
    assert rows_encoded_to_finish(model, path) == 2000 - 768
    assert_as_uninterrupted(zoo, path)


@pytest.mark.parametrize("fault", ["kill", "ctrl-c", "full disk"])
@pytest.mark.quick_cases(1)
def test_a_process_that_dies_loses_only_the_rows_under_way(zoo, model, path, fault):
    def send_signal():
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "ctrl-c":
            os.kill(os.getpid(), signal.SIGINT)

    def job():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if fault == "full disk":
            limit = 1000 * models.WIDTH * 4
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        model.encode_multi_process(stopping_at(1900, send_signal), output_path=path)

    process = multiprocessing.get_context("fork").Process(target=job)
    process.start()
    process.join()
    assert process.exitcode != 0
    assert not path.exists()
    assert rows_encoded_to_finish(model, path) == 2000 - 768
    assert_as_uninterrupted(zoo, path)


def test_damaged_rows_are_encoded_again(zoo, model, path):
    interrupt(model, path)
    with open(f"{path}.partial", "r+b") as file:
        file.seek(300 * models.WIDTH * 4)
        file.write(b"damage")
    assert rows_encoded_to_finish(model, path) == 512 + 2000 - 768
    assert_as_uninterrupted(zoo, path)


FIELDS = {"first row": range(8), "row count": range(8, 16), "input hash": range(16, 32), "vector hash": range(32, 48)}


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.quick_cases(2)
def test_a_flipped_bit_in_the_progress_file_costs_only_its_window(tmp_path, field):
    model = models.by_formula()
    rng = random.Random(field)
    options = {"accelerator": Accelerator(), "chunk_size": 4}  # windows of 4, 8, 16 and 32 rows
    texts = TEXTS[:40]
    rows = []
    model.register_forward_hook(lambda _, __, output: rows.append(len(output["sentence_embedding"])))
    interrupt(model, tmp_path / "begun" / "x.npy", 30, **options)
    whole = np.array(model.encode_multi_process(texts, output_path=tmp_path / "whole.npy", **options))
    for place in FIELDS[field]:
        window = rng.randrange(3)
        path = shutil.copytree(tmp_path / "begun", tmp_path / str(place)) / "x.npy"
        progress = bytearray(Path(f"{path}.progress").read_bytes())
        progress[48 * window + place] ^= 1 << rng.randrange(8)
        Path(f"{path}.progress").write_bytes(progress)
        changed = (8 << (window + 1) % 3) - 5  # the last row of the next window
        with pytest.raises(ValueError, match="input texts"):
            other = shutil.copytree(path.parent, tmp_path / f"other-{place}") / "x.npy"
            model.encode_multi_process([*texts[:changed], "bap", *texts[changed + 1 :]], output_path=other, **options)
        rows.clear()
        assert np.array_equal(model.encode_multi_process(iter(texts), output_path=path, **options), whole)
        assert sum(rows) == 1 + (4 << window) + 12  # the probe, the damaged window and the rest


def test_a_changed_text_is_refused_although_its_windows_hash_is_damaged(model, path):
    interrupt(model, path, 300)
    progress = bytearray(Path(f"{path}.progress").read_bytes())
    progress[20] ^= 1
    Path(f"{path}.progress").write_bytes(progress)
    with pytest.raises(ValueError, match="input texts"):
        model.encode_multi_process(iter(["other", *TEXTS[1:]]), output_path=path)


def test_a_resume_with_other_threads_keeps_the_finished_rows_and_matches_up_to_rounding(model, path, monkeypatch):
    monkeypatch.setattr("sentence_transformers.accelerated.encoding.engines.pool.usable_cores", lambda: 2)
    with model.start_multi_process_pool(["cpu"] * 2) as pool:
        interrupt(model, path, pool=pool)
    finished = Path(f"{path}.partial").read_bytes()[128:]
    with model.start_multi_process_pool(["cpu"]) as pool:
        assert_close(np.array(model.encode_multi_process(TEXTS, pool, output_path=path)), model.encode(TEXTS))
    assert path.read_bytes()[128:].startswith(finished)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, "not the URL") for name in ("memory://bucket/v.npy", Path("s3://b/v.npy"), "zip::file://b/v.npy")),
        *((name, r"\.npy format") for name in ("out/x.parquet", "out/x.NPZ", "out/x.npy.gz", "out/x.jsonl")),
    ],
)
def test_urls_and_other_formats_are_refused_before_anything_is_created(model, tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        model.encode(TEXTS, output_path=name)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["vectors", "model-v1.5", "x.bin", "at 12:30.npy"])
def test_any_other_name_works(model, tmp_path, name):
    model.encode(TEXTS[:3], output_path=tmp_path / name, accelerator=Accelerator())
    assert_close(np.load(tmp_path / name), model.encode(TEXTS[:3]))


def test_a_stored_file_with_another_formats_suffix_still_opens(tmp_path):
    model = models.by_formula()
    stored = STORED / "embeddings-1"
    for end in ("", ".json"):
        shutil.copy(stored / f"finished{end}", tmp_path / f"x.parquet{end}")
    assert_close(np.array(model.encode(TEXTS[:20], output_path=tmp_path / "x.parquet")), model.encode(TEXTS[:20]))


CHANGES = {
    "model .weights": lambda model: next(model.parameters()).data[-1].add_(1e-3),
    "model .max_seq_length": lambda model: setattr(model, "max_seq_length", 100),
    "document_length": lambda model: setattr(model[0], "document_length", 100),
    "processing_kwargs": lambda model: setattr(model[0], "processing_kwargs", {"text": {"max_length": 100}}),
    "model .configuration": lambda model: setattr(model[1], "pooling_mode", "cls"),
    "prompt": lambda model: {"prompt": "bap"},
    "normalize_embeddings": lambda model: {"normalize_embeddings": True},
    "truncate_dim": lambda model: {"truncate_dim": 8},
    "precision": lambda model: {"precision": "int8"},
    "input texts": lambda model: {"sentences": [*TEXTS[:700], "other", *TEXTS[701:]]},
    "input texts?": lambda model: {"sentences": iter(TEXTS[:256])},
}


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.quick_cases(6)
def test_a_changed_call_is_refused_by_name(model, path, name, finished):
    if finished:
        model.encode_multi_process(TEXTS, output_path=path)
    else:
        interrupt(model, path)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    arguments = {"sentences": TEXTS, "output_path": path}
    changed = CHANGES[name](model)
    if isinstance(changed, dict):  # the others change the model itself
        arguments.update(changed)
    with pytest.raises(ValueError, match=f"Changed: .*{name}"):
        model.encode_multi_process(**arguments)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_a_bad_text_can_be_mended_without_losing_the_rows_before_it(model, path):
    with pytest.raises(ValueError, match="row 1000"):
        model.encode_multi_process(iter([*TEXTS[:1000], None, *TEXTS[1000:]]), output_path=path)
    assert rows_encoded_to_finish(model, path) == 2000 - 768


@pytest.mark.parametrize("name", ["x.npy", "x.npy.json", "x.npy.partial", "x.npy.progress"])
def test_an_unrelated_file_is_not_overwritten(model, path, name):
    path.with_name(name).write_text("{}")
    with pytest.raises(FileExistsError, match=name):
        model.encode_multi_process(TEXTS, output_path=path)
    assert path.with_name(name).read_text() == "{}"


def test_a_replaced_file_is_not_passed_off_as_the_result(model, path):
    np.save(path, -np.array(model.encode_multi_process(TEXTS, output_path=path)))
    with pytest.raises(FileExistsError, match="has changed"):
        model.encode_multi_process(TEXTS, output_path=path)


def test_a_newer_record_is_refused(model, path):
    interrupt(model, path)
    record = Path(f"{path}.json")
    record.write_text(json.dumps({**json.loads(record.read_text()), "version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        model.encode_multi_process(TEXTS, output_path=path)


@pytest.mark.slow
def test_a_second_writer_is_refused(model, two, zoo, path):
    def second_writer():
        with pytest.raises(RuntimeError, match="Another job is already writing"):
            models.load(zoo).encode(TEXTS, device=["cpu"], output_path=path)

    def texts():
        yield from TEXTS[:300]
        second_writer()
        two.run(second_writer)
        yield from TEXTS[300:]

    assert_close(np.array(model.encode_multi_process(texts(), output_path=path)), model.encode(TEXTS))


@pytest.mark.parametrize("precision", ["float32", "int8", "uint8", "binary", "ubinary"])
@pytest.mark.parametrize("method", ["encode_query", "encode_document"])
@pytest.mark.quick_cases(3)
def test_options_work_when_streaming(model, path, method, precision):
    model.prompts.update(query="bap: ", document="dap: ")
    options = {"precision": precision, "truncate_dim": 16, "normalize_embeddings": True}
    ours = np.array(getattr(model, method)(iter(TEXTS[:600]), output_path=path, **options))
    stock = getattr(model, method)(TEXTS[:600], **options)
    assert (ours.dtype, ours.shape) == (stock.dtype, stock.shape)
    assert np.mean(np.abs(ours.astype(float) - stock) > 1e-5) < 0.001


def test_chunks_come_in_order_and_the_input_is_read_lazily(model):
    read = []

    def texts():
        for text in TEXTS:
            read.append(text)
            yield text

    chunks = model.encode_chunks(texts())
    results = [next(chunks)]
    assert len(read) == 768
    results += chunks
    assert [first for first, _ in results] == [0, 256, 768, 1792]
    assert_close(np.concatenate([vectors for _, vectors in results]), model.encode(TEXTS))


def on_ranks(zoo, path, texts=lambda: iter(TEXTS)):
    def encode():
        model = models.load(zoo)
        accelerator = Accelerator()
        model.register_forward_pre_hook(lambda *_: time.sleep(0.02))  # so that no rank is done before another begins
        rows = record_batch_sizes(model)
        accelerator.wait_for_everyone()
        return np.array(model.encode_multi_process(texts(), accelerator=accelerator, output_path=path)), sum(rows) - 1

    return encode


@pytest.mark.parametrize("group", ["two", pytest.param("two_machines", marks=pytest.mark.slow)])
def test_ranks_share_one_file(request, zoo, path, group):
    results, shares = zip(*request.getfixturevalue(group).run(on_ranks(zoo, path)))
    assert sum(shares) == 2000
    assert min(shares) > 0
    assert all(np.array_equal(result, np.load(path)) for result in results)
    assert_as_uninterrupted(zoo, path)


@pytest.mark.slow
def test_two_ranks_are_resumed_by_three(two, three, zoo, path):
    def fail_after_a_second():
        time.sleep(1)
        raise ZeroDivisionError

    two.errors(on_ranks(zoo, path, lambda: stopping_at(1900, fail_after_a_second)))
    assert sum(share for _, share in three.run(on_ranks(zoo, path))) <= 2000 - 768
    assert_as_uninterrupted(zoo, path)


@pytest.mark.parametrize("wrap", [list, iter])
def test_ranks_with_different_texts_never_mix_them(two, zoo, model, path, wrap):
    texts_by_rank = [TEXTS, TEXTS[::-1]]
    outcomes = two.outcomes(on_ranks(zoo, path, lambda: wrap(texts_by_rank[rank()])))
    assert any("input texts" in str(error) for _, error in outcomes)
    for number, (result, error) in enumerate(outcomes):
        if error is None:
            assert_close(result[0], model.encode(texts_by_rank[number]))


def test_one_rank_alone_writes_the_whole_file(two, zoo, path):
    def encode():
        if rank() == 1:
            models.load(zoo).encode_multi_process(TEXTS, output_path=path)

    two.run(encode)
    assert_as_uninterrupted(zoo, path)


def test_a_rank_that_joins_just_before_the_file_gets_its_name(two, zoo, model, path):
    def encode():
        model = models.load(zoo)
        publish = EmbeddingFile._publish
        finishing = path.with_name("finishing")

        def publish_slowly(file):
            finishing.touch()
            time.sleep(2)
            publish(file)

        deadline = time.monotonic() + 60
        while rank() == 1 and not finishing.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        with mock.patch.object(EmbeddingFile, "_publish", publish_slowly):
            return np.array(model.encode_multi_process(TEXTS[:20], output_path=path))

    for result in two.run(encode):
        assert_close(result, model.encode(TEXTS[:20]))


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_record_of_each_format_is_resumed(tmp_path, version):
    model = models.by_formula()
    shutil.copytree(STORED / f"embeddings-{version}", tmp_path, dirs_exist_ok=True)
    rows = record_batch_sizes(model)
    vectors = model.encode(TEXTS[:20], output_path=tmp_path / "unfinished", accelerator=Accelerator())
    assert len(rows) > 1
    assert_close(np.array(vectors), model.encode(TEXTS[:20]))
    assert torch.equal(
        model.encode(TEXTS[:20], output_path=tmp_path / "finished", convert_to_tensor=True)[:12],
        torch.from_numpy(np.array(vectors[:12])),
    )


def test_equal_pairs_are_the_same_input(model, path):
    pairs = [[TEXTS[0]] * 2]
    first = np.array(model.encode_multi_process(pairs, output_path=path))
    assert np.array_equal(model.encode_multi_process(json.loads(json.dumps(pairs)), output_path=path), first)
