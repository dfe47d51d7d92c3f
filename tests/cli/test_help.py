import re

from typer.main import get_command
from typer.testing import CliRunner

from perwatt.cli.app import app


def test_help_lists_every_command_once_under_find_prove_and_run():
    text = CliRunner().invoke(app, ["--help"]).output
    assert re.findall(r"^(Find|Prove|Run)", text, re.M) == ["Find", "Prove", "Run"]
    assert sorted(re.findall(r"^  ([a-z]+)  ", text, re.M)) == sorted(get_command(app).commands)
