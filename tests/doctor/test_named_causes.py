# ruff: noqa: E501 (lines as the tools print them)
"""Causes that stand in the input are named, and readings that do not are never made up."""

import json

import pytest

from tests.doctor.pastes import ask, ask_about, codes, finding, log, metrics, problems

WAITING = "(Worker_TP{rank} pid=4) INFO 03-02 09:{minute:02}:07 [shm_broadcast.py:1] No available shared memory broadcast block found in 60 seconds. This typically happens when some processes are hanging\n"


def waiting(minutes):
    return "".join(WAITING.format(rank=rank, minute=minute) for minute in range(minutes) for rank in range(4))


def test_a_forced_kernel_in_the_log_is_a_problem(tmp_path):
    line = "INFO 03-02 09:59:00 [gptq_marlin.py:1] Detected that the model can run with gptq_marlin, however you specified quantization=gptq explicitly, so forcing gptq.\n"
    diagnosis = ask_about(tmp_path, line + log((1, 0, 1, 20), (1, 0, 1, 20)))
    assert problems(diagnosis) == ["slow-setting"] and "--quantization gptq" in diagnosis.findings[0].evidence


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("docker run -e CUDA_LAUNCH_BLOCKING=1 vllm/vllm-openai a/b", "CUDA_LAUNCH_BLOCKING"),
        ("vllm serve a/b --enforce_eager", "--enforce-eager"),
        ("vllm serve a/b -q awq", "--quantization awq"),
    ],
)
def test_a_command_with_a_slow_setting_is_not_well(command, named):
    diagnosis = ask(command=command)
    assert named in finding(diagnosis, "slow-setting").evidence and "All is well" not in diagnosis.verdict


def test_a_variable_that_is_off_is_no_slow_setting():
    assert codes(ask(command="CUDA_LAUNCH_BLOCKING=0 vllm serve a/b --no-enforce-eager")) == []


@pytest.mark.parametrize(
    ("rest", "repeats"),
    [
        ("vllm/vllm-openai:latest serve a/b", True),
        ("mirror.example/vllm/vllm-openai python3 -m vllm.entrypoints.openai.api_server --model a/b", True),
        ("--entrypoint vllm vllm/vllm-openai serve a/b", False),
        ("acme/vllm:1 vllm serve a/b", False),
    ],
)
def test_arguments_that_repeat_the_images_entry_point_are_a_problem(rest, repeats):
    assert problems(ask(command=f"docker run {rest}")) == ["repeated-entry-point"] * repeats


@pytest.mark.parametrize(("tag", "severity"), [("25.11-py3", "note"), ("latest", "problem")])
def test_a_removed_flag_is_only_a_note_where_the_tag_pins_an_unknown_version(tag, severity):
    diagnosis = ask(command=f"docker run acme/vllm:{tag} vllm serve a/b --disable-log-requests")
    assert finding(diagnosis, "stale-flag").severity == severity


@pytest.mark.parametrize(
    ("command", "switch"),
    [
        ("python -m sglang.launch_server --model-path a/b", "--sleep-on-idle"),
        ("docker run vllm/vllm-openai:v0.11.0 a/b -tp 2", "VLLM_SLEEP_WHEN_IDLE"),
    ],
)
def test_the_switch_that_ends_polling_is_named(command, switch):
    assert switch in finding(ask(command=command), "busy-wait").advice


def test_a_log_that_ends_in_waiting_has_hung_unless_it_may_be_compiling_or_went_on(tmp_path):
    assert "12 min" in finding(hung := ask_about(tmp_path, waiting(12)), "workers-stalled").evidence
    assert problems(hung) == ["workers-stalled"]
    assert finding(ask_about(tmp_path, waiting(3)), "workers-stalled").severity == "note"
    assert "workers-stalled" not in codes(ask_about(tmp_path, waiting(12) + log((2, 0, 5, 90), (2, 0, 5, 90))))


def test_a_full_mamba_cache_is_the_limit_even_without_the_line_at_the_start(tmp_path):
    line = "[2026-03-02 10:0{}:00] Decode batch, #running-req: 5, #full token: 900, full token usage: 0.02, mamba num: 25, mamba usage: 0.96, gen throughput (token/s): 80.0, #queue-req: 20\n"
    advice = finding(ask_about(tmp_path, "".join(map(line.format, range(5)))), "standing-queue").advice
    assert "--max-mamba-cache-size" in advice and "--max-running-requests" not in advice


