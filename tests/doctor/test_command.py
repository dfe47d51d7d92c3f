import pytest

from perwatt.records.errors import InputError
from tests.doctor.pastes import (
    ask,
    ask_about,
    finding,
    problems,
    write,
)


@pytest.fixture(autouse=True)
def nothing_installed(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))


def stale(command):
    return [(each.severity, each.evidence) for each in ask(command=command).findings if each.code == "stale-flag"]


def test_a_plain_command_is_well():
    diagnosis = ask(command="vllm serve Qwen/Qwen3-8B --max-model-len 32k -tp 2 > vllm.log 2>&1 &")
    assert diagnosis.findings == []
    assert diagnosis.verdict.startswith("All is well with the command. Nothing else can be told")


@pytest.mark.parametrize(("tag", "severity"), [("v0.10.2", "note"), ("v0.18.0", "problem"), ("latest", "problem")])
def test_a_removed_flag_is_judged_by_the_images_version(tag, severity):
    assert [each[0] for each in stale(f"docker run --gpus all vllm/vllm-openai:{tag} --model m --swap_space=0")] == [
        severity
    ]


def test_a_removed_flag_is_judged_by_the_installed_version(tmp_path):
    (write(tmp_path / "bin", vllm="#!/bin/sh\nexit 1\n") / "vllm").chmod(0o755)
    write(tmp_path / "lib/python3.12/site-packages/vllm-0.17.1.dist-info", METADATA="Name: vllm\nVersion: 0.17.1\n")
    fatal, harmless = stale("vllm serve m --swap-space 4 --disable-log-requests")
    assert fatal[0] == "problem" and "vLLM 0.17.1" in fatal[1] and "swap-space" not in fatal[1]
    assert harmless[0] == "note" and "swap-space" in harmless[1]


@pytest.mark.parametrize(
    ("flags", "severity", "words"),
    [
        ("--speculative-model x", "problem", "--speculative-config"),
        ("--max-num-batched-tokens 128 --max-num-seqs 256", "problem", "at least max-num-seqs"),
        (
            "--no-enable-chunked-prefill --max-num-batched-tokens 2048 --max-model-len 8k",
            "problem",
            "reach max-model-len",
        ),
        ("--enable-chunked-prefill", "note", "on by default"),
        ("--kv-cache-dtype auto", "note", "is the default"),
        ("-dp 4 --api-server-count 4", "note", "defaults to the data-parallel size"),
        ("-tp 2 --tensor-parallel-size 4", "note", "given twice"),
        ("--kv-cache-memory-bytes 8G --gpu-memory-utilization 0.9", "note", "overrides"),
    ],
)
def test_removed_conflicting_and_redundant_flags(flags, severity, words):
    ((found, evidence),) = stale(f"vllm serve m {flags}")
    assert found == severity and words in evidence


@pytest.mark.parametrize(
    ("command", "flag"),
    [("llama-server -m m.gguf", "--metrics"), ("python -m sglang.launch_server", "--enable-metrics")],
)
def test_an_engine_whose_metrics_are_opt_in(command, flag):
    assert flag in finding(ask(command=command), "stats-disabled").advice
    assert "stats-disabled" not in [each.code for each in ask(command=f"{command} {flag}").findings]


def test_a_log_of_a_failed_start_names_the_flags(tmp_path):
    diagnosis = ask_about(tmp_path, "vllm: error: unrecognized arguments: --swap-space 0 --frobnicate\n")
    assert diagnosis.findings[0].advice == "Remove `--swap-space`, `--frobnicate`."


def test_the_version_in_a_log_judges_the_command(tmp_path):
    started = "INFO 09-01 10:00:00 [core.py:74] Initializing a V1 LLM engine (v0.10.2) with config: model='m'\n"
    assert problems(ask_about(tmp_path, started, command="vllm serve m --swap-space 0")) == []


@pytest.mark.parametrize("command", ["", "ls -l", "vllm serve 'm"])
def test_what_is_no_engines_command_is_bad_input(command):
    with pytest.raises(InputError):
        ask(command=command)


def compose(**commands):
    services = (
        f"  {name}:\n    image: vllm/vllm-openai:v0.30.0\n    command: {line}\n" for name, line in commands.items()
    )
    return "services:\n  db:\n    image: postgres\n" + "".join(services)


def test_a_compose_file_is_judged_as_its_command_is(tmp_path):
    flags = "--model a/b --swap-space 4 --disable-log-stats"
    typed = ask(command=f"docker run vllm/vllm-openai:v0.30.0 {flags}").findings
    assert [each.code for each in typed] == ["stale-flag", "stats-disabled"]
    for text in (compose(llm=flags), f"```yaml\n{compose(llm=flags)}```\n"):
        assert ask_about(tmp_path, text).findings == typed


def test_every_engine_of_a_compose_file_is_judged_by_name(tmp_path):
    diagnosis = ask_about(tmp_path, compose(old="--model a/b --swap-space 4", new="--model a/b"))
    assert [each.evidence[:7] for each in diagnosis.findings] == ["On old:"]
    assert ask_about(tmp_path, compose(a="--model a/b", b="--model a/c")).verdict.startswith("All is well with the")
