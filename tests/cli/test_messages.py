import inspect

import pytest
from sentence_transformers.accelerated import encode_corpus, mine_negatives
from sentence_transformers.accelerated.cli.app import flags_of
from sentence_transformers.accelerated.cli.messages import describe_error, naming_flags, say
from sentence_transformers.accelerated.utils.logging import logger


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
