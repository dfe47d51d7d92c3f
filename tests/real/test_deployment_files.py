"""The tools that people deploy with must accept what we write, and read it as we meant it."""

import json
import os
import re
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from perwatt.client.once import try_request
from perwatt.client.server import probe
from perwatt.deploy.deployment import INSTALLED
from perwatt.deploy.write.changed_file import new_file
from perwatt.engines.address import free_port
from perwatt.engines.log import EngineLog
from perwatt.engines.process import Process
from perwatt.host.secrets import Redactor
from perwatt.records.errors import PerwattError
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Study, Target
from tests.deploy import files
from tests.deploy.diffs import patch, recipe
from tests.deploy.test_governor import governed
from tests.real.installed import program
from tests.waiting import wait_until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(600)]

TEXT = {"engine.chat-template": files.AWKWARD, "env.VLLM_NOTE": files.AWKWARD, "pace.tpot": "25ms"}
EVERYTHING = TEXT | {"layout.replicas": 2, "router.policy": "length", "gpu.clock": 900}


def output(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def patched(folder, text, settings):
    path, changed = recipe(folder, text, settings)
    assert patch(path, changed.files["changes.diff"]) == changed.files[path.name]
    return path, changed


def fresh(folder, form, name):
    study = Study(engine=Target(command=("vllm", "serve", "M", "--api-key", "<redacted>")), workload={})
    settings = TEXT if form == "systemd" else EVERYTHING
    (path := folder / name).write_text(new_file(form, study, RigFacts(engine="vllm", gpus=files.GPUS), settings)[0])
    return path


def engine_arguments(words, env, folder):
    """What the engine gets, through a real shell where the file has one."""
    if not any(word.endswith("sh") for word in words[:1]):
        return words
    (folder / "vllm").write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv))\n")
    (folder / "pip").write_text("#!/bin/sh\n")
    for name in ("vllm", "pip"):
        (folder / name).chmod(0o755)
    return json.loads(output(*words, env=env | {"PATH": f"{folder}:{os.defpath}"}, cwd=folder).stdout)


def compose_services(path):
    words = [program("docker-compose", "compose"), "-f", path, "config", "--format", "json"]
    printed = output(*words, env=os.environ | {"OPENAI_API_KEY": "k"}).stdout
    return json.loads(printed.replace("$$", "$"))["services"]


@pytest.mark.parametrize("text", files.COMPOSE)
def test_compose_reads_text_as_text(text, tmp_path):
    service = compose_services(patched(tmp_path, text, TEXT)[0])["llm"]
    words = engine_arguments([*(service["entrypoint"] or []), *service["command"]], service["environment"], tmp_path)
    assert any(word.removeprefix("--chat-template=") == files.AWKWARD for word in words)
    assert service["environment"]["VLLM_NOTE"] == files.AWKWARD
    assert [Path(volume["source"]).exists() for volume in service["volumes"][-2:]] == [True, True]


def test_compose_accepts_replicas_a_router_and_a_new_file(tmp_path):
    assert compose_services(patched(tmp_path, files.COMPOSE_LIST, EVERYTHING)[0]).keys() >= {"llm-2", "llm-router"}
    assert compose_services(fresh(tmp_path, "compose", "new.yaml"))["vllm"]["command"][:3] == ["M", "--api-key", "k"]
    shared = files.changed(files.read(tmp_path, files.COMPOSE_LIST), EVERYTHING, files.GPUS[:1])[1].text
    (path := tmp_path / "shared.yaml").write_text(f"name: shop\n{shared}")
    assert compose_services(path)["llm-router"]["command"][-1] == "http://llm-2:8000"


def test_manifests_fit_the_kubernetes_schema(tmp_path):
    paths = [fresh(tmp_path, "kubernetes", "new.yaml")]
    for number, text in enumerate([*files.MANIFESTS, files.HELM]):
        (folder := tmp_path / str(number)).mkdir()
        path, _ = patched(folder, text, TEXT | {"router.policy": "length"} if text == files.POD else EVERYTHING)
        paths.append(folder / "perwatt-pace.yaml" if text == files.HELM else path)
    validate = [program("kubernetes-validate", "kubernetes"), "--strict"]
    assert "WARN" not in output(*validate, *paths).stdout
    paths[0].write_text(paths[0].read_text().replace('value: "25"', "value: 25"))
    assert subprocess.run([*validate, paths[0]], capture_output=True).returncode != 0


