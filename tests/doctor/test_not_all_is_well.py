# ruff: noqa: E501 (lines as the tools print them)
import json

import pytest

from perwatt import api
from tests.doctor.pastes import ask, ask_about, codes, dmon, finding, log, metrics, problems, query, ruled_out, write

SERVING = log((4, 0, 10, 90), (5, 0, 10, 90))
STARTING = "INFO 03-02 09:59:00 [api_server.py:1] vLLM API server version 0.30.0\nINFO 03-02 09:59:00 [utils.py:2] non-default args: {'model': 'a/b'}\n"
OK = 'INFO:     127.0.0.1:5 - "POST /v1/completions HTTP/1.1" 200 OK\n'
CRASHES = {
    "a kernel's fault": (SERVING + "ERROR 03-02 10:00:30 [core.py:1] EngineCore encountered a fatal error.\nERROR 03-02 10:00:30 [core.py:1] RuntimeError: CUDA error: an illegal memory access was encountered\nERROR 03-02 10:00:31 [async_llm.py:1] EngineDeadError: see above\n", "illegal memory access"),
    "a dead worker": (SERVING + "ERROR 03-02 10:00:30 [multiproc_executor.py:1] Worker proc VllmWorker-1 died unexpectedly, shutting down executor.\n", "VllmWorker-1"),
    "a bad setting": (STARTING + '(APIServer pid=1) Traceback (most recent call last):\n(APIServer pid=1)   File "x.py", line 1\n(APIServer pid=1) OSError: a/b is not a local folder\n', "not a local folder"),
    "sglang's watchdog": ("[2026-03-02 10:00:00 TP0] Watchdog timeout (self.watchdog_timeout=300)\n", "Watchdog timeout"),
    "ollama's runner": ('time=2026-03-02T10:00:00Z level=ERROR source=sched.go:1 msg="error loading llama server" error="exit status 2"\n', "exit status 2"),
    "llama.cpp's assertion": ("ggml.c:99: GGML_ASSERT(n > 0) failed\n", "GGML_ASSERT"),
    "a kill": (SERVING + "Killed\n", "Killed"),
}  # fmt: skip
NO_MEMORY = [
    "ValueError: Free memory on device (3.1/23.5 GiB) on startup is less than desired GPU memory utilization (0.9, 21.2 GiB).",
    "ValueError: To serve at least one request with the model's max seq len (131072), (16.00 GiB KV cache is needed, which is larger than the available KV cache memory (5.1 GiB).",
    "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB.",
    "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
]


@pytest.mark.parametrize("case", CRASHES)
def test_a_crash_is_a_problem_with_its_first_cause(tmp_path, case):
    text, cause = CRASHES[case]
    diagnosis = ask_about(tmp_path, text)
    assert problems(diagnosis) == ["engine-crashed"] and cause in diagnosis.findings[0].evidence


@pytest.mark.parametrize("error", NO_MEMORY)
def test_a_start_that_fails_for_memory(tmp_path, error):
    diagnosis = ask_about(tmp_path, f"{STARTING}Traceback (most recent call last):\n{error}\n")
    assert problems(diagnosis) == ["out-of-memory", "engine-crashed"]


def test_crashes_are_counted_and_a_restart_does_not_hide_them(tmp_path):
    life = CRASHES["a dead worker"][0] + "INFO:     Shutting down\nINFO:     Application startup complete.\n"
    assert "died 2 times, and started again" in ask_about(tmp_path, life * 2 + OK).findings[0].evidence


@pytest.mark.parametrize(
    "lines",
    [
        "INFO 03-02 10:00:30 [runner.py:1] If CUDA out of memory occurs during capture, lower the share.\n",
        "INFO 03-02 10:00:30 [logger.py:1] Received request 1: prompt: 'why the Segmentation fault?'\n",
        "INFO:     Shutting down\nERROR 03-02 10:00:31 [client.py:1] Engine core proc EngineCore_DP0 died unexpectedly\n",
        'INFO:     127.0.0.1:5 - "POST /v1/completions HTTP/1.1" 400 Bad Request\n' + OK * 3,
    ],
    ids=["advice", "a prompt", "a clean stop", "one bad request"],
)
def test_what_only_sounds_like_a_crash(tmp_path, lines):
    assert ask_about(tmp_path, SERVING + lines).verdict.startswith("All is well")


