import json
import subprocess
import sys

import pytest

from perwatt.engines.address import free_port
from tests.deploy import files
from tests.standins.docker import calls
from tests.standins.engine import starts

SIMULATED = "--simulate h100-sxm --model qwen3-8b --goal throughput --concurrency 16 --duration 15s --warmup 1s"
FEW = "--requests 2 --output-tokens 2 --prompt-tokens 8 --warmup 0 --gpus none"


def perwatt(words, folder, status=0):
    done = subprocess.run([sys.executable, "-m", "perwatt", *words.split()], cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def test_a_study_of_a_compose_file_ends_in_a_diff_and_resumes_past_an_edit(tmp_path):
    (tmp_path / "compose.yaml").write_text(text := files.COMPOSE_LIST.replace('"64"', '"2"'))
    command = f"tune --from compose.yaml {SIMULATED} --knob engine.max-num-seqs=16 --out o --json"
    assert json.loads(perwatt(command, tmp_path).stdout)["verdict"] == "improved"
    assert (tmp_path / "o/recipe/compose.yaml").read_text() == text.replace('"2"', '"16"')
    assert '+      - "16"  # was 32\n' in (tmp_path / "o/recipe/changes.diff").read_text()
    assert (tmp_path / "compose.yaml").read_text() == text

    (tmp_path / "o/recipe/serve.sh").write_text("mine")
    assert "serve.sh has your edits" in perwatt(command.removesuffix(" --json"), tmp_path).stdout
    assert (tmp_path / "o/recipe/serve.sh").read_text() == "mine"
    assert "came from" in perwatt("report o --as compose", tmp_path, 2).stderr


def test_report_prints_a_plain_commands_recipe_as_a_file(tmp_path):
    engine = "vllm serve M --max-num-seqs 2 --enforce-eager"
    perwatt(f"tune {SIMULATED} --knob engine.max-num-seqs=16 --out o -- {engine}", tmp_path)
    shown = perwatt("report o --as systemd", tmp_path)
    assert "vllm serve M --max-num-seqs 16 --enforce-eager\n" in shown.stdout
    assert "simulated" in shown.stderr


def test_a_manifests_trial_is_a_container_of_our_own_with_its_config_map(standins, tmp_path, monkeypatch):
    (tmp_path / "pod.yaml").write_text(
        files.POD.partition("      command:")[0]
        + f'      args: [M, --port, "{free_port()}"]\n      volumeMounts: [{{name: c, mountPath: /c}}]\n'
        "      env: [{name: KNOB_TOKEN, valueFrom: {secretKeyRef: {name: hub, key: a}}}]\n"
        "  volumes: [{name: c, configMap: {name: c}}]\n---\n"
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: c}\ndata: {chat.jinja: hello}\n"
    )
    assert "export KNOB_TOKEN=" in perwatt(f"bench --from pod.yaml {FEW}", tmp_path, 2).stderr
    monkeypatch.setenv("KNOB_TOKEN", "pw-4242-x")
    perwatt(f"bench --from pod.yaml:llm {FEW} --out o", tmp_path)
    run = calls(standins)[0]
    assert run[run.index("-v") + 1] == f"{tmp_path}/o/logs/volumes/c:/c"
    assert run[run.index("-p") + 1].startswith("127.0.0.1:")
    assert (tmp_path / "o/logs/volumes/c/chat.jinja").read_text() == "hello"
    assert starts(standins)[0]["env"] == {"KNOB_TOKEN": "pw-4242-x"}
    assert not any(b"pw-4242-x" in path.read_bytes() for path in (tmp_path / "o").rglob("*") if path.is_file())


def test_a_units_command_runs_directly_from_a_study_file(standins, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/llm.service").write_text("[Service]\nEnvironment=KNOB_A=1\nExecStart=vllm serve M --seed 3\n")
    (tmp_path / "a/study.yaml").write_text("engine: {from: llm.service}\n")
    perwatt(f"bench a/study.yaml {FEW}", tmp_path)
    (start,) = starts(standins)
    assert (start["args"][:4], start["env"]) == (["serve", "M", "--seed", "3"], {"KNOB_A": "1"})


def test_doctor_checks_the_named_services_command(tmp_path):
    (tmp_path / "c.yaml").write_text(files.COMPOSE_EXTENDS + "    command: M --disable-log-stats\n")
    found = [json.loads(perwatt(f"doctor --from c.yaml:{name} --json", tmp_path).stdout) for name in ("llm", "other")]
    assert ["stats-disabled" in str(one["findings"]) for one in found] == [True, False]


@pytest.mark.parametrize("other", ["--url http://127.0.0.1:1", "-- vllm serve M"])
def test_a_file_goes_with_no_other_engine(other, tmp_path):
    (tmp_path / "c.yaml").write_text(files.COMPOSE_LINE)
    assert "one" in perwatt(f"bench --from c.yaml {other}", tmp_path, 2).stderr
