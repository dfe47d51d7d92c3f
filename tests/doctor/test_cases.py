"""Two Sparks that seem capped, and eight H100s that are starved."""

import json

import pytest

from tests.doctor.pastes import (
    GB10,
    ask,
    ask_about,
    codes,
    dmon,
    finding,
    log,
    metrics,
    problems,
    query,
    ruled_out,
    undecided,
    write,
)

# 43 layers of width 4096, and about 13B active parameters in 8 bits.
MOE = {
    "num_hidden_layers": 43, "hidden_size": 4096, "num_attention_heads": 64, "num_key_value_heads": 2, "head_dim": 128,
    "vocab_size": 129280, "n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048,
    "n_shared_experts": 1, "quantization_config": {"quant_method": "fp8"},
}  # fmt: skip
STARVED = """docker run -d --gpus all -p 8000:8000 -v $(pwd)/models:/models -e HF_TOKEN=$HF_TOKEN \\
  vllm/vllm-openai --model Qwen/Qwen2.5-0.5B-Instruct --data-parallel-size 8 --max-num-seqs 4096 \\
  --max-num-batched-tokens 131072 --gpu-memory-utilization 0.95 --disable-log-requests --disable-log-stats"""
SWINGING = dmon((gpu, 250, 45, 40 + (7 * second + 11 * gpu) % 31, 12, 1980) for second in range(30) for gpu in range(8))


@pytest.fixture
def sparks(tmp_path):
    def spark(name, power, idle_util):
        twice = (
            query(at_s, **GB10, power=power, clock=2502, util=96, temp=74, counter=2156970640) for at_s in (0, 600)
        )
        return write(
            tmp_path / name,
            query="$ nvidia-smi -q\n".join(["", *twice]),
            dmon=dmon([(0, round(power), 74, 96, 0, 2502)] * 10),
            idle="time,power_w,util,sm_mhz\n" + "".join(f"09:00:0{s},14.7,{idle_util},2411\n" for s in range(5)),
        )

    return spark("head", 47.5, 0), spark("worker", 46.0, 95)


def test_two_sparks_at_47_watts_are_not_capped_and_the_worker_polls(sparks):
    diagnosis = ask(*sparks)
    assert codes(diagnosis) == ["not-capped", "busy-wait", "sensor-missing"]
    assert diagnosis.verdict.startswith("All is well")
    assert "2,156,970,640 µs" in finding(diagnosis, "not-capped").evidence
    assert "did not move in 10 min" in finding(diagnosis, "not-capped").evidence
    assert "on worker shows 95% utilisation at 14.7 W" in finding(diagnosis, "busy-wait").evidence
    assert "head" not in finding(diagnosis, "busy-wait").evidence
    assert {"stuck-clock", "thermal-throttle", "node-imbalance"} <= set(ruled_out(diagnosis))
    assert [(gpu.memory_utilization_pct, gpu.memory_bytes) for gpu in diagnosis.gpus] == [(None, None)] * 2
    assert "the model and a token rate" in undecided(diagnosis)["memory-bound"].missing


@pytest.mark.parametrize("rate", [15, 30, 60])
def test_two_sparks_are_bound_by_memory_and_not_by_their_link(sparks, tmp_path, rate):
    model = write(tmp_path, **{"config.json": json.dumps(MOE)}) / "config.json"
    diagnosis = ask(*sparks, model=str(model), tokens_per_s=rate, link_gbps=200)
    assert "memory-bound" in codes(diagnosis) and problems(diagnosis) == []
    # Two all-reduces in each of 43 layers, of 4096 values of 2 bytes, against 25 GB/s.
    share = 86 * 8192 * rate / 25e9
    assert (f"{share:.1%}" if share >= 0.001 else "under 0.1%") in ruled_out(diagnosis)["link-bound"]


def test_the_same_sparks_on_a_link_of_100_megabits_are_link_bound(sparks, tmp_path):
    model = write(tmp_path, **{"config.json": json.dumps(MOE)}) / "config.json"
    diagnosis = ask(*sparks, model=str(model), tokens_per_s=12, link_gbps=0.1)
    assert problems(diagnosis) == ["link-bound"] and "memory-bound" not in codes(diagnosis)
    assert "68% of the 0.1 Gb/s link" in finding(diagnosis, "link-bound").evidence  # 704,512 B x 12 / 12.5 MB


@pytest.mark.parametrize("pasted", [False, True])
def test_eight_h100s_are_starved_and_a_flag_hides_why(tmp_path, pasted):
    texts, question = ([f"ops@box:~$ {STARVED}\n"], {}) if pasted else ([], {"command": STARVED})
    diagnosis = ask_about(tmp_path, SWINGING, metrics(), *texts, **question)
    assert problems(diagnosis) == ["underfed", "stats-disabled", "stale-flag"]
    assert "reserves it at start" in finding(diagnosis, "underfed").evidence
    assert "--disable-log-stats" in finding(diagnosis, "stats-disabled").evidence
    assert "`--disable-log-requests` was removed in 0.17" in finding(diagnosis, "stale-flag").evidence
    assert {"frontend-bound", "replica-imbalance"} <= set(undecided(diagnosis))


@pytest.mark.parametrize(
    ("cause", "ranks", "cpu_s"),
    [
        ("underfed", [(6, 0, 0.01)] * 8, 3),
        ("connection-limit", [(13, 0, 0.01), (12, 0, 0.01)] * 4, 3),
        ("frontend-bound", [(40, 0, 0.02)] * 8, 9.9),
        ("replica-imbalance", [(900, 0, 0.4)] + [(3, 0, 0.01)] * 7, 3),
        ("kv-pressure", [(40, 300, 0.98)] * 8, 3),
    ],
)
def test_with_statistics_on_each_cause_of_starvation_is_told_from_the_others(tmp_path, cause, ranks, cpu_s):
    scrapes = "".join(metrics(*ranks, at_s=10 * n, cpu_s=cpu_s * n, tokens=9000 * n) for n in range(4))
    assert problems(ask_about(tmp_path, SWINGING, scrapes)) == (
        [cause, "standing-queue"] if cause == "kv-pressure" else [cause]
    )


def test_an_engine_starved_by_its_own_limit_is_told_to_raise_it(tmp_path):
    diagnosis = ask_about(tmp_path, SWINGING, log(*[(4, 60, 2, 900)] * 5))
    assert problems(diagnosis) == ["underfed"]
    assert "--max-num-seqs 16" in finding(diagnosis, "underfed").advice


def test_sparks_are_known_by_their_readings_where_no_file_names_them(tmp_path):
    folders = [write(tmp_path / name, dmon=dmon([(0, 47, 74, 96, 0, 2502)] * 3)) for name in ("head", "worker")]
    diagnosis = ask(*folders, model="deepseek-ai/DeepSeek-V4-Flash", tokens_per_s=30, link_gbps=200)
    assert codes(diagnosis) == ["not-capped", "memory-bound", "sensor-missing"] and "link-bound" in ruled_out(diagnosis)


def test_llama_cpp_that_leaves_its_gpus_waiting_is_no_problem(tmp_path):
    assert problems(ask_about(tmp_path, SWINGING, command="llama-server -m m.gguf")) == []