def test_the_flag_that_admits_fewest_requests_is_the_one_to_raise(tmp_path):
    command = "vllm serve a/b --max-num-seqs 256 --max-num-active-seqs 8"
    diagnosis = ask_about(tmp_path, log(*[(8, 30, 10, 200)] * 8), command=command)
    assert "--max-num-active-seqs 38" in finding(diagnosis, "standing-queue").advice


def test_the_rust_front_end_may_use_more_than_a_core(tmp_path):
    scrapes = "".join(metrics((40, 0, 0.1), at_s=10 * n, cpu_s=25.0 * n, tokens=9000 * n) for n in range(4))
    assert "frontend-bound" in codes(ask_about(tmp_path, scrapes, command="vllm serve a/b"))
    assert "frontend-bound" not in codes(
        ask_about(tmp_path, scrapes, command="VLLM_USE_RUST_FRONTEND=1 vllm serve a/b")
    )


@pytest.mark.parametrize(("memory_mhz", "found"), [(96, ["busy-wait"]), (1249, ["not-capped"])])
def test_an_amd_gpu_that_is_busy_with_its_memory_asleep_is_spinning(tmp_path, memory_mhz, found):
    table = f"GPU  Temp  AvgPwr  SCLK  MCLK  Fan  Perf  PwrCap  VRAM%  GPU%\n0  44.0c  90.0W  2900Mhz  {memory_mhz}Mhz  0%  auto  300.0W  70%  99%\n"
    assert codes(ask_about(tmp_path, table)) == found


@pytest.mark.parametrize(
    "text",
    [
        '"Time","GPU 2","GPU 3"\n2026-03-02 10:00:00,200 W,250 W\n2026-03-02 10:01:00,220 W,270 W\n',
        "GPU 0 ,Time ,GPU 1 ,Remarks\n200 W,2026-03-02 10:00:00,250 W,fine\n220 W,2026-03-02 10:01:00,270 W,\n",
        "sep=;\nTime;left;right\n2026-03-02 10:00:00;0,2 kW;250 W\n\n2026-03-02 10:01:00;220 W;270 W\n",
        'Time,"DCGM_FI_DEV_POWER_USAGE{gpu=""0""}","DCGM_FI_DEV_POWER_USAGE{gpu=""1""}"\n1772445600000,200,250\n1772445660000,220,270\n',
        "GPU  POWER  GPU_T  GFX_CLK  GFX%\n  0  210 W  50 °C  900 MHz  70 %\n  1  260 W  55 °C  950 MHz  80 %\n",
    ],
)
def test_each_gpu_of_an_export_keeps_its_own_power_and_none_is_a_limit(tmp_path, text):
    assert [(gpu.power_w, gpu.power_limit_w) for gpu in ask_about(tmp_path, text).gpus] == [(210, None), (260, None)]


@pytest.mark.parametrize(("second", "limit_w"), [((300, 300), 300), ((255, 260), None), ((150, 150), None)])
def test_without_a_header_a_second_figure_is_the_limit_only_if_it_behaves_like_one(tmp_path, second, limit_w):
    lines = "".join(f"10:00:0{n}, 25{n} W, {watts} W\n" for n, watts in enumerate(second))
    assert [gpu.power_limit_w for gpu in ask_about(tmp_path, lines).gpus] == [limit_w]


def test_an_answer_of_prometheus_is_read_with_each_pod_as_a_replica(tmp_path):
    def series(name, value, **labels):
        return {"metric": {"__name__": name} | labels, "values": [[1.8e9 + 30 * n, str(value)] for n in range(4)]}

    result = [series("vllm:num_requests_running", count, pod=pod) for pod, count in (("a", 3), ("b", 7))]
    result += [series("DCGM_FI_DEV_BOARD_POWER_WATTS", 180, UUID="GPU-1", gpu="0"), {"metric": {}}, 5]
    diagnosis = ask_about(tmp_path, json.dumps({"data": {"resultType": "matrix", "result": result}}, indent=1))
    assert [(each.running, each.readings) for each in diagnosis.engines] == [(3, 4), (7, 4)]
    assert [gpu.power_w for gpu in diagnosis.gpus] == [180]
