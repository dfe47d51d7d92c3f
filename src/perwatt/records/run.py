"""The raw record of one measurement. Every time is in seconds on the run's own clock."""

from typing import Literal

from msgspec import Struct

from perwatt.records.engine import EngineHistory
from perwatt.records.failure import Failure, FailureKind
from perwatt.records.gpu import GpuHistory
from perwatt.records.load import Load
from perwatt.records.note import Note

TokenSource = Literal["usage", "tokenizer", "chunks"]
CLIENT_LIMIT = "the client ran out of"  # begins the error of a request that failed on our side


class RequestRecord(Struct, kw_only=True, omit_defaults=True, gc=False):
    class_name: str
    status: Literal["ok", "failed", "unfinished"]
    scheduled_s: float  # latency runs from here
    sent_s: float
    first_token_s: float | None = None
    last_token_s: float | None = None
    ended_s: float
    measured: bool = True  # false for warm-up: it adds no latency, but its tokens inside the window count
    prompt_tokens: int | None = None
    uncut_prompt_tokens: int | None = None  # about how many were sent, where the server read clearly fewer
    cached_tokens: int | None = None
    shared_tokens: int = 0  # of the prompt, those that a cache may rightly hold: the template and intended prefixes
    output_tokens: int = 0
    asked_tokens: int | None = None  # of an unfinished request: how long its reply would have become, if that is known
    first_chunk_tokens: float = 1
    window_tokens: float = 0  # the output tokens that arrived inside the window
    token_source: TokenSource = "usage"
    error: str | None = None  # This and the next two are the stored form of `failure`.
    error_kind: FailureKind | None = None
    http_status: int | None = None
    garbage: str | None = None  # the start of a reply that is plainly no language

    @property
    def failure(self) -> Failure | None:
        return Failure(self.error_kind, self.http_status, self.error or "") if self.error_kind else None

    def fail(self, failure: Failure) -> None:
        self.status, self.error, self.error_kind, self.http_status = (
            "failed",
            failure.text,
            failure.kind,
            failure.status,
        )


class Run(Struct, frozen=True, kw_only=True, omit_defaults=True):
    load: Load  # as sent, client knobs included
    window_start_s: float
    window_end_s: float
    requests: list[RequestRecord]
    chunk_gaps: dict[str, list[tuple[float, int]]] = {}  # by class: each gap between two chunks, and how often
    gpus: list[GpuHistory] = []
    engines: list[EngineHistory] = []
    simulated: bool = False
    cut_short: bool = False
    client_cpu_share: float | None = None  # of one core, in the busiest client process
    client_lag_s: float | None = None  # how late its event loop ran, at the 95th percentile
    price_per_kwh: float | None = None
    notes: list[Note] = []

    @property
    def first_error(self) -> str | None:
        return next((request.error for request in self.requests if request.error), None)


class Progress(Struct, frozen=True, kw_only=True):
    """A run so far, for showing it live and for ending a hopeless one early."""

    elapsed_s: float  # since the window opened; negative in warm-up
    share_done: float
    requests_ok: int
    requests_failed: int
    output_tokens: float  # inside the window
    ttft_s: dict[str, list[float]]  # per class; a request that is still waiting counts with its wait so far
    joules: float | None = None
