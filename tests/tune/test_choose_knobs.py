"""The catalogue, as the tuner meets it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perwatt.engines.defaults import is_default
from perwatt.engines.setting_rules import changes_text, inert, invalid
from perwatt.records.load import RequestClass
from perwatt.records.rig_facts import RigFacts
from tests.tune.plans import A10, DOCS_AND_CHATS, EVERYTHING, H100, plan_for, rig


def values(plan):
    return {proposal.knob: proposal.values for proposal in plan.knobs}


def why_not(plan, tip):
    return next(left.why for left in plan.left_out if tip in left.tip)


def test_affinity_and_gather_come_with_replicas_where_they_apply():
    def policies(gpus, goal, **main):
        plan = plan_for(rig(f"vllm serve Qwen/Qwen3-8B -tp {gpus}", [H100] * gpus), goal, **main)
        guesses = [guess for guess in plan.companions if "router.policy" in guess]
        assert all(guess["layout.replicas"] == gpus for guess in guesses)
        return {guess["router.policy"] for guess in guesses}

    assert policies(4, "energy", rate=4) == {"gather"}
    assert policies(4, "energy", rate=4, shared_prefix=200) == {"gather", "affinity"}
    assert policies(4, "energy", concurrency=8) == policies(4, "ttft_p95", rate=4) == set()
    assert policies(1, "energy", rate=4, shared_prefix=200) == set()


@pytest.mark.parametrize("goal", ["energy", "throughput", "chat.ttft_p95"])
def test_routing_by_length_is_proposed_for_latency_goals_only(goal):
    planned = values(plan_for(rig("vllm serve Qwen/Qwen3-8B -tp 2", [H100] * 2), goal, DOCS_AND_CHATS))
    assert ("length" in planned.get("router.policy", [])) == ("router.window" in planned) == goal.endswith("p95")


def test_chats_behind_documents_get_both_known_fixes_first():
    facts = rig("vllm serve m --max-model-len 4096 --max-num-seqs 32 --max-num-batched-tokens 4096 --enforce-eager")
    plan = plan_for(facts, "chat.ttft_p95", DOCS_AND_CHATS)
    assert plan.companions[:2] == [
        {"engine.long-prefill-token-threshold": 64},
        {"engine.scheduling-policy": "priority", "client.chat.priority": "high", "engine.max-num-batched-tokens": 256},
    ]
    assert "one user" in why_not(plan, "max-num-seqs=4")


def test_an_slo_on_ttft_brings_its_fix_forward_under_another_goal():
    limited = DOCS_AND_CHATS | {"chat": RequestClass(rate=1.0, prompt_tokens=40, slo={"ttft_p95": 0.5})}
    facts, fix = rig("vllm serve m", [H100]), "engine.long-prefill-token-threshold"
    assert fix not in plan_for(facts, "energy", DOCS_AND_CHATS).companions[0]
    assert fix in plan_for(facts, "energy", limited).companions[0]


def test_tiny_prompts_get_no_prefill_knobs():
    plan = plan_for(rig("vllm serve m", [A10]), "energy", concurrency=8, prompt_tokens=30)
    assert not {"engine.max-num-batched-tokens", "engine.long-prefill-token-threshold"} & set(values(plan))
    assert "long prompts" in why_not(plan, "max-num-batched-tokens")


def test_two_a10s_get_caps_clocks_and_replicas_in_place_of_tensor_parallelism():
    plan = plan_for(rig("vllm serve Qwen/Qwen2.5-3B -tp 2", [A10, A10]), "energy", concurrency=8)
    assert values(plan)["gpu.power-limit"] == [120, 105, 100, 135]
    assert max(values(plan)["gpu.clock"]) < 1695
    assert plan.companions[0] == {"layout.tensor-parallel": 1, "layout.replicas": 2}
    assert values(plan)["layout.replicas"] == [2, 4]
    assert "removed" in why_not(plan, "swap-space")


def test_a_model_too_large_for_one_gpu_keeps_its_tensor_parallelism():
    plan = plan_for(rig("vllm serve Qwen/Qwen3-14B -tp 2", [A10, A10]), "energy", concurrency=8)
    assert not [knob for knob in values(plan) if knob.startswith("layout.")]


def test_a_layout_keeps_off_gpus_that_the_command_does_not_use():
    plan = plan_for(rig("vllm serve Qwen/Qwen3-8B -tp 2", [H100] * 8), "throughput")
    assert values(plan)["layout.replicas"] == [2, 4]
    assert "--gpus" in why_not(plan, "more GPUs")


def test_data_parallel_ranks_that_are_split_needlessly_are_offered_whole():
    plan = plan_for(rig("vllm serve Qwen/Qwen2.5-0.5B -tp 2 -dp 4", [H100] * 8), "throughput", concurrency=64)
    assert plan.companions[0] == {"engine.tensor-parallel-size": 1, "engine.data-parallel-size": 8}


def test_a_gpu_that_was_found_capped_is_never_raised():
    plan = plan_for(rig("vllm serve m", [H100 | {"power_limit_w": 300.0}]), "energy")
    assert all(200 <= cap < 300 for cap in values(plan)["gpu.power-limit"])


def test_a_real_rig_without_gpu_control_gets_the_hint_and_no_gpu_knob():
    plan = plan_for(rig("vllm serve m", [H100], permitted=("engine.*", "client.*")), "energy")
    assert not [knob for knob in values(plan) if knob.startswith("gpu.")]
    assert "--gpu-control" in why_not(plan, "gpu.clock")


def test_a_running_server_gets_only_what_needs_no_restart():
    facts = RigFacts(engine="vllm", priorities={"high": -1, "low": 1}, permitted=("client.*",))
    assert values(plan_for(facts, "chat.ttft_p95", DOCS_AND_CHATS)) == {"client.chat.priority": ["high"]}


def test_a_starved_data_parallel_server_gets_front_end_and_client_knobs():
    facts = rig("vllm serve Qwen/Qwen2.5-0.5B -dp 8 --max-num-seqs 4096 --max-num-batched-tokens 131072", [H100] * 8)
    found = values(plan_for(facts, "throughput", concurrency=512))
    assert found["engine.api-server-count"][0] == 16
    assert found["client.main.concurrency"] == [1024, 2048]
    assert "layout.replicas" not in found


@pytest.mark.parametrize(("version", "offered"), [("0.10.2", True), ("0.30.0", False), (None, False)])
def test_async_scheduling_is_offered_only_where_it_is_not_the_default(version, offered):
    assert (
        "engine.async-scheduling" in values(plan_for(rig("vllm serve m", version=version), "throughput"))
    ) == offered


def test_speculation_needs_an_mtp_head_or_real_prompts(tmp_path):
    (tmp_path / "p.txt").write_text("Summarize this.\n")
    knob = "engine.speculative-config"
    assert knob not in values(plan_for(rig("vllm serve Qwen/Qwen3-8B", [H100]), "tpot_p95"))
    real = plan_for(rig("vllm serve Qwen/Qwen3-8B", [H100]), "tpot_p95", prompts=str(tmp_path / "p.txt"))
    assert values(real)[knob][0]["method"] == "ngram_gpu"
    assert values(plan_for(rig("vllm serve deepseek-ai/DeepSeek-V3", [H100]), "tpot_p95"))[knob][0]["method"] == "mtp"


def test_llama_cpp_gets_no_more_slots_than_leave_room_for_the_longest_request():
    plan = plan_for(rig("llama-server -m m -c 8192 -np 1"), "throughput", concurrency=16, prompt_tokens=1500)
    assert max(values(plan)["engine.parallel"]) == 5  # 8192 // (1500 + 128)


def test_named_knobs_are_kept_in_their_spelling_without_the_baselines_own_value():
    knobs = {"engine.np": [2, 4, "default"], "env.X": ["a"]}
    plan = plan_for(rig("llama-server -m m -np 4"), "throughput", knobs=knobs)
    assert values(plan) == {"engine.np": [2], "env.X": ["a"]}


def test_named_companions_are_tried_together_and_a_lonely_one_is_pointed_out():
    facts, policy = rig("vllm serve m"), {"engine.scheduling-policy": ["priority"]}
    knobs = policy | {"client.chat.priority": ["high"], "engine.max-num-batched-tokens": [8192, 512]}
    assert plan_for(facts, "chat.ttft_p95", DOCS_AND_CHATS, knobs).companions[0] == {
        "engine.scheduling-policy": "priority",
        "client.chat.priority": "high",
        "engine.max-num-batched-tokens": 512,
    }
    assert "Name both" in why_not(plan_for(facts, "chat.ttft_p95", DOCS_AND_CHATS, policy), "scheduling-policy")


@given(
    command=st.sampled_from(
        [
            "vllm serve Qwen/Qwen3-8B --max-num-seqs 1024 --max-model-len 2048 --max-num-batched-tokens 2k",
            "vllm serve m --max-num-seqs 1 --no-async-scheduling --enforce-eager --gpu-memory-utilization 0.5",
            "vllm serve deepseek-v3 -tp 8 --max-model-len auto",
            "llama-server -m m -fa off -ngl 10 -c 512",
            "python -m sglang.launch_server --model-path Qwen/Qwen3-8B --max-running-requests 2",
        ]
    ),
    gpus=st.sampled_from([[], [A10], [A10] * 3, [H100] * 8, [{"name": "NVIDIA GB10"}]]),
    goal=st.sampled_from(["energy", "throughput", "a.ttft_p95", "tpot_p99", "e2e_p50"]),
    lengths=st.lists(st.integers(1, 60_000), min_size=1, max_size=2),
    streams=st.integers(1, 3000),
    permitted=st.sets(st.sampled_from(EVERYTHING)),
    simulated=st.booleans(),
)
def test_whatever_is_proposed_is_permitted_new_and_valid(command, gpus, goal, lengths, streams, permitted, simulated):
    facts = rig(command, gpus, permitted=tuple(permitted), simulated=simulated, makes_text=not simulated)
    workload = {
        name: RequestClass(concurrency=streams, prompt_tokens=tokens, requests=streams % 50 + 1)
        for name, tokens in zip("ab", lengths, strict=False)
    }
    plan = plan_for(facts, goal, workload)
    for knob, offered in values(plan).items():
        assert f"{knob.partition('.')[0]}.*" in permitted
        assert offered
        for value in offered:
            assert not is_default(knob, value, facts)
            assert invalid({knob: value}, facts) is None or any(m.get(knob) == value for m in plan.companions)
            assert not (simulated and changes_text({knob: value}, facts))
    for move in plan.companions:
        assert all(value in values(plan)[knob] for knob, value in move.items())
        assert invalid(move, facts) is None
        assert not inert(move, facts)


@pytest.mark.parametrize(
    ("flags", "prompt_tokens", "sizes"),
    [
        ("", 1500, [2048, 1024]),
        ("", 600, [1024]),
        ("", 100, None),
        ("", 8000, None),
        ("--max-cudagraph-capture-size 1024", 1500, [2048]),
        ("--max-num-batched-tokens 512", 1500, None),
        ("--enforce-eager", 1500, None),
    ],
)
def test_larger_cuda_graphs_are_proposed_where_steps_lie_just_above_the_largest(flags, prompt_tokens, sizes):
    plan = plan_for(rig(f"vllm serve qwen3-8b {flags}", [H100]), "energy", concurrency=8, prompt_tokens=prompt_tokens)
    assert {one.knob: one.values for one in plan.knobs}.get("engine.max-cudagraph-capture-size") == sizes


@pytest.mark.parametrize(
    ("gpu", "version", "knobs"),
    [
        ("NVIDIA B200", "0.30.0", []),
        ("NVIDIA B200", "0.27.0", ["engine.max-cudagraph-capture-size"]),
        ("NVIDIA H100", "0.35.0", ["engine.compilation-config.max_prefill_cudagraph_capture_tokens"]),
    ],
)
def test_the_graph_knob_suits_the_gpu_and_the_version(gpu, version, knobs):
    facts = rig("vllm serve qwen3-8b", [H100 | {"name": gpu}], version=version)
    plan = plan_for(facts, "energy", concurrency=8, prompt_tokens=1500)
    assert [one.knob for one in plan.knobs if "cudagraph" in one.knob] == knobs
