import re
import shutil
import subprocess

import pytest
from msgspec.structs import replace

from perwatt.deploy.write.contract import contract_md
from perwatt.records.load import RequestClass
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Study, Target
from tests.report import samples
from tests.standins.server import scripted

WORKLOAD = {"chat": RequestClass(), "docs": RequestClass()}
VLLM = RigFacts(
    engine="vllm",
    model="m",
    command=("vllm", "serve", "m", "--port", "81"),
    flags={"port": "81"},
    priorities={"high": -1},
)
STUDY = Study(engine=Target(command=VLLM.command), workload=WORKLOAD)
BEST = samples.trial({"client.chat.priority": "high"}, ttft_p95=2.0)


def test_it_says_what_each_class_sends_and_the_measured_cost_of_not_sending_it():
    text = contract_md(STUDY, VLLM, BEST, samples.trial({}, ttft_p95=50.0).summary)
    assert '| chat | send `"priority": -1`' in text
    assert "| docs | change nothing |" in text
    assert "| TTFT p95 | 2 s | 50 s | 25 times higher |" in text
    assert "http://localhost:81/v1/chat/completions" in text


def test_the_sign_is_the_engines_own_and_an_unmeasured_cost_is_not_guessed():
    text = contract_md(STUDY, replace(VLLM, engine="sglang", command=(), priorities={"high": 1}), BEST, None)
    assert '"priority": 1' in text
    assert "highest number first" in text
    assert "not measured" in text


def test_the_examples_use_a_containers_published_port():
    facts = replace(VLLM, command=("docker", "run", "-p", "9001:8000", "vllm/vllm-openai", "--model", "m"))
    assert "http://localhost:9001/v1" in contract_md(STUDY, facts, BEST, None)


def test_a_recipe_that_asks_nothing_of_clients_has_no_contract():
    assert contract_md(STUDY, VLLM, samples.trial({"gpu.clock": 900}), None) is None


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_the_examples_run_as_written(api, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    model = 'it\'s $(a) "model"'
    with scripted(model=model, api_key="k") as server:
        study = Study(engine=Target(url=server.url), workload={"chat": RequestClass(api=api)})
        text = contract_md(study, replace(VLLM, model=model), BEST, None)
        shell, python = re.findall(r"```\w+\n(.*?)```", text, re.S)
        exec(python, {})
        if shutil.which("curl"):
            subprocess.run(["sh", "-c", shell], check=True, capture_output=True, timeout=30)
        bodies = [seen.body for seen in server.requests]
    assert len(bodies) == 1 + bool(shutil.which("curl"))
    assert all((body["priority"], body["model"]) == (-1, model) for body in bodies)


def test_the_examples_use_the_servers_root_however_its_url_was_given():
    study = replace(STUDY, engine=Target(url="https://me:pw@host/llm/v1/chat/completions"))
    assert 'base_url="https://host/llm/v1"' in contract_md(study, VLLM, BEST, None)


def test_sglangs_order_is_told_as_its_command_set_it():
    assert "lowest number first" in contract_md(STUDY, replace(VLLM, engine="sglang", command=()), BEST, None)


def test_a_classs_own_pace_is_a_field_that_it_sends():
    best = samples.trial({"pace.tpot": "25ms", "client.docs.pace": "100ms"})
    text = contract_md(STUDY, VLLM, best, None)
    assert '| docs | send `"vllm_xargs": {"perwatt_pace_ms": 100}`' in text
    assert "without it runs at 25 ms a token" in text
    assert "priority" not in text


def test_the_examples_ask_for_the_name_that_the_model_is_served_under():
    facts = replace(VLLM, command=(*VLLM.command, "--served-model-name", "chat", "alias"))
    assert 'model="chat"' in contract_md(STUDY, facts, BEST, None)
