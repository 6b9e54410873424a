"""`st-accelerated encode`: what it prints, and how it is launched."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ..support.corpora import assert_holds, write
from ..support.ranks import environment, launch_command


def test_encode_reports_and_shows_the_time_left(command, zoo, model, rows, inputs, output):
    options = ["--id", "id", "--text", "id", "--text", "text", "--prompt", "bap ", "--truncate-dim", 8]
    code, out, err = command("encode", zoo / "bert", *sorted(inputs.iterdir()), output, *options)
    assert code == 0 and "90 encoded, 0 reused, 0 removed, 0 truncated" in out and "90/90 [" in err
    rows = [{**row, "text": f"{row['id']} {row['text']}"} for row in rows]
    assert_holds(output, model, rows, prompt="bap ", truncate_dim=8)


def test_encode_says_what_it_used_and_what_it_left_out(command, zoo, tmp_path, output):
    path = tmp_path / "a.csv"
    path.write_text("id,title,text,url\n1,a,bap,x\n,,,\n1,b,bar,y\n,c,bas,z\n2,d\n")
    flags = ["--id", "id", "--keep", "url", "--prompt", "dip ", "--on-error", "skip", "--device", "cpu"]
    out = command("encode", zoo / "bert", path, output, *flags, "--changes", tmp_path / "changes.csv")[1]
    assert [line.strip() for line in out.splitlines()[1:]] == [
        "Model: dense (BertModel, mean pooling)",
        "Prompt: 'dip '",
        "Columns: id 'id', text 'text', kept 'url'",
        "Left out: 'title'",
        "Dropped: 1 (unusable id), 1 (unreadable record), 1 (repeated id), 1 (blank record)",
        "Revision: 2",
        f"Changes: {tmp_path / 'changes.csv'} lists 1 changed and 0 removed since revision 0",
    ]


def test_errors_speak_of_flags(command, zoo, inputs, output):
    error = command("encode", zoo / "bert", inputs, output, "--changes-since", 2)[0]
    assert error == "error: --changes-since needs --changes, the file to write the list to."
    assert "--encoding must name" in command("encode", zoo / "bert", inputs, output, "--encoding", "excel")[0]


def test_a_refusal_of_other_options_names_their_flags(command, job, zoo, inputs, output):
    job(prompt="dip ")
    error = command("encode", zoo / "bert", inputs, output, "--id", "id", "--keep", "text", "--normalize")[0]
    assert error.endswith(
        "with another --normalize (was False, now True); --keep (was [], now ['text']). Name another output, or "
        "replace it with --overwrite. To keep the output's prompt then, set --prompt to 'dip '."
    )


def test_help_has_examples(command):
    code, out, _ = command("encode", "--help")
    assert code == 0 and "\n    st-accelerated encode MODEL s3://" in out


def test_remote_code_needs_the_flag(command, zoo, inputs, tmp_path, output):
    folder = shutil.copytree(zoo / "bert", tmp_path / "remote")
    source = f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w')\nclass Own(transformers.BertModel): pass\n"
    source += "class OwnConfig(transformers.BertConfig): model_type = 'own'\nOwn.config_class = OwnConfig\n"
    (folder / "own.py").write_text(source)
    config = json.loads((folder / "config.json").read_text())
    config["model_type"] = "own"
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.Own"}
    (folder / "config.json").write_text(json.dumps(config))
    assert "--trust-remote-code" in command("encode", folder, inputs, output)[0]
    assert not (tmp_path / "ran").exists()
    assert command("encode", folder, inputs, output, "--trust-remote-code")[0] == 0


@pytest.mark.slow
def test_the_installed_command_gives_one_line_for_bad_input(zoo, inputs, output):
    write(inputs / "3.jsonl", [{"id": "x", "text": None}])
    command = [Path(sys.executable).with_name("st-accelerated"), "encode", zoo / "bert", inputs, output]
    done = subprocess.run(command, capture_output=True, text=True)
    advice = "Correct this, or leave out bad rows with --on-error skip."
    assert (done.returncode, done.stderr) == (1, f"error: 3.jsonl, row 0 (line 1): 'text' is null. {advice}\n")


@pytest.mark.slow
def test_the_command_under_a_launcher(zoo, model, rows, inputs, output):
    arguments = ["-m", "sentence_transformers.accelerated", "encode", zoo / "bert", inputs, output, "--id", "id"]
    done = subprocess.run(launch_command(2, *arguments), env=environment(), capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("90 encoded") == 1, done.stderr
    assert_holds(output, model, rows)
