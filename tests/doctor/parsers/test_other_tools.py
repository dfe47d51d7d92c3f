# ruff: noqa: E501 (lines as the tools print them)
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from perwatt.doctor.files import read_paths
from perwatt.records.errors import InputError
from tests.doctor.pastes import ask_about, codes, dmon, finding, log, metrics, problems, query, ruled_out


def decode(second, running, waiting, usage, rate=200, who="TP0"):
    return (
        f"[2026-03-02 10:00:{second:02} {who}] Decode batch. #running-req: {running}, #token: 9000, token usage: {usage}, "
        f"gen throughput (token/s): {rate}, #queue-req: {waiting}\n"
    )


def test_an_sglang_log_gives_the_load_of_each_rank(tmp_path):
    prefill = "[2026-03-02 10:00:03 DP0 TP0] Prefill batch, #new-seq: 2, #new-token: 800, #cached-token: 0, token usage: 0.10, #running-req: 0, #queue-req: 9\n"
    lines = [decode(t, 6 + dp, 0, 0.1, 300, f"DP{dp} TP{2 * dp}") for t in (0, 2, 4, 6) for dp in (0, 1)]
    diagnosis = ask_about(tmp_path, "".join(lines[:4]) + prefill + "".join(lines[4:]))
    assert [(e.running, e.waiting, e.output_tokens_per_s) for e in diagnosis.engines] == [(6, 0, 300), (7, 0, 300)]
    assert problems(diagnosis) == []


def test_sglangs_retractions_count_once_and_are_no_crash(tmp_path):
    retracted = (
        "[2026-03-02 10:00:05 TP{}] Decode out of memory happened. #retracted_reqs: 3, #new_token_ratio: 0.1 -> 0.9\n"
    )
    text = decode(0, 9, 0, 0.99) + "".join(map(retracted.format, range(4))) + decode(8, 6, 0, 0.7)
    diagnosis = ask_about(tmp_path, text)
    assert problems(diagnosis) == ["kv-pressure"] and "3 preemptions" in diagnosis.findings[0].evidence


def test_sglangs_queue_is_blamed_on_its_own_flag(tmp_path):
    start = "[2026-03-02 09:59:00] server_args=ServerArgs(model_path='a/b', max_running_requests=8, tp_size=1, port=30000)\n"
    diagnosis = ask_about(tmp_path, start + "".join(decode(t, 8, 20, 0.2) for t in range(5)))
    assert "--max-running-requests" in finding(diagnosis, "standing-queue").evidence


ROCM = {
    "old table": "GPU  Temp   AvgPwr  SCLK    MCLK     Fan  Perf  PwrCap  VRAM%  GPU%\n"
    + "".join(f"{i}    61.0c  95.0W   {mhz}Mhz  1600Mhz  0%   auto  300.0W   80%   99%\n" for i, mhz in enumerate((1700, 300))),
    "new table": "".join(f"{i}       {i + 2}     0x740f,   5123   61.0°C  95.0W  N/A, N/A, 0   {mhz}Mhz  1600Mhz  0%   auto  300.0W  80%    99%\n" for i, mhz in enumerate((1700, 300))),
    "list": "".join(
        f"GPU[{i}]\t\t: {label}: {value.format(mhz)}\n"
        for label, value in [
            ("Temperature (Sensor edge) (C)", "50.0"), ("Temperature (Sensor junction) (C)", "61.0"),
            ("mclk clock level", "3: (1600Mhz)"), ("sclk clock level", "1: ({}Mhz)"), ("GPU use (%)", "99"),
            ("Max Graphics Package Power (W)", "300.0"), ("Average Graphics Package Power (W)", "95.0"),
        ]
        for i, mhz in enumerate((1700, 300))
    ),
    "csv": "device,Temperature (Sensor edge) (C),sclk clock speed:,sclk clock level:,Max Graphics Package Power (W),Average Graphics Package Power (W),GPU use (%)\n"
    "card0,61.0,(1700Mhz),1,300.0,95.0,99\ncard1,61.0,(300Mhz),0,300.0,95.0,99\n",
    "json": json.dumps({
        f"card{i}": {"Temperature (Sensor edge) (C)": "61.0", "sclk clock speed:": f"({mhz}Mhz)", "GPU use (%)": "99",
                     "Max Graphics Package Power (W)": "300.0", "Current Socket Graphics Package Power (W)": "95.0"}
        for i, mhz in enumerate((1700, 300))
    }),
}  # fmt: skip


@pytest.mark.parametrize("form", ROCM)
def test_every_form_of_rocm_smi_gives_the_same_gpus(tmp_path, form):
    diagnosis = ask_about(tmp_path, ROCM[form])
    read = [
        (g.index, g.sm_clock_mhz, g.power_w, g.power_limit_w, g.temperature_c, g.utilization_pct)
        for g in diagnosis.gpus
    ]
    assert read == [(0, 1700, 95, 300, 61, 99), (1, 300, 95, 300, 61, 99)]
    assert problems(diagnosis) == ["stuck-clock"] and "rocm-smi" in diagnosis.findings[0].advice


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("load_tensors: offloaded 20/33 layers to GPU", "20 of 33"),
        ('time=2026-03-02T10:00:00Z level=INFO source=server.go:168 msg=offload library=cuda layers.requested=-1 layers.model=65 layers.offload=12 layers.split=""', "12 of 65"),
        ("NAME  ID  SIZE  PROCESSOR  UNTIL\nbig:70b  0a1b2c  47 GB  48%/52% CPU/GPU  4 minutes from now", "52%"),
        ('time=2026-03-02T10:00:00Z level=INFO source=gpu.go:377 msg="no compatible GPUs were discovered"', "No GPU"),
    ],
)  # fmt: skip
def test_a_model_that_is_partly_on_the_cpu(tmp_path, text, words):
    diagnosis = ask_about(tmp_path, text)
    assert problems(diagnosis) == ["cpu-offload"] and words in diagnosis.findings[0].evidence


