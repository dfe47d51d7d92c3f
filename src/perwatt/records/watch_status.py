"""What `perwatt watch` knows at one moment, and prints with --json. What no source gave is `None`, never 0."""

from msgspec import Struct

from perwatt.records.bench_result import FORMAT
from perwatt.records.finding import Finding


class WatchedGpu(Struct, frozen=True, kw_only=True):
    uuid: str
    name: str
    host: str
    index: int | None
    joules: float | None  # since the watch began
    power_w: float | None
    utilization_pct: float | None
    sm_clock_mhz: float | None


class WatchedEngine(Struct, frozen=True, kw_only=True):
    name: str
    fault: str | None  # why its metrics could not be read
    restarts: int
    output_tokens: float | None  # since the watch began
    running: float | None
    waiting: float | None
    kv_usage: float | None
    pace_s: float | None
    pace_off: dict[str, float] | None = None  # by reason: the share of the window's busy time that pacing was off


class Rates(Struct, frozen=True, kw_only=True):
    """Means over a stretch of time, of all engines and GPUs together."""

    seconds: float
    power_w: float | None = None
    prompt_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None
    requests: float | None = None  # the number that finished
    prompt_tokens: float | None = None  # the mean per request
    output_tokens: float | None = None
    ttft_s: float | None = None
    tpot_s: float | None = None
    joules_per_output_token: float | None = None
    tokens_per_step: float | None = None  # where the engines speculate


class Drift(Struct, frozen=True, kw_only=True):
    """One metric that could be compared with the study."""

    figure: str
    drifted: bool
    ratio: float | None = None  # the current value divided by the study's
    text: str = ""


class WatchStatus(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: str = "watch"
    url: str = ""  # where its /metrics is served
    elapsed_s: float
    gpus: list[WatchedGpu]
    engines: list[WatchedEngine]
    prompt_tokens: float | None  # since the watch began
    output_tokens: float | None
    window: Rates | None
    findings: list[Finding]
    drift: list[Drift] = []
    advice: str | None = None  # on the drift
    estimated_saved_joules: float | None = None
    notes: list[str] = []
