"""What `perwatt audit` found. A model's own figures are measured, and its options are simulated."""

from typing import Any, Literal

from msgspec import Struct

from perwatt.records.note import Note

OptionName = Literal["flat-latency", "flat-latency-quantized", "reading-speed", "fewer-replicas", "replicas-by-hour"]


class Use(Struct, frozen=True, kw_only=True):
    """The GPUs and the energy that a model or a fleet takes. Costs are None without their price."""

    gpus: int | None  # as measured, those of the end of the period; in an option, those at the peak
    mean_gpus: float | None  # over the period, which is what rent is paid for
    kwh_per_day: float | None
    peak_power_w: float | None
    rent_per_day: float | None
    electricity_per_day: float | None


class Option(Use, frozen=True, kw_only=True):
    name: OptionName
    gain: float  # the share of the energy that it saves
    latency_change: dict[str, float]  # of each p95, as a share, at the load where it is worst
    simulated: bool = True


class ModelOption(Option, frozen=True, kw_only=True):
    settings: dict[str, Any]
    replicas: int
    replicas_by_hour: list[int] | None = None  # from 00:00 UTC
    command: str  # that proves it


class Hour(Struct, frozen=True, kw_only=True):
    """An hour of the day in UTC, over all the days of the period. Its figures are None if it was never scraped."""

    hour: int
    mean_rate_per_s: float | None
    peak_rate_per_s: float | None
    mean_power_w: float | None


class ModelAudit(Use, frozen=True, kw_only=True):
    model: str
    namespace: str | None
    cluster: str | None
    engine: str
    replicas: int
    gpu: str | None
    # Where it is not `dcgm`, the power is simulated.
    gpu_source: Literal["dcgm", "given", "guessed"] | None
    mean_rate_per_s: float
    peak_rate_per_s: float
    mean_prompt_tokens: float | None
    mean_output_tokens: float | None
    cached_prompt_share: float | None
    acceptance: float | None
    ttft_mean_s: float | None
    ttft_p95_s: float | None
    tpot_mean_s: float | None
    e2e_p95_s: float | None
    idle_share: float  # of the replicas' time, with no request running
    idle_energy_share: float | None  # of the energy, that the GPUs would have drawn with no traffic at all
    hours: list[Hour]
    simulator_error: dict[str, float]  # of `tpot` and `power`: the simulated over the measured, less one
    options: list[ModelOption]


class Total(Use, frozen=True, kw_only=True):
    """Models without a figure are left out of it. A model that lacks an option counts there as it is."""

    idle_energy_share: float | None
    options: list[Option]


class AuditResult(Struct, frozen=True, kw_only=True):
    format: int = 1
    kind: Literal["audit"] = "audit"
    source: str
    start: str  # in UTC, as ISO 8601
    end: str
    duration_s: float
    scrape_interval_s: float
    total: Total
    models: list[ModelAudit]
    notes: list[str] = []
    note_details: list[Note] = []
