"""What `perwatt doctor` prints with --json."""

from msgspec import Struct

from perwatt.records.bench_result import FORMAT
from perwatt.records.finding import Finding, RuledOut, Undecided


class GpuReading(Struct, frozen=True, kw_only=True):
    """Means over a GPU's readings under load, or over all of them if it was never loaded."""

    name: str | None
    host: str | None
    index: int | None
    uuid: str | None
    readings: int
    idle_readings: int = 0  # How many of `readings` show an idle GPU.
    power_w: float | None
    idle_power_w: float | None = None
    peak_power_w: float | None
    power_limit_w: float | None
    sm_clock_mhz: float | None
    max_sm_clock_mhz: float | None
    utilization_pct: float | None
    memory_utilization_pct: float | None
    temperature_c: float | None
    memory_used_bytes: float | None
    memory_bytes: float | None
    clock_events: list[str] | None


class EngineReading(Struct, frozen=True, kw_only=True):
    """Means over the readings of one replica."""

    name: str
    host: str | None
    readings: int
    running: float | None
    waiting: float | None
    kv_usage: float | None
    output_tokens_per_s: float | None


class Benchmark(Struct, frozen=True, kw_only=True):
    """What a load generator measured."""

    model: str | None = None
    requests_ok: float | None = None
    requests_failed: float | None = None
    duration_s: float | None = None
    prompt_tokens: float | None = None
    output_tokens: float | None = None
    output_tokens_per_s: float | None = None
    rate_per_s: float | None = None  # as asked for
    concurrency: float | None = None  # as asked for
    ttft_p50_s: float | None = None
    ttft_p99_s: float | None = None
    tpot_mean_s: float | None = None
    e2e_mean_s: float | None = None


class Diagnosis(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    simulated: bool = False
    verdict: str
    gpus: list[GpuReading]
    engines: list[EngineReading]
    benchmarks: list[Benchmark]
    findings: list[Finding]
    ruled_out: list[RuledOut]
    undecided: list[Undecided]
    sources: list[str]
    unreadable: list[str]
    notes: list[str]
