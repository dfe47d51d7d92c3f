"""What an engine said about itself over time, in the same words for every engine. `None` means not reported."""

from msgspec import Struct


class EngineSample(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    t_s: float  # on the run's clock
    running: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None  # 0 to 1
    gauges_lag: bool = False  # SGLang writes the three above only at a prefill, and at every 40th decode step.
    pace_s: float | None = None  # the server's own pace, where it paces; 0 where only requests that ask are paced
    pace_obstacle: str | None = None  # the code of the reason why an engine that has the pacing file can't pace
    # The rest are counters since the engine started.
    prompt_tokens: float | None = None
    output_tokens: float | None = None
    first_tokens: float | None = None
    ttft_total_s: float | None = None  # the sum of the TTFTs
    decode_total_s: float | None = None  # the sum of the gaps between all later tokens
    finished: float | None = None
    preemptions: float | None = None
    cache_queries: float | None = None  # tokens
    cache_hits: float | None = None
    draft_tokens: float | None = None
    accepted_tokens: float | None = None
    frontend_cpu_s: float | None = None  # of one API server process
    pace_paused_s: float | None = None
    pace_stepping_s: float | None = None
    pace_off_s: dict[str, float] | None = None  # by reason


class EngineHistory(Struct, frozen=True, kw_only=True):
    """One replica, or one data-parallel rank."""

    name: str
    samples: list[EngineSample]
