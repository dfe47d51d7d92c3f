"""What a simulated study of a deployment file can't find out by running it."""

import os
import subprocess

import pytest

from perwatt import api
from perwatt.records.study import Study, Target
from perwatt.rigs.simulated import SimulatedRig

COMPOSE = """services:
  llm:
    image: vllm/vllm-openai:{tag}
    command: [--model, Qwen/Qwen3-8B, --chat-template, "$${{KEPT}}"]
    environment:
      HF_TOKEN: ${{MY_HUB_TOKEN:?}}
"""


def tuned(folder, tag, **keys):
    (folder / "compose.yaml").write_text(COMPOSE.format(tag=tag))
    engine = {"from": str(folder / "compose.yaml"), "simulate": "h200"}
    workload = {"main": {"rate": 2, "slo": {"ttft_p95": "1s", "tpot_p95": "25ms", "e2e_p95": "none"}}}
    study = {"engine": engine, "workload": workload, "duration": "5s", "budget": "15m", "gpu_control": False}
    return api.tune(study | keys, out=folder / "out")


def test_an_image_that_can_not_be_paced_gets_no_pace_and_the_result_says_why(tmp_path):
    with pytest.raises(api.Error, match=r"this is 0\.11\.0"):
        tuned(tmp_path, "v0.11.0", knobs={"pace.tpot": ["25ms"]})
    result = tuned(tmp_path, "v0.11.0")
    assert not any("pace.tpot" in trial.settings for trial in result.trials)
    assert any("An upgrade would allow a pace" in note for note in result.notes)


def test_serve_sh_takes_a_variable_that_had_no_value_from_its_own_environment(tmp_path):
    tuned(tmp_path, "v0.30.0", knobs={"pace.tpot": ["24ms"]})
    (tmp_path / "docker").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "docker").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MY_HUB_TOKEN": "a b"}
    words = subprocess.run(["sh", tmp_path / "out/recipe/serve.sh"], env=env, capture_output=True, text=True).stdout
    assert {"HF_TOKEN=a b", "${KEPT}"} <= set(words.splitlines())


@pytest.mark.slow
def test_an_image_that_is_older_than_the_published_draft_heads_is_given_none(tmp_path):
    assert "eagle3" not in str([trial.settings for trial in tuned(tmp_path, "v0.10.0").trials])


def simulated(tag, *words):
    command = ("docker", "run", f"vllm/vllm-openai:{tag}", *words)
    return SimulatedRig(Study(engine=Target(command=command, simulate="h200"), workload={}))


def test_a_command_that_would_not_start_is_not_simulated_as_if_it_did():
    with pytest.raises(api.Error, match="entry point"):
        simulated("v0.30.0", "serve", "Qwen/Qwen3-8B")
    with pytest.raises(api.Error, match="--swap-space"):
        simulated("v0.30.0", "Qwen/Qwen3-8B", "--swap-space", "4")
    for tag, warned in (("latest", True), ("v0.9.2", False)):
        notes = simulated(tag, "Qwen/Qwen3-8B", "--swap-space", "4").facts.notes
        assert any(note.code == "removed-flag" for note in notes) == warned