def as_systemd_reads(path):
    """The words of ExecStart and the variables, from systemd's own dump of the unit."""
    assert output("systemd-analyze", "verify", path).stderr == ""
    dump = output("systemd-analyze", "verify", path, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}).stdout
    env = dict(re.findall(r"^\s*Environment: (\w+)=(.*(?:\n[^\t].*)*)", dump, re.M))
    written = re.findall(r'"((?:\\.|[^"\\])*)"|(\S+)', re.search(r"ExecStart:\n\s*Command Line: (.*)", dump)[1])
    words = [re.sub(r"\\(.)", lambda m: m[1].replace("n", "\n"), quoted) or bare for quoted, bare in written]
    # These it expands only as it starts the command.
    return [re.sub(r"\$\$|\$\{(\w+)\}", lambda m: env.get(m[1], "") if m[1] else "$", word) for word in words], env


@pytest.mark.parametrize("text", [*files.UNITS, None])
def test_systemd_reads_text_as_text(text, tmp_path):
    text = text and text.replace(". /opt/env/activate", "true")
    words, env = as_systemd_reads(patched(tmp_path, text, TEXT)[0] if text else fresh(tmp_path, "systemd", "a.service"))
    assert files.AWKWARD in engine_arguments(words, env, tmp_path)
    assert env.get("VLLM_NOTE") == files.AWKWARD or f"VLLM_NOTE={files.AWKWARD}" in words


def test_systemd_accepts_the_units_of_replicas_the_router_and_the_gpus(tmp_path):
    _, changed = patched(tmp_path, files.UNIT, EVERYTHING)
    (tmp_path / "perwatt-gpu.service").write_text(changed.files["perwatt-gpu.service"])
    units = sorted(tmp_path.glob("*.service"))
    assert len(units) == 4
    assert output("systemd-analyze", "verify", *units).stderr == ""


@pytest.mark.parametrize("flags", [["--slo", "tpot_p95=50ms,e2e_p95=none", "--holdout", "20%"], ["--gpu-control"]])
def test_each_tool_accepts_a_governor_beside_the_engine(flags, tmp_path):
    paths = []
    for text in (files.COMPOSE_LIST, files.DEPLOYMENT, files.UNIT):
        (folder := tmp_path / str(len(paths))).mkdir()
        paths.append(governed(folder, text, flags)[0])
    assert set(flags) < set(compose_services(paths[0])["llm-govern"]["command"])
    assert "WARN" not in output(program("kubernetes-validate", "kubernetes"), "--strict", paths[1]).stdout
    assert output("systemd-analyze", "verify", *paths[2].parent.glob("*.service")).stderr == ""


@contextmanager
def started(words, env, port, log):
    def answers():
        assert process.exit_status() is None, log.read_text()[-3000:]
        with suppress(PerwattError):
            return try_request(probe(f"http://127.0.0.1:{port}")) is None

    process = Process(words, env, EngineLog(log, Redactor()))
    try:
        wait_until(answers, 400)
        yield
    finally:
        process.stop()


def test_the_unit_starts_real_vllm_paced_where_perwatt_is_not_installed(vllm_command, tmp_path):
    port, paced = free_port(), {"pace.tpot": "500ms"}
    command = " ".join([*vllm_command, "--host", "127.0.0.1", "--port", str(port)])
    words, env = as_systemd_reads(patched(tmp_path, f"[Service]\nExecStart={command}\n", paced)[0])
    env["PYTHONPATH"] = env["PYTHONPATH"].replace(INSTALLED, str(tmp_path))  # The test installs nothing.
    with started(words, env, port, tmp_path / "engine.log"):
        bench = f"bench --url 127.0.0.1:{port} --concurrency 1 --requests 2 --prompt-tokens 16 --output-tokens 12"
        flags = ["--warmup", "0", "--gpus", "none", "--json", "--out", tmp_path / "out"]
        result = json.loads(output(sys.executable, "-m", "perwatt", *bench.split(), *flags).stdout)
        metrics = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    print(f"TPOT p50 {result['tpot_s']['p50']:.3f} s at a pace of 0.5 s")
    assert re.search(r"^perwatt_pace_seconds\S* 0\.5$", metrics, re.M)
    assert result["tpot_s"]["p50"] > 0.47
