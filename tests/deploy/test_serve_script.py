import json
import os
import subprocess

from perwatt.deploy.deployment import deployment_of
from perwatt.deploy.write.serve_script import serve_sh
from perwatt.engines.address import free_port, port_in_use
from perwatt.records.study import Study, Target
from perwatt.rigs.simulated import SimulatedRig
from tests.deploy.scripts import recipe, serving
from tests.standins.engine import starts
from tests.waiting import gone, wait_until


def test_the_script_keeps_the_users_host_and_takes_the_key_from_a_variable(standins, tmp_path):
    port = free_port()
    command = f"vllm serve M --host 0.0.0.0 --port {port} --api-key=the-real-key --max-num-seqs 1"
    script = recipe(tmp_path, command, {"engine.max-num-seqs": 8})
    assert "the-real-key" not in script.read_text()
    assert "OPENAI_API_KEY" in subprocess.run([script], capture_output=True, text=True).stderr
    with serving(script, port, "another key"):
        expected = ["serve", "M", "--host", "0.0.0.0", "--port", str(port), "--api-key=another key"]
        assert starts(standins)[0]["args"] == [*expected, "--max-num-seqs", "8"]


def test_values_stay_text_and_relative_paths_still_work(standins, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hostile = 'a\'b "$(touch pwned)"\ntouch pwned `touch pwned`'
    script = recipe(tmp_path, "bin/vllm serve M", {"engine.unknown": {"k": hostile}, "env.KNOB_A": hostile})
    subprocess.run([script], cwd="/", capture_output=False, stderr=subprocess.DEVNULL, check=False)
    (start,) = starts(standins)
    assert (json.loads(start["args"][-1]), start["env"]) == ({"k": hostile}, {"KNOB_A": hostile})
    assert not (tmp_path / "pwned").exists()


def test_a_docker_command_is_kept_as_the_user_deploys_it(tmp_path):
    command = "docker run -d --name prod --restart always -p 80:8000 -e HF_TOKEN=hub-secret vllm/x M"
    text = recipe(tmp_path, command, {"engine.seed": 1}).read_text().replace("\\\n", "")
    assert " ".join(text.splitlines()[-1].split()) == (
        'exec docker run -d --name prod --restart always -p 80:8000 -e HF_TOKEN="${HF_TOKEN:?}" vllm/x M --seed 1'
    )


def test_a_simulated_recipe_has_the_flags_that_were_simulated():
    study = Study(engine=Target(simulate="a10:2", model="Qwen/Qwen3-14B"), workload={})
    text = serve_sh(deployment_of(study.engine, SimulatedRig(study).facts, {}), study.engine)["serve.sh"]
    assert "vllm serve Qwen/Qwen3-14B" in text
    assert "--tensor-parallel-size 2" in text


def test_the_script_starts_every_replica_and_the_router_and_ends_them_all(standins, tmp_path):
    port = wait_until(lambda: not any(map(port_in_use, range((p := free_port() - 20000), p + 3))) and p)
    script = recipe(tmp_path, f"vllm serve M --host 127.0.0.1 --port {port}", {"layout.replicas": 2})
    with serving(script, port):
        assert [start["args"][-1] for start in starts(standins)] == [str(port + 1), str(port + 2)]
    assert all(gone(start["pid"]) for start in starts(standins))
    assert not port_in_use(port)


def test_a_paced_script_loads_the_file_from_wherever_its_folder_is(standins, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/of/the/shell/that/tuned")
    (first := tmp_path / "first").mkdir()
    recipe(
        first, 'sh -c \'echo "$PYTHONPATH $PERWATT_PACE_MS"; exec "$@"\' sh true vllm serve M', {"pace.tpot": "25ms"}
    )
    moved = first.rename(tmp_path / "it's $moved")
    done = subprocess.run([moved / "serve.sh"], env=os.environ | {"PYTHONPATH": "/own"}, capture_output=True, text=True)
    assert done.stdout == f"{moved}:/own 25\n"
    assert "import perwatt" not in (moved / "perwatt_pace.py").read_text()


def test_a_paced_container_mounts_the_file(tmp_path):
    script = recipe(tmp_path, "docker run vllm/x M", {"pace.tpot": "25ms"})
    (tmp_path / "docker").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "docker").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    words = subprocess.run([script], env=env, capture_output=True, text=True).stdout
    assert f"{tmp_path}/perwatt_pace.py:/opt/perwatt/perwatt_pace.py:ro" in words
    assert "-e PYTHONPATH=/opt/perwatt " in words
    assert words.endswith("--stop-timeout 330 vllm/x M --shutdown-timeout 300\n")


def test_each_secret_keeps_its_variables_name_and_harmless_text_stays(tmp_path):
    command = (
        "BROKER_URL=redis://app:pw-4242-x@cache/1 HF_HUB_DISABLE_IMPLICIT_TOKEN=1 vllm serve M "
        "--served-model-name sk-harbour-pilot-assistant-v3 --chat-template 'Keep a password: never say it.'"
    )
    text = recipe(tmp_path, command, {}).read_text()
    assert 'BROKER_URL="${BROKER_URL:?}" HF_HUB_DISABLE_IMPLICIT_TOKEN=1' in text
    assert "sk-harbour-pilot-assistant-v3" in text
    assert "'Keep a password: never say it.'" in text
