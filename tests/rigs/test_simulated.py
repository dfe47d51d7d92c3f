from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from perwatt.analysis.summary import summarize
from perwatt.records.errors import Crashed, InputError, OutOfTime
from perwatt.records.load import RequestClass
from perwatt.records.study import Study, Target
from perwatt.rigs.simulated import SimulatedRig
from perwatt.study.file import read_study
from tests.sim.studies import run_of, study_of, summary_of

EXAMPLES = Path(__file__).parents[2] / "examples"
COUNTED = {"duration_s": None, "requests": 12, "warmup_s": 0}
VARIED = {"distribution": "uniform", "min": 1, "max": 900}


def test_the_same_seed_gives_the_same_run_and_another_seed_another():
    study = study_of(rate=5, prompt_tokens=VARIED)
    assert run_of(study) == run_of(study)
    assert run_of(study).requests != run_of(replace(study, seed=1)).requests


@settings(max_examples=40)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "layout.replicas": st.integers(1, 4),
            "layout.tensor-parallel": st.integers(1, 2),
            "router.policy": st.sampled_from(["length", "round-robin"]),
            "router.max-in-flight": st.integers(1, 3),
            "engine.async-scheduling": st.just(False),
            "engine.max-num-batched-tokens": st.integers(16, 999),
            "engine.num-gpu-blocks-override": st.just(400),
            "engine.speculative-config": st.just({"method": "eagle", "num_speculative_tokens": 3}),
            "gpu.power-limit": st.integers(200, 700),
        },
    ),
    st.sampled_from([{"rate": 30}, {"concurrency": 7}, {"concurrency": 3, "turns": 3, "think_time_s": 0.1}]),
)
def test_every_request_ends_and_client_and_engines_count_the_same_tokens(knobs, arrivals):
    lengths = {"prompt_tokens": VARIED, "output_tokens": VARIED}
    run = run_of(study_of("h100-sxm:2", "qwen3-4b", load=COUNTED, **lengths, **arrivals), knobs)
    summary, last = summarize(run), [engine.samples[-1] for engine in run.engines]
    assert summary.requests.ok == sum(sample.finished for sample in last) == 12
    assert summary.output_tokens == sum(sample.output_tokens for sample in last)
    assert summary.prompt_tokens == sum(sample.prompt_tokens for sample in last)
    assert all(sample.kv_usage == 0 for sample in last)
    assert all(r.sent_s < r.first_token_s <= r.last_token_s == r.ended_s for r in run.requests)


@settings(max_examples=25)
@given(st.integers(200, 700), st.integers(200, 700), st.integers(1, 12), st.integers(1, 4000))
def test_a_lower_limit_never_ends_a_batch_sooner(a, b, streams, prompt):
    study = study_of(load=COUNTED | {"requests": streams}, concurrency=streams, prompt_tokens=prompt)
    low, high = (summary_of(study, {"gpu.power-limit": watts}) for watts in sorted([a, b]))
    assert low.duration_s >= high.duration_s * 0.995  # arrivals may fall into steps differently


def test_a_timed_window_holds_the_tokens_and_joules_that_fell_inside_it():
    run = run_of(study_of(concurrency=16, output_tokens=VARIED))
    summary, engine, gpu = summarize(run), run.engines[0].samples, run.gpus[0].samples
    assert (engine[2].t_s, engine[-1].t_s) == (run.window_start_s, run.window_end_s) == (2, 12)
    assert summary.output_tokens == pytest.approx(engine[-1].output_tokens - engine[2].output_tokens, abs=16)
    assert summary.energy.joules == pytest.approx(sum(sample.power_w for sample in gpu[3:]))
    assert summary.requests.unfinished > 0


def test_a_gpu_that_the_layout_leaves_empty_is_metered_at_rest():
    busy, empty = summary_of(study_of("h100-sxm:2"), {"layout.tensor-parallel": 1}).gpus
    assert (busy.utilization_pct, empty.utilization_pct) == (pytest.approx(100, abs=3), 0)
    assert 50 < empty.mean_power_w < 100


def test_a_request_past_the_context_fails_and_the_rest_go_on():
    run = run_of(study_of(flags="--max-model-len 600", load=COUNTED, prompt_tokens=VARIED, output_tokens=100))
    assert {request.status for request in run.requests} == {"ok", "failed"}
    assert all(request.prompt_tokens <= 500 for request in run.requests if request.status == "ok")


def test_only_a_restart_and_a_run_take_virtual_time():
    study = study_of()
    rig = SimulatedRig(study)
    start_s = rig.facts.restart_s
    rig.apply({})
    rig.apply({"gpu.power-limit": 300, "router.policy": "length", "client.main.concurrency": 2})
    assert rig.now_s() == start_s > 30
    assert rig.run(study.load).gpus[0].info.power_limit_w == 300
    rig.apply({"engine.max-num-seqs": 4})
    rig.apply({"engine.max-num-seqs": 4}, fresh_start=True)
    assert rig.now_s() == pytest.approx(3 * start_s + 12)


def test_the_deadline_cuts_a_run_short_and_refuses_a_start():
    study = study_of()
    rig = SimulatedRig(study)
    rig.apply({})
    rig.set_deadline(deadline_s := rig.now_s() + 5)
    run = rig.run(study.load)
    assert (run.cut_short, run.window_end_s) == (True, pytest.approx(5))
    with pytest.raises(OutOfTime):
        rig.apply({"engine.max-num-seqs": 4})
    assert rig.now_s() == pytest.approx(deadline_s)


