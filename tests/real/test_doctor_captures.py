"""Output of real GPUs and servers, as people published it. The expected values are read off the files."""

import pytest

from tests.doctor.pastes import ask, codes, finding, problems

pytestmark = pytest.mark.engines

H100 = "NVIDIA H100 80GB HBM3"
# GPUs, then the first one's name, W, MHz and % busy: means of the readings above 5% busy, if it has any.
GPUS = {
    "q_a10_535_idle.txt": (1, "NVIDIA A10", 43.89, 225, 0),
    "q_8xh100_535_power_brake.txt": (8, H100, 67.74, 86, 0),
    "q_8xrtx4090_535_power_cap.txt": (8, "NVIDIA GeForce RTX 4090", 18.9, 210, 0),
    "q_h100_590_load.txt": (1, H100, 629.45, 1980, 100),
    "q_rtx2080s_610_idle.txt": (1, "NVIDIA GeForce RTX 2080 SUPER", 38.89, 300, 0),
    "xml_a10g_515.xml": (1, "NVIDIA A10G", 25.58, 210, 0),
    "xml_a100_535_mig.xml": (1, "NVIDIA A100-SXM4-80GB", 67.03, 1275, None),
    "xml_rtx3080_595.xml": (1, "NVIDIA GeForce RTX 3080", 139.62, 1950, 65),
    "table_h100_590_load.txt": (1, H100, 629, None, 100),
    "table_gb10_580_idle.txt": (1, "NVIDIA GB10", 10, None, 0),
    "dmon_h100_590_load.txt": (1, None, (631 + 634 + 633 + 634 + 636) / 5, 1980, 100),
    "dmon_p100_2xv100_llm_decode.txt": (3, None, 31, None, 0),
    "dmon_date_time.txt": (1, None, None, 1695, (6 + 13) / 2),
    "query_h100_590_load_all_fields.csv": (1, H100, 631.95, 1980, 100),
    "query_loop_no_index.csv": (4, None, None, None, 0),
    "telemetry_gb10.csv": (1, None, 36.06, 2509.32, 95.99),
    "dcgm_exporter_t4_idle.prom": (1, "Tesla T4", 8.969, 300, 0),
}
# Readings, and the mean of those running.
ENGINES = {
    "vllm_metrics_v0_2024.prom": (1, 0),
    "vllm_log_gb10_0.19.txt": (150, 27.29),
    "vllm_log_gb10_0.25_spec_decode.txt": (30, 61 / 30),
}
# Requests, tokens a second, and the median time to first token.
RESULTS = {
    "bench_serve_gb10_0.26.json": (250, 62.94, 0.38933),
    "bench_serve_gb10_0.26_console.txt": (250, 62.94, 0.38933),
    "bench_serve_h100_0.8.5.json": (200, 1329.22, 0.022726),
}
ILL = {"q_8xh100_535_power_brake.txt": ["power-brake"], "q_8xrtx4090_535_power_cap.txt": ["power-capped"]}


@pytest.fixture
def captures(shared):
    return shared / "data" / "captures"


def test_every_capture_has_its_expected_values_here(captures):
    assert {path.name for path in captures.iterdir()} - {"README.md"} == {*GPUS, *ENGINES, *RESULTS}


@pytest.mark.parametrize("name", [*GPUS, *ENGINES, *RESULTS])
def test_a_capture_is_read_and_only_an_ill_one_has_a_problem(captures, name):
    diagnosis = ask(captures / name)
    read = [(len(diagnosis.gpus), g.name, g.power_w, g.sm_clock_mhz, g.utilization_pct) for g in diagnosis.gpus[:1]]
    read += [(engine.readings, engine.running) for engine in diagnosis.engines]
    read += [(each.requests_ok, each.output_tokens_per_s, each.ttft_p50_s) for each in diagnosis.benchmarks]
    expected = (GPUS | ENGINES | RESULTS)[name]
    assert read == [tuple(pytest.approx(x, rel=2e-4) if isinstance(x, float) else x for x in expected)]
    assert problems(diagnosis) == ILL.get(name, [])


def test_the_two_capped_4090s_and_all_eight_braked_h100s_are_named(captures):
    capped = ask(captures / "q_8xrtx4090_535_power_cap.txt")
    assert [(gpu.index, gpu.power_w) for gpu in capped.gpus if gpu.clock_events != ["idle"]] == [
        (1, 445.38),
        (4, 446.36),
    ]
    assert finding(capped, "power-capped").evidence.count("450 W limit") == 2
    assert "8 of 8 GPUs" in ask(captures / "q_8xh100_535_power_brake.txt").findings[0].evidence


def test_four_views_of_one_h100_are_one_gpu(captures):
    diagnosis = ask(*captures.glob("*_h100_590_load*"))
    assert [(gpu.name, gpu.readings) for gpu in diagnosis.gpus] == [(H100, 8)]
    assert codes(diagnosis) == ["not-capped"]


def test_a_healthy_spark_with_its_log_and_its_benchmark(captures):
    names = ("table_gb10_580_idle.txt", "telemetry_gb10.csv", "vllm_log_gb10_0.19.txt", "bench_serve_gb10_0.26.json")
    diagnosis = ask(*(captures / name for name in names))
    assert problems(diagnosis) == [] and "not-capped" in codes(diagnosis) and "busy-wait" not in codes(diagnosis)


@pytest.mark.parametrize("engine", ["vllm", "llama.cpp"])
def test_scrapes_saved_by_curl(shared, engine):
    name = "metrics-load-queued.http" if engine == "vllm" else "metrics-load.http"
    diagnosis = ask(shared / "data" / "servers" / engine / name)
    assert [(each.running, each.waiting) for each in diagnosis.engines] == [(4, 6)] and problems(diagnosis) == []


@pytest.mark.parametrize(
    ("run", "found", "absent"),
    [
        ("prefill", "power-capped", "could-pace"),
        ("rate4-pace0", "could-pace", "power-capped"),
        ("rate4-pace25", "paced", "underfed"),
    ],
)
def test_a_real_h200_is_capped_only_in_prefill_and_could_be_paced_under_light_load(shared, run, found, absent):
    files = sorted((shared / "data" / "h200").glob(f"{run}[-.]*"))
    together = ask(*files)
    assert found in codes(together) and absent not in codes(together)
    for diagnosis in [together, *(ask(file) for file in files if file.suffix == ".txt")]:
        assert problems(diagnosis) == (["power-capped"] if run == "prefill" else [])
