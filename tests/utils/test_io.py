from unittest import mock

import pytest
from sentence_transformers.accelerated.utils.io import atomic_file, atomic_write, files_under, when_unused


def content(folder):
    return {name.as_posix(): (folder / name).read_text() for name in files_under(folder)}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_draft_replaces_its_own_files_and_keeps_the_others(tmp_path):
    write(tmp_path, {"a": "old", "mine": "kept", "inner/b": "old", "inner/mine": "kept", ".job.tmp/left": "by a kill"})
    with atomic_write(tmp_path, "job") as draft:
        write(draft, {"a": "new", "inner/b": "new", "fresh/c": "new"})
        assert (tmp_path / "a").read_text() == "old"
    assert content(tmp_path) == {"a": "new", "mine": "kept", "inner/b": "new", "inner/mine": "kept", "fresh/c": "new"}


def test_a_failed_draft_changes_nothing(tmp_path):
    write(tmp_path, {"a": "old"})
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path) as draft:
        write(draft, {"a": "new"})
        raise KeyboardInterrupt
    assert content(tmp_path) == {"a": "old"}


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_an_exclusive_file_replaces_no_other(tmp_path, monkeypatch, has_hard_links):
    if not has_hard_links:
        monkeypatch.setattr("os.link", mock.Mock(side_effect=OSError))
    with atomic_file(tmp_path / "inner" / "a", ".draft", exclusive=True) as draft:
        draft.write_text("first")
    with pytest.raises(FileExistsError), atomic_file(tmp_path / "inner" / "a", ".draft", exclusive=True) as draft:
        draft.write_text("second")
    assert content(tmp_path) == {"inner/a": "first"}


def test_a_file_that_windows_holds_open_is_tried_again():
    in_use = PermissionError()
    denied = PermissionError()
    in_use.winerror = 32
    change = mock.Mock(side_effect=[in_use, in_use, None, denied])
    when_unused(change, "a", "b")
    assert change.call_args_list == [mock.call("a", "b")] * 3
    with pytest.raises(PermissionError):
        when_unused(change, "a", "b")
