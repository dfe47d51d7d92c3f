"""The traffic of one run: classes of request, and how long they are sent for."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from perwatt.records.units import SecondsOrNone, Share

MAX_TOKENS = 10_000_000
MAX_REQUESTS = 10_000_000

Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
Count = Annotated[int, Meta(ge=1, le=MAX_REQUESTS)]
Streams = Annotated[int, Meta(ge=1, le=100_000)]
Rate = Annotated[float, Meta(gt=0, le=1_000_000)]
Positive = Annotated[float, Meta(gt=0)]

LatencyFigure = Literal[
    "ttft_p50", "ttft_p95", "ttft_p99", "ttft_max",
    "tpot_p50", "tpot_p95", "tpot_p99", "tpot_max",
    "e2e_p50", "e2e_p95", "e2e_p99", "e2e_max",
]  # fmt: skip

DEFAULT_STREAMS = 8
DEFAULT_PROMPT_TOKENS = 256
DEFAULT_OUTPUT_TOKENS = 128
DEFAULT_DURATION_S = 60.0
DEFAULT_WARMUP_S = 5.0
DEFAULT_STALL_S = 300.0


class Distribution(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Lengths that vary. `uniform` needs `min` and `max`, and `histogram` needs `buckets`.

    The others need `mean` and `stddev`, and may be clipped.
    """

    distribution: Literal["uniform", "normal", "lognormal", "histogram"]
    mean: Positive | None = None
    stddev: Annotated[float, Meta(ge=0)] | None = None
    min: Tokens | None = None
    max: Tokens | None = None
    buckets: dict[Tokens, Annotated[float, Meta(ge=0)]] = {}  # the weight of each, by its longest length


class Stretch(Struct, frozen=True, kw_only=True):
    """A part of a trace, in seconds after its first row. It is played in a loop."""

    start_s: float
    end_s: float

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s


class RequestClass(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One class of requests. It has a `rate`, a `concurrency` or a `trace`.

    A trace with a `concurrency` sends the trace's lengths, in order, in a closed loop.
    """

    rate: Rate | Literal["auto"] | None = None
    concurrency: Streams | None = None
    trace: str | None = None
    traffic_of: tuple[str, ...] = ()  # URLs or saved scrapes, which fill in the rate and the lengths that are not given
    prometheus: tuple[str, ...] = ()  # a URL or saved replies, from which the `trace` is made
    since_s: float | None = None  # how far back Prometheus is read
    match: str | None = None  # label matchers that choose among its engines
    stretch: Stretch | None = None
    speedup: Positive = 1.0
    arrivals: Literal["poisson", "bursty", "constant"] = "poisson"
    burstiness: Positive = 0.25  # for `bursty`: the gamma shape of the gaps, where 1 is Poisson
    requests: Count | None = None  # this class's own count, in place of the load's
    prompt_tokens: Tokens | Distribution | None = None  # the whole prompt as the server counts it, template included
    output_tokens: Tokens | Distribution | None = None
    prompts: str | None = None
    # What stands in for `prompts`. With `natural` no reply is forced past its end. None is that under speculation.
    text: Literal["filler", "natural"] | None = None
    shared_prefix: Tokens | None = None  # how many of `prompt_tokens` a prefix group has in common
    prefix_groups: Count = 1
    turns: Annotated[int, Meta(ge=1, le=1000)] = 1
    think_time_s: float = 0.0
    api: Literal["chat", "completions"] = "chat"
    stream: bool = True  # Without it, a reply arrives whole: its TTFT is its whole time, and it has no TPOT.
    fields: dict[str, Any] = {}  # extra fields of the request's body
    headers: dict[str, str] = {}
    tenant: str | None = None
    slo: dict[LatencyFigure, SecondsOrNone] = {}  # None frees a metric from the tolerance
    acceptance: Share | None = None  # simulated rigs only: the mean chance that a draft token is kept

    @property
    def limits(self) -> dict[LatencyFigure, float]:
        """The SLOs that are not `none`."""
        return {metric: limit_s for metric, limit_s in self.slo.items() if limit_s is not None}


class Timing(Struct, frozen=True):
    """A warm-up and a duration that perwatt chose."""

    warmup_s: float
    duration_s: float


class Load(Struct, frozen=True, kw_only=True):
    """With a `duration_s` the window is that long. Without one, it runs from the first send to the last token."""

    classes: dict[str, RequestClass]
    duration_s: float | None = DEFAULT_DURATION_S
    requests: int | None = None  # the count for each class
    warmup_s: float = DEFAULT_WARMUP_S
    # An open loop warms up on a copy of the window's last seconds. Work in flight then balances at both edges.
    wraps: bool = False
    seed: int = 0  # the same seed gives the same arrivals and lengths
    stall_s: float = DEFAULT_STALL_S  # a stream that is silent for this long has failed
    processes: int | None = None  # client processes; None starts as many as needed
