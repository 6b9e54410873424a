import inspect

import pytest
from sentence_transformers.accelerated import encode_corpus, mine_negatives
from sentence_transformers.accelerated.cli.app import flags_of
from sentence_transformers.accelerated.cli.messages import describe_error, naming_flags, say
from sentence_transformers.accelerated.utils.logging import logger

from ..support.corpora import write


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("encode", "Set `id_column` or `text_columns`.", "Set --id or --text."),
        ("encode", "Pass --overwrite (overwrite=True).", "Pass --overwrite."),
        ("encode", "Set `quoted`.", "Set --quoted or --no-quoted."),
        ("encode", "Name other `inputs`.", "Name other INPUT."),
        ("mine", "range_max must be an integer.", "--range-max must be an integer."),
        ("mine", "Leave out `devices`.", "Leave out --device."),
        ("train", "`evaluation` has no `qrels`.", "--eval has no `qrels`."),
        ("mine", "The pairs' 'Use `model`' isn't `seed`.", "The pairs' 'Use `model`' isn't --seed."),
    ],
)
def test_a_message_names_the_commands_flags(command, message, expected, capsys, caplog):
    with naming_flags(flags_of(command)):
        assert describe_error(ValueError(message)) == f"error: {expected}"
        logger.warning("%s", message)
        say(message)
    logger.warning(message)
    assert caplog.messages == [expected, message]
    assert capsys.readouterr().out == f"{expected}\n"


@pytest.mark.parametrize(("command", "function"), [("encode", encode_corpus), ("mine", mine_negatives)])
def test_every_flag_is_an_argument_of_the_python_function(command, function):
    assert set(flags_of(command)) - set(inspect.signature(function).parameters) == {"quiet"}


def test_choices_are_taken_in_any_letter_case(command, tmp_path):
    code, _, _ = command("encode", "model", tmp_path / "absent.txt", tmp_path, "--dtype", "INT8", "--format", "CSV")
    assert code.startswith("error: ")
    assert "absent.txt" in code
    code, _, errors = command("encode", "model", "input", "output", "--dtype", "int7")
    assert code == 2
    assert "int7" in errors


MISTAKES = {
    "encode ./absent {documents} {output}": "There is no model folder ./absent.",
    "encode {model} {documents} {output} --device gpu": "--device takes names such as",
    "encode {model} {documents} {output} --device cuda:99": "Name another with --device",
    "encode {model} {documents} {output} --device cpu --prompt-name absent": "Set --prompt-name to one of",
    "encode {model} {documents} {output} --keep id": "Take it out of --keep.",
    "encode {model} {pairs} {output} --device cpu": "--id and --text",
    "mine {model} {pairs} {output} --min-score 0.9 --max-score 0.1": "--min-score is above --max-score",
    "mine {model} {pairs} {output} --faiss-parameters nprobe=2": "--faiss-parameters needs --faiss-index",
    "mine {model} {pairs} {output} --negative absent": "Correct --negative,",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_answered_with_the_flag_to_change(command, zoo, tmp_path, line):
    paths = {"model": zoo / "bert", "output": tmp_path / "output"}
    paths["documents"] = write(tmp_path / "documents.jsonl", [{"id": 1, "text": "bap"}])
    paths["pairs"] = write(tmp_path / "pairs.jsonl", [{"query": "bap", "positive": "lot"}])
    error, _, _ = command(*(word.format(**paths) for word in line.split()))
    assert MISTAKES[line] in error
