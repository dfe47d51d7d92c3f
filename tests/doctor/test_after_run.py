"""The rules on simulated runs, where the truth is known."""

import pytest
from msgspec.structs import replace

from perwatt import api
from perwatt.analysis.summary import summarize
from perwatt.doctor.after_run import diagnose_run, what_limited
from perwatt.records.engine import EngineHistory, EngineSample
from perwatt.records.load import RequestClass
from perwatt.records.study import Study, Target
from perwatt.rigs.simulated import SimulatedRig
from tests.doctor.pastes import ask, codes
from tests.standins.server import scripted

MIXED = {
    "chat": RequestClass(rate=0.3, prompt_tokens=200, output_tokens=100),
    "docs": RequestClass(concurrency=6, prompt_tokens=20000, output_tokens=50),
}
PRIORITY = {"engine.scheduling-policy": "priority", "engine.max-num-batched-tokens": 512}


def streams(count):
    return {"main": RequestClass(concurrency=count, prompt_tokens=256, output_tokens=128)}


def simulated(gpus, workload, settings, duration_s=30):
    study = Study(engine=Target(simulate=gpus, model="qwen3-4b"), workload=workload, duration_s=duration_s)
    rig = SimulatedRig(study)
    rig.apply(settings)
    return rig.run(study.load), rig.facts


def judged(run, facts, settings):
    findings = diagnose_run(run, summarize(run), facts, settings)
    return {each.code: each for each in reversed(findings)}, [f.code for f in findings if f.severity == "problem"]


@pytest.mark.parametrize(
    ("gpus", "workload", "settings"),
    [
        *((gpus, streams(count), {}) for gpus in ("a10", "h100-sxm", "gb10") for count in (1, 8, 100)),
        ("l4", streams(256), {}),
        ("h100-sxm:2", {"main": RequestClass(rate=0.5)}, {}),
        ("a10:2", streams(8), {"gpu.power-limit": 100}),
        ("a10:2", streams(8), {"gpu.clock": 420}),
        ("a10:2", streams(3), {"layout.tensor-parallel": 1, "layout.replicas": 2}),
        ("a10", streams(32), {"engine.max-num-seqs": 4}),
        ("a10", streams(32), {"router.max-in-flight": 16}),
    ],
)
def test_an_ordinary_bench_has_no_problem(gpus, workload, settings):
    assert judged(*simulated(gpus, workload, settings, duration_s=45), settings)[1] == []


def test_a_busy_spark_at_low_power_is_said_not_to_be_capped():
    assert "not-capped" in judged(*simulated("gb10", streams(4), {}), {})[0]


def test_head_of_line_quotes_the_results_own_worst_wait_and_advises_only_what_is_new():
    settings = PRIORITY | {"client.chat.priority": "high"}
    workload = MIXED | {"docs": replace(MIXED["docs"], prompt_tokens=30000)}
    run, facts = simulated("gb10", workload, settings, 200)
    found = judged(run, facts, settings)[0]["head-of-line"]
    assert f"up to {summarize(run).classes['chat'].ttft_s.max:.3g} s" in found.evidence
    assert "--scheduling-policy" not in found.advice


def test_a_chosen_cap_that_binds_is_a_note():
    settings = {"gpu.power-limit": 100}
    findings, _ = judged(*simulated("a10", streams(64), settings), settings)
    assert "100 W limit (the default is 150 W)" in findings["power-capped"].evidence


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["head-of-line"]),
        ({"client.chat.priority": "high"}, ["priority-ignored", "head-of-line"]),
        (PRIORITY, ["head-of-line"]),
        ({"engine.long-prefill-token-threshold": 256}, []),
    ],
)
def test_chats_behind_documents(settings, expected):
    assert judged(*simulated("gb10", MIXED, settings, 200), settings)[1] == expected


