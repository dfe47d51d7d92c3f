"""The metrics of a run. What was not measured is `None`, never 0."""

from msgspec import Struct

from perwatt.records.run import TokenSource


class Spread(Struct, frozen=True, kw_only=True):
    mean: float | None = None
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None


class RequestCounts(Struct, frozen=True, kw_only=True):
    sent: int
    ok: int
    failed: int
    unfinished: int = 0


class SloResult(Struct, frozen=True, kw_only=True):
    limit_s: float
    value_s: float | None
    met: bool | None
    share_within: float | None  # of the requests, failed ones included
    goodput_per_s: float | None  # requests a second that finished within this limit


class ClassSummary(Struct, frozen=True, kw_only=True):
    requests: RequestCounts
    prompt_tokens: int | None
    output_tokens: int
    token_source: TokenSource
    duration_s: float
    output_tokens_per_s: float | None
    ttft_s: Spread
    tpot_s: Spread
    e2e_s: Spread
    itl_s: Spread = Spread()  # the gaps between a stream's chunks, of which TPOT shows only the mean
    goodput_per_s: float | None = None  # requests a second that met their class's SLO
    cached_prompt_share: float | None = None  # of the prompt tokens, that a prefix cache held
    slo: dict[str, SloResult] = {}  # of one class, by metric


class Energy(Struct, frozen=True, kw_only=True):
    """Of the GPUs only."""

    joules: float
    joules_per_output_token: float | None
    mean_power_w: float
    idle_power_w: float | None
    source: str
    joules_above_idle: float | None = None
    joules_per_request: float | None = None
    joules_per_total_token: float | None = None
    kwh_per_million_output_tokens: float | None = None
    cost_per_million_output_tokens: float | None = None
    hosts: dict[str, float] = {}  # joules by host, where there are several


class GpuSummary(Struct, frozen=True, kw_only=True):
    uuid: str
    host: str
    utilization_pct: float | None
    mean_power_w: float | None
    sm_clock_mhz: float | None
    name: str | None = None
    joules: float | None = None
    peak_power_w: float | None = None
    power_limit_w: float | None = None
    temperature_c: float | None = None


class Summary(ClassSummary, frozen=True, kw_only=True):
    energy: Energy | None
    gpus: list[GpuSummary]
    tokens_per_step: float | None = None  # that a decode step gives a request, where the engine speculates
    classes: dict[str, ClassSummary]
