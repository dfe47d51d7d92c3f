"""What a machine or a slip throws at the command ends in one sentence, never in a traceback."""

import json
import os
import subprocess
import sys

import pytest

SIMULATED = ["--simulate", "l4", "--model", "llama-3.1-8b", "--requests", "2", "--warmup", "0"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["bench", *SIMULATED, "--out", "x" * 400], "too long"),
        (["bench", *SIMULATED, "--prompts", "~nobody-here/p.txt"], "No such file"),
        (["bench", *SIMULATED, "--prompts", os.fsdecode(b"na\xefve.txt")], "not UTF-8"),
        (["tune", "--simulate", "~nobody-here/card.yaml", "--model", "llama-3.1-8b"], "No such file"),
        (["doctor", "--command", "vllm serve M", "--save", "y" * 400], "too long"),
    ],
)
def test_a_path_that_cannot_be_used_is_bad_input(perwatt, words, cause):
    done = perwatt(*words)
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_output_to_a_full_disk_is_a_failed_write(tmp_path, flags):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        command = [sys.executable, "-m", "perwatt", "restore", *flags]
        done = subprocess.run(command, cwd=tmp_path, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "Can't write the output: No space left on device.\n")


def test_it_works_where_python_takes_the_terminal_for_ascii(perwatt):
    done = perwatt("bench", *SIMULATED, "--verbose", env={"LC_ALL": "C", "PYTHONUTF8": "0"})
    assert (done.returncode, done.stdout.isascii()) == (0, False), done.stderr


def test_a_file_whose_name_is_not_utf8_is_diagnosed(perwatt, tmp_path):
    (tmp_path / (name := os.fsdecode(b"k\xe4rtchen.csv"))).write_text("power.draw [W], utilization.gpu [%]\n47, 96\n")
    assert json.loads(perwatt("doctor", name, "--json").stdout)["gpus"][0]["power_w"] == 47
