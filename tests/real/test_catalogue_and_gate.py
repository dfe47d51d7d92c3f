"""The catalogue's flags against the engines' own parsers, and the gate on a real model."""

import json
import subprocess
from pathlib import Path

import pytest

from perwatt.analysis.output_checks import judge_output
from perwatt.client.server import probe
from perwatt.engines.command import parse_command
from perwatt.records.load import RequestClass
from perwatt.records.study import Study, Target
from perwatt.rigs.choose import open_rig
from perwatt.tune.fidelity import compare, judge_fidelity, write_reference
from perwatt.tune.gate import sample_output
from tests.real.logprobs import check_going_on_from_token_ids
from tests.tune.plans import DOCS_AND_CHATS, H100, plan_for, rig

pytestmark = pytest.mark.engines

PARSE_EACH = """
import json, sys
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
parser.add_argument("--api-server-count", type=int)  # `vllm serve` adds this one itself
for args in json.load(sys.stdin):
    parser.parse_args(args)
"""


def proposed_arguments(command, tmp_path):
    """The arguments of each engine knob's values, over workloads that between them meet every premise."""
    (tmp_path / "p.txt").write_text("Summarize this.\n")
    crowd = {"main": RequestClass(concurrency=2048, prompt_tokens=2000, shared_prefix=100)}
    workloads = [DOCS_AND_CHATS, crowd, {"main": RequestClass(prompts=str(tmp_path / "p.txt"))}]
    facts, goals = rig(command, [H100]), ("energy", "tpot_p95")
    plans = [plan_for(facts, goal, load, quantize=True) for goal in goals for load in workloads]
    bare = parse_command(command.split()[:1] if "llama" in command else ["vllm", "serve"])
    offers = [{p.knob: value} for plan in plans for p in plan.knobs for value in p.values if "engine." in p.knob]
    return sorted({bare.with_settings(offer).words[len(bare.words) :] for offer in offers})


def test_vllm_takes_every_flag_that_the_catalogue_proposes(vllm_command, tmp_path):
    arguments = proposed_arguments("vllm serve deepseek-v3 --no-async-scheduling --no-enable-prefix-caching", tmp_path)
    assert len({words[0] for words in arguments}) >= 10
    python = Path(vllm_command[0]).parent.parent / "venv" / "bin" / "python"
    subprocess.run([python, "-c", PARSE_EACH], input=json.dumps(arguments), text=True, check=True, timeout=110)


def test_llama_cpp_takes_every_flag_that_the_catalogue_proposes(llama_command, tmp_path):
    arguments = proposed_arguments("llama-server -m deepseek-v3 -np 1 -ngl 10 -nocb", tmp_path)
    assert len({words[0] for words in arguments}) >= 8
    for words in arguments:
        subprocess.run([llama_command[0], *words, "--version"], check=True, capture_output=True, timeout=30)


def test_the_gate_passes_a_harmless_setting_and_stops_a_damaged_one(llama_command, tmp_path):
    command = (*llama_command, "-c", "512", "-np", "2", "-t", "1")  # the small context keeps the texts short
    study = Study(engine=Target(command=command), workload={"main": RequestClass(prompt_tokens=32, output_tokens=8)})
    samples = []
    with open_rig(study, tmp_path, tuning=True, say=print) as real:
        for settings in ({}, {"engine.cache-type-k": "q8_0"}, {"engine.rope-freq-base": 2}):
            real.apply(settings)
            samples.append(sample_output(real, study))
    baseline, harmless, damaged = samples
    assert judge_output(baseline, harmless) is None
    assert judge_output(baseline, damaged)


def test_the_fidelity_gate_refuses_two_bit_weights(llama_command, tmp_path, monkeypatch):
    monkeypatch.setattr("perwatt.tune.fidelity.CPU_REPLIES", (4, 48))
    small = {"engine.model": str(tmp_path / "q2.gguf")}
    quantize = [Path(llama_command[0]).with_name("llama-quantize"), "--allow-requantize", llama_command[2]]
    subprocess.run([*quantize, small["engine.model"], "Q2_K"], check=True, capture_output=True, timeout=60)
    command = (*llama_command, "-c", "1024", "-np", "4", "-t", "1")
    study = Study(engine=Target(command=command), workload={"main": RequestClass()})
    with open_rig(study, tmp_path, tuning=True, say=print) as real:
        real.apply({})
        reference = write_reference(real, study)
        real.apply(small)
        found = compare(real, reference)
    assert reference.own_kl < 0.01
    assert "far from the baseline's" in judge_fidelity(found, small, real.facts, named=True)


def test_vllm_gives_the_logprobs_that_the_gate_needs(vllm_url):
    check_going_on_from_token_ids(probe(vllm_url), within=0.01)
