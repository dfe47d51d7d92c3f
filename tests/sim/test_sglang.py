import pytest
from msgspec.structs import replace

from perwatt.records.errors import Crashed, InputError
from perwatt.rigs.simulated import SimulatedRig
from tests.sim.studies import run_of, study_of, summary_of


def sglang(flags, gpu="h100-sxm", model="qwen3-8b", **more):
    study = study_of(gpu, model, **(more or {"rate": 8}))
    command = ("python3", "-m", "sglang.launch_server", "--model-path", model, *flags.split())
    return replace(study, engine=replace(study.engine, command=command))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-running-requests 2 --chunked-prefill-size 64", "--max-num-seqs 2 --max-num-batched-tokens 64"),
        ("--tp 2 --quantization fp8 --kv-cache-dtype fp8_e4m3", "-tp 2 --quantization fp8 --kv-cache-dtype fp8"),
        ("--dp 2 --disable-overlap-schedule", "-dp 2 --no-async-scheduling"),
        (
            "--speculative-algorithm EAGLE3 --speculative-draft-model-path a/b --speculative-num-steps 2",
            '--speculative-config {"method":"eagle3","num_speculative_tokens":2} --max-num-seqs 48',
        ),
    ],
)
def test_a_command_runs_as_its_counterpart_in_vllm(theirs, ours):
    assert summary_of(sglang(theirs, "h100-sxm:2")) == summary_of(study_of("h100-sxm:2", flags=ours, rate=8))


def test_the_facts_are_sglangs_and_the_grade_names_the_scheduler():
    rig = SimulatedRig(sglang("--schedule-policy lpm"))
    assert (rig.facts.engine, rig.facts.profile_grade) == ("sglang", "fitted, with vLLM's scheduler")
    assert any("--schedule-policy" in note.text for note in rig.facts.notes)
    with pytest.raises(InputError, match=r"does not model engine\.max-num-seqs"):
        rig.check("engine.max-num-seqs", [8])


def test_only_data_parallel_attention_shares_the_experts():
    with pytest.raises(Crashed, match="Out of memory"):
        run_of(sglang("--dp 8", "h200:8", "deepseek-v3"))
    assert len(run_of(sglang("--tp 8 --dp 8 --enable-dp-attention", "h200:8", "deepseek-v3")).engines) == 8


def test_a_higher_number_is_served_first():
    classes = {"a": {"concurrency": 24, "fields": {"priority": 1}}, "b": {"rate": 2, "fields": {"priority": 9}}}
    summary = summary_of(sglang("--max-running-requests 6 --enable-priority-scheduling", classes=classes))
    assert summary.classes["b"].ttft_s.mean < summary.classes["a"].ttft_s.mean / 2