@pytest.mark.parametrize(("policy", "ignored"), [("fcfs", True), ("priority", False)])
def test_on_a_server_whose_flags_are_unknown_the_order_of_replies_tells(policy, ignored):
    settings = PRIORITY | {"engine.scheduling-policy": policy, "client.chat.priority": "high"}
    workload = MIXED | {"docs": RequestClass(concurrency=16, prompt_tokens=4000, output_tokens=2)}
    run, facts = simulated("gb10", workload, settings, 60)
    assert ("priority-ignored" in judged(run, replace(facts, simulated=False, flags={}), {})[1]) == ignored


def test_a_wait_within_the_classs_slo_is_no_problem():
    findings, problems = judged(
        *simulated("gb10", MIXED | {"chat": replace(MIXED["chat"], slo={"ttft_p95": 90})}, {}, 200), {}
    )
    assert "head-of-line" in findings and problems == []


@pytest.mark.parametrize(("token_share", "expected"), [(1, ["connection-limit"]), (0.4, [])])
def test_a_proxys_pool_is_told_from_one_replica_among_several(token_share, expected):
    run, facts = simulated("h100-sxm", streams(256), {}, 10)
    rate = summarize(run).output_tokens_per_s * token_share
    samples = [EngineSample(t_s=t, running=100, waiting=0, kv_usage=0.1, output_tokens=rate * t) for t in range(30)]
    findings, _ = judged(replace(run, engines=[EngineHistory(name="0", samples=samples)]), facts, {})
    assert [code for code in findings if code == "connection-limit"] == expected


def test_what_limited_a_job():
    run, _ = simulated("gb10", streams(32), {"engine.max-num-seqs": 4})
    assert what_limited(run.gpus, run.engines)[0].startswith("The job was limited by the engine, which had 4 running")
    run, _ = simulated("gb10", streams(4), {})
    assert what_limited([], run.engines, in_flight=4)[0] == "The job was limited by too few requests running at once."
    assert "can't be told" in what_limited([], [])[0]


def test_a_result_folder_and_its_result_file_alone_are_read(perwatt, tmp_path):
    done = perwatt("bench", "--simulate", "a10", "--model", "qwen3-4b", "--duration", "20s", "--out", "result")
    assert done.returncode == 0, done.stderr
    (tmp_path / "copy").write_bytes((tmp_path / "result" / "result.json").read_bytes())
    whole, alone = ask(tmp_path / "result"), ask(tmp_path / "copy")
    assert whole.simulated and alone.simulated and "memory-bound" in codes(whole)
    assert whole.gpus[0].readings > 1 == alone.gpus[0].readings
    assert whole.gpus[0].power_w == pytest.approx(alone.gpus[0].power_w, rel=0.05)


def test_requests_that_wait_in_the_api_server_are_a_problem_though_the_gpus_look_busy():
    command = ("vllm", "serve", "qwen2.5-0.5b", "--data-parallel-size", "8", "--api-server-count", "1")
    workload = {"main": RequestClass(concurrency=512, prompt_tokens=1000, output_tokens=200)}
    study = Study(engine=Target(simulate="h100-sxm:8", command=command), workload=workload, duration_s=8)
    rig = SimulatedRig(study)
    rig.apply({})
    found, problems = judged(rig.run(study.load), rig.facts, {})
    assert problems == ["frontend-bound"]
    assert "The client had 512 open" in found["frontend-bound"].evidence


@pytest.mark.parametrize(("prompt_tokens", "cut"), [(150, False), (500, True)])
def test_prompts_that_the_server_cuts_without_an_error_are_a_problem(tmp_path, prompt_tokens, cut):
    def keep_200_tokens(seen):
        seen.prompt_tokens = min(seen.prompt_tokens, 200)

    with scripted(owned_by="library", script=keep_200_tokens) as server:
        load = {"main": {"concurrency": 1, "prompt_tokens": prompt_tokens, "output_tokens": 2}}
        study = {"engine": {"url": server.url}, "workload": load, "requests": 3, "warmup": 0, "gpus": ["none"]}
        result = api.bench(study, out=tmp_path)
    assert result.prompt_tokens == 3 * min(prompt_tokens, 200)
    assert ("prompts-cut" in [finding.code for finding in result.findings]) == cut