def test_an_error_that_was_survived_is_no_crash_and_not_all_well(tmp_path):
    diagnosis = ask_about(tmp_path, SERVING + "Traceback (most recent call last):\nKeyError: 'tools'\n" + OK)
    assert problems(diagnosis) == [] and diagnosis.verdict.startswith("Can't tell")


def test_an_engine_that_holds_requests_and_makes_nothing_has_hung(tmp_path):
    assert "hung" in finding(ask_about(tmp_path, log((3, 0, 9, 80), *[(3, 0, 9, 0)] * 15)), "engine-crashed").evidence


def test_a_crash_of_any_machine_counts_and_is_saved_without_its_text(tmp_path):
    head = write(tmp_path / "head", log=SERVING)
    worker = write(
        tmp_path / "worker", log="[10:00:00 TP1] Scheduler hit an exception: ValueError: bad prompt 'my diary'\n"
    )
    assert (
        api.doctor(head, worker, save=tmp_path / "saved").findings[0].evidence.startswith("On worker: The engine died")
    )
    assert "diary" not in (tmp_path / "saved").read_text() and problems(ask(tmp_path / "saved")) == ["engine-crashed"]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"completed": 0, "num_prompts": 5, "output_throughput": 0.0}),
        json.dumps({"completed": "70", "failed": "30", "output_throughput": 900.0}),
        json.dumps({"completed": 5, "total_output_tokens": 0, "output_throughput": 0.0}),
        "Successful requests:     0\nBenchmark duration (s):    0.02\n",
        SERVING + OK + 'INFO:     127.0.0.1:5 - "POST /v1/completions HTTP/1.1" 503 Service Unavailable\n',
        SERVING + 'INFO:     127.0.0.1:5 - "POST /v1/completions HTTP/1.1" 404 Not Found\n' * 4,
        '[GIN] 2026/03/02 - 10:00:00 | 500 |  2.2s |  127.0.0.1 | POST     "/api/chat"\n',
        metrics((1, 0, 0.1)) + 'http_requests_total{handler="/v1/completions",method="POST",status="5xx"} 40.0\n',
    ],
)
def test_failed_requests_are_a_problem_wherever_they_show(tmp_path, text):
    assert problems(ask_about(tmp_path, text)) == ["requests-failed"]


@pytest.mark.parametrize(
    ("rows", "limit"),
    [
        ([(4, 9, 6, 100)] * 5, "`--max-num-seqs` is the limit"),
        ([(2, 5, 72, 30)] * 5, "KV cache is the limit"),
        ([(running, 40, 20, 300) for running in (11, 14, 19, 16, 23)], "how fast prompts are read"),
        ([(3, 0, 5, 90)] * 30 + [(16, 25, 20, 400)] * 8, "`--max-num-seqs` is the limit"),
    ],
    ids=["slots", "cache", "prefill", "part of a long log"],
)
def test_a_standing_queue_names_the_limit_that_binds(tmp_path, rows, limit):
    diagnosis = ask_about(tmp_path, log(*rows))
    assert problems(diagnosis) == ["standing-queue"] and limit in diagnosis.findings[0].evidence
    assert ("kv-pressure" in ruled_out(diagnosis)) == ("KV" not in limit)


def test_a_burst_is_no_standing_queue_and_one_reading_of_a_short_one_is_a_doubt(tmp_path):
    assert "standing-queue" in ruled_out(ask_about(tmp_path, log(*[(9, 0, 9, 90)] * 6, (9, 30, 9, 90), (12, 0, 9, 90))))
    assert ask_about(tmp_path, metrics((20, 4, 0.2))).verdict.startswith("No problem is certain")


def counters(at_s, name, micros, **gpu):
    return query(at_s, **gpu).replace("    FB Memory", f"        {name} : {micros} us\n    FB Memory")


@pytest.mark.parametrize(
    ("name", "code"),
    [("SW Thermal Slowdown", "thermal-throttle"), ("HW Thermal Slowdown", "thermal-throttle"), ("HW Power Braking", "power-brake")],
)  # fmt: skip
def test_one_reading_of_a_counter_shows_that_the_gpu_slowed_and_two_show_when(tmp_path, name, code):
    once = ask_about(tmp_path, counters(0, name, 4_000_000))
    assert "4 s in all" in finding(once, code).evidence and "All is well" not in once.verdict
    assert code in ruled_out(ask_about(tmp_path, counters(0, name, 4_000_000) + counters(10, name, 4_000_000)))
    assert code in problems(ask_about(tmp_path, counters(0, name, 4_000_000) + counters(10, name, 9_000_000)))