def test_a_model_that_is_wholly_on_the_gpu_clears_only_that(tmp_path):
    diagnosis = ask_about(tmp_path, "load_tensors: offloaded 33/33 layers to GPU")
    assert "cpu-offload" in ruled_out(diagnosis) and codes(diagnosis) == ["too-little-evidence"]


@pytest.mark.parametrize("remark", ["   ### odd?", " # too high", "  <-- here", "<--", " ← look", " // why", " <<<<"])
@pytest.mark.parametrize(
    "text",
    [
        query(0, counter=1_000_000) + query(10, counter=7_000_000, clock=1200, active=["SW Power Cap"]),
        dmon([(0, 90, 60, 97, 50, 1695), (0, 120, 61, 99, 50, 1410)]),
        "time,power_w,util\n1,47.5,96\n2,48.5,92\n",
        "10:00:01, 700 MHz, 96 %\n10:00:02, 720 MHz, 94 %\n",
        metrics((8, 30, 0.2)),
        log((8, 30, 20, 100)),
        "Successful requests:   6\nFailed requests:   2\nOutput token throughput (tok/s):   51.5\n",
    ],
    ids=["query", "dmon", "csv", "no header", "metrics", "log", "bench"],
)
def test_a_remark_after_a_value_changes_nothing(tmp_path, text, remark):
    remarked = "".join(line + (remark if line and line[0] != "#" else "") + "\n" for line in text.splitlines())
    assert ask_about(tmp_path, remarked) == ask_about(tmp_path, text)


@pytest.mark.parametrize("remark", [" (that seems a lot)", " - and rising", "  is this normal?"])
def test_plain_words_after_a_listings_value_change_nothing(tmp_path, remark):
    text = query(0, counter=1_000_000) + query(10, counter=7_000_000, clock=1200, active=["SW Power Cap"])
    remarked = "".join(
        f"{line}{remark if line.endswith((' us', ' W', 'Active', 'MHz', '%')) else ''}\n" for line in text.splitlines()
    )
    assert ask_about(tmp_path, remarked) == ask_about(tmp_path, text)


def test_readings_retyped_among_sentences(tmp_path):
    post = """My box never draws much. At rest:
sm mem
0 0
Under load the dashboard shows
Utilization
Value: 93%
Power
Value: 41.0
At 09:30:00 I had
- SW Power Capping: 1,500,000 us
and at 09:30:20
- SW Power Capping: 1,500,000 us (same!)
* **GPU utilisation:** 95 %
* **Power draw:** 43 W
* **Clock:** 2,411 MHz
"""
    diagnosis = ask_about(tmp_path, post)
    assert (diagnosis.gpus[0].power_w, diagnosis.gpus[0].sm_clock_mhz) == (42, 2411)
    assert "did not move in 20 s" in (text := finding(diagnosis, "not-capped").evidence) and "94% busy" in text


@pytest.mark.parametrize(
    "row", ["10:00:{:02}, {} MHz, {} %", "2026-03-02T10:00:{:02} clock={}MHz util={}%", "{1} MHz, {2} %"]
)
def test_a_clock_that_falls_as_load_begins_is_stuck_without_a_header(tmp_path, row):
    readings = [(1800, 0)] * 3 + [(810, 98)] * 6
    diagnosis = ask_about(tmp_path, "\n".join(row.format(t, *each) for t, each in enumerate(readings)))
    assert problems(diagnosis) == ["stuck-clock"] and diagnosis.gpus[0].sm_clock_mhz == approx(810)


@pytest.mark.parametrize("wrap", [lambda line: json.dumps({"log": line + "\n", "stream": "stdout"}), "web-1  | {}".format, "Mar 02 10:00:00 box vllm[7]: {}".format])  # fmt: skip
def test_a_log_is_read_through_docker_compose_and_journald(tmp_path, wrap):
    text = (
        log((4, 0, 10, 90), (4, 0, 10, 90)) + "ERROR 03-02 10:00:21 [core.py:9] EngineCore encountered a fatal error."
    )
    diagnosis = ask_about(tmp_path, "\n".join(map(wrap, text.splitlines())))
    assert (problems(diagnosis), diagnosis.engines[0].running) == (["engine-crashed"], 4)


PIECES = [*ROCM.values(), decode(1, 2, 3, 0.5), "#retracted_reqs: 1\n", "offloaded 0/0 layers to GPU\n", "Traceback (most recent call last):\n", "vllm.XError: y\n", "Value: 3\n"]  # fmt: skip


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(PIECES), st.integers(0, 200), st.integers(0, 30)), min_size=1, max_size=6))
def test_pieces_that_were_cut_are_read_or_refused(tmp_path_factory, pieces):
    text = "".join(piece[:at] + piece[at + cut :] for piece, at, cut in pieces)
    try:
        assert ask_about(tmp_path_factory.mktemp("cut"), text).verdict
    except InputError as error:
        assert "None of the files" in str(error)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"completed": 3, "output_throughput": 9,}', "JSON is broken"),
        ("services:\n\ta:\n\t\timage: vllm", "not valid YAML"),
    ],
)
def test_a_known_format_that_is_broken_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "file").write_text(text)
    assert cause in read_paths([tmp_path / "file"]).unreadable[0]
