"""A batch job from its files to its summary."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from perwatt.analysis.gpu_series import mean
from perwatt.doctor.after_run import what_limited
from perwatt.feed.job import Job, Options
from perwatt.feed.pending import PendingRows
from perwatt.feed.results import open_results
from perwatt.feed.rows import Defaults
from perwatt.feed.watch import Watch
from perwatt.gpu.metered import gpus_behind
from perwatt.net.loop import run_to_end
from perwatt.records.engine import EngineHistory
from perwatt.records.errors import InputError
from perwatt.records.finding import Finding

RAMP_S = 10.0


class Counts(Struct, frozen=True, kw_only=True):
    total: int | None
    already_done: int  # before this run
    ok: int
    failed: int
    retries: int


class ReplicaSummary(Struct, frozen=True, kw_only=True):
    url: str
    ok: int
    concurrency: int  # when the last new row went out


class ErrorSummary(Struct, frozen=True, kw_only=True):
    code: str
    count: int
    example: str


class FeedResult(Struct, frozen=True, kw_only=True):
    format: int = 1
    requests: Counts
    rows_ok: int  # in the whole output, earlier runs included
    rows_failed: int
    duration_s: float
    requests_per_s: float | None
    prompt_tokens: int | None
    output_tokens: int | None
    output_tokens_per_s: float | None
    joules: float | None
    joules_per_output_token: float | None
    gpu_utilization_pct: float | None
    processes: int
    replicas: list[ReplicaSummary]
    errors: list[ErrorSummary]
    limited_by: str | None
    findings: list[Finding]


def run_feed(
    requests: Path,
    out: Path,
    options: Options,
    defaults: Defaults,
    *,
    gpus: Sequence[str] = (),
    dcgm: Sequence[str] = (),
    retry_failed: bool = False,
    say: Callable[[str], None],
    show: Callable[[str], None],
) -> FeedResult:
    """`say` takes a line that stays, and `show` the line of progress."""
    try:
        descriptor = os.dup(0) if str(requests) == "-" else os.open(requests, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"{requests}: {error.strerror}.") from None
    with os.fdopen(descriptor, "rb", buffering=0):
        if out.is_file() and os.path.samestat(os.fstat(descriptor), out.stat()):
            raise InputError(f"--out {out} is the input itself. Choose another file.")
        source = PendingRows(descriptor, "stdin" if str(requests) == "-" else str(requests), defaults)
        source.check()
        metered, notes = gpus_behind(options.urls, gpus, dcgm)
        with open_results(out, retry_failed=retry_failed) as results:
            source.resume_from(results.done)
            if source.skipped:
                notes.append(f"Resuming: {source.skipped:,} of {source.total:,} already have a row in {out}.")
            for note in notes:
                say(note)
            job = Job(options, source, results, say)
            watch = Watch(job, metered, show)
            if source.total == source.skipped:
                return _summary(job, watch, 0.0)
            with watch.running():
                run_to_end(job.run())
                duration_s = time.monotonic() - job.origin
    if source.total == 0:
        raise InputError(f"{source.name} holds no request.")
    return _summary(job, watch, duration_s)


def _summary(job: Job, watch: Watch, duration_s: float) -> FeedResult:
    tally, done, tokens = job.tally, job.results.done, job.tally.output_tokens
    # The ramp and the drain of any job look like a starved engine, so the rules see only the time between.
    until_s = job.steady_until_s
    gpus = [
        replace(gpu, samples=kept) for gpu in watch.histories if (kept := [s for s in gpu.samples if s.t_s <= until_s])
    ]
    engines = [
        EngineHistory(name=f"{replica.url} rank {rank}" if len(replica.samples) > 1 else replica.url, samples=steady)
        for replica in job.replicas
        for rank, samples in replica.samples.items()
        if (steady := [sample for sample in samples if min(until_s / 4, RAMP_S) <= sample.t_s <= until_s])
    ]
    # The rules set this against what the engines held, so a replica without metrics must not count.
    in_flight = sum(replica.mean_in_flight for replica in job.replicas if replica.samples) or None
    limited_by, findings = what_limited(gpus, engines, in_flight) if tally.ok else (None, [])
    busy = [mean(gpu, "utilization_pct", (gpu.samples[0].t_s, duration_s)) for gpu in watch.histories if gpu.samples]
    joules = watch.joules if duration_s else None
    return FeedResult(
        requests=Counts(
            total=job.source.total,
            already_done=job.source.skipped,
            ok=tally.ok,
            failed=tally.failed,
            retries=tally.retries,
        ),
        rows_ok=len(done) - done.failed + tally.ok,
        rows_failed=done.failed + tally.failed,
        duration_s=duration_s,
        requests_per_s=tally.ok / duration_s if duration_s else None,
        prompt_tokens=tally.prompt_tokens,
        output_tokens=tokens,
        output_tokens_per_s=None if tokens is None else tokens / duration_s,
        joules=joules,
        joules_per_output_token=joules / tokens if joules and tokens else None,
        gpu_utilization_pct=sum(filter(None, busy)) / len(busy) if busy and None not in busy else None,
        processes=len(job.senders),
        replicas=[ReplicaSummary(url=r.url, ok=r.ok, concurrency=r.steady_limit) for r in job.replicas],
        errors=[ErrorSummary(code=c, count=n, example=job.first_errors[c]) for c, n in job.errors.most_common()],
        limited_by=limited_by,
        findings=findings,
    )