@pytest.mark.parametrize(
    "texts",
    [
        [STARTING],
        ["SW Power Cap : Not Active\n"],
        ["time,temp_c\n1,60\n2,61\n"],
        ["vllm:generation_tokens_total 5\n"],
        [query(), "nothing that is known\n"],
    ],
    ids=["start-up lines", "a flag", "temperatures", "a counter", "an unread file"],
)
def test_too_little_is_never_all_well(tmp_path, texts):
    diagnosis = ask_about(tmp_path, *texts)
    assert "too-little-evidence" in codes(diagnosis, "note") and "all is well" not in diagnosis.verdict.lower()


def test_the_way_back_to_the_default_limit_names_every_capped_gpu(tmp_path):
    capped = {"limit": 100, "power": 99, "clock": 900, "active": ["SW Power Cap"]}
    gpus = [capped | {"default": 150}, {}, capped | {"default": 150}, capped | {"default": 300}]
    advice = finding(ask_about(tmp_path, query(0, *gpus)), "power-capped").advice
    assert "`sudo nvidia-smi -i 0,2 -pl 150` and `sudo nvidia-smi -i 3 -pl 300`" in advice


def test_a_gap_between_requests_is_not_taken_for_idleness(tmp_path):
    work, gap = [(0, 140, 60, 99, 50, 1695)] * 4, [(0, 90, 60, 0, 0, 1695)]
    assert "idle-draw" not in codes(ask_about(tmp_path, dmon((work + gap) * 3), query()))
    rest = gap + [(0, watts, 55, 0, 0, 1695) for watts in (70, 55, 45, 45, 45, 80)]
    assert (
        "draws 45 W when idle" in finding(ask_about(tmp_path, dmon(work + rest + work), query()), "idle-draw").evidence
    )


def test_a_shell_reports_a_kill_without_a_piece_of_the_pid(tmp_path):
    diagnosis = ask_about(tmp_path, SERVING + "/start.sh: line 4:    71 Killed    python3 serve.py\n")
    assert "The log says: Killed" in finding(diagnosis, "engine-crashed").evidence


def gpu_rows(ecc="0", fan="N/A", temperature="61C"):
    return (
        f"|   1  NVIDIA H100 80GB HBM3          On  |   00000000:2A:00.0 Off | {ecc:>20} |\n"
        f"| {fan}   {temperature}    P0            560W /  700W |   74000MiB /  81559MiB |     98%      Default |\n"
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (gpu_rows(ecc="12"), "GPU 1 has had uncorrectable"),
        (gpu_rows(temperature="ERR!") * 2, "GPU 1 shows ERR!"),
        ("Unable to determine the device handle for GPU0000:18:00.0: Unknown Error\n" + gpu_rows(), "lost a GPU"),
        ("Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 550.90\n", "versions"),
    ],
)
def test_what_nvidia_smi_calls_broken_is_a_problem(tmp_path, text, said):
    diagnosis = ask_about(tmp_path, text)
    assert problems(diagnosis) == ["gpu-fault"] and diagnosis.findings[0].evidence.count(said) == 1


@pytest.mark.parametrize("text", [gpu_rows(), gpu_rows(ecc="Off"), gpu_rows(ecc="N/A", fan="ERR!")])
def test_a_sound_gpu_has_no_fault(tmp_path, text):
    assert ask_about(tmp_path, text).verdict.startswith("All is well")


def test_a_very_hot_gpu_is_a_doubt_even_without_its_clock(tmp_path):
    assert "signs of thermal-throttle" in ask_about(tmp_path, gpu_rows(temperature="93C")).verdict


def test_a_queue_that_is_growing_as_the_log_ends_is_not_ruled_out(tmp_path):
    calm, burst = [(60, 0, 40, 2000)] * 36, [(60, waiting, 60, 2000) for waiting in (90, 250, 480, 900)]
    assert problems(ask_about(tmp_path, log(*calm, *burst))) == ["standing-queue"]
    assert "standing-queue" in ruled_out(ask_about(tmp_path, log(*calm, *burst, *calm)))
    assert "standing-queue" in ruled_out(ask_about(tmp_path, log(*calm, *reversed(burst))))


@pytest.mark.parametrize(("share", "found"), [("90", ["stale-flag"]), ("0.85", []), ("1", [])])
def test_a_memory_share_given_in_percent(share, found):
    assert problems(ask(command=f"vllm serve a/b --gpu-memory-utilization {share}")) == found