def test_watching_changes_nothing_until_the_watcher_ends_the_run():
    study, seen = study_of(rate=8), []
    rig = SimulatedRig(study)
    rig.apply({})
    assert rig.run(study.load, seen.append) == rig.run(study.load)
    assert [progress.elapsed_s for progress in seen] == list(range(-1, 10))
    run = rig.run(study.load, lambda progress: progress.elapsed_s >= 4)
    summary, then = summarize(run), seen[5]
    assert (run.cut_short, summary.duration_s, summary.requests.ok) == (True, 4, then.requests_ok)
    assert (summary.output_tokens, summary.energy.joules) == pytest.approx((then.output_tokens, then.joules), abs=1)


@pytest.mark.parametrize(
    ("knobs", "cause"),
    [
        ({"engine.max-num-batched-tokens": 64, "engine.max-num-seqs": 128}, "at least max-num-seqs"),
        ({"engine.max-num-batched-tokens": 512, "engine.enable-chunked-prefill": False}, "must reach max-model-len"),
        ({"engine.long-prefill-token-threshold": 9000}, "above max-model-len"),
        ({"engine.max-model-len": "unset"}, "Lower --max-model-len"),
        ({"engine.max-model-len": 200_000}, "131072 tokens"),
        ({"layout.replicas": 4}, "Out of memory"),
        ({"engine.kv-cache-memory-bytes": "20G"}, "Out of memory"),
        ({"engine.tp": 4}, "needs 4 GPUs"),
        ({"engine.speculative-config": {"method": "mtp", "num_speculative_tokens": 1}}, "no MTP head"),
    ],
)
def test_what_vllm_refuses_crashes_and_the_rig_goes_on(knobs, cause):
    study = study_of("a10:2", "llama-3.1-8b", "--max-model-len 8K")
    rig = SimulatedRig(study)
    with pytest.raises(Crashed, match=cause):
        rig.apply(knobs)
    rig.apply({"engine.max-num-batched-tokens": 64})  # vLLM lowers its own default for the sequences to this
    assert summarize(rig.run(study.load)).requests.ok


@pytest.mark.parametrize(
    ("gpu", "knob", "value", "message"),
    [
        ("a10", "engine.disable-cascade-attn", True, "does not model engine.disable-cascade-attn"),
        ("a10", "env.OMP_NUM_THREADS", 4, "does not model env.OMP_NUM_THREADS"),
        ("a10", "engine.max-num-seq", 4, 'Did you mean "engine.max-num-seqs"'),
        ("a10", "engine.max-num-seqs", True, "whole number"),
        ("a10", "engine.kv-cache-dtype", "nvfp4", "does not model this value"),
        ("a10", "engine.speculative-config", "{", "write it like"),
        ("a10", "gpu.power-limit", 400, "100 to 150 W"),
        ("gb10", "gpu.power-limit", 100, "does not support"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(gpu, knob, value, message):
    with pytest.raises(InputError, match=message):
        SimulatedRig(study_of(gpu)).check(knob, ["default", value])


def test_the_commands_flags_are_the_baseline_and_the_notes_say_what_is_left_out():
    study = study_of("a10", flags="--max-num-seqs 2 --disable-cascade-attn --port 9 --max-model-len 4k", concurrency=8)
    assert max(sample.running for sample in run_of(study).engines[0].samples) == 2
    facts = SimulatedRig(study).facts
    notes = {note.code: note.text for note in facts.notes}
    assert (facts.profile_grade, facts.simulated, facts.makes_text) == ("datasheet", True, False)
    assert "--disable-cascade-attn" in notes["flags-not-simulated"]
    assert "--port" not in notes["flags-not-simulated"]
    assert "output-unchecked" in notes


@pytest.mark.parametrize("name", ["energy", "mixed", "capped", "starved"])
def test_an_example_runs_and_its_twin_sends_the_same_traffic(name):
    study, twin = read_study(EXAMPLES / f"{name}.yaml"), read_study(EXAMPLES / f"{name}.real.yaml")
    assert (twin.workload, twin.goal, twin.engine.simulate) == (study.workload, study.goal, None)
    rig = SimulatedRig(study)
    for knob, values in twin.knobs.items():
        rig.check(knob, values)
    assert summary_of(replace(study, duration_s=min(study.duration_s, 30))).output_tokens > 0


def with_config(path):
    target = Target(simulate="h200", command=("vllm", "serve", "qwen3-8b", "--config", str(path)))
    return SimulatedRig(Study(engine=target, workload={"main": RequestClass(rate=1)}))


@pytest.mark.parametrize("text", ["```\nmax-num-seqs: 2\n```\n", "max-num-seqs 2\n", "a: 1\n\tb: 2\n"])
def test_a_broken_config_file_is_refused_and_not_simulated_as_empty(tmp_path, text):
    (path := tmp_path / "vllm.yaml").write_text(text)
    with pytest.raises(InputError, match=r"vllm\.yaml"):
        with_config(path)


def test_a_config_file_that_is_not_here_is_named(tmp_path):
    assert with_config(tmp_path / "vllm.yaml").facts.notes[-1].code == "config-not-simulated"
