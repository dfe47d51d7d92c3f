import shlex
from pathlib import Path

import pytest

from perwatt.engines.command import parse_command
from perwatt.engines.pacing import is_paced, pacing_obstacle, with_pace


def command(line):
    return parse_command(shlex.split(line))


@pytest.mark.parametrize(
    ("line", "known", "code"),
    [
        ("vllm serve M", {}, None),
        ("vllm serve M", {"version": "7.1.0"}, None),
        ("vllm serve M", {"version": "0.22.1"}, "old-version"),
        ("docker run vllm/vllm-openai:v0.22.0 M", {}, "old-version"),
        ("vllm serve M --runner pooling", {"version": "0.22.1"}, "pooling"),
        ("vllm serve M --task embed", {}, "pooling"),
        ("vllm serve M --scheduler-cls my.Scheduler", {}, "other-scheduler"),
        ("vllm serve M --scheduler-cls perwatt_pace.scheduler", {}, None),
        ("vllm serve M -pp 2", {}, "pipeline-parallel"),
        ("vllm serve M -dp 2", {}, None),
        ("vllm serve M -dp 2", {"has_experts": True}, "data-parallel"),
        ("vllm serve M -dp 2 -dpb ray", {}, "remote-engines"),
        ("vllm serve M --kv-offloading-size 8", {}, "connector"),
        ("vllm serve M --kv-transfer-config.kv_role kv_both", {}, "connector"),
        ("VLLM_USE_RUST_FRONTEND=1 vllm serve M", {}, "rust-front-end"),
        ("VLLM_USE_RUST_FRONTEND=1 vllm serve M", {"streams_only": False}, None),
        ("VLLM_USE_RUST_FRONTEND=auto vllm serve M", {}, None),
        ("vllm serve M --max-num-seqs 2", {}, "batch-slots"),
        ("vllm serve M --max-num-queued-reqs 8", {}, None),
        ("vllm serve M --max-num-queued-reqs 8 -dp 2", {}, "admission-limit"),
        ("sudo -u llm vllm serve M", {}, "wrapper"),
        ("taskset -c 0-3 vllm serve M", {}, None),
        ("sglang serve M --dp 2", {}, None),
        ("sglang serve M --tp 2", {}, "tensor-parallel"),
        ("sglang serve M --enable-hierarchical-cache", {}, "connector"),
        ("sglang serve M", {"version": "0.5.9"}, "old-version"),
        ("llama-server -m m.gguf", {}, "engine"),
    ],
)
def test_what_stops_a_pace(line, known, code):
    found = pacing_obstacle(command(line), **known)
    assert (found and found.code) == code


@pytest.mark.parametrize(("engine", "variable"), [("vllm", "VLLM_PLUGINS"), ("sglang", "SGLANG_PLUGINS")])
def test_a_list_of_allowed_plugins_gains_ours_once(engine, variable):
    paced = with_pace(with_pace(command(f"{variable}=mine {engine} serve M"), 0.02, "/pace"), 0.03, "/pace")
    assert (paced.env[variable], paced.env["PERWATT_PACE_MS"]) == ("mine,perwatt_pace", "30")
    assert paced.env["PYTHONPATH"].split(":").count("/pace") == 1
    assert is_paced(paced)


def test_a_container_that_an_earlier_release_paced_gets_todays_files_and_loses_the_old_flags():
    old = command(
        "docker run -v /old/perwatt_pace.py:/opt/perwatt/perwatt_pace.py:ro -e PYTHONPATH=/opt/perwatt "
        "-e PERWATT_PACE_MS=25 vllm/vllm-openai M --middleware my.Auth "
        "--scheduler-cls perwatt_pace.scheduler --middleware perwatt_pace.Announce"
    )
    paced = with_pace(old, 0.03, "/new", control=Path("/run/llm/pace.json"))
    assert paced.words[-3:] == ("M", "--middleware", "my.Auth")
    assert paced.docker.values("volume") == [
        "/new/perwatt_pace.py:/opt/perwatt/perwatt_pace.py:ro",
        "/new/perwatt_pace-1.dist-info:/opt/perwatt/perwatt_pace-1.dist-info:ro",
        "/run/llm:/opt/perwatt-control:ro",
    ]
    assert paced.variables == {
        "PYTHONPATH": "/opt/perwatt",
        "PERWATT_PACE_MS": "30",
        "PERWATT_PACE_CONTROL": "/opt/perwatt-control/pace.json",
    }
