import json
import re
import subprocess

import pytest

from perwatt.engines.command import parse_command
from perwatt.engines.flags import flag_name
from perwatt.engines.knob_checks import check_engine_knob
from perwatt.engines.log import cause_in

pytestmark = pytest.mark.engines


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("vllm/failed-start-removed-flags", "unrecognized arguments: --swap-space 0"),
        ("vllm/failed-start-bad-value", "argument --scheduling-policy: invalid choice"),
        ("vllm/failed-start-combination", "max_num_batched_tokens (64) must be greater"),
        ("vllm/engine-crash-ngram-unpatched", "TypeError: Cannot inspect kernel parameters"),
        ("llama.cpp/failed-start-bad-value", 'error while handling argument "--batch-size"'),
        ("llama.cpp/failed-start-unknown-flag", "error: invalid argument: --max-num-seqs"),
    ],
)
def test_the_cause_is_found_in_real_logs(shared, log, cause):
    assert cause_in((shared / "data" / "servers" / f"{log}.log").read_text().splitlines()).startswith(cause)


@pytest.mark.parametrize(("fixture", "ask"), [("llama_command", "--help"), ("vllm_command", "--help=all")])
def test_every_flag_of_the_real_engine_is_taken_as_a_knob(request, fixture, ask):
    command = parse_command(request.getfixturevalue(fixture))
    text = subprocess.run([*command.program, ask], capture_output=True, text=True, check=True).stdout
    lines = [
        re.findall(r"(?<![\w-])--?[A-Za-z][\w-]*", line)
        for line in re.findall(r"(?m)^ {0,2}(-\S+(?: \S+?)?(?:, +-\S+)*)", text)
    ]
    assert len(lines) > 150
    for spellings in lines:
        names = {flag_name(command.spec, spelling).removeprefix("no-") for spelling in spellings}
        assert len(names) == 1 or not names & set(command.spec.often_tuned), spellings
        for spelling in set(spellings) - {"--host", "--port", "--uds"}:
            check_engine_knob(command, f"engine.{spelling.lstrip('-')}", [])


def test_two_real_replicas_serve_one_trial(perwatt, llama_command, tmp_path):
    load = ["--requests", "8", "--concurrency", "2", "--prompt-tokens", "48", "--output-tokens", "8", "--warmup", "0"]
    done = perwatt(
        "bench", "--json", "--out", "out", *load, "--set", "layout.replicas=2", "--", *llama_command, "-t", "1"
    )
    assert done.returncode == 0, done.stderr
    assert (json.loads(done.stdout)["requests"]["ok"], json.loads(done.stdout)["output_tokens"]) == (8, 64)
    served = [log.read_text().count("/     8 tokens") for log in (tmp_path / "out" / "logs").glob("*-engine.log")]
    assert len(served) == 2 and min(served) > 0
